"""A process's access to its clients' examples."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from fedsketch.clipping.batches import Batch, form_of, mapped, size_of, take, tensors_of, with_tensors
from fedsketch.errors import FedsketchError
from fedsketch.privacy.draws import secret_draws
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.randomness import Source
from fedsketch.privacy.redaction import redact_errors
from fedsketch.privacy.stages import is_held_out, row_ids
from fedsketch.privacy.units import Rows
from fedsketch.problem.datasets import refusing_mixed_types
from fedsketch.problem.task import Task

_LOG = logging.getLogger(__name__)
_MOST_SHARED = 1 << 24  # bytes that several clients' samples are expected to take in one batch


class ClientData:
    """Sampled clients are not kept, so that memory does not grow with the population."""

    def __init__(self, task: Task, plan: Plan, device: torch.device, strict: bool = False) -> None:
        self._task, self.plan, self.device = task, plan, device
        self._reading = refusing_mixed_types if strict and plan.protected.within_client else contextlib.nullcontext
        self._kept: dict[int, tuple[Rows, Rows]] = {}  # those to train on, and those that are held out
        self._sample_forms: dict[int, tuple[Hashable, float]] = {}  # and expected bytes, if a sample can share a batch
        self._epoch = 0

    @contextlib.contextmanager
    def in_private(self, who: str, *purpose: object) -> Iterator[None]:
        """For all code that meets examples: its errors stay in this process, and its random draws are secret."""
        with redact_errors(who), secret_draws(self.plan.source("draws", *purpose), self.device):
            yield

    def of(self, client: int, round: int = 0) -> Rows:
        """All of a client's examples that are not held out."""
        return self._both(client, round)[0]

    def held_out(self, client: int) -> Rows:
        return self._both(client, 0)[1]

    def for_training(self, client: int, round: int) -> Rows:
        return self.of(client, round)

    def sample(self, client: int, round: int, step: int) -> Rows:
        """A Poisson sample of the units to train on, from secret randomness."""
        return self.for_training(client, round).sample(self.plan.source("sample", client, step), self.plan.sample_rate)

    def can_share(self, clients: Sequence[int]) -> Iterator[list[int]]:
        """The clients, in runs of neighbours whose samples are of one form and small enough to lie in one batch."""
        run: list[int] = []
        form, load = None, 0.0
        for client in clients:
            own, size = self._sample_forms.get(client, (None, 0.0))
            if run and (own is None or own != form or load + size > _MOST_SHARED):
                yield run
                run, load = [], 0.0
            run.append(client)
            form, load = own, load + size
        if run:
            yield run

    def shared_sample(self, clients: Sequence[int], round: int, step: int) -> tuple[Batch, list[int]]:
        """Each client's `sample`, one after the other in a single batch, and their sizes."""
        plan, batches = self.plan, [self.for_training(client, round).batch for client in clients]
        drawn = [
            plan.source("sample", client, step).poisson_sample(size_of(batch), plan.sample_rate).to(self.device)
            for client, batch in zip(clients, batches, strict=True)
        ]
        sizes = list(map(len, drawn))
        shared = [x.new_empty(sum(sizes), *x.shape[1:]) for x in tensors_of(batches[0])]
        for number, target in enumerate(shared):
            for batch, rows, out in zip(batches, drawn, target.split(sizes), strict=True):
                torch.index_select(tensors_of(batch)[number], 0, rows, out=out)
        return with_tensors(batches[0], shared), sizes

    def _note_form(self, client: int, rows: Rows) -> None:
        """Only plain rows that are read once, and are each a unit, share a batch with another client's."""
        tensors = tensors_of(rows.batch)
        plain = all(x.layout == torch.strided and not x.requires_grad for x in tensors)
        if plain and rows.units is None and not self._task.redrawn_data:
            self._sample_forms[client] = form_of(rows.batch), self.plan.sample_rate * sum(x.nbytes for x in tensors)

    def forms(self, clients: Sequence[int]) -> list[Batch]:
        """Reads these clients, and gives an empty batch for each shape and type that their examples have."""
        with self.in_private("reading a client's data"):
            batches = (self.of(client).batch for client in clients)
            forms = list({form_of(batch): take(batch, []) for batch in batches if size_of(batch)}.values())
            self._warn_of_spread(clients)
        return forms

    def _warn_of_spread(self, clients: Sequence[int]) -> None:
        """In this process's log alone. It is no refusal, since sites may give one id to different people."""
        ids_of, most = self._task.person_ids, self.plan.sites_per_unit
        if ids_of and self.plan.protected.has_ids and len(clients) > most:
            sites = torch.cat([ids_of(client).unique() for client in clients]).unique(return_counts=True)[1]
            if (sites > most).any():
                _LOG.warning(
                    "%d id(s) appear at more than %d client(s). If an id means the same person everywhere, the "
                    "guarantee does not hold for them: give --sites-per-person %d",
                    int((sites > most).sum()),
                    most,
                    int(sites.max()),
                )

    def _both(self, client: int, round: int) -> tuple[Rows, Rows]:
        plan, redrawn = self.plan, self._task.redrawn_data
        epoch = int(round * plan.local_steps * plan.sample_rate) if redrawn else 0
        if epoch != self._epoch:
            self._kept, self._epoch = {}, epoch
        if client in self._kept:
            return self._kept[client]
        both = self._split(client, mapped(self._read(client), lambda x: x.to(self.device)))
        if not plan.cohorts.partial:
            self._kept[client] = both
            self._note_form(client, both[0])
        return both

    def _read(self, client: int) -> Batch:
        redrawn = self._task.redrawn_data
        with self._reading():
            return redrawn(client, self._epoch) if redrawn else self._task.client_data(client)

    def _split(self, client: int, batch: Batch) -> tuple[Rows, Rows]:
        plan, task, ids = self.plan, self._task, None
        if plan.protected.has_ids:
            assert task.person_ids
            ids = task.person_ids(client).to(self.device)
            if ids.dtype != torch.int64 or ids.shape != (size_of(batch),):
                raise FedsketchError(f"client {client} needs an int64 id for each of its {size_of(batch)} examples")
        rows = Rows.grouped(batch, ids)
        if not plan.held_out:
            return rows, Rows((torch.zeros(0),), None)
        held_out = self._held_out_rows(client, batch) if ids is None else is_held_out(ids, plan.held_out)
        return rows.chosen(~held_out.to(self.device)), rows.chosen(held_out.to(self.device))

    def _held_out_rows(self, client: int, batch: Batch) -> Tensor:
        """None of them if a second reading gives other ids: a row could then change its side after a restart.

        That breaks the hold-out's premise. A guard for each row would pass those that repeat by chance.
        """
        task, seeded = self._task, self._task.recipe.row_ids
        if task.has_fixed_rows:
            return is_held_out(row_ids(batch), self.plan.held_out)
        with secret_draws(Source()):  # which puts the generators back, however a reading seeds them
            ids = seeded(client) if seeded else row_ids(batch)
            repeats = ids == seeded(client) if seeded else torch.isin(ids, row_ids(self._read(client)))
        if not repeats.all():
            _LOG.warning(
                "client %d holds nothing out for the evaluation, as its examples differ from one reading to the next. "
                "Give each an id with person_ids, or augment in the model",
                client,
            )
        return is_held_out(ids, self.plan.held_out) & repeats.all()


class FeatureData(ClientData):
    """Trains on features, which are computed anew only when `version` has changed."""

    def __init__(
        self,
        task: Task,
        plan: Plan,
        device: torch.device,
        strict: bool,
        features: Callable[[Batch], Batch],
        version: Callable[[], Hashable],
    ) -> None:
        super().__init__(task, plan, device, strict)
        self._features, self._version = features, version
        self._computed: dict[int, tuple[Hashable, Rows]] = {}

    def for_training(self, client: int, round: int) -> Rows:
        version = self._version()
        if client not in self._computed or self._computed[client][0] != version:
            batch, units = self.of(client, round)
            with torch.no_grad():
                self._computed[client] = version, Rows(self._features(batch), units)
            self._note_form(client, self._computed[client][1])
        return self._computed[client][1]

    def can_share(self, clients: Sequence[int]) -> Iterator[list[int]]:
        """Features are computed under their client's own draws."""
        version = self._version()
        ready = all(client in self._computed and self._computed[client][0] == version for client in clients)
        return super().can_share(clients) if ready else ([client] for client in clients)

    def forms(self, clients: Sequence[int]) -> list[Batch]:
        with torch.no_grad():
            return list(map(self._features, super().forms(clients)))
