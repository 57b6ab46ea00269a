"""A round's record: what `on_round` is given, and what the summary keeps of each round that was evaluated."""

from collections.abc import Callable
from typing import Any

from fedsketch.privacy.plan import Plan

Record = dict[str, Any]
OnRound = Callable[[Record], object]  # a true result ends the run


def record(plan: Plan, round: int, total_bytes: float, metrics: dict[str, float]) -> Record:
    """Flat, so that a list of them makes a table. A metric whose name is taken gets its TensorBoard tag."""
    fixed = {"round": round, "epsilon": plan.epsilon(round), "bytes": total_bytes}
    return fixed | {f"test/{name}" if name in fixed else name: value for name, value in metrics.items()}
