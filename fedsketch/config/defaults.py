"""Defaults that depend on the task, the model, the method and the noise."""

import math

from fedsketch.config.holding import with_holding
from fedsketch.config.planning import cycle_of, expected_members, expected_units
from fedsketch.config.plugins import Chosen, method_named
from fedsketch.config.presets import Preset, preset_for
from fedsketch.errors import FedsketchError
from fedsketch.methods import Method, WorkerMethod
from fedsketch.methods.fedavg import FedAvg
from fedsketch.methods.uncompressed import Uncompressed
from fedsketch.privacy import secure_sum
from fedsketch.privacy.correlated import MOST_BANDS
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.rules import quorum_of
from fedsketch.problem.task import Task
from fedsketch.settings import BUILT_IN, OF_TEXT, OWN_FILES, Settings, flag_name

_HOLDOUT, _FEWEST_TO_HOLD_OUT = 0.2, 200  # the share of the units, and the fewest of which it is worth taking
# Beyond this many classes, each needs its few rows, and the held-out units give only means, for which fewer will do.
_FEW_CLASSES, _SMALL_HOLDOUT = 10, 0.1
_LARGEST_BATCH = 2048
_HALF_BYTES_FROM = 100  # the compression from which values have 4 bits
_MANY_ROWS = (12, 160)
_LOSS_WITH_ROWS = 2  # several hashes make a sketch's error so even that a further loss of cells needs no smaller step
_LARGE_COHORT, _LIGHT_FOLD = 100, 5  # clients, and times fewer cells, at which a mean bears the preset's cohort_lr
# TCP sends a message of this size without waiting for an answer, so a smaller one saves no time and costs accuracy.
_SMALL_MESSAGE = 4096
_SMALLEST_COHORT, _COHORT_SHARE = 100, 0.05
_SIGN_WALK = 0.1  # how far steps of one size would carry a weight at random, if the method sets that size


def _refuse_idle_settings(settings: Settings, chosen: Chosen) -> None:
    takes = {name: method_named(name).takes for name in BUILT_IN["method"]}
    for name in Settings.model_fields:
        users = [method for method in takes if name in takes[method]]
        if name == "local_steps" and settings.unit == "client":
            continue
        neutral = (None, 1) if name in ("compression", "rows") else (None,)
        if users and name not in chosen.method.takes and getattr(settings, name) not in neutral:
            raise FedsketchError(
                f"{flag_name(name)} has no effect on method {settings.method}: it is for {', '.join(users)}"
            )
    if chosen.broadcasts_sketch(settings) and settings.error_feedback is not None:
        raise FedsketchError(f"method {settings.method} has error feedback only with top-k")
    if settings.compression == "auto" and not (chosen.broadcasts_sketch(settings) and settings.privacy):
        raise FedsketchError("compression auto needs privacy, and method fresh or fedavg without top-k")
    if settings.proximal and (settings.local_steps or chosen.method.takes.get("local_steps") or 1) == 1:
        raise FedsketchError("proximal needs local-steps of 2 or more, with unit client or method fedavg")


def _cohorts(settings: Settings) -> str | None:
    """Public cohorts amplify nothing, and in turns the busiest client joins the fewest rounds."""
    clients = settings.clients or 1
    if settings.unit != "client" or not settings.privacy or settings.noise == "server":
        return None
    if expected_members(settings) >= clients:
        return None
    cycle = cycle_of(settings.model_copy(update={"cohorts": "cyclic"})) or 1
    if cycle == 1:  # every client would join every round
        return "sampled"
    if settings.noise == "shared":  # the clients of a turn that a secure sum cannot take would never train
        assert settings.quorum and settings.colluders
        smallest, largest = clients // cycle, math.ceil(clients / cycle)
        if quorum_of(smallest, settings.quorum) <= settings.colluders or largest > secure_sum.MOST_MEMBERS:
            return "sampled"
    return "cyclic"


def _noise_is_correlated(settings: Settings) -> bool:
    return settings.cohorts == "cyclic" and settings.privacy and settings.noise == "server"


def _compression(settings: Settings, chosen: Chosen, preset: Preset) -> float | str | None:
    if "compression" not in chosen.method.takes:
        return None
    if chosen.broadcasts_sketch(settings):
        steers = settings.privacy and not _noise_is_correlated(settings) and preset.model_bytes > _SMALL_MESSAGE
        return preset.compression or ("auto" if steers else 1.0)
    return preset.compression or 10.0


def _with_compression(settings: Settings, chosen: Chosen, preset: Preset) -> Settings:
    """The default `auto` of a built-in task, or of a cohort's many uploads, may go as low as the noise allows."""
    has_floor = settings.compression == "auto" or math.isfinite(preset.model_bytes)
    settings = _filled(settings, compression=_compression(settings, chosen, preset))
    if settings.compression == "auto":
        settings = _filled(settings, sketch_error=0.05, least_bytes=_SMALL_MESSAGE if has_floor else 0)
        settings = _filled(settings, unsketched=preset.unsketched if "unsketched" in chosen.method.takes else None)
    return _with_rows(_filled(settings, bits=_bits(settings, chosen, preset)), chosen, preset)


