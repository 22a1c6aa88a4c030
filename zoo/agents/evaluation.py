"""Running complete episodes from given seeds, and scoring them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces, vector

from zoo.envs.config import Env, EnvConfig
from zoo.envs.episodes import Episode, compute_mean_info
from zoo.envs.observations import InvalidValueError
from zoo.envs.seed_check import SeedCheck
from zoo.envs.spaces import Layout, Leaf, Space
from zoo.envs.vector.batched import BatchedVectorEnv
from zoo.envs.vector.sync import SyncVectorEnv
from zoo.nn.policy import Policy
from zoo.storage.agent_config import Score
from zoo.utils.errors import ZooError, name_option
from zoo.utils.torch_state import borrowed_process

FIRST_SCORE_SEED = 10_000
SCORE_EPISODES = 100
# Without a time limit, an episode that does not end is scored on its first steps: at least this many.
MIN_TRUNCATION_STEPS = 10_000
# Until one episode has run this long, the environment may yet end its episodes itself.
MIN_PROBE_STEPS = 200_000
# Gymnasium's simulators are stepped in a batch. Any other may be expensive, or allow few instances.
CHEAP_ENV_COUNT = 50

StepHook = Callable[[Env], object]
EvaluationEnvs = SyncVectorEnv | BatchedVectorEnv


class EvaluationAbortedError(Exception):
    """`Evaluator.should_stop` returned true."""


class Evaluator:
    """Runs a policy in environments that it keeps between calls. It neither reads nor advances any outside RNG.

    `should_stop` is polled at each step. `longest_episode` is the length of the longest episode that has ended;
    training may raise it. `has_endless_episodes` is set once an episode has run for `MIN_PROBE_STEPS`.
    `vector_size` is the training run's `n_envs`, which bounds the `num_envs` of a batched environment.
    """

    def __init__(
        self,
        env_config: EnvConfig,
        render_mode: str | None = None,
        should_stop: Callable[[], bool] | None = None,
        vector_size: int = 1,
    ) -> None:
        self._vector_size = min(vector_size, SCORE_EPISODES)
        self.env_config, self.render_mode, self.should_stop = env_config, render_mode, should_stop
        self.longest_episode = 0
        self._capabilities = env_config.capabilities
        self._max_env_count = CHEAP_ENV_COUNT if self._capabilities.has_cheap_instances and render_mode is None else 1
        self._envs: EvaluationEnvs | None = None
        self.has_endless_episodes = False
        self._seed_check = SeedCheck()

    @property
    def is_repeatable(self) -> bool:
        """False once one seed has given two different episodes."""
        return self._seed_check.is_repeatable

    def open(self) -> None:
        """Build a custom environment now, so that an error in building it precedes training."""
        if not self._capabilities.has_cheap_instances:
            self._get_envs(1, FIRST_SCORE_SEED)

    def score(
        self, policy: Policy, episodes: int, first_seed: int, stochastic: bool = False, verify_seed: bool = False
    ) -> Score:
        """Score `policy` on `episodes` consecutive seeds, starting at `first_seed`.

        `verify_seed` adds one reset with a seed that was already played, unless some seed has been repeated.
        """
        played = list(self.play(policy, range(first_seed, first_seed + episodes), stochastic))
        if verify_seed and not self._capabilities.has_episode_seeds and not self._seed_check.has_compared:
            seed = self._seed_check.get_recorded_seed()
            with borrowed_process(seed, torch.get_num_threads(), policy.device):
                self._reset_envs(self._get_envs(1, seed), policy, [seed])
        return summarize_episodes(played, first_seed=first_seed, is_repeatable=self.is_repeatable)

    def play(
        self, policy: Policy, seeds: Sequence[int], stochastic: bool = False, on_step: StepHook | None = None
    ) -> Iterator[Episode]:
        """Yield one episode for each seed, in order.

        `on_step` needs a `render_mode`, and receives the environment after each reset and each step.
        """
        batch_size = self._max_env_count
        if seeds and not (self._capabilities.has_cheap_instances or self.render_mode):
            batch_size = len(envs.rows) if (envs := self._get_envs(1, seeds[0])).is_batched else batch_size
        for start in range(0, len(seeds), batch_size):
            batch_seeds = seeds[start : start + batch_size]
            if self.env_config.retains_episode_state and self.render_mode != "human":
                self.close()
            envs = self._get_envs(len(batch_seeds), batch_seeds[0])
            with borrowed_process(batch_seeds[0], torch.get_num_threads(), policy.device):
                self._reset_envs(envs, policy, batch_seeds)
                episodes = self._run_episodes(envs, policy, stochastic, on_step)
            yield from episodes

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs:
            envs.close()

    def _get_envs(self, env_count: int, seed: int) -> EvaluationEnvs:
        """Return at least `env_count` environments, building any that are missing.

        Building is seeded separately, so that a constructor's random draws do not shift the first episode.
        """
        if self._envs and (isinstance(self._envs, BatchedVectorEnv) or len(self._envs.slots) >= env_count):
            return self._envs
        with borrowed_process(seed, torch.get_num_threads()):
            if not self._envs:
                env = self.env_config.build(self.render_mode, self._vector_size)
                if isinstance(env, vector.VectorEnv):
                    self._envs = BatchedVectorEnv(self.env_config, env, seed)
                    return self._envs
                self._envs = SyncVectorEnv(self.env_config, [0], seed, render_mode=self.render_mode, first_env=env)
            assert isinstance(self._envs, SyncVectorEnv)
            self._envs.add_envs([0] * (env_count - len(self._envs.slots)))
        return self._envs

    def _reset_envs(self, envs: EvaluationEnvs, policy: Policy, seeds: Sequence[int]) -> None:
        check_spaces(policy, envs.observation_space, envs.action_space)
        envs.reset_with_seeds(seeds, policy.task.leaves)
        _check_observations(envs, "reset")
        if not self._capabilities.has_episode_seeds:
            self._seed_check.record_reset(seeds[0], envs.first_env, envs.rows.arrays)

    def _get_step_limits(self, stochastic: bool) -> tuple[float, float]:
        """For an episode that does not end, return the number of steps to score and the number to play."""
        if self._envs and self._envs.step_format.time_limit:
            return math.inf, math.inf
        scored_steps = max(MIN_TRUNCATION_STEPS, 2 * self.longest_episode)
        # With no hidden timer, a deterministic policy that lasts this long is in a cycle.
        is_endless = self.has_endless_episodes or (self._capabilities.has_episode_seeds and not stochastic)
        return scored_steps, scored_steps if is_endless else max(scored_steps, MIN_PROBE_STEPS)

    def _run_episodes(
        self, envs: EvaluationEnvs, policy: Policy, stochastic: bool, on_step: StepHook | None
    ) -> list[Episode]:
        """Step the freshly reset `envs` until each episode has ended or reached the step limit."""
        leaves, arrays = policy.task.leaves, envs.rows.arrays
        observation = {leaf.name: torch.from_numpy(array) for leaf, array in zip(leaves, arrays, strict=True)}
        if on_step:
            on_step(envs.first_env)
        scored_steps, played_steps = self._get_step_limits(stochastic)
        state, length, episodes = policy.make_initial_state(len(envs.rows)), 0, {}
        while envs.active_rows and length < played_steps:
            if self.should_stop and self.should_stop():
                raise EvaluationAbortedError
            with torch.no_grad():
                action_tensors, state = policy.forward(observation, state, stochastic)
            action_arrays = [tensor.numpy(force=True) for tensor in action_tensors]
            try:
                step = envs.step(action_arrays)
            except BaseException:
                if envs.is_batched and self.should_stop and self.should_stop():  # The signal ended its processes.
                    raise EvaluationAbortedError from None
                raise
            length += 1
            if not math.isfinite(sum(step.reward.tolist())) and not (is_finite := np.isfinite(step.reward)).all():
                row = int(is_finite.argmin())
                actual = f"a non-finite reward ({step.reward[row]})"
                raise envs.make_error(row, "step", InvalidValueError(actual, "reward must be a finite number."))
            # A video of all the played steps might not fit in memory. A window must keep handling events.
            if on_step and (length <= scored_steps or self.render_mode == "human"):
                on_step(envs.first_env)
            for episode in envs.pop_episodes():
                episodes[episode.env_index] = episode
                self.longest_episode = max(self.longest_episode, length)
            if length == scored_steps:
                # Replaced if the episode ends later. Otherwise it is scored like those that are not played further.
                episodes |= {row: replace(envs.describe_episode(row), was_cut=True) for row in envs.active_rows}
            _check_observations(envs, "step")
            self._seed_check.record_step(action_arrays, arrays, step.reward[0])
        self.has_endless_episodes |= bool(envs.active_rows) and length >= MIN_PROBE_STEPS
        return [replace(episodes[row], env_index=0) for row in sorted(episodes)]


def _check_observations(envs: EvaluationEnvs, method: str) -> None:
    if invalid := envs.rows.find_invalid_row():
        row, error = invalid
        raise envs.make_error(row, method, error)


def summarize_episodes(episodes: Sequence[Episode], **details: Any) -> Score:
    returns = np.array([episode.total_reward for episode in episodes])
    if not np.isfinite(returns).all():
        raise ZooError("The environment returned a non-finite reward during evaluation.")
    return Score(
        mean_return=returns.mean(),
        std_return=returns.std(),
        episodes=len(episodes),
        mean_length=sum(episode.length for episode in episodes) / len(episodes),
        cut_episodes=sum(episode.was_cut for episode in episodes),
        info=compute_mean_info(episodes),
        **details,
    )


def format_truncation_warning(score: Score) -> str:
    return (
        f"Truncated {score.cut_episodes} of {score.episodes} episodes, which did not end: the score counts only their "
        f"first steps. The environment has no time limit; {name_option('max_episode_steps')} sets one."
    )


def check_spaces(policy: Policy, observation_space: Space, action_space: Space) -> None:
    """Raise a `ZooError` unless the spaces match the policy's.

    The bounds of real-valued observations may differ, since nothing depends on them.
    """
    observations, actions = policy.task.observations, policy.task.actions
    if _get_signature(observations) != _get_signature(Layout(observation_space, "obs")):
        raise ZooError(f"The agent observes {observations.space}, but this environment gives {observation_space}.")
    layouts = actions, Layout(action_space, "action")
    expected, actual = (layout.nest_spaces([*map(_get_canonical_space, layout.leaves)]) for layout in layouts)
    if expected != actual:
        raise ZooError(f"The agent acts in {actions.space}, but this environment takes {action_space}.")


def _get_signature(layout: Layout) -> list[object]:
    return [(leaf.name, leaf.shape if leaf.kind == "real" else _get_canonical_space(leaf)) for leaf in layout.leaves]


def _get_canonical_space(leaf: Leaf) -> Space:
    """Gymnasium treats `MultiBinary(3)` and `MultiBinary([3])` as unequal, though they have the same values."""
    return spaces.MultiBinary(leaf.shape) if leaf.kind == "binary" else leaf.space
