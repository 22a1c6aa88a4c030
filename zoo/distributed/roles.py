"""The rollout worker, the learner and the evaluator. They are plain objects with no dependency on Ray."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.agents.evaluation import Evaluator
from zoo.data.batches import Arrays
from zoo.data.buffer import Buffer
from zoo.distributed.learner_state import LearnerState
from zoo.distributed.segments import Segment, extract_segment, store_segment
from zoo.envs.episodes import Episode
from zoo.learner.base import Choice
from zoo.nn.encoders import Observation
from zoo.nn.policy import Policy
from zoo.nn.task import Task
from zoo.storage.weights import find_non_finite, require_finite
from zoo.training.collector import Collector
from zoo.training.engine import Engine
from zoo.training.loop import SAMPLER_KEY
from zoo.training.plan import Plan
from zoo.training.scheduler import UpdateScheduler
from zoo.utils.errors import DivergedError
from zoo.utils.seeding import derive_seed
from zoo.utils.state import State, nested, section

Caller = Callable[..., Any] | None
"""Calls a method of the learner, for `remote_actions`."""


class Chunk(NamedTuple):
    """What a rollout worker collected in one call: a segment for each of its environments."""

    segments: list[Segment]
    steps: int
    episodes: list[Episode]


class LearnerUpdate(NamedTuple):
    metrics: dict[str, float]
    snapshot: Arrays | None


class RolloutWorkerRole:
    def __init__(self, plan: Plan, task: Task, noise: float) -> None:
        self.learner_state, self.envs = LearnerState(plan, task), plan.make_envs()
        self.envs.logs_mask_hint = False  # The driver's own environment has logged it.
        learner = self.learner_state.learner
        self.settings = settings = learner.settings
        learner.actor_noise.fill_(noise)
        self._noise, self._is_between_episodes = noise, True
        self._pending_weights: Arrays = {}
        self._call_learner: Caller = None
        capacity = settings.chunk_steps + settings.overlap
        self.buffer = Buffer(task.leaves, settings.n_envs, capacity, settings.frame_stack)
        self.collector = Collector(self.envs, self.learner_state.policy, self.buffer, learner, explore=self._explore)

    def collect(
        self, steps: int, weights: Arrays | None, progress: float = 0, is_random: bool = False, caller: Caller = None
    ) -> Chunk:
        """Step every environment up to `steps` times. `weights` are ignored if any value is not finite."""
        if weights and not find_non_finite(weights):
            self._pending_weights = weights
        if self._is_between_episodes or not self.settings.whole_episodes:
            self.learner_state.load(self._pending_weights)
            self._pending_weights = {}
        if not self.buffer.time:
            self.collector.start()  # After the first weights, which hold the origin of float64 observations.
        self.learner_state.learner.scalars.advance(progress)
        self._call_learner, start, episodes = caller, self.buffer.time, []
        for _ in range(steps):
            self.collector.step(is_random)
            episodes += self.collector.pop_episodes()
            if episodes and self.settings.whole_episodes:
                break
        self._is_between_episodes = bool(episodes)
        buffer, overlap = self.buffer, self.settings.overlap
        segments = [extract_segment(buffer, env_index, start, overlap) for env_index in range(buffer.n_envs)]
        return Chunk(segments, (buffer.time - start) * buffer.n_envs, episodes)

    def close(self) -> None:
        self.envs.close()

    def _explore(self, obs: Observation, memory: Tensor) -> Choice:
        # A learner that has died returns None, and the worker then uses its own copy of the weights.
        response = self._call_learner and self._call_learner("act", _to_arrays(obs), memory.numpy(), self._noise)
        if not response:
            return self.learner_state.learner.explore(obs, memory)
        action, memory, extras = response
        return Choice(torch.tensor(action), torch.tensor(memory), _to_tensors(extras))


class EpisodicRolloutWorkerRole:
    """For `whole_episodes` with several environments. Each has its own weights, as episodes end at different steps."""

    def __init__(self, plan: Plan, task: Task, noise: float) -> None:
        seeds = [derive_seed(plan.settings.seed, "environment", index) for index in range(plan.settings.n_envs)]
        self.workers = [RolloutWorkerRole(plan.changed(n_envs=1, seed=seed), task, noise) for seed in seeds]

    def collect(self, *arguments: Any) -> Chunk:
        """Takes the arguments of `RolloutWorkerRole.collect`."""
        chunks = [worker.collect(*arguments) for worker in self.workers]
        episodes = [replace(episode, env_index=i) for i, chunk in enumerate(chunks) for episode in chunk.episodes]
        return Chunk([chunk.segments[0] for chunk in chunks], sum(chunk.steps for chunk in chunks), episodes)

    def close(self) -> None:
        for worker in self.workers:
            worker.close()


class LearnerRole:
    def __init__(self, plan: Plan, task: Task, snapshot: Arrays, replay: State | None = None) -> None:
        self.learner_state = learner_state = LearnerState(plan, task)
        learner_state.load(snapshot)
        self.settings = settings = learner_state.learner.settings
        compiled = settings.engine == "compiled"
        self.engine = Engine(learner_state.learner, compiled, policy=learner_state.policy)
        # A one-environment buffer stores every worker's segments, and needs capacity for their overlaps.
        buffer_plan = plan.changed(n_envs=1, steps=settings.steps * (1 + settings.overlap))
        self.sampler = buffer_plan.make_sampler(learner_state.statistics)
        self.scheduler = UpdateScheduler(self.sampler, self.engine)
        self._step_count, self._updates_due = 0, 0.0
        self._published_updates = learner_state.learner.update_counter.updates
        if replay:
            self.sampler.load_state_dict(section(SAMPLER_KEY, replay))
            self.sampler.buffer.load_state_dict(section("buffer", replay))
            learner_state.statistics.seen_time[...], self._step_count, self._updates_due = replay["counters"]
        # `act` runs on its own thread, so it uses a copy that is never partially updated.
        self._acting_copy = LearnerState(plan.changed(device="cpu"), task) if settings.remote_actions else None
        self._update_acting_copy(snapshot)

    def learn(self, chunks: Sequence[Chunk], progress: float = 0.0, inherited: Arrays | None = None) -> LearnerUpdate:
        """Store the chunks and perform the updates that are due for their steps."""
        settings, sampler, learner = self.settings, self.sampler, self.learner_state.learner
        if inherited:
            self.learner_state.inherit(inherited)
            self._published_updates = learner.update_counter.updates
        learner.scalars.advance(progress)
        for chunk in chunks:
            for segment in chunk.segments:
                store_segment(sampler.buffer, segment)
            self._step_count += chunk.steps
            steps_after_warmup = min(chunk.steps, max(0, self._step_count - settings.warmup_steps))
            self._updates_due += steps_after_warmup * settings.updates_per_step
        if not settings.replay:
            self.scheduler.learn_from_new_data()
        elif self._updates_due >= 1:
            self.learner_state.statistics.update_from_buffer(sampler.buffer)
            count, self._updates_due = divmod(self._updates_due, 1)
            for _ in range(int(count)):
                self.scheduler.learn_from_draw()
        return self.get_update(is_due=learner.update_counter.updates - self._published_updates >= settings.sync_every)

    def get_update(self, is_due: bool = True) -> LearnerUpdate:
        updates, snapshot = self.learner_state.learner.update_counter.updates, None
        if is_due:
            self._published_updates, snapshot = updates, require_finite(self.learner_state.create_snapshot())
            self._update_acting_copy(snapshot)
        return LearnerUpdate({"updates": updates, **self.engine.metrics}, snapshot)

    def state_dict(self) -> tuple[LearnerUpdate, State]:
        replay = nested(SAMPLER_KEY, self.sampler.state_dict()) | nested("buffer", self.sampler.buffer.state_dict())
        replay["counters"] = [int(self.learner_state.statistics.seen_time), self._step_count, self._updates_due]
        return self.get_update(), replay

    @torch.no_grad()
    def act(self, obs: Arrays, memory: Any, noise: float) -> tuple[Any, Any, Arrays]:
        assert self._acting_copy is not None
        self._acting_copy.learner.actor_noise.fill_(noise)
        action, memory, extras = self._acting_copy.learner.explore(_to_tensors(obs), torch.tensor(memory))
        return action.numpy(), memory.numpy(), _to_arrays(extras or {})

    def _update_acting_copy(self, snapshot: Arrays) -> None:
        if self._acting_copy:
            self._acting_copy.load(self._acting_copy.select_acting_arrays(snapshot))


class EvaluatorRole:
    def __init__(self, plan: Plan, task: Task) -> None:
        self.learner_state, self.evaluator = LearnerState(plan, task), Evaluator(plan.env_config)
        self.policy = _FiniteCheckedPolicy(self.learner_state.policy)

    def evaluate(self, weights: Arrays, seeds: Sequence[int]) -> list[float]:
        """Play one episode for each seed, and return the returns. Non-finite weights, state or actions give -inf."""
        failed = [-math.inf] * len(seeds)
        if find_non_finite(weights):
            return failed
        self.learner_state.load(weights)
        try:
            return [episode.total_reward for episode in self.evaluator.play(self.policy, seeds)]
        except DivergedError:
            return failed

    def close(self) -> None:
        self.evaluator.close()


class _FiniteCheckedPolicy(Policy):
    def __init__(self, policy: Policy) -> None:
        vars(self).update(vars(policy))

    def forward(self, raw: Observation, state: State, sample: bool = False) -> tuple[list[Tensor], State]:
        actions, state = super().forward(raw, state, sample)
        if not all(tensor.isfinite().all() for tensor in (*actions, *state.values())):
            raise DivergedError("the policy's memory or action is not finite")
        return actions, state


def _to_arrays(tensors: dict[str, Tensor]) -> Arrays:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _to_tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}
