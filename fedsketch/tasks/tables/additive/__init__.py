"""The additive model for tables, and the stages that set it up (docs/additive.md). Private."""

from fedsketch.problem.statistic import Statistic
from fedsketch.tasks.tables.additive.calibration import Calibration
from fedsketch.tasks.tables.additive.histograms import Refinement, Survey
from fedsketch.tasks.tables.additive.model import Additive, loss, loss_on_features
from fedsketch.tasks.tables.additive.moment import SecondMoment

# The training that the stages scale the model for. Every round takes all units.
ROUNDS, CLIP_NORM, LEARNING_RATE, MOMENTUM = 20, 1.0, 1.0, 0.5
SCHEDULE = "linear"  # steps that shrink average the noise of the last rounds


def stages() -> list[Statistic]:
    """Those that come before training, in order."""
    return [Survey(), Refinement(), SecondMoment()]


def final_stages() -> list[Statistic]:
    """Those that come after training, and before evaluation."""
    return [Calibration()]


__all__ = ["Additive", "final_stages", "loss", "loss_on_features", "stages"]
