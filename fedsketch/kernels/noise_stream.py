"""ChaCha20's key stream on the CPU, from `cryptography`.

RFC 8439's block counter has 32 bits. Block number b has the counter b mod 2^32 and the nonce b div 2^32, so the
stream never repeats. A cipher is started for each span, and no span crosses a change of nonce.
"""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms

BLOCK = 8  # 64-bit words in a block
SPAN = 2**20  # words from one cipher
PIECE = 2**14  # words made at a time, so that they stay in the cache
_ZEROS = memoryview(bytes(8 * PIECE))


def cipher_at(key: bytes, first: int) -> CipherContext:
    """A cipher that is good from word `first`, the start of a block, to the end of its span."""
    return Cipher(algorithms.ChaCha20(key, (first // BLOCK).to_bytes(16, "little")), mode=None).encryptor()


def fill(words: np.ndarray, cipher: CipherContext) -> None:
    """Writes the cipher's next words, a piece of them at most."""
    cipher.update_into(_ZEROS[: words.nbytes], words.data.cast("B"))


def keystream(key: bytes, count: int) -> np.ndarray:
    """The first `count` 64-bit words of ChaCha20 under `key`, from a zero counter and nonce."""
    words = np.empty(count, "<u8")
    for first in range(0, count, PIECE):
        if first % SPAN == 0:
            cipher = cipher_at(key, first)
        fill(words[first : first + PIECE], cipher)
    return words
