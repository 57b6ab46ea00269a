"""The additive model: a curve for each column, written as a linear layer on features that the stages choose."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.errors import FedsketchError
from fedsketch.tasks.tables.additive import grid

MOST_SLOTS = 1024
UNIT = 4096  # the slots' values are whole multiples of 1 / UNIT
QUANTILES = 101
_VALUES_AT_ONCE = 1 << 18


def pieces(rows: int, width: int) -> Iterator[slice]:
    """Splits rows into runs that are small enough for the processor's cache."""
    step = max(_VALUES_AT_ONCE // width, 1)
    return (slice(start, start + step) for start in range(0, rows, step))


class Additive(nn.Module):
    """`categorical` says of each column whether it was declared so. With no `classes` the label is a number.

    All shapes depend on those two arguments alone, and the state dict is all that prediction needs.
    """

    # From the first histogram. It has a row for each column, then one for the rows of a unit and one for the label.
    units: Tensor
    deviation: Tensor
    class_shares: Tensor
    counts: Tensor
    splits: Tensor
    # From the second. A slot is a ramp from `low` to `high` in its column's numbers, or else indicates one `code`.
    column: Tensor
    code: Tensor
    low: Tensor
    high: Tensor
    mean: Tensor
    scale: Tensor
    radius: Tensor  # the usual norm of a row's slots
    kind_shares: Tensor  # for each column: numbers, texts, missing
    quantiles: Tensor
    mean_rows: Tensor  # of a unit
    most_rows: Tensor
    label_mean: Tensor
    label_scale: Tensor
    # From the second moment.
    basis: Tensor
    basis_scale: Tensor
    loss_scale: Tensor
    offset: Tensor

    categorical: Tensor

    def __init__(self, categorical: Sequence[bool], classes: int | None = None) -> None:
        super().__init__()
        if not len(categorical):
            raise FedsketchError("the additive model needs at least one column besides the label")
        if classes is not None and classes < 2:
            raise FedsketchError(f"a label has at least two classes, not {classes}")
        self.columns, self.classes = len(categorical), classes or 0
        self.slots = slots = min(MOST_SLOTS, 32 * (3 + self.columns // 5))
        outputs = self.classes if self.classes > 2 else 1
        self.linear = nn.Linear(slots, outputs, bias=False)
        nn.init.zeros_(self.linear.weight)
        first = torch.eye(1, slots)[0]  # the first slot is the constant 1
        buffers = {
            "categorical": torch.tensor(list(categorical), dtype=torch.bool),
            "class_shares": torch.ones(self.classes) / max(self.classes, 1),
            "counts": torch.zeros(self.columns + 2, grid.CELLS),
            "splits": torch.zeros(self.columns + 2, grid.CELLS, dtype=torch.int16),
            "column": torch.zeros(slots, dtype=torch.int64),
            "code": torch.full((slots,), grid.NEVER, dtype=torch.int32),
            "low": torch.zeros(slots),
            "high": torch.zeros(slots),
            "mean": -first,
            "scale": first,
            "kind_shares": torch.zeros(self.columns, 3),
            "quantiles": torch.zeros(self.columns, QUANTILES),
            "label_mean": torch.zeros(()),
            "basis": torch.eye(slots, dtype=torch.int16),
            "basis_scale": torch.full((slots,), 1 / UNIT),
            "offset": torch.zeros(outputs),
        }
        ones = ("units", "deviation", "radius", "mean_rows", "most_rows", "label_scale", "loss_scale")
        for name, value in (buffers | {name: torch.ones(()) for name in ones}).items():
            self.register_buffer(name, value)

    def store(self, result: dict[str, Tensor]) -> None:
        """Copies a stage's result into the buffers of the same names."""
        for name, value in result.items():
            self.get_buffer(name).copy_(value)

    def encode(self, numbers: Tensor, hashes: Tensor) -> Tensor:
        """The centred slots, in units of 1 / UNIT, as int16. Each value is computed from one cell of its own row."""
        column = self.column.clamp(0, self.columns - 1)
        codes = grid.codes_of(numbers, hashes, self.categorical)
        # Every slot adds up a ramp and an indicator. One of the two is zero.
        values = numbers.where(codes == grid.IS_NUMBER, torch.nan).index_select(1, column)
        is_ramp = self.high > self.low
        ramps = (values - self.low).div_((self.high - self.low).where(is_ramp, torch.nan)).clamp_(0, 1)
        ramps = ramps.sub_(self.mean).nan_to_num_(0.0)
        indicators = (codes.index_select(1, column) == self.code).to(ramps.dtype).sub_(self.mean.where(~is_ramp, 0))
        return ramps.add_(indicators).mul_(self.scale * UNIT).nan_to_num_(0.0).clamp_(-32767, 32767).to(torch.int16)

    def _whitened(self, numbers: Tensor, hashes: Tensor, basis: Tensor) -> Tensor:
        """Products of int16 values add up exactly in float64, so no order of summation can change a bit."""
        return (self.encode(numbers, hashes).double() @ basis).to(self.basis_scale.dtype).mul_(self.basis_scale)

    def features(self, numbers: Tensor, hashes: Tensor) -> Tensor:
        """The linear layer's input. A row's features depend on no other row, bit for bit, so they may be cached."""
        basis, features = self.basis.double(), self.basis_scale.new_empty(len(numbers), self.slots)
        for rows in pieces(len(numbers), self.slots):
            features[rows] = self._whitened(numbers[rows], hashes[rows], basis)
        return features

    def outputs(self, scores: Tensor) -> Tensor:
        """From the linear layer's result: a logit for each class, or the label in standard units."""
        scores = scores + self.offset
        if not self.classes:
            return scores[:, 0]
        return F.pad(scores, (1, 0)) if self.classes == 2 else scores

    def forward(self, numbers: Tensor, hashes: Tensor) -> Tensor:
        """Logits of shape [rows, classes], or values of shape [rows] in the label's own units."""
        basis = self.basis.double()
        runs = pieces(max(len(numbers), 1), self.slots)
        outputs = self.outputs(torch.cat([self.linear(self._whitened(numbers[r], hashes[r], basis)) for r in runs]))
        return outputs if self.classes else outputs * self.label_scale + self.label_mean


def loss(model: nn.Module, batch: Batch) -> Tensor:
    """For each row of `(numbers, hashes, target)`. It is scaled so that its gradients suit a clip norm of 1."""
    assert isinstance(model, Additive)
    numbers, hashes, target = batch
    return loss_on_features(model, (model._whitened(numbers, hashes, model.basis.double()), target))


def loss_on_features(model: nn.Module, batch: Batch) -> Tensor:
    """The same loss, for each row of `(model.features(numbers, hashes), target)`."""
    assert isinstance(model, Additive)
    features, target = batch
    outputs = model.outputs(model.linear(features))
    if model.classes:
        return F.cross_entropy(outputs, target, reduction="none") * model.loss_scale
    standard = (target - model.label_mean) / model.label_scale
    return F.huber_loss(outputs, standard, reduction="none", delta=10.0) * model.loss_scale
