"""Playing an agent's episodes in a window, or recording them as a video."""

import logging
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path

from zoo.agents.agent import Agent
from zoo.agents.evaluation import FIRST_SCORE_SEED, Evaluator
from zoo.agents.video import NoFrameError, open_recorder
from zoo.agents.window import DisplayWindow, WindowClosedError, has_display
from zoo.envs.config import Env, EnvConfig
from zoo.envs.episodes import Episode
from zoo.utils.errors import name_option

# A replay adds complete episodes until it reaches the minimum duration, and is truncated at the maximum.
MIN_REPLAY_SECONDS, MAX_REPLAY_SECONDS = 8, 20
MAX_REPLAY_EPISODES = 20

logger = logging.getLogger("zoo")


class _ReplayFullError(Exception):
    """The replay has reached `MAX_REPLAY_SECONDS`."""


def choose_window_mode(env_config: EnvConfig) -> str | None:
    """Return the render mode that opens a window. If there is none, log a warning and return None."""
    if not has_display():
        logger.warning("There is no display, so nothing is shown.")
    elif "human" not in env_config.get_render_modes():
        logger.warning("%s has no 'human' render mode, so nothing is shown.", env_config.name)
    else:
        return "human"
    return None


def play(agent: Agent, env_config: EnvConfig, seeds: range, stochastic: bool, video: Path | None) -> Generator[Episode]:
    """Yield each episode as it ends. If nothing can be shown or recorded, log a warning and play without rendering."""
    if video:
        try:
            with open_recorder(video, env_config) as recorder, closing(Evaluator(env_config, "rgb_array")) as evaluator:
                yield from evaluator.play(agent.policy, seeds, stochastic, recorder.capture)
            logger.info("Wrote %s (%.1f s).", video, recorder.seconds)
            return
        except NoFrameError as error:
            logger.warning("%s No video is written.", error)
    mode = None if video else _choose_playback_mode(env_config)
    window = DisplayWindow(f"{agent.config.algorithm.name} on {env_config.name}")
    with closing(window), closing(Evaluator(env_config, mode)) as evaluator, suppress(WindowClosedError):
        yield from evaluator.play(agent.policy, seeds, stochastic, window.show if mode else None)


def record_replay(agent: Agent, env_config: EnvConfig, video: Path) -> None:
    """Record a short video of the first episodes of the agent's final evaluation."""

    def capture_frame(env: Env) -> None:
        if recorder.seconds >= MAX_REPLAY_SECONDS:
            raise _ReplayFullError
        recorder.capture(env)

    seeds = range(FIRST_SCORE_SEED, FIRST_SCORE_SEED + MAX_REPLAY_EPISODES)
    evaluator = Evaluator(env_config, "rgb_array")
    with open_recorder(video, env_config) as recorder, closing(evaluator), suppress(_ReplayFullError):
        for _ in evaluator.play(agent.policy, seeds, on_step=capture_frame):
            if recorder.seconds >= MIN_REPLAY_SECONDS:
                break


def _choose_playback_mode(env_config: EnvConfig) -> str | None:
    modes = sorted({"human", "rgb_array"}.intersection(env_config.get_render_modes()))
    if not modes:
        logger.warning("%s has no 'human' or 'rgb_array' render mode, so nothing is shown.", env_config.name)
    elif not has_display():
        remedy = f" To record a video, add {name_option('video', '--video FILE.mp4')}" if "rgb_array" in modes else ""
        logger.warning("There is no display, so nothing is shown.%s", remedy)
    else:
        return modes[0]
    return None