def _bits(settings: Settings, chosen: Chosen, preset: Preset) -> int:
    """Fewer bits buy more cells. A cohort's many small tables are not worth the time that packing takes."""
    if not chosen.broadcasts_sketch(settings) or settings.unit == "client":
        return 32
    if settings.compression == "auto":
        return next((bits for bits in (4, 8, 16) if preset.model_bytes * bits / 32 >= (settings.least_bytes or 0)), 32)
    if (settings.compression or 1) >= _HALF_BYTES_FROM:
        return 4
    return 8 if (settings.compression or 1) >= preset.packed_from else 32


def _in_cells(settings: Settings, chosen: Chosen) -> float:
    """Roughly how many times fewer cells a table has than the model; 1 if that is not fixed."""
    if settings.compression is None or settings.compression == "auto":
        return 1
    bits = max(settings.bits or 32, 16 * (settings.noise == "shared")) if chosen.broadcasts_sketch(settings) else 32
    return max(1, settings.compression * bits / 32)


def _with_rows(settings: Settings, chosen: Chosen, preset: Preset) -> Settings:
    """Entries that share a row or a column of a weight collide most, and several small hashes average that out."""
    rows, (least, most) = preset.rows, _MANY_ROWS
    fits = chosen.broadcasts_sketch(settings) and least <= _in_cells(settings, chosen) <= most
    if rows > 1 and fits and settings.unit != "client":
        return _filled(settings, rows=rows, unsketched="*.bias") if settings.rows is None else settings
    return settings


def _filled(settings: Settings, **defaults: object) -> Settings:
    return settings.model_copy(update={k: v for k, v in defaults.items() if getattr(settings, k) is None})


def _from_task(settings: Settings, task: Task) -> Settings:
    """The defaults that a task brings. One whose examples have ids has the person as its unit."""
    own = {**task.recipe.defaults, **({"unit": "person"} if task.person_ids else {})}
    given = {name for name in settings.model_fields_set if getattr(settings, name) is not None}
    settings = settings.model_copy(update={name: value for name, value in own.items() if name not in given})
    if settings.rounds == 0 and not task.recipe.before:
        raise FedsketchError("rounds = 0: input should be greater than or equal to 1")
    if settings.sites_per_person and settings.unit != "person":
        raise FedsketchError("sites-per-person goes only with unit person")
    return settings


def _holdout(settings: Settings, task: Task) -> float | None:
    """Without a test set, some units are held out for the scores, if the task is of a kind that fixes their ids."""
    if not (task.has_fixed_rows or task.recipe.row_ids or settings.unit == "person"):
        return None
    enough = task.recipe.before or task.train_size >= _FEWEST_TO_HOLD_OUT
    if task.test_data is not None or settings.unit == "client" or not settings.rounds or not enough:
        return None
    has_many_classes = isinstance(task.recipe.outputs, int) and task.recipe.outputs > _FEW_CLASSES
    is_large = task.recipe.before or task.train_size * _SMALL_HOLDOUT >= _FEWEST_TO_HOLD_OUT * _HOLDOUT
    return _SMALL_HOLDOUT if has_many_classes and is_large else _HOLDOUT


