"""Running periodic evaluations in a worker process while training continues. Only the run's duration changes."""

import multiprocessing
import pickle
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from zoo.agents.evaluation import Evaluator
from zoo.envs.spaces import Array
from zoo.parallel.worker import Worker, WorkerError, serialize
from zoo.storage.agent_config import AgentConfig, Score
from zoo.storage.weights import find_non_finite, get_module_arrays
from zoo.training.evaluator import RunEvaluator
from zoo.training.runner import Runner
from zoo.utils.errors import ZooError
from zoo.utils.resources import count_usable_cores
from zoo.utils.signals import STOP_SIGNALS, block_signals

# The worker imports torch, which fewer seconds of remaining evaluation do not amortise.
MIN_REMAINING_SECONDS = 1.0
# A stop signal waits for the pending evaluation, so its length must be bounded.
MAX_EVALUATION_STEPS = 20_000


class _Snapshot(NamedTuple):
    """What `best/` holds if this evaluation is the best."""

    pickled_policy: bytes
    critic: dict[str, Array]
    config: AgentConfig


class _Scorer(NamedTuple):
    make_evaluator: Callable[[], Evaluator]
    episodes: int
    first_seed: int

    def score_policy(self, evaluator: Evaluator, pickled_policy: bytes) -> tuple[Score, int]:
        """Return the score, and the length of the longest episode."""
        return evaluator.score(pickle.loads(pickled_policy), self.episodes, self.first_seed), evaluator.longest_episode


def _serve_evaluations(scorer: _Scorer, pickled_policy: bytes, threads: int, connection: Connection) -> None:
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")  # The parent has shown those of the environment.
    evaluator = scorer.make_evaluator()
    while True:
        connection.send(scorer.score_policy(evaluator, pickled_policy))
        pickled_policy = connection.recv()


def can_overlap(runner: Runner) -> bool:
    """Whether cores are free, and another process can score the policy as this one does."""
    plan = runner.plan
    settings, env_config = plan.settings, plan.env_config
    time_limit = env_config.max_episode_steps or (env_config.spec and env_config.spec.max_episode_steps)
    # The worker needs the run's thread count, on which rounding depends. A child process is usually one of a pool.
    has_free_cores = 2 * (settings.threads or 1) + settings.env_workers <= count_usable_cores()
    is_only_process = not (plan.algorithm.runner or plan.ray_address or multiprocessing.parent_process())
    is_reproducible = env_config.capabilities.has_cheap_instances and env_config.capabilities.has_episode_seeds
    is_portable = is_reproducible and settings.encoder is None and plan.device.type == "cpu"
    is_short = time_limit and time_limit * settings.eval_episodes <= MAX_EVALUATION_STEPS
    is_cheap = is_short and not runner.policy.task.has_images
    # A goal needs each score at once, and so does a checkpoint at the same step.
    period = settings.checkpoint_every
    can_defer = settings.goal is None and not (period and (settings.eval_every or 0) % period == 0)
    return bool(has_free_cores and is_only_process and is_portable and is_cheap and can_defer)


class BackgroundEvaluator:
    """Has at most one evaluation pending. After any failure of the worker, evaluation returns to this process."""

    def __init__(self, evaluator: RunEvaluator, is_allowed: bool) -> None:
        self._evaluator, self._runner = evaluator, evaluator.runner
        self._can_start = is_allowed and can_overlap(self._runner)
        self._scorer = _Scorer(evaluator.make_evaluator, self._runner.plan.settings.eval_episodes, evaluator.first_seed)
        self._worker: Worker | None = None
        self._expected_score: Score | None = None  # Set until the worker has reproduced it.
        self._pending: _Snapshot | None = None

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    @property
    def is_running(self) -> bool:
        """Whether `collect_score` would wait."""
        return bool(self._pending and self._worker and not self._worker.connection.poll())

    def start_if_worthwhile(self, score: Score, seconds: float) -> None:
        """Take the `score` and duration of the evaluation that has just run in this process.

        The worker first repeats that evaluation. A different score reveals state that it lacks, such as a patched
        constant of the simulator.
        """
        settings = self._runner.plan.settings
        remaining_count = (settings.steps - self._runner.step) // (settings.eval_every or 1) - 1
        if not self._can_start or remaining_count * seconds < MIN_REMAINING_SECONDS:
            return
        self._can_start, self._expected_score = False, score
        # The worker ignores stop signals only once it has started.
        with suppress(ZooError, OSError), block_signals(STOP_SIGNALS):
            target = partial(_serve_evaluations, self._scorer, self._pickle_policy(), torch.get_num_threads())
            self._worker = Worker(target, "The evaluation worker")

    def submit(self) -> bool:
        """Start evaluating the current policy. Return False, without waiting, if this process has to."""
        if self._worker and self._expected_score and self._worker.connection.poll():
            if (result := self._receive_result()) and result[0] != self._expected_score:
                self.close()
            self._expected_score = None
        # Divergence must be reported at this step.
        if not self._worker or self._expected_score or find_non_finite(get_module_arrays(self._runner.policy)):
            return False
        critic = {name: array.copy() for name, array in self._runner.get_critic_arrays().items()}
        self._pending = _Snapshot(self._pickle_policy(), critic, self._evaluator.make_agent_config())
        self._worker.send(self._pending.pickled_policy)
        return True

    def collect_score(self) -> Score:
        """Wait for the pending evaluation, and keep its agent if it is the best."""
        snapshot, self._pending = self._pending, None
        assert snapshot is not None
        if not (result := self._receive_result()):
            # An error of the environment or the policy is then raised here, with its own type and traceback.
            with closing(self._scorer.make_evaluator()) as evaluator:
                result = self._scorer.score_policy(evaluator, snapshot.pickled_policy)
        score, longest_episode = result
        self._evaluator.observe_episode_length(longest_episode)
        if self._evaluator.is_best(score):
            config = snapshot.config.model_copy(update={"score": score})
            self._evaluator.save_best(config, pickle.loads(snapshot.pickled_policy), snapshot.critic)
        return score

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.process.kill()  # It holds nothing to release, and may still be importing torch.
            worker.close()

    def _receive_result(self) -> tuple[Score, int] | None:
        with suppress(ZooError, WorkerError):
            return self._worker.receive() if self._worker else None
        self.close()
        return None

    def _pickle_policy(self) -> bytes:
        """Unlike saved weights, a pickle keeps the precision and the unsaved buffers that evaluation acts with."""
        return serialize(self._runner.policy, "The policy")
