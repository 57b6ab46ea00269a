"""Reads a run's TensorBoard events."""

from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator, ScalarEvent


def scalars(run: Path) -> dict[str, list[ScalarEvent]]:
    """By tag. Each has a `step`, a `value` and a `wall_time`."""
    events = EventAccumulator(str(run), {"scalars": 0}).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}
