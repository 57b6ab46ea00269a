"""Secret seeds for the randomness in users' own code, such as dropout and augmentation.

Such draws follow an example's place in its batch. With a known seed, one more example would change the draws of all
that come after it, and so move the sum by far more than the bound.
"""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from fedsketch.privacy.randomness import Source, keystream

_WORDS, _FIRST = 624, 3  # the Mersenne Twister's state, and its place among the 64-bit words of torch's


def _torch_state(words: np.ndarray) -> torch.Tensor:
    """`manual_seed` keeps only 32 bits on the CPU, which are few enough to try."""
    state = torch.Generator().manual_seed(0).get_state()
    state.numpy().view(np.uint64)[_FIRST : _FIRST + _WORDS] = words
    return state


@contextlib.contextmanager
def secret_draws(source: Source, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the global generators of torch, NumPy and Python, and puts them back afterwards."""
    words = keystream(source.key(), _WORDS // 2 + 8).view(np.uint32)
    gpus = [device.index or 0] if device is not None and device.type == "cuda" else []
    of_numpy, of_python = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(gpus):
        torch.set_rng_state(_torch_state(words[:_WORDS]))
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(int(words[-2:].view(np.uint64)[0]))
        np.random.seed(words[_WORDS : _WORDS + 7])
        random.seed(words[_WORDS + 7 : -2].tobytes())
        try:
            yield
        finally:
            np.random.set_state(of_numpy)
            random.setstate(of_python)
