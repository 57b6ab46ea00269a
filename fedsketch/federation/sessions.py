"""The keys of the signed secure sum, as they travel in hellos and calls."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.methods.base import Tensors
from fedsketch.privacy.secure_sum.signed import SIGNED_KEY, Keyring, Session, digest_of


def digest_of_run(text: str, run: str, files: Mapping[str, bytes]) -> bytes:
    """Names a run: its settings and plan, its id, and its public files."""
    return digest_of(
        text.encode(), run.encode(), *(part for name in sorted(files) for part in (name.encode(), files[name]))
    )


def as_tensors(keys: Mapping[int, bytes]) -> Tensors:
    if not keys:
        return {}
    clients = sorted(keys)
    return {
        "members": torch.tensor(clients, dtype=torch.int32),
        "keys": wire.pack_bytes(b"".join(map(keys.__getitem__, clients))),
    }


def keys_in(tensors: Mapping[str, Tensor]) -> dict[int, bytes]:
    """The signed key of each client that a message lists. They are not yet checked."""
    members, keys = tensors.get("members"), tensors.get("keys")
    if members is None or keys is None:
        return {}
    if (members.dtype, members.dim(), keys.dtype, keys.shape) != (
        torch.int32,
        1,
        torch.uint8,
        (SIGNED_KEY * members.numel(),),
    ):
        raise FedsketchError("received a list of keys that is damaged")
    data = wire.unpack_bytes(keys)
    return {client: data[SIGNED_KEY * n : SIGNED_KEY * (n + 1)] for n, client in enumerate(members.tolist())}


class Sessions:
    """Those of one process's clients. `secrets` are from `export`; without them the keys are new."""

    def __init__(self, keyring: Keyring, run: bytes, held: range, secrets: Tensors | None = None) -> None:
        stored = {int(client): wire.unpack_bytes(x) for client, x in (secrets or {}).items()}
        self._own = {client: Session(keyring, run, client, stored.get(client)) for client in held}

    def announced(self) -> Tensors:
        return as_tensors({client: session.signed_key for client, session in self._own.items()})

    def cohort_in(self, ask: wire.Message) -> list[int]:
        """The members that a call lists. If one of them is here, all their keys are checked."""
        keys = keys_in(ask.tensors)
        for client in keys.keys() & self._own.keys():
            self._own[client].require_cohort(keys)
        return sorted(keys)

    def masks_for(self, ask: wire.Message) -> Callable[[int, int], np.ndarray]:
        """Gives a client's mask of so many cells. It depends on the whole call, with its types and shapes."""
        tensors = (
            part
            for name, x in sorted(ask.tensors.items())
            for part in (name.encode(), f"{x.dtype} {tuple(x.shape)}".encode(), wire.unpack_bytes(x))
        )
        keys, call = keys_in(ask.tensors), digest_of(b"%d %d" % (ask.round, ask.tag), *tensors)
        return lambda client, cells: self._own[client].mask(keys, call, cells)

    def export(self) -> Tensors:
        return {str(client): wire.pack_bytes(session.secret) for client, session in self._own.items()}