def resolve(settings: Settings, chosen: Chosen, task: Task) -> Settings:
    """Fills in every default but the learning rate, which needs the plan."""
    settings, train_size = _from_task(settings, task), task.train_size
    _refuse_idle_settings(settings, chosen)
    preset, method, clients = preset_for(settings, task), chosen.method, settings.clients or 1
    settings = _filled(settings, **{name: value for name, value in method.takes.items() if name != "rows"})
    if task.recipe.before:
        if settings.batch_size or settings.unit == "client":
            raise FedsketchError(
                f"model {settings.model} takes every example or person in every round: leave out batch-size and "
                "--unit client, or choose another model"
            )
    elif settings.unit != "client":
        if train_size == 0:
            raise FedsketchError("the clients hold no examples, and a sample rate needs their number: give --examples")
        batch_size = preset.batch_size or min(math.ceil(train_size / 10), _LARGEST_BATCH)
        rounds = math.ceil(preset.rounds / (settings.local_steps or 1))
        settings = _filled(settings, rounds=rounds, batch_size=min(batch_size, train_size))
    else:
        cohort = clients if isinstance(method, WorkerMethod) else max(_SMALLEST_COHORT, round(_COHORT_SHARE * clients))
        settings = _filled(
            settings, rounds=preset.client_rounds, clients_per_round=min(cohort, clients), local_steps=1, local_lr=0.05
        )
    # Each of these steps reads what the one before it has filled in.
    settings = _filled(settings, noise="worker" if chosen.computes_on_workers(settings) else "server")
    shared = settings.noise == "shared"
    settings = _filled(settings, colluders=1 if shared else None, quorum=0.75 if shared else 0.5)
    settings = _filled(settings, secure_sum="signed" if shared and settings.roster else None)
    settings = _filled(settings, cohorts=_cohorts(settings))
    given_bits = settings.bits
    settings = _filled(
        _with_compression(settings, chosen, preset),
        rows=method.takes.get("rows"),
        clip_norm=preset.clip_norm if settings.privacy else None,
        epsilon=3.0 if settings.privacy and settings.noise_multiplier is None else None,
        eval_every=max(1, (settings.rounds or 1) // preset.evaluations),
        momentum=0.0 if chosen.optimizer.normalises else preset.momentum,
        bands=min(cycle_of(settings) or 1, MOST_BANDS) if _noise_is_correlated(settings) else None,
        examples=train_size if settings.task in OWN_FILES and settings.batch_size else None,
        holdout=_holdout(settings, task),
        windows="paragraphs" if settings.task in OF_TEXT else None,
    )
    settings = _with_rotation(settings, given_bits)
    return with_holding(settings, chosen, task, _in_cells(settings, chosen), given_bits, _SMALL_MESSAGE)


def _with_rotation(settings: Settings, given_bits: int | None) -> Settings:
    """It comes with the default of 4 bits. Bits that are given keep the messages that they have always meant."""
    is_dithered = settings.privacy and settings.noise == "server" and settings.bits != 32
    if settings.rotate_uploads and not is_dithered:
        raise FedsketchError("rotate-uploads goes only with server noise and fewer than 32 bits")
    return _filled(settings, rotate_uploads=True) if is_dithered and settings.bits == 4 and not given_bits else settings


def _drift(settings: Settings, plan: Plan) -> float:
    """The deviation of all the noise that a weight gathers, at a step of 1."""
    members = expected_members(settings)
    draws = plan.rounds / math.sqrt(plan.bands)  # correlated noise partly cancels
    return plan.mechanism.total_multiplier(members, members) * math.sqrt(draws) / (expected_units(settings) or 1)


def _unclipped_lr(settings: Settings, chosen: Chosen, preset: Preset) -> float:
    """The mean of a larger cohort varies less, and bears a larger step, unless a sketch adds much to its variance."""
    is_unbiased = chosen.broadcasts_sketch(settings) or isinstance(chosen.method, Uncompressed)
    if settings.unit != "client" or not is_unbiased or _in_cells(settings, chosen) > _LIGHT_FOLD:
        return preset.unclipped_lr
    return max(preset.unclipped_lr, preset.cohort_lr * min(1, expected_members(settings) / _LARGE_COHORT))


def _learning_rate(settings: Settings, chosen: Chosen, task: Task, plan: Plan) -> float:
    """It keeps the noise in the weights near the preset's level, and falls slowly with compression."""
    preset, method = preset_for(settings, task), chosen.method
    averages = isinstance(method, FedAvg) and settings.unit == "client"  # there, every method averages local steps
    clipped_factor, unclipped_factor = (1.0, 1.0) if averages else method.lr_factors
    if chosen.optimizer.normalises:
        lr = preset.adaptive_walk * (1 - (settings.momentum or 0)) ** 0.5 / math.sqrt(plan.rounds)
    elif method.normalises:
        adds_up = type(method).direction is Method.direction  # momentum then comes after the step has its size
        lr = _SIGN_WALK * (1 - adds_up * (settings.momentum or 0)) / math.sqrt(plan.rounds)
    elif plan.clip_norm is None:
        lr = unclipped_factor * _unclipped_lr(settings, chosen, preset)
    else:
        lr = clipped_factor * preset.step_at(_drift(settings, plan)) / plan.clip_norm
    if preset.compression:
        usual = settings.model_copy(update={"compression": preset.compression, "noise": "server"})
        usual = usual.model_copy(update={"bits": _bits(usual, chosen, preset)})
        loss = max(1, _in_cells(settings, chosen) / _in_cells(usual, chosen))
        has_rows = chosen.broadcasts_sketch(settings) and (settings.rows or 1) >= preset.rows > 1
        lr /= (min(loss, _LOSS_WITH_ROWS) if has_rows and plan.clip_norm else loss) ** 0.25
    return float(f"{lr:.3g}")


def with_learning_rate(settings: Settings, chosen: Chosen, task: Task, plan: Plan) -> Settings:
    lr = settings.lr or _learning_rate(settings, chosen, task, plan)
    local_lr = settings.local_lr or lr
    if local_lr * (settings.proximal or 0) >= 2:
        raise FedsketchError(
            f"at a local learning rate of {local_lr:g}, proximal must be below {2 / local_lr:.3g}, or each step would "
            "throw the weights further from the round's"
        )
    return settings.model_copy(update={"lr": lr})
