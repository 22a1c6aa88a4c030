"""A partially observable task, which needs a recurrent policy."""

from typing import Any

from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv


class PendulumNoVelocity(PendulumEnv):
    """Pendulum-v1, observing only the cosine and the sine of the angle."""

    def __init__(self, render_mode: str | None = None, g: float = 10.0) -> None:
        super().__init__(render_mode, g)
        self.observation_space = spaces.Box(-1, 1, (2,))
        self.metadata = self.metadata | {"zoo_replay": True}  # A resumed run may replay its unfinished episode.

    def _get_obs(self) -> Any:
        return super()._get_obs()[:2]  # type: ignore[no-untyped-call]
