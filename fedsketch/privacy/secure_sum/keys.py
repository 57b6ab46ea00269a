"""Keys, sealed shares and masks. Each is derived for one purpose, under one round's terms."""

import struct

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsketch.errors import FedsketchError
from fedsketch.privacy.secure_sum.terms import SumTerms

KEY = 32  # bytes in any key, and in a commitment
TAG = 16  # bytes that sealing adds


def _derive(terms: SumTerms, secret: bytes, purpose: bytes, *places: int) -> bytes:
    info = struct.pack(f"<B{len(places)}I", len(places), *places) + purpose
    return HKDF(SHA256(), KEY, salt=terms.digest, info=info).derive(secret)


def private_key(terms: SumTerms, seed: bytes, place: int) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive(terms, seed, b"private key", place))


def public_key(private: X25519PrivateKey) -> bytes:
    return private.public_key().public_bytes_raw()


def commitment(terms: SumTerms, seed: bytes, place: int) -> bytes:
    return _derive(terms, seed, b"commitment", place)


def exchange(private: X25519PrivateKey, public: bytes) -> bytes:
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise FedsketchError("received a public key of low order, which would keep nothing secret") from None


def channel(terms: SumTerms, private: X25519PrivateKey, place: int, public: bytes, peer: int) -> bytes:
    """A pair's key, which each of the two uses once, with its own place as the nonce."""
    return _derive(terms, exchange(private, public), b"channel", *sorted((place, peer)))


def seal(channel: bytes, sender: int, shares: bytes) -> bytes:
    return ChaCha20Poly1305(channel).encrypt(sender.to_bytes(12, "little"), shares, None)


def unseal(channel: bytes, sender: int, sealed: bytes) -> bytes:
    try:
        return ChaCha20Poly1305(channel).decrypt(sender.to_bytes(12, "little"), sealed, None)
    except InvalidTag:
        raise FedsketchError("received shares that are damaged, or meant for another client or round") from None


def _stream(terms: SumTerms, key: bytes) -> np.ndarray:
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()
    return np.frombuffer(stream.update(bytes(4 * terms.cells)), "<u4")


def own_mask(terms: SumTerms, seed: bytes, place: int) -> np.ndarray:
    """Uniform modulo 2^32, and so modulo 2^bits."""
    return _stream(terms, _derive(terms, seed, b"own mask", place))


def pair_mask(terms: SumTerms, private: X25519PrivateKey, place: int, public: bytes, peer: int) -> np.ndarray:
    """What `place` adds on account of `peer`, which adds the opposite."""
    mask = _stream(terms, _derive(terms, exchange(private, public), b"pair mask", *sorted((place, peer))))
    return mask if place < peer else -mask
