"""Deriving seeds, and saving and restoring Python's and NumPy's global RNGs."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from zoo.utils.state import State


def derive_seed(seed: int, *names: str | int, bits: int = 63) -> int:
    """Derive an independent seed by hashing. Unlike with `seed + i`, runs with adjacent seeds share none.

    Args:
        seed: The run's seed.
        *names: Labels that identify the RNG, such as `"worker", 3`.
        bits: The size of the result, which lies in `[0, 2**bits)`. At most 64.
    """
    digest = hashlib.blake2b(repr((seed, *names)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> (64 - bits)


def derive_evaluation_seed(seed: int, *names: str | int) -> int:
    """Derive a seed far above the final score's, which can be incremented within a signed 32-bit integer."""
    return 2**30 + derive_seed(seed, *names, bits=29)


def seed_global_rngs(seed: int) -> None:
    """Seed the global RNGs, which an environment may use instead of its own `np_random`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def get_global_rng_state() -> State:
    version, words, cached_gaussian = random.getstate()
    numpy_state: Any = np.random.get_state()
    python = {"python": [version, cached_gaussian], "python_words": np.array(words, np.uint32)}
    return python | {"numpy": numpy_state[2:], "numpy_words": numpy_state[1]}


def set_global_rng_state(state: State) -> None:
    version, cached_gaussian = state["python"]
    random.setstate((version, tuple(state["python_words"].tolist()), cached_gaussian))
    position, has_gaussian, gaussian = state["numpy"]
    np.random.set_state(("MT19937", state["numpy_words"], position, has_gaussian, gaussian))


@contextmanager
def preserve_global_rngs(seed: int | None = None) -> Iterator[None]:
    """Restore Python's and NumPy's global RNGs after the block. `seed`, if given, seeds them for the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        if seed is not None:
            seed_global_rngs(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
