"""The rules of soundness: what a plan may hold, and what may be combined with it. All else is refused."""

import math
from typing import TYPE_CHECKING

from fedsketch.errors import FedsketchError
from fedsketch.privacy import accounting
from fedsketch.privacy.correlated import MOST_BANDS
from fedsketch.privacy.stages import AFTER, BEFORE, HELD_OUT

if TYPE_CHECKING:
    from fedsketch.privacy.plan import Plan

LEAST_CLIP_NORM = 1e-6  # far above the values whose squares are lost in float32
_MOST_STAGES, MOST_SITES_PER_UNIT = 32, 100
_MOST_CLIP_SCALE = 1e8  # by which the adaptive clip norm may move either way


def quorum_of(members: int, share: float) -> int:
    """How many of a cohort's members make a quorum."""
    return math.ceil(share * members - 1e-9)


def require_in_range(plan: "Plan") -> None:
    """Refuses numbers that the proofs or the accountant do not cover."""
    if not 0 < plan.sample_rate <= 1 or plan.rounds < (not plan.stages):
        raise FedsketchError(f"cannot run {plan.rounds} rounds at a sample rate of {plan.sample_rate}")
    if plan.local_steps < 1 or (plan.local_steps > 1 and not plan.protected.within_client):
        raise FedsketchError(f"a round cannot make {plan.local_steps} releases for each {plan.unit}")
    if not (0 < plan.quorum <= 1 and plan.colluders >= 1 and 0 <= plan.count_share < 1):
        raise FedsketchError("the quorum, the colluders or the count's share of the bound is out of range")
    if plan.cycle is not None and (plan.protected.within_client or not 1 <= plan.cycle <= plan.clients):
        raise FedsketchError(f"{plan.clients} clients cannot take turns over {plan.cycle} rounds")
    if not 1 <= plan.bands <= (min(plan.cycle or 1, MOST_BANDS) if plan.mechanism.trusts_server else 1):
        raise FedsketchError(f"bands needs server noise, and is at most {MOST_BANDS} and the rounds of a cycle")
    if plan.noise not in (None, "server", "worker", "shared") or (plan.signed and plan.noise != "shared"):
        raise FedsketchError(f"there is no mechanism for noise {plan.noise} with these settings")
    if plan.signed and plan.cohorts.partial:
        raise FedsketchError("the signed secure sum takes every client in every round: use --secure-sum bonawitz")
    _require_sound_stages(plan)
    if plan.noise is None:
        return
    if plan.local_steps > 1 and not plan.mechanism.is_whole_on_client:
        raise FedsketchError("each local step needs its own noise: use --noise worker")
    if plan.clip_norm is None or not LEAST_CLIP_NORM <= plan.clip_norm <= 1 / LEAST_CLIP_NORM:
        raise FedsketchError(f"noise needs a clip norm from {LEAST_CLIP_NORM:g} to {1 / LEAST_CLIP_NORM:g}")
    if not accounting.LEAST_MULTIPLIER <= plan.noise_multiplier <= accounting.MOST_MULTIPLIER:
        raise FedsketchError(
            f"the noise multiplier must lie between {accounting.LEAST_MULTIPLIER:g} and "
            f"{accounting.MOST_MULTIPLIER:g}, not {plan.noise_multiplier:g}; for no noise use --no-privacy"
        )
    if not accounting.LEAST_DELTA <= plan.delta < 1:
        raise FedsketchError(f"delta must be at least {accounting.LEAST_DELTA:g} and below 1, not {plan.delta:g}")


def _require_sound_stages(plan: "Plan") -> None:
    if (plan.stages or plan.held_out) and not plan.protected.within_client:
        raise FedsketchError(
            f"statistics and held-out units need the example or the person as the unit, not the {plan.unit}"
        )
    if not 0 <= plan.held_out < 1 or len(plan.stages) > _MOST_STAGES:
        raise FedsketchError("the held-out share or the number of stages is out of range")
    if not 1 <= plan.sites_per_unit <= (MOST_SITES_PER_UNIT if plan.protected.has_ids else 1):
        raise FedsketchError(f"one {plan.unit} cannot lie on {plan.sites_per_unit} clients")
    for stage in plan.stages:
        if stage.when not in (BEFORE, AFTER, HELD_OUT):
            raise FedsketchError(f"there is no stage {stage.when!r} the training")
        if plan.noise and not accounting.LEAST_MULTIPLIER <= stage.noise_multiplier <= accounting.MOST_MULTIPLIER:
            raise FedsketchError(
                f"stage {stage.name!r} would need a noise multiplier of {stage.noise_multiplier:.3g}, outside "
                f"{accounting.LEAST_MULTIPLIER:g} to {accounting.MOST_MULTIPLIER:g}: choose a less extreme epsilon"
            )


def require_whole_noise_first(plan: "Plan", method: str) -> None:
    """For a method that computes on a client's sum before it is uploaded.

    Server noise and shared noise are calibrated to a sum of clipped sketches, and a sign, a memory or a local step
    would change what one unit can do to that sum. After worker noise, all that a client computes is post-processing.
    """
    if not plan.mechanism.is_whole_on_client:
        raise FedsketchError(
            f"{plan.noise} noise cannot be accounted for method {method}, whose workers would compute on their "
            "gradients before the whole noise: use --noise worker"
        )


def require_sound_messages(plan: "Plan", bits: int, sizes_change: bool, units: float | None) -> None:
    """Refuses a form of messages that would undo what the plan counts on."""
    if plan.bands > 1 and sizes_change:
        raise FedsketchError("correlated noise needs tables of one size: give a compression, or --bands 1")
    if plan.mechanism.trusts_server and bits != 32 and units is None:
        raise FedsketchError("rounding before the server's noise needs a declared number of examples: use --bits 32")
    if plan.cohorts.secret and bits != 32:
        raise FedsketchError("each member's rounding would show the size of a secret cohort: use --bits 32")


def require_protection(plan: "Plan") -> None:
    if plan.epsilon() == math.inf:
        raise FedsketchError(
            f"noise-multiplier {plan.noise_multiplier:g} gives an epsilon above {accounting.MOST_EPSILON:g}, which "
            "protects nobody: raise it, or use --no-privacy"
        )


def most_clip_scale(plan: "Plan") -> float:
    """The most by which a server may have gradients multiplied or divided before they are clipped."""
    return _MOST_CLIP_SCALE if plan.count_share else 1


def needs_strict_clipping(plan: "Plan", has_ledger: bool) -> bool:
    """Whether the guarantee must hold for weights that the server has chosen. A ledger's must, whatever the run."""
    return plan.noise is not None and (has_ledger or not plan.mechanism.trusts_server)
