"""Gymnasium's vector CartPole, with the episodes that its single CartPoles would give."""

from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode

from zoo.envs.spaces import Array
from zoo.envs.vector.sync import derive_episode_seed
from zoo.utils.state import State

STATE_ATTRIBUTES = ("state", "steps", "episode_counts")


class SeededCartPoles(CartPoleVectorEnv):
    """Resets within the ending step, and seeds each episode from `run_seed` as `SyncVectorEnv` does."""

    def __init__(self, run_seed: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.metadata = self.metadata | {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.run_seed, self.episode_counts = run_seed, np.zeros(self.num_envs, np.int64)
        self.state: Any = np.zeros((4, self.num_envs))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super(CartPoleVectorEnv, self).reset(seed=seed)
        self._start_episodes(np.arange(self.num_envs))
        return self.state.T.astype(np.float32), {}

    def step(self, action: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        final_observation, reward, terminated, truncated, info = super().step(action)
        if not len(rows := np.flatnonzero(self.prev_done)):
            return final_observation, reward, terminated, truncated, info
        self.episode_counts[rows] += 1
        self._start_episodes(rows)
        return self.state.T.astype(np.float32), reward, terminated, truncated, {"final_obs": final_observation}

    def save_state(self) -> State:
        return {name: getattr(self, name) for name in STATE_ATTRIBUTES}

    def load_state(self, state: State) -> None:
        for name in STATE_ATTRIBUTES:
            getattr(self, name)[...] = state[name]

    def _start_episodes(self, rows: Array) -> None:
        pairs = zip(rows.tolist(), self.episode_counts[rows].tolist(), strict=True)
        uniform = [np.random.default_rng(derive_episode_seed(self.run_seed, *pair)).random(4) for pair in pairs]
        self.state[:, rows] = self.low + (self.high - self.low) * np.transpose(uniform)
        self.steps[rows], self.prev_done[rows] = 0, False
