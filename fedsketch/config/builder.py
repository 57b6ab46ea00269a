"""Builds the parts of a run from its settings and its plan. The server and every node call this, and nothing that it
builds reads a setting again.
"""

from functools import partial

from torch import nn

from fedsketch.clipping.model import trainable
from fedsketch.config import holding, planning
from fedsketch.config.plugins import Chosen
from fedsketch.config.stages import build_statistics
from fedsketch.config.workers import build_worker
from fedsketch.errors import FedsketchError
from fedsketch.federation.controllers import AdaptiveClipping, AutoCompression, Controller
from fedsketch.federation.replica import Replica
from fedsketch.federation.setup import Setup
from fedsketch.methods import Method, WorkerMethod
from fedsketch.methods.aimed import Aimed, Aimer
from fedsketch.methods.base import Options, bind
from fedsketch.methods.mask import whole_names
from fedsketch.optim.schedules import SCHEDULES
from fedsketch.privacy import rules
from fedsketch.privacy.plan import Plan
from fedsketch.settings import Settings
from fedsketch.sketch.quantising import SCALE_BITS

_FRAMING = 384  # bytes of headers in a round, either way


def build(settings: Settings, plan: Plan, chosen: Chosen, text: str | None = None) -> Setup:
    """`settings` have all their defaults. A node passes the `text` that it read them from."""
    planning.require_agreement(settings, plan)
    holding.require_sound(settings, chosen)
    if chosen.computes_on_workers(settings):
        rules.require_whole_noise_first(plan, settings.method)
    units = (batch := planning.expected_units(settings)) and batch * (1 - plan.held_out)
    rules.require_sound_messages(plan, settings.bits or 32, settings.compression == "auto", units)
    if plan.cohorts.partial and isinstance(chosen.method, WorkerMethod):
        raise FedsketchError(
            f"sampled clients keep no state, and method {settings.method} needs their memory: use fresh, or "
            f"--clients-per-round {plan.clients}"
        )
    if isinstance(chosen.method, Aimed) and settings.compression == "auto":
        raise FedsketchError("method aimed needs a number for compression, and not auto")
    schedule, peak = SCHEDULES[settings.lr_schedule], settings.lr
    assert peak is not None
    upload_bits = max(settings.bits or 32, plan.mechanism.least_bits(units))
    return Setup(
        text=text or planning.as_json(settings, plan),
        purpose=_purpose(settings),
        plan=plan,
        units=units,
        members=planning.expected_members(settings),
        upload_bits=upload_bits,
        broadcast_bits=settings.bits or 32,
        seed=settings.seed,
        compression=None if settings.compression == "auto" else float(settings.compression or 1),
        optimizer=chosen.optimizer,
        learning_rate=lambda round: peak * schedule(round / max(plan.rounds, 1)),
        weight_decay=settings.weight_decay,
        build_method=partial(_method, settings, chosen, upload_bits),
        build_worker=partial(build_worker, settings),
        build_statistics=partial(build_statistics, plan),
        build_controllers=partial(_controllers, settings),
        table_bits=settings.table_bits,
        rotates_uploads=bool(settings.rotate_uploads),
        aimer=Aimer(8 / (settings.bits or 32) / max(plan.rounds, 1)) if isinstance(chosen.method, Aimed) else None,
    )


def _purpose(settings: Settings) -> str:
    values = {name: getattr(settings, name) for name in ("task", "label", "model", "unit")}
    text = ", ".join(f"{name} {value}" for name, value in values.items() if value)
    return "".join(filter(str.isprintable, text))[:300]


def _in_cells(compression: float, parameters: int, bits: int) -> float:
    """How many times fewer cells than parameters a sketch has, if its message has `compression` times fewer bytes."""
    allowed = 4 * parameters / compression
    cells = 8 * (allowed - min(_FRAMING, allowed / 6)) / (bits + SCALE_BITS * (bits < 32))
    return max(1, parameters / cells)


def _method(settings: Settings, chosen: Chosen, bits: int, model: nn.Module, compression: float) -> Method:
    parameters, in_cells = trainable(model), compression
    if compression > 1 and chosen.broadcasts_sketch(settings):
        in_cells = _in_cells(compression, sum(p.numel() for p in parameters.values()), bits)
    patterns = settings.unsketched.split(",") if settings.unsketched else []
    has_mask = "unsketched" in chosen.method.takes
    options = Options(
        compression=in_cells,
        rows=settings.rows or 1,
        top_k=settings.top_k,
        top_h=settings.top_h,
        candidates=settings.candidates or 0,
        error_feedback=settings.error_feedback is not False,
        whole=whole_names(parameters, patterns, settings.unsketched_below or 0) if has_mask else frozenset(),
        momentum=settings.momentum or 0,
        seed=settings.seed,
        hash_rounds=holding.hash_rounds(settings),
        clipped=settings.clip_norm is not None or settings.unit == "client",
    )
    try:
        return bind(chosen.method, model, options)
    except FedsketchError as error:
        if in_cells == compression:
            raise
        raise FedsketchError(f"{error}, in cells; {compression:g} was asked for in bytes") from None


def _controllers(settings: Settings, replica: Replica) -> list[Controller]:
    controllers: list[Controller] = []
    if settings.clip_quantile:
        controllers.append(AdaptiveClipping(replica, settings.clip_quantile))
    if settings.sketch_error:
        controllers.append(AutoCompression(replica, settings.sketch_error, settings.least_bytes or 0))
    return controllers
