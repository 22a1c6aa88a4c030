"""Evaluating a run's policy, and saving the best and the final agent."""

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zoo.agents.evaluation import FIRST_SCORE_SEED, Evaluator, format_truncation_warning
from zoo.envs.space_json import space_to_json
from zoo.envs.spaces import Array
from zoo.nn.policy import Policy
from zoo.storage.agent_config import CONFIG, CRITIC, CURVE, AgentConfig, Score
from zoo.storage.agent_directory import get_library_versions, load_policy, save_agent
from zoo.storage.best_agent import restore_best_agent
from zoo.storage.card import write_card
from zoo.storage.run_directory import RunDirectory, RunRecord
from zoo.storage.weights import read_arrays
from zoo.training.runner import Runner
from zoo.utils.errors import ZooError
from zoo.utils.files import write_atomically
from zoo.utils.seeding import derive_evaluation_seed
from zoo.utils.state import State

EVALUATOR_FIELDS = ("longest_episode", "has_endless_episodes")
CONFIRMATION_BATCH_SIZE = 20
# Fewer episodes too often miss a failure that happens in one of ten.
MIN_ACCEPTING_EPISODES = 40
# In standard errors of the mean return.
DECISIVE_ERROR_COUNT = 3

logger = logging.getLogger("zoo")


class FinalAgent(NamedTuple):
    policy: Policy
    critic: dict[str, Array]
    step: int


class RunEvaluator:
    """Periodic evaluations use seeds of the run's own, so that selecting the best can't bias the final score."""

    def __init__(
        self, runner: Runner, directory: RunDirectory, record: RunRecord, should_stop: Callable[[], bool]
    ) -> None:
        self.runner, self.directory, self.record = runner, directory, record
        self._settings = runner.plan.settings
        self.make_evaluator = partial(Evaluator, runner.plan.env_config, vector_size=self._settings.n_envs)
        self._evaluator = self.make_evaluator(should_stop=should_stop)
        if self._settings.eval_every:
            self._evaluator.open()
        self.first_seed = derive_evaluation_seed(self._settings.seed, "evaluation")
        self._has_warned_of_truncation = False
        self._best: Score | None = None

    def close(self) -> None:
        self._evaluator.close()

    def state_dict(self) -> State:
        """Return the episode lengths seen so far, which decide where it truncates."""
        return {name: getattr(self._evaluator, name) for name in EVALUATOR_FIELDS}

    def load_state_dict(self, state: State) -> None:
        for name in state.keys() & EVALUATOR_FIELDS:
            setattr(self._evaluator, name, state[name])

    def observe_episode_length(self, length: int) -> None:
        """Evaluation must not truncate episodes of a length that the run has seen end."""
        self._evaluator.longest_episode = max(self._evaluator.longest_episode, length)

    def restore_best(self) -> None:
        """Return to the best agent as of the runner's step, once the runner has been restored from a checkpoint."""
        restore_best_agent(self.directory, self.runner.step)
        with suppress(ZooError):  # There is none yet.
            self._best = AgentConfig.from_directory(self.directory.best).score

    def make_agent_config(self, score: Score | None = None) -> AgentConfig:
        task = self.runner.policy.task
        return AgentConfig(
            algorithm=self.record.algorithm,
            environment=self.record.environment,
            observation_space=space_to_json(task.observations.space),
            action_space=space_to_json(task.actions.space),
            settings=self.runner.plan.settings.model_dump(mode="json") | {"engine": self.runner.engine_name},
            seed=self._settings.seed,
            steps_trained=self.runner.step,
            started_from_agent=self.record.started_from_agent,
            inherited_steps=self.record.inherited_steps,
            was_extended=self.record.was_extended,
            score=score,
            versions=get_library_versions(),
        )

    def evaluate(self) -> Score:
        score = self._compute_score(self.runner.policy, self._settings.eval_episodes, self.first_seed)
        if self.is_best(score):
            self.save_best(self.make_agent_config(score), self.runner.policy, self.runner.get_critic_arrays())
        return score

    def is_best(self, score: Score) -> bool:
        return self._best is None or score.mean_return > self._best.mean_return

    def save_best(self, config: AgentConfig, policy: Policy, critic: dict[str, Array]) -> None:
        save_agent(self.directory.best, config, policy, critic)
        self._best = config.score

    def confirm_goal(self, goal: float) -> bool:
        """Return whether up to `final_episodes` further episodes reach `goal`, which a few may do by chance.

        It stops once their mean is significantly different. Equal returns give no estimate of the error.
        """
        first_seed, returns = self.first_seed + self._settings.eval_episodes, list[float]()
        all_seeds = range(first_seed, first_seed + (self._settings.final_episodes or 1))
        for seeds in batched(all_seeds, CONFIRMATION_BATCH_SIZE, strict=False):
            returns += [episode.total_reward for episode in self._evaluator.play(self.runner.policy, seeds)]
            margin, threshold = np.mean(returns) - goal, DECISIVE_ERROR_COUNT * np.std(returns) / len(returns) ** 0.5
            can_stop = np.ptp(returns) > 0 and (margin < 0 or len(returns) >= MIN_ACCEPTING_EPISODES)
            if can_stop and abs(margin) > threshold:
                break
        return bool(np.mean(returns) >= goal)

    def get_current_agent(self) -> FinalAgent:
        return FinalAgent(self.runner.policy, self.runner.get_critic_arrays(), self.runner.step)

    def load_best_agent(self) -> FinalAgent:
        best, config = self.directory.best, AgentConfig.from_directory(self.directory.best)
        critic = read_arrays(best / CRITIC) if (best / CRITIC).exists() else {}
        return FinalAgent(load_policy(best, config), critic, config.steps_trained)

    def compute_final_score(self, agent: FinalAgent) -> Score:
        return self._compute_score(agent.policy, self._settings.final_episodes or 1, FIRST_SCORE_SEED, verify_seed=True)

    def save_final(self, agent: FinalAgent, score: Score | None) -> None:
        self._copy_curve(self.directory.agent)
        config = self.make_agent_config(score).model_copy(update={"steps_trained": agent.step})
        save_agent(self.directory.agent, config, agent.policy, agent.critic)
        if self._best:
            self._copy_curve(self.directory.best)
            config = AgentConfig.from_directory(self.directory.best)
            if not self._evaluator.is_repeatable:  # It may have been saved before any seed was repeated.
                config = config.model_copy(update={"score": self._best.model_copy(update={"is_repeatable": False})})
                config.write(self.directory.best / CONFIG)
            write_card(self.directory.best, config)

    def _copy_curve(self, agent: Path) -> None:
        agent.mkdir(exist_ok=True)
        with write_atomically(agent / CURVE) as temporary:
            shutil.copyfile(self.directory.curve, temporary)

    def _compute_score(self, policy: Policy, episodes: int, first_seed: int, verify_seed: bool = False) -> Score:
        score = self._evaluator.score(policy, episodes, first_seed, verify_seed=verify_seed)
        if score.cut_episodes and not self._has_warned_of_truncation:
            logger.warning(format_truncation_warning(score))
            self._has_warned_of_truncation = True
        return score
