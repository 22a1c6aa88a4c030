"""An Atari game with a fast seeded reset, and the wrappers of the standard protocol."""

import re
from typing import Any, SupportsFloat, cast

import ale_py
import gymnasium as gym
import numpy as np
from ale_py.env import AtariEnv

FRAMES_PER_SECOND = 60
FRAME_SKIP = 4
MAX_NOOP_FRAMES = 30
SCREEN_SIZE = 84
MAX_EPISODE_STEPS = 27_000  # Half an hour.
# Sticky actions ignore a press for one whole step with probability 0.25 ** 4.
FIRE_STEPS = 2
# A Mersenne Twister's state, as ALE serialises it.
RNG_STATE = re.compile(rb"(?<!\d)(?:\d+ ){624}")


class AtariGame(AtariEnv):
    """`registered_frameskip` is the id's own frame skip, which applies only without preprocessing."""

    def __init__(
        self,
        game: str,
        registered_frameskip: int | tuple[int, int] = 1,
        preprocess: bool = True,
        fire_reset: bool = True,
        reload_rom: bool = False,
        **kwargs: Any,
    ) -> None:
        self.preprocess = preprocess and kwargs.get("obs_type") != "ram"
        self.fire_reset, self._reload_rom = fire_reset, reload_rom
        self._loaded_state: bytes | None = None
        self.skips_observations = False
        # The wrapper skips the frames, since it takes the brighter of the last two to undo flicker.
        frameskip = kwargs.setdefault("frameskip", 1 if self.preprocess else registered_frameskip)
        super().__init__(game, **kwargs)
        gym.utils.EzPickle.__init__(self, game, registered_frameskip, preprocess, fire_reset, reload_rom, **kwargs)
        frames_per_step = (
            FRAME_SKIP if self.preprocess else np.mean(range(*frameskip) if np.ndim(frameskip) else frameskip)
        )
        self.metadata = self.metadata | {"render_fps": FRAMES_PER_SECOND / float(frames_per_step)}

    def load_game(self) -> None:
        """ALE applies a new seed only by loading the ROM again. Restoring a reseeded state is ten times faster."""
        if self._reload_rom:
            super().load_game()
        elif self._loaded_state is None:
            self.ale.setInt("random_seed", 0)  # Every instance must start from the same state.
            super().load_game()
            self._loaded_state = self.ale.cloneState(include_rng=True).serialize()
        elif reseeded := _reseed_state(self._loaded_state, self.np_random):
            self.ale.restoreState(ale_py.ALEState(reseeded))
        else:
            super().load_game()

    def _get_obs(self) -> Any:
        return None if self.skips_observations else super()._get_obs()


class FramePreprocessing(gym.wrappers.AtariPreprocessing):
    """Gymnasium's preprocessing reads the screen itself, so the game need not render the four frames of a step."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        game = cast(AtariGame, self.unwrapped)
        game.skips_observations = True
        try:
            return super().step(action)
        finally:
            game.skips_observations = False


class FireToStart(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE at reset and after each lost life, since games such as Breakout wait for it."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        game = cast(AtariEnv, env.unwrapped)
        self._ale, self._fire_action = game.ale, game.get_action_meanings().index("FIRE")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        for _ in range(FIRE_STEPS):
            observation, _, _, _, step_info = self.env.step(self._fire_action)
            info |= step_info
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        lives = self._ale.lives()
        observation, reward, terminated, truncated, info = self.env.step(action)
        total_reward = float(reward)
        for _ in range(FIRE_STEPS if self._ale.lives() < lives else 0):
            if terminated or truncated:
                break
            observation, reward, terminated, truncated, info = self.env.step(self._fire_action)
            total_reward += float(reward)
        return observation, total_reward, terminated, truncated, info


def apply_protocol(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """Apply the standard wrappers. They go outside the user's time limit, which therefore counts frames."""
    game = cast(AtariGame, env.unwrapped)
    if not game.preprocess:
        return env
    env = FramePreprocessing(env, MAX_NOOP_FRAMES, FRAME_SKIP, SCREEN_SIZE)
    if game.fire_reset and not game.continuous and "FIRE" in game.get_action_meanings():
        env = FireToStart(env)
    return gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS)


def _reseed_state(state: bytes, rng: np.random.Generator) -> bytes | None:
    """Replace the last RNG in `state`, which samples the sticky actions. None for an unknown format."""
    matches = list(RNG_STATE.finditer(state))
    if not matches:
        return None
    # Each word keeps its number of digits, because the text's length is stored too.
    widths = [len(word) for word in matches[-1][0].split()]
    words = rng.integers([min(10**width, 2**32) for width in widths]).tolist()
    text = b"".join(b"%0*d " % pair for pair in zip(widths, words, strict=True))
    return state[: matches[-1].start()] + text + state[matches[-1].end() :]
