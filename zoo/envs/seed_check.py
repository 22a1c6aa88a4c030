"""Detecting an environment that ignores its seed, from episodes that are played anyway."""

import hashlib
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from zoo.envs.config import Env
from zoo.envs.spaces import Array

MAX_RECORDED_STEPS = 32
MAX_RECORDED_SEEDS = 32


class _Transition(NamedTuple):
    """Digests of an action and of its outcome. A reset has an empty action."""

    action: bytes
    outcome: bytes


class SeedCheck:
    """Compares the start of an episode with the previous one from the same seed, for as long as the actions agree."""

    def __init__(self) -> None:
        self.is_repeatable, self.has_compared = True, False
        self._transitions_by_seed: dict[int, list[_Transition]] = {}
        self._expected: list[_Transition] = []
        self._actual: list[_Transition] | None = None

    def get_recorded_seed(self) -> int:
        return next(iter(self._transitions_by_seed))

    def record_reset(self, seed: int, env: Env, observation: Sequence[Array]) -> None:
        self._expected, self._actual = self._transitions_by_seed.get(seed, []), None
        if self._expected or len(self._transitions_by_seed) < MAX_RECORDED_SEEDS:
            self._actual = self._transitions_by_seed[seed] = []
            self._compare(_Transition(b"", _compute_digest(observation, _get_rng_states(env))), self._actual)

    def record_step(self, action: Sequence[Array], observation: Sequence[Array], reward: float) -> None:
        if self._actual is not None and len(self._actual) <= MAX_RECORDED_STEPS:
            transition = _Transition(_compute_digest(action), _compute_digest(observation, reward))
            self._compare(transition, self._actual)

    def _compare(self, transition: _Transition, actual: list[_Transition]) -> None:
        index = len(actual)
        actual.append(transition)
        if index < len(self._expected) and self._expected[index].action == transition.action:
            self.has_compared = True
            self.is_repeatable &= self._expected[index].outcome == transition.outcome
        else:
            self._expected = []


def _compute_digest(arrays: Iterable[Array], details: object = None) -> bytes:
    digest = hashlib.blake2b(repr(details).encode(), digest_size=8)
    for array in arrays:
        digest.update(array.tobytes())
    return digest.digest()


def _get_rng_states(env: Env) -> list[object]:
    """Return the states of the environment's RNGs, which reveal one that `step` uses and `reset` does not seed."""
    states: list[object] = []
    for value in vars(env.unwrapped).values():
        if isinstance(value, np.random.Generator):
            states.append(value.bit_generator.state)
        elif isinstance(value, np.random.RandomState):
            states.append(value.get_state())
        elif type(value) is random.Random:
            states.append(value.getstate())
    return states
