"""What all models share when they predict: the columns of the result."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsketch.errors import FedsketchError

Columns = dict[str, np.ndarray]


class Predictor(ABC):
    """`classes` is empty if the label is a number."""

    def __init__(self, model: nn.Module, classes: Sequence[str] | None) -> None:
        self.model, self.classes = model, list(classes or ())

    @abstractmethod
    def _outputs(self, data: Any, keep: Sequence[str], encoding: str | None) -> tuple[Columns, Tensor]:
        """The columns that identify the rows, and for each row its logits, or its number in the label's units."""

    def columns(self, data: Any, keep: Sequence[str] = (), encoding: str | None = None) -> Columns:
        """`predict` without pandas."""
        chances = [f"probability_{name}" for name in self.classes]
        if taken := sorted({"prediction", *chances} & set(keep)):
            raise FedsketchError(f"the column {taken[0]!r} cannot be kept, as the result has one of that name")
        with torch.no_grad():
            kept, outputs = self._outputs(Path(data).expanduser() if _is_path(data) else data, keep, encoding)
        if not self.classes:
            return kept | {"prediction": outputs.double().numpy()}
        likeliest = np.array(self.classes, object)[outputs.argmax(1).numpy()]
        likeliest[outputs.isnan().any(1).numpy()] = ""
        probabilities = outputs.double().softmax(1).numpy().T
        return kept | {"prediction": likeliest} | dict(zip(chances, probabilities, strict=True))

    def predict(self, data: Any, *, keep: str | Sequence[str] = (), encoding: str | None = None) -> Any:
        """A pandas DataFrame with a row for each row or picture of `data`, which is a DataFrame or a path.

        It has the columns to `keep`, `prediction`, and `probability_CLASS` for each class. A frame's index is kept.
        """
        try:
            import pandas
        except ModuleNotFoundError:
            raise FedsketchError("predict returns a data frame: pip install pandas, or use fedsketch predict") from None
        columns = self.columns(data, [keep] if isinstance(keep, str) else list(keep), encoding)
        return pandas.DataFrame(columns, index=None if _is_path(data) else data.index)


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)
