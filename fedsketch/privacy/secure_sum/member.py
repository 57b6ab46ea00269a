"""One client's side of one secure sum."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.privacy.secure_sum import keys, messages, packing, sharing
from fedsketch.privacy.secure_sum.keys import KEY
from fedsketch.privacy.secure_sum.messages import Phase, Tensors
from fedsketch.privacy.secure_sum.sharing import SEED
from fedsketch.privacy.secure_sum.terms import SumTerms

Memory = dict[str, bytes]


class Member:
    """All that it remembers is in `state`, which starts empty, is secret, and must never be rolled back.

    Each answer replaces the state by what later phases need. A refused request leaves it as it was.
    """

    def __init__(self, terms: SumTerms, client: int, state: Tensors) -> None:
        self._terms, self._place, self._state = terms, terms.place(client), state
        self._owner = terms.digest + self._place.to_bytes(4, "little")

    def respond(self, request: Tensors, values: Callable[[], Tensor]) -> Tensors:
        memory = {name: messages.to_bytes(tensor) for name, tensor in self._state.items()}
        if memory and memory.get("owner") != self._owner:
            raise FedsketchError("this state belongs to another client or another secure sum")
        phase = Phase(memory["phase"][0]) if memory else Phase.KEYS
        if phase == Phase.OVER:
            raise FedsketchError("this secure sum is over: a client unmasks a round only once")
        if phase == Phase.KEYS:
            if request:
                raise FedsketchError("a secure sum starts with an empty request")
            reply, kept = self._advertise()
        else:
            left, body = self._read(phase, request, memory)
            if phase == Phase.SHARES:
                reply, kept = self._share(left, body, memory)
            elif phase == Phase.MASKED:
                reply, kept = self._mask(left, body, memory, values)
            else:
                reply, kept = self._unmask(left, body, memory), {}
        kept |= {"owner": self._owner, "phase": bytes([phase + 1])}
        self._state.clear()
        self._state.update({name: messages.to_tensor(data) for name, data in kept.items()})
        return messages.write(phase, reply)

    def _read(self, phase: Phase, request: Tensors, memory: Memory) -> tuple[list[int], bytes]:
        """The members that the server says are left, and the rest of its request."""
        payload, size = messages.read(phase, request), messages.bitmap_size(len(self._terms.members))
        messages.require_size(payload[:size], size)
        left = messages.to_places(payload[:size])
        if not set(left) <= set(messages.to_places(memory["left"])):
            raise FedsketchError("the server lists a client that is no member, or that has dropped out")
        if self._place not in left:
            raise FedsketchError("the server asks this client to go on, but lists it as dropped")
        if len(left) < self._terms.quorum:
            raise FedsketchError(f"only {len(left)} clients are left, below the quorum of {self._terms.quorum}")
        return left, payload[size:]

    def _bitmap(self, places: list[int]) -> bytes:
        return messages.to_bitmap(places, len(self._terms.members))

    def _peers(self, places: list[int]) -> list[int]:
        return [place for place in places if place != self._place]

    def _advertise(self) -> tuple[bytes, Memory]:
        terms, place = self._terms, self._place
        kept = {name: sharing.new_seed() for name in ("channel_seed", "pair_seed", "own_seed")}
        kept["public"] = b"".join(
            keys.public_key(keys.private_key(terms, kept[name], place)) for name in ("channel_seed", "pair_seed")
        )
        kept["left"] = self._bitmap(list(range(len(terms.members))))
        return kept["public"] + keys.commitment(terms, kept["own_seed"], place), kept

    def _share(self, left: list[int], body: bytes, memory: Memory) -> tuple[bytes, Memory]:
        terms, place = self._terms, self._place
        public = messages.records(body, left, messages.PUBLIC_KEYS)
        if public[place] != memory["public"]:
            raise FedsketchError("the server lists other keys for this client than it sent")
        if len({key for both in public.values() for key in (both[:KEY], both[KEY:])}) < 2 * len(left):
            raise FedsketchError("the server lists a public key twice")
        private = keys.private_key(terms, memory["channel_seed"], place)
        channels = {peer: keys.channel(terms, private, place, public[peer][:KEY], peer) for peer in self._peers(left)}
        shares = sharing.split(memory["pair_seed"] + memory["own_seed"], terms.quorum, len(terms.members))
        return b"".join(keys.seal(channel, place, shares[peer]) for peer, channel in channels.items()), {
            "left": self._bitmap(left),
            "pair_seed": memory["pair_seed"],
            "own_seed": memory["own_seed"],
            "shares": shares[place],
            "peers": b"".join(channel + public[peer][KEY:] for peer, channel in channels.items()),
        }

    def _mask(self, left: list[int], body: bytes, memory: Memory, values: Callable[[], Tensor]) -> tuple[bytes, Memory]:
        terms, place = self._terms, self._place
        known = messages.records(memory["peers"], self._peers(messages.to_places(memory["left"])), 2 * KEY)
        private = keys.private_key(terms, memory["pair_seed"], place)
        shares, masked = {place: memory["shares"]}, keys.own_mask(terms, memory["own_seed"], place).copy()
        for peer, sealed in messages.records(body, self._peers(left), messages.SEALED).items():
            shares[peer] = keys.unseal(known[peer][:KEY], peer, sealed)
            masked += keys.pair_mask(terms, private, place, known[peer][KEY:], peer)
        cells = values()  # last, so that a refused request spends no privacy
        if cells.dtype != torch.int64 or cells.shape != (terms.cells,):
            raise FedsketchError(f"this secure sum takes {terms.cells} int64s, not {cells.dtype} {tuple(cells.shape)}")
        masked += cells.cpu().numpy().astype(np.uint32)
        kept = {"left": self._bitmap(left), "shares": b"".join(shares[owner] for owner in left)}
        return packing.pack(masked, terms.bits), kept

    def _unmask(self, left: list[int], body: bytes, memory: Memory) -> bytes:
        """A share of the own mask's seed for each survivor, and of the pair masks' seed for each of the others."""
        messages.require_size(body, 0)
        shares, survivors = messages.records(memory["shares"], messages.to_places(memory["left"]), 2 * SEED), set(left)
        return b"".join(both[SEED:] if owner in survivors else both[:SEED] for owner, both in shares.items())
