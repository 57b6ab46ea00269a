"""Secret seeds for the randomness in users' own code, such as dropout and augmentation.

Such draws follow an example's place in its batch. With a known seed, one more example would change the draws of all
that come after it, and so move the sum by far more than the bound.
"""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from fedsketch.clipping.generators import Generator
from fedsketch.privacy.randomness import Source, keystream

_WORDS, _FIRST = 624, 3  # the Mersenne Twister's state, and its place among the 64-bit words of torch's
_STREAM = _WORDS // 2 + 9  # in 64-bit words: that state, 7 for NumPy and Python, a GPU's seed and the CPU's
_BLANK = torch.Generator().manual_seed(0).get_state().numpy().view(np.uint64)

T = TypeVar("T")


def _gpus(device: torch.device | None) -> list[int]:
    return [device.index or 0] if device is not None and device.type == "cuda" else []


def _torch_state(stream: np.ndarray) -> torch.Tensor:
    """`manual_seed` keeps only 32 bits on the CPU, which are few enough to try. So the whole state is set."""
    state = _BLANK.copy()
    state[_FIRST : _FIRST + _WORDS] = stream.view(np.uint32)[:_WORDS]
    state[0] = int(stream[-1]) >> 1  # `torch.initial_seed()`, from which users seed generators of their own
    return torch.from_numpy(state.view(np.uint8))


def _seed_torch(stream: np.ndarray, gpus: Sequence[int]) -> None:
    torch.set_rng_state(_torch_state(stream))
    for gpu in gpus:
        torch.cuda.default_generators[gpu].manual_seed(int(stream[-2]))


def _words(key: bytes) -> np.ndarray:
    return np.frombuffer(key, np.uint32)


def _seed_numpy(key: bytes) -> None:
    np.random.seed(_words(key))


def seed_generator(generator: Generator, key: bytes) -> Callable[[], object]:
    """For one that a model keeps. Returns what puts it back."""
    undo: Callable[[], object]
    if isinstance(generator, random.Random):
        undo = partial(generator.setstate, generator.getstate())
        generator.seed(key)
    elif isinstance(generator, torch.Generator):
        undo = partial(generator.set_state, generator.get_state())
        if generator.device.type == "cpu":
            generator.set_state(_torch_state(keystream(key, _STREAM)))
        else:
            generator.manual_seed(int.from_bytes(key[:8], "little"))
    elif isinstance(generator, np.random.RandomState):
        undo = partial(generator.set_state, generator.get_state(legacy=False))
        generator.set_state(np.random.RandomState(type(generator._bit_generator)(_words(key))).get_state(legacy=False))
    else:
        bits = generator.bit_generator
        undo, bits.state = partial(setattr, bits, "state", bits.state), type(bits)(_words(key)).state
    return undo


@contextlib.contextmanager
def secret_draws(source: Source, device: torch.device | None = None, own: Sequence[Generator] = ()) -> Iterator[None]:
    """Seeds the global generators of torch, NumPy and Python, and a model's `own`, and puts them back afterwards."""
    stream, gpus = keystream(source.key(), _STREAM), _gpus(device)
    spare = stream[_WORDS // 2 : -2].tobytes()
    of_numpy, of_python = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(gpus):
        _seed_torch(stream, gpus)
        _seed_numpy(spare[: len(spare) // 2])
        random.seed(spare[len(spare) // 2 :])
        undos = [seed_generator(generator, source.key()) for generator in own]
        try:
            yield
        finally:
            for undo in undos:
                undo()
            np.random.set_state(of_numpy)
            random.setstate(of_python)


def each_with_secret_draws(load: Callable[[int], T], indices: Sequence[int], device: torch.device | None) -> list[T]:
    """`load` of each index, from generators in a secret state, even if loading the one before has seeded them.

    Seeding takes longer than loading a plain row, so a generator is seeded again only if it may need it. Torch's
    tell their seeds. NumPy's and Python's are untouched for as long as each next draw is the one that was foreseen.
    """
    source, gpus, loaded = Source(), _gpus(device), []
    with secret_draws(source, device):
        of_torch = [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)]
        seeds = [generator.initial_seed() for generator in of_torch]
        numpy_key, python_key = source.key(), source.key()
        _seed_numpy(numpy_key)
        foreseen, twin = np.random.random(len(indices)).tolist(), random.Random(python_key)
        _seed_numpy(numpy_key)
        random.seed(python_key)
        for index, next_of_numpy in zip(indices, foreseen, strict=True):
            loaded.append(load(index))
            if np.random.random() != next_of_numpy:
                _seed_numpy(source.key())
            if random.random() != twin.random():
                random.seed(source.key())
            if [generator.initial_seed() for generator in of_torch] != seeds:
                _seed_torch(keystream(source.key(), _STREAM), gpus)
                seeds = [generator.initial_seed() for generator in of_torch]
    return loaded
