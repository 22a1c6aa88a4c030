"""Copies of an Atari game under the standard protocol, emulated and preprocessed in ale-py's C++ threads."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ale_py
import numpy as np
from ale_py import roms
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from zoo_atari.game import FIRE_STEPS, FRAME_SKIP, MAX_EPISODE_STEPS, MAX_NOOP_FRAMES, SCREEN_SIZE

Array = NDArray[Any]

# Seeding loads the ROM, which costs as much as 300 steps. Resuming replays every step since the last seed.
MIN_STEPS_PER_SEED = 20_000


class _Emulator:
    """One game in a thread of its own. Its state is a function of `seed` and `actions`.

    ale-py's `AtariVectorEnv` steps all its games together, so it can't press FIRE for one that has lost a life. Each
    game therefore has its own instance of the C++ interface.
    """

    def __init__(self, rom_path: Path, **options: Any) -> None:
        # Its stub asks for arrays, but it takes any sequence, and reads a tuple fastest.
        self.interface: Any = ale_py.ALEVectorInterface(rom_path, num_envs=1, **options)
        self.seed, self.actions = 0, bytearray()

    def reseed(self, seed: int) -> None:
        """Load the ROM and start an episode."""
        self.seed, self.actions = seed, bytearray()
        self.frame, self._info = self.interface.reset([0], [seed])
        self.terminated = self.truncated = False

    def send(self, action: int) -> None:
        """Start a step in the background. After an episode's end, any action starts the next episode instead."""
        self.actions.append(action)
        self.interface.send((action,), (1.0,))

    def receive(self) -> int:
        """Wait for the step, and return its reward."""
        self.frame, reward, terminated, truncated, self._info = self.interface.recv()
        self.terminated, self.truncated = terminated.item(), truncated.item()
        return int(reward.item())

    def replay(self, seed: int, actions: Sequence[int]) -> None:
        self.reseed(seed)
        for action in actions:
            self.send(action)
            self.receive()

    @property
    def lives(self) -> int:
        return int(self._info["lives"].item())

    @property
    def has_ended(self) -> bool:
        return self.terminated or self.truncated


