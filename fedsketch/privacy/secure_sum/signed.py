"""The masks of a secure sum in one exchange, among clients that know each other's signing keys.

On joining a run, a client signs a new X25519 key. A pair's mask comes from their two keys and a digest of all that the
server has told them about this sum. Nothing is ever unmasked, so masks cancel only if every honest member of the cohort
was told the same and answered. docs/secure-sum.md has the proof.
"""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsketch.errors import FedsketchError
from fedsketch.kernels.noise_stream import keystream
from fedsketch.privacy.secure_sum.keys import KEY, exchange, public_key

SIGNED_KEY = KEY + 64  # bytes of an X25519 key and its signature


def digest_of(*parts: bytes) -> bytes:
    """Each part is hashed with its length, so that no other list of parts has the same digest."""
    return hashlib.sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).digest()


@dataclass(frozen=True)
class Keyring:
    public: Sequence[bytes]  # every client's signing key, from the roster
    private: Mapping[int, Ed25519PrivateKey]  # those of this process's own clients

    @classmethod
    def simulated(cls, clients: int) -> "Keyring":
        """Keys that anyone can work out, for processes that keep no secrets from each other."""
        private = [Ed25519PrivateKey.from_private_bytes(digest_of(b"simulated", b"%d" % n)) for n in range(clients)]
        return cls([key.public_key().public_bytes_raw() for key in private], dict(enumerate(private)))

    def statement(self, run: bytes, client: int, key: bytes) -> bytes:
        """What a client signs: that in this run, among these clients, this is its key."""
        return digest_of(b"fedsketch secure sum key 1", b"".join(self.public), run, b"%d" % client, key)

    def require_signed(self, run: bytes, client: int, signed: bytes) -> None:
        known = 0 <= client < len(self.public) and len(signed) == SIGNED_KEY
        if not (known and _verifies(self.public[client], signed[KEY:], self.statement(run, client, signed[:KEY]))):
            raise FedsketchError(f"the key that is given for client {client} is not signed by it for this run")

    def require_usable(self, run: bytes, client: int, signed: bytes) -> None:
        """For a server, which so turns away the owner of a key that the other clients would refuse."""
        self.require_signed(run, client, signed)
        exchange(X25519PrivateKey.generate(), signed[:KEY])


@functools.lru_cache(maxsize=2048)
def _verifies(signer: bytes, signature: bytes, statement: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(signer).verify(signature, statement)
    except InvalidSignature:
        return False
    return True


class Session:
    """One client's key in one run. `run` is a digest of the run, and `secret` that of an earlier session to go on with.

    Its owner must never mask two vectors under one `call`. As a second guard, it refuses to within one process.
    """

    def __init__(self, keyring: Keyring, run: bytes, client: int, secret: bytes | None = None) -> None:
        self._keyring, self._run, self._client = keyring, run, client
        self._private = X25519PrivateKey.from_private_bytes(secret) if secret else X25519PrivateKey.generate()
        self.secret, key = self._private.private_bytes_raw(), public_key(self._private)
        self.signed_key = key + keyring.private[client].sign(keyring.statement(run, client, key))
        self._views: set[bytes] = set()
        self._shared = functools.lru_cache(maxsize=2048)(functools.partial(exchange, self._private))

    def require_cohort(self, keys: Mapping[int, bytes]) -> None:
        """`keys` are the members' signed keys, as the server lists them."""
        if keys.get(self._client) != self.signed_key:
            raise FedsketchError("the server lists another key for this client than the one that it has signed")
        for client, signed in keys.items():
            self._keyring.require_signed(self._run, client, signed)
            self._shared(signed[:KEY])  # which refuses a key of low order

    def mask(self, keys: Mapping[int, bytes], call: bytes, cells: int) -> np.ndarray:
        """What it adds to its cells, modulo 2^32. `call` is a digest of all else that defines this sum."""
        self.require_cohort(keys)
        members = b"".join(client.to_bytes(4, "little") + keys[client] for client in sorted(keys))
        view, mask = digest_of(self._run, members, call, b"%d" % cells), np.zeros(cells, np.uint32)
        if view in self._views:
            raise FedsketchError("a client uses no mask twice")
        self._views.add(view)
        for peer in keys.keys() - {self._client}:
            pair = b"pair mask %d %d" % (min(peer, self._client), max(peer, self._client))
            key = HKDF(SHA256(), KEY, salt=view, info=pair).derive(self._shared(keys[peer][:KEY]))
            (np.add if self._client < peer else np.subtract)(
                mask, keystream(key, (cells + 1) // 2).view("<u4")[:cells], mask
            )
        return mask
