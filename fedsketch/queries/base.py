"""What every query of training has in common."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fedsketch.clipping.batches import LossFn
from fedsketch.privacy.mechanisms.base import Bounded
from fedsketch.queries.data import ClientData
from fedsketch.sketch.layout import Folding

_LOG = logging.getLogger(__name__)
_RAMP = 1e-5  # of the bound


class Step(NamedTuple):
    """All that a query is told about one release. It is plain, public data, so no method's code meets an example."""

    round: int
    number: int  # over the whole run, since a round may have several steps
    folding: Folding
    hash_seed: int
    clip_scale: float = 1.0  # multiplies each gradient before it is clipped, which is how the clip norm adapts


class Query(ABC):
    """Computes each client's sum of clipped sketches, at the model's present weights.

    If the clip norm adapts, a sum's last cell is its count. The two have one bound and one noise, so they are one
    release. A *strict* query holds against a server that chooses the weights (docs/privacy.md): a unit's sketch depends
    on no other unit, not even in its rounding, and no unit can make the client fail.
    """

    def __init__(self, model: nn.Module, loss: LossFn, data: ClientData) -> None:
        self._model, self._loss, self.data, self._plan = model, loss, data, data.plan
        self._warned = False

    @abstractmethod
    def bounded_sums(self, clients: Sequence[int], step: Step) -> Iterator[Bounded]:
        """One for each client, in order."""

    @contextlib.contextmanager
    def _failure_is_logged(self, client: int) -> Iterator[None]:
        """In this process's log alone, like the warning below."""
        try:
            yield
        except Exception:
            if not self._warned:
                _LOG.exception("the model fails on client %d", client)

    def _warn_if_not_finite(self, norms: Tensor) -> None:
        if not self._warned and not norms.isfinite().all():
            self._warned, unit = True, self._plan.unit
            _LOG.warning("some %ss add nothing, as the model fails on them or their gradient is not finite", unit)

    def _counts(self, norms: Tensor) -> Tensor:
        """For each unit: up if it was left whole, and down if it was clipped.

        The step between the two is a steep ramp, since a norm's last bit may depend on the other units in its pass.
        """
        plan = self._plan
        assert plan.clip_norm is not None
        signs = ((1 - norms / plan.sketch_bound) / _RAMP).nan_to_num_(-1.0).clamp_(-1, 1)
        return signs.mul_(plan.protected.took_part(norms)) * plan.count_share * plan.clip_norm
