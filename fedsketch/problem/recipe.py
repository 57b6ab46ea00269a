"""What a built-in task adds to a `Task`: statistics around its training, default settings, and how it is scored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, LossFn
from fedsketch.problem.description import Description
from fedsketch.problem.probe import Probe
from fedsketch.problem.statistic import Statistic


class Features(NamedTuple):
    """Work that is the same in every round, so that a client does it once."""

    of: Callable[[nn.Module, Batch], Batch]  # each row's depend on that row and the model's buffers alone, bit for bit
    loss: LossFn  # the task's loss, on those


@dataclass(frozen=True, kw_only=True)
class Recipe:
    # The first statistic's result holds `units`, their noisy number, which nobody then has to declare.
    before: Sequence[Statistic] = ()
    after: Sequence[Statistic] = ()
    features: Features | None = None
    probe: Probe | None = None  # public inputs like the task's. With them the aimed sketch is the default method
    defaults: Mapping[str, Any] = field(default_factory=dict)  # settings, for those that the user leaves out
    name: str = ""  # of the built-in task or loader that made the task, whose tuned defaults it then gets
    own_model: Callable[[], nn.Module] | None = None  # that loader's `build_model`, which a user may replace
    active_inputs: int | None = None  # how many of a row's inputs are of about unit size, if the others are zero
    # For held-out units: the number of classes, 1 for regression, or the names of the scores to average.
    outputs: int | tuple[str, ...] | None = None  # None: the server tries the model on a made-up row
    one_output: int | None = None  # what a single output stands for: 2 classes as a logit, or 1 for regression
    label_scale: Callable[[nn.Module], tuple[float, float]] | None = None  # a numeric label's centre and spread
    in_label_units: Callable[[nn.Module, Batch], tuple[Any, Tensor]] | None = None  # predictions and labels, if scaled
    row_ids: Callable[[int], Tensor] | None = None  # a client's, if its rows differ from one reading to the next
    check_loss: Callable[[nn.Module, Batch], None] | None = None  # refuses an unfit loss, on public or made-up rows
    describe: Callable[[nn.Module], Description] | None = None  # what the report says of the model and its data
    export: Callable[[nn.Module, Path], None] | None = None  # writes the model into a folder, for Hugging Face
    reloads_frozen: bool = False  # `build_model` loads the frozen parameters by name, so a run does not store them
