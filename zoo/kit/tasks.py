"""The conformance suite's environments, one for each kind of action. Importing this registers them."""

import zlib
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from zoo.envs.spaces import Array
from zoo.envs.vector.episode_state import REPLAY_KEY

ENV_IDS = {kind: f"ZooCheck/{kind.capitalize()}-v0" for kind in ("discrete", "continuous", "hybrid")}
CHOICE_COUNT = 3
MAX_TARGET = 0.8
LOW, HIGH = np.array([0, -5], np.float32), np.array([1, 20], np.float32)


class CopyTargetEnv(gym.Env[Array, Any]):
    """The first of two observations holds the target action, and the second step rewards having copied it.

    The delay requires credit assignment over time. An optimal policy returns 1, and the best policy
    that ignores its observations returns 0. The last `info` holds a checksum of both actions.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": [], REPLAY_KEY: True}  # type: ignore[misc]

    def __init__(self, kind: str) -> None:
        subspaces: dict[str, Any] = {"continuous": spaces.Box(LOW, HIGH), "discrete": spaces.Discrete(CHOICE_COUNT)}
        self.kind = kind
        self.action_space = spaces.Dict(subspaces) if kind == "hybrid" else subspaces[kind]
        # Whether a reward is pending, that reward, the continuous target, and the target choice as one-hot.
        self.observation_space = spaces.Box(-np.inf, np.inf, (2 + len(LOW) + CHOICE_COUNT,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._target = self.np_random.uniform(-MAX_TARGET, MAX_TARGET, len(LOW))
        self._choice = self.np_random.integers(CHOICE_COUNT)
        self._pending_reward: float | None = None
        self._checksum = 0
        return np.array([0, 0, *self._target, *np.eye(CHOICE_COUNT)[self._choice]], np.float32), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        actions = action if self.kind == "hybrid" else {self.kind: action}
        for name in sorted(actions):
            self._checksum = zlib.crc32(np.asarray(actions[name]).tobytes(), self._checksum)
        observation = np.zeros(2 + len(LOW) + CHOICE_COUNT, np.float32)
        if self._pending_reward is not None:
            return observation, self._pending_reward, True, False, {"checksum": self._checksum}
        self._pending_reward = sum(self._compute_reward(*item) for item in actions.items()) / len(actions)
        observation[:2] = 1, self._pending_reward
        return observation, 0.0, False, False, {}

    def _compute_reward(self, name: str, action: Any) -> float:
        if name == "discrete":
            return 1.0 if action == self._choice else -1 / (CHOICE_COUNT - 1)
        error = 2 * (action - LOW) / (HIGH - LOW) - 1 - self._target
        return float(1 - np.square(error).mean() / (MAX_TARGET**2 / 3))


for _kind, _env_id in ENV_IDS.items():
    gym.register(_env_id, f"{__name__}:CopyTargetEnv", max_episode_steps=10, kwargs={"kind": _kind})