class AtariVectorGame(VectorEnv[Array, Array, Array]):
    """`num_envs` copies of what `apply_protocol` makes of an `AtariGame`, with same-step autoreset.

    It takes only the arguments of `AtariGame` that it can apply. With any other, zoo builds single environments.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "zoo_applies_wrappers": True}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int,
        game: str,
        registered_frameskip: int | tuple[int, int] = 1,
        fire_reset: bool = True,
        repeat_action_probability: float = 0.25,
        full_action_space: bool = False,
        max_num_frames_per_episode: int | None = None,
    ) -> None:
        if (rom_path := roms.get_rom_path(game)) is None:
            raise ValueError(f"game must be one of ale-py's ROM names, such as 'ms_pacman', got {game!r}.")
        self.max_episode_steps = MAX_EPISODE_STEPS
        max_frames = MAX_EPISODE_STEPS * FRAME_SKIP
        options = {
            "frame_skip": FRAME_SKIP,
            "stack_num": 1,
            "img_height": SCREEN_SIZE,
            "img_width": SCREEN_SIZE,
            "noop_max": MAX_NOOP_FRAMES + 1,  # Exclusive.
            "use_fire_reset": False,
            "reward_clipping": False,
            "max_episode_steps": min(max_num_frames_per_episode or max_frames, max_frames),
            "repeat_action_probability": repeat_action_probability,
            "full_action_space": full_action_space,
            "autoreset_mode": AutoresetMode.NEXT_STEP.value,
        }
        self._emulators = [_Emulator(rom_path, **options) for _ in range(num_envs)]
        actions = list(self._emulators[0].interface.get_action_set())
        self._fire_action = actions.index(ale_py.Action.FIRE) if fire_reset and ale_py.Action.FIRE in actions else None

        self.num_envs = num_envs
        self._action_count = len(actions)
        self.single_observation_space = spaces.Box(0, 255, (SCREEN_SIZE, SCREEN_SIZE), np.uint8)
        self.single_action_space = spaces.Discrete(len(actions))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._replay([_draw_seed(self.np_random) for _ in self._emulators], [()] * self.num_envs)
        self._press_fire(self._emulators)
        return self._stack_frames(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        emulators, indices = self._emulators, actions.tolist()
        # An exception in the C++ thread would leave `receive` waiting forever.
        if len(indices) != self.num_envs or min(indices) < 0 or max(indices) >= self._action_count:
            raise ValueError(f"actions must be in {self.action_space}, got {indices}.")
        lives = [emulator.lives for emulator in emulators]
        rewards = _step_emulators(dict(zip(emulators, indices, strict=True)))
        waiting = [emulator for emulator, count in zip(emulators, lives, strict=True) if emulator.lives < count]
        for emulator, reward in self._press_fire(waiting):
            rewards[emulator] += reward
        terminated = np.array([emulator.terminated for emulator in emulators])
        truncated = np.array([emulator.truncated for emulator in emulators])
        info = {}
        if ended := [emulator for emulator in emulators if emulator.has_ended]:
            info = {"final_obs": self._stack_frames(), "_final_obs": terminated | truncated}
            self._start_episodes(ended)
        reward_array = np.array([rewards.get(emulator, 0) for emulator in emulators], np.float64)
        return self._stack_frames(), reward_array, terminated, truncated, info

    def save_state(self) -> dict[str, Array]:
        """Return each game's latest seed and the actions since. The C++ interface can't save an emulator's state."""
        state = {f"actions.{index}": np.array(each.actions, np.uint8) for index, each in enumerate(self._emulators)}
        return state | {"seeds": np.array([emulator.seed for emulator in self._emulators])}

    def load_state(self, state: Mapping[str, Array]) -> None:
        self._replay(state["seeds"].tolist(), [state[f"actions.{index}"].tolist() for index in range(self.num_envs)])

    def close_extras(self, **kwargs: Any) -> None:
        self._emulators = []  # Their destructors end the threads.

    def _replay(self, seeds: Sequence[int], actions: Sequence[Sequence[int]]) -> None:
        with ThreadPoolExecutor() as pool:  # ale-py releases the GIL while it waits.
            list(pool.map(_Emulator.replay, self._emulators, seeds, actions))

    def _start_episodes(self, emulators: Sequence[_Emulator]) -> None:
        for emulator in emulators:
            if len(emulator.actions) >= MIN_STEPS_PER_SEED:
                emulator.reseed(_draw_seed(np.random.default_rng(emulator.seed)))
        remaining = [emulator for emulator in emulators if emulator.has_ended]
        for emulator in remaining:
            emulator.send(0)
        for emulator in remaining:
            emulator.receive()
        self._press_fire(emulators)

    def _press_fire(self, emulators: Sequence[_Emulator]) -> list[tuple[_Emulator, int]]:
        """Return the reward of each press, with its emulator."""
        if self._fire_action is None or not emulators:
            return []
        actions = dict.fromkeys(emulators, self._fire_action)
        return [pair for _ in range(FIRE_STEPS) for pair in _step_emulators(actions).items()]

    def _stack_frames(self) -> Array:
        """Return a new array, `[num_envs, height, width]`."""
        return np.concatenate([emulator.frame for emulator in self._emulators])[:, 0]


def _step_emulators(actions: Mapping[_Emulator, int]) -> dict[_Emulator, int]:
    """Step the emulators whose episodes are open, in parallel, and return their rewards."""
    running = [emulator for emulator in actions if not emulator.has_ended]
    for emulator in running:
        emulator.send(actions[emulator])
    return {emulator: emulator.receive() for emulator in running}


def _draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(1, 2**31))
