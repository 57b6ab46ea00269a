"""The server's side of one secure sum."""

import bisect

import numpy as np
import torch
from torch import Tensor

from fedsketch.errors import Abandoned, FedsketchError
from fedsketch.privacy.secure_sum import keys, messages, packing, sharing
from fedsketch.privacy.secure_sum.keys import KEY
from fedsketch.privacy.secure_sum.messages import PUBLIC_KEYS, SEALED, Phase, Tensors
from fedsketch.privacy.secure_sum.terms import SumTerms


class SecureSumServer:
    """In each phase: send `request` to the `awaited`, `receive` what comes back, and `advance`."""

    def __init__(self, terms: SumTerms) -> None:
        self._terms = terms
        self._phase = Phase.KEYS
        self._left = list(range(len(terms.members)))  # the places that answered every closed phase
        self._replies: list[dict[int, bytes]] = [{} for _ in range(Phase.OVER)]
        self._public_keys: set[bytes] = set()
        self._probe = keys.private_key(terms, sharing.new_seed(), 0)
        self._total = np.zeros(terms.cells, np.uint32)

    @property
    def phase(self) -> int:
        return int(self._phase)

    @property
    def awaited(self) -> set[int]:
        if self._phase == Phase.OVER:
            return set()
        return {self._terms.members[place] for place in self._left if place not in self._replies[self._phase]}

    @property
    def survivors(self) -> set[int]:
        """The clients still in the round; in the end, those whose values are in the total."""
        return {self._terms.members[place] for place in self._left}

    @property
    def largest_reply(self) -> int:
        """The payload bytes of a reply in this phase. No other size is accepted."""
        return {
            Phase.KEYS: PUBLIC_KEYS + KEY,
            Phase.SHARES: (len(self._left) - 1) * SEALED,
            Phase.MASKED: packing.packed_size(self._terms.cells, self._terms.bits),
            Phase.UNMASK: len(self._replies[Phase.SHARES]) * sharing.SEED,
            Phase.OVER: 0,
        }[self._phase]

    def request(self, client: int) -> Tensors:
        place = self._present(client)
        if self._phase == Phase.KEYS:
            return {}
        parts = [messages.to_bitmap(self._left, len(self._terms.members))]
        if self._phase == Phase.SHARES:
            parts += [self._replies[Phase.KEYS][owner][:PUBLIC_KEYS] for owner in self._left]
        elif self._phase == Phase.MASKED:
            rank = bisect.bisect_left(sorted(self._replies[Phase.KEYS]), place)
            for sender in self._left:
                if sender != place:
                    start = (rank - (sender < place)) * SEALED  # a sender seals nothing for itself
                    parts.append(self._replies[Phase.SHARES][sender][start : start + SEALED])
        return messages.write(self._phase, b"".join(parts))

    def receive(self, client: int, reply: Tensors) -> None:
        place = self._present(client)
        if place in self._replies[self._phase]:
            raise FedsketchError(f"client {client} has already answered this phase of the secure sum")
        payload = messages.read(self._phase, reply)
        messages.require_size(payload, self.largest_reply)
        if self._phase == Phase.KEYS:
            self._admit({payload[:KEY], payload[KEY:PUBLIC_KEYS]})
        elif self._phase == Phase.MASKED:
            self._total += packing.unpack(payload, self._terms.cells, self._terms.bits)
            payload = b""
        self._replies[self._phase][place] = payload

    def advance(self) -> Tensor | None:
        """Closes the phase, and drops the silent. After the last phase, the survivors' total modulo 2^bits."""
        self._require_open()
        closed, self._phase = self._phase, Phase.OVER
        answered = sorted(self._replies[closed])
        if len(answered) < self._terms.quorum:
            raise Abandoned(
                f"only {len(answered)} of {len(self._terms.members)} clients answered the secure sum's "
                f"'{closed.name.lower()}' phase, below the quorum of {self._terms.quorum}"
            )
        if closed == Phase.UNMASK:
            return self._unmasked(answered[: self._terms.quorum])
        self._phase, self._left = Phase(closed + 1), answered
        return None

    def _require_open(self) -> None:
        if self._phase == Phase.OVER:
            raise FedsketchError("this secure sum is over")

    def _present(self, client: int) -> int:
        self._require_open()
        place = self._terms.place(client)
        if place not in self._left:
            raise FedsketchError(f"client {client} has dropped out of this secure sum")
        return place

    def _admit(self, public_keys: set[bytes]) -> None:
        """Refuses the keys that would make every other member refuse the list."""
        if len(public_keys - self._public_keys) < 2:
            raise FedsketchError("received a public key that is already in use")
        for key in public_keys:
            keys.exchange(self._probe, key)
        self._public_keys |= public_keys

    def _unmasked(self, helpers: list[int]) -> Tensor:
        terms, total, advertised = self._terms, self._total, self._replies[Phase.KEYS]
        seeds = sharing.combine({place: self._replies[Phase.UNMASK][place] for place in helpers})
        for owner, seed in zip(sorted(self._replies[Phase.SHARES]), seeds, strict=True):
            if owner in self._replies[Phase.MASKED]:
                self._require_match(owner, keys.commitment(terms, seed, owner), advertised[owner][PUBLIC_KEYS:])
                total -= keys.own_mask(terms, seed, owner)
            else:  # add the masks that it would have added, which cancel the survivors'
                private = keys.private_key(terms, seed, owner)
                self._require_match(owner, keys.public_key(private), advertised[owner][KEY:PUBLIC_KEYS])
                for peer in self._left:
                    total += keys.pair_mask(terms, private, owner, advertised[peer][KEY:PUBLIC_KEYS], peer)
        return torch.from_numpy((total & (2**terms.bits - 1)).astype(np.int64))

    def _require_match(self, owner: int, found: bytes, promised: bytes) -> None:
        if found != promised:
            raise Abandoned(f"the shares of client {self._terms.members[owner]}'s seed do not match its commitment")
