"""A run on Ray. The driver assigns all work and holds all durable state, so any other process may die."""

import itertools
import logging
import math
import statistics
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from zoo.data.batches import Arrays
from zoo.distributed import roles
from zoo.distributed.evolution import Evolution, Generation
from zoo.distributed.learner_state import LearnerState
from zoo.distributed.population import LearnerHandle, RolloutWorkerHandle, assign_workers, get_rollout_workers
from zoo.distributed.services import Service, ServiceDiedError, close_services, wait_for_responses
from zoo.distributed.settings import WindowSettings
from zoo.envs.episodes import Episode
from zoo.parallel.context import WorkerContext
from zoo.parallel.ray_connection import connect_to_ray
from zoo.parallel.worker import Factory
from zoo.training.plan import Plan
from zoo.training.runner import Runner
from zoo.training.warm_start import get_critic_arrays
from zoo.utils.errors import DivergedError, ZooError, name_option
from zoo.utils.seeding import derive_evaluation_seed, derive_seed
from zoo.utils.state import State, nested, section
from zoo.utils.torch_state import borrowed_process

POLL_INTERVAL_SECONDS = 0.1

logger = logging.getLogger("zoo")


class ClusterRunner(Runner):
    """The runner for a `WindowLearner` on Ray, with rollout workers, learners, an evaluator and population search.

    A step counts once it has been sent to its learner, or dropped. `policy` is that of the best learner.

    Args:
        plan: The run, whose `ray_address` is the cluster to connect to.
        resources: The stack on which the connection and the Ray actors are closed.
    """

    def __init__(self, plan: Plan, resources: ExitStack) -> None:
        super().__init__(plan, resources)
        if plan.render_mode:
            raise ZooError(f"{name_option('render')} can't show environments on Ray. Watch the run with `zoo enjoy`.")
        self.settings = cast(WindowSettings, plan.settings)
        with closing(plan.changed(n_envs=1, env_workers=0).make_envs()) as probe:
            if probe.is_batched:
                raise ZooError(f"Ray steps single environments, and {plan.env_config.name} is a vector environment.")
            self.task = plan.make_task(probe.observation_space, probe.action_space)
            self.learner_state = LearnerState(plan.changed(device="cpu"), self.task)
            probe.reset()
            if not plan.start_from:  # Every rollout worker must centre float64 observations on the same origin.
                self.learner_state.policy.preprocessor.set_origins(probe.rows.arrays)
        self.policy = self.learner_state.policy
        self.ray = resources.enter_context(connect_to_ray(plan.ray_address or ""))
        context = WorkerContext(plan.env_config, [plan.settings.encoder], is_remote=True)
        self._create_service = partial(Service, self.ray, context=context)
        self.learners: list[LearnerHandle] = []
        self.workers = [RolloutWorkerHandle(index) for index in range(self.settings.actors)]
        for worker in self.workers:
            worker.service = self._create_service(f"Actor {worker.index}", partial(self._get_worker_factory, worker))
        get_evaluator_factory = partial(self._get_factory, roles.EvaluatorRole, ["evaluator"])
        self.evaluator = self._create_service("The evaluator", get_evaluator_factory)
        self.evolver = self._create_service("The evolver", self._get_evolver_factory)
        resources.callback(lambda: close_services(self.ray, self._get_services()))
        self.counts = {"dropped_steps": 0, "generations": 0, "retirements": 0}
        self._versions, self._policy_version = itertools.count(), -1
        self._on_response: dict[Service, Callable[[], None]] = {}
        self._episodes: list[Episode] = []

    def start(self, state: State | None) -> None:
        if state is None:
            self.evolution = Evolution(self.settings, ()).state_dict()
            # All learners start from the same weights, since averaging the weights of unrelated networks ruins them.
            for index in range(self.settings.learners):
                self._add_learner(index, self.learner_state.create_snapshot())
        elif "population" not in state:
            ray, start = name_option("ray"), name_option("start_from", "--from")
            raise ZooError(f"This run was trained without Ray. Resume it without {ray}, or start a new run {start} it.")
        else:
            self.step, self.evolution, self.counts = state["step"], state["evolution"], state["counts"]
            for index, steps, score, metrics in state["population"]:
                learner = self._add_learner(index, section(f"{index}.snapshot", state))
                learner.replay = section(f"{index}.replay", state)
                learner.steps, learner.score, learner.metrics = steps, score, metrics
        assign_workers(self.workers, self.learners, self.settings.actors_per_learner)
        self._update_policy()

    def advance(self) -> list[Episode]:
        for learner in self.learners:
            self._request_learning(learner)
        if self.is_finished:
            self._call_learners("get_update")
        else:
            for worker in self.workers:
                self._request_rollout(worker)
            self._request_evaluation()
            for service in wait_for_responses(self.ray, self._get_services(), POLL_INTERVAL_SECONDS):
                self._handle_response(service)
        self._update_policy()
        episodes, self._episodes = self._episodes, []
        return episodes

    def save(self) -> State:
        replays = self._call_learners("state_dict")
        self._update_policy()
        state: State = {"step": self.step, "evolution": self.evolution, "counts": self.counts}
        state["population"] = [(item.index, item.steps, item.score, item.metrics) for item in self.learners]
        for learner in self.learners:
            state |= nested(f"{learner.index}.snapshot", learner.snapshot)
            state |= nested(f"{learner.index}.replay", replays.get(learner) or learner.replay or {})
        return state

    def get_critic_arrays(self) -> Arrays:
        self.learner_state.load(self._get_best_learner().snapshot)
        return get_critic_arrays(self.learner_state.learner, self.learner_state.statistics)

    def metrics(self) -> dict[str, float]:
        scores = {f"learner{learner.index}_return": learner.score for learner in self.learners}
        finite = {name: score for name, score in scores.items() if score is not None and math.isfinite(score)}
        return {**self._get_best_learner().metrics, **finite, **self.counts}

    def _request_rollout(self, worker: RolloutWorkerHandle) -> None:
        learner, settings = worker.learner, self.settings
        if learner is None or worker.service.call is not None:
            return
        requested = sum(other.requested_steps for other in self.workers)
        queued = sum(chunk.steps for other in self.learners for chunk in other.queue)
        step_count = min(settings.chunk_steps, (settings.steps - self.step - requested - queued) // settings.n_envs)
        in_flight = sum(bool(other.requested_steps) for other in get_rollout_workers(learner, self.workers))
        is_full = len(learner.queue) + in_flight >= self._get_capacity(learner)
        if not step_count or (is_full and settings.when_full == "wait"):
            return
        is_current = worker.service.is_running and worker.version == learner.version
        weights = None if is_current else self.learner_state.select_acting_arrays(learner.snapshot)
        is_random = learner.steps < settings.warmup_steps
        call_learner = learner.service.get_concurrent_caller() if settings.remote_actions else None
        worker.version, worker.requested_steps = learner.version, step_count * settings.n_envs
        learner.steps += worker.requested_steps
        worker.service.request("collect", step_count, weights, self.step / settings.steps, is_random, call_learner)
        self._on_response[worker.service] = partial(self._receive_chunk, worker, learner)

    def _receive_chunk(self, worker: RolloutWorkerHandle, learner: LearnerHandle) -> None:
        learner.steps -= worker.requested_steps
        worker.requested_steps = 0
        chunk: roles.Chunk = worker.service.receive()
        learner.steps += chunk.steps
        offset = worker.index * self.settings.n_envs
        numbered = [replace(episode, env_index=offset + episode.env_index) for episode in chunk.episodes]
        learner.queue.append(chunk._replace(episodes=numbered))
        while learner in self.learners and len(learner.queue) > self._get_capacity(learner):
            self.counts["dropped_steps"] += self._dequeue_chunk(learner).steps

    def _request_learning(self, learner: LearnerHandle) -> None:
        service = learner.service
        if service.call is None and (learner.queue or learner.inherited_snapshot or not service.is_running):
            chunks = [self._dequeue_chunk(learner)._replace(episodes=[]) for _ in range(len(learner.queue))]
            service.request("learn", chunks, self.step / self.settings.steps, learner.inherited_snapshot)
            learner.inherited_snapshot = None
            self._on_response[service] = lambda: self._apply_update(learner, self._receive_from(learner))

    def _dequeue_chunk(self, learner: LearnerHandle) -> roles.Chunk:
        chunk = learner.queue.popleft()
        self.step += chunk.steps
        self._episodes += chunk.episodes
        return chunk

    def _get_capacity(self, learner: LearnerHandle) -> int:
        return self.settings.queue_chunks * len(get_rollout_workers(learner, self.workers))

    def _receive_from(self, learner: LearnerHandle) -> Any:
        """Receive the response. A learner that has diverged is stopped, and its rollout workers are reassigned."""
        try:
            return learner.service.receive()
        except DivergedError as error:
            if len(self.learners) == 1:
                raise
            logger.warning("%s has stopped, because %s.", learner.service.name, error)
            learner.service.kill()
            self.learners.remove(learner)
            assign_workers(self.workers, self.learners, self.settings.actors_per_learner)
            raise ServiceDiedError from error

    def _apply_update(self, learner: LearnerHandle, update: roles.LearnerUpdate) -> None:
        learner.metrics, learner.replay = update.metrics, None
        if update.snapshot and not learner.inherited_snapshot:
            learner.snapshot, learner.version = update.snapshot, next(self._versions)

    def _call_learners(self, method: str) -> dict[LearnerHandle, State]:
        """Wait for every learner's newest snapshot; with `state_dict`, for its replay too."""
        replays = {}
        for learner in list(self.learners):
            self._handle_response(learner.service)
            if not learner.service.is_running:
                continue  # Only its last snapshot remains.
            learner.service.request(method)
            with suppress(ServiceDiedError):
                update = self._receive_from(learner)
                if method == "state_dict":
                    update, replays[learner] = update
                self._apply_update(learner, update)
        return replays

    def _request_evaluation(self) -> None:
        """Request an evaluation of the least recently scored learner that has an unscored snapshot."""
        is_needed = self.settings.eval_every or self.settings.learners > 1
        waiting = [learner for learner in self.learners if learner.version > learner.scored_version]
        if is_needed and waiting and self.evaluator.call is None and self.evolver.call is None:
            learner = min(waiting, key=lambda learner: learner.scored_version)
            learner.scored_version = next(self._versions)
            # Within a generation, all learners are evaluated on the same seeds.
            base_seed = derive_evaluation_seed(self.settings.seed, "generation", self.counts["generations"])
            first_seed = base_seed + learner.scored_episodes
            seeds = range(first_seed, first_seed + self.settings.eval_episodes)
            self.evaluator.request("evaluate", self.learner_state.select_acting_arrays(learner.snapshot), seeds)
            self._on_response[self.evaluator] = partial(self._receive_returns, learner, learner.snapshot)

    def _receive_returns(self, learner: LearnerHandle, snapshot: Arrays) -> None:
        returns = self.evaluator.receive()
        learner.score = statistics.fmean(returns)
        learner.scored_episodes += len(returns)
        if self.settings.evolve and len(self.learners) > 1:
            active = [other.index for other in self.learners]
            self.evolver.request("add_returns", learner.index, returns, snapshot, active)
            self._on_response[self.evolver] = lambda: self._apply_generation(self.evolver.receive())

    def _apply_generation(self, generation: Generation | None) -> None:
        if generation is None:
            return
        self.evolution = generation.state
        self.counts["generations"] += 1
        for learner in self.learners:
            learner.snapshot = learner.inherited_snapshot = generation.children[learner.index]
            # Scoring inherited weights would end generations before anything had been learned in them.
            learner.version = learner.scored_version = next(self._versions)
            learner.scored_episodes = 0
            if learner.index == generation.retired:
                self.counts["retirements"] += 1
                logger.info("%s is seldom selected, so a new one replaces it.", learner.service.name)
                learner.service.kill()
                learner.replay = None

    def _handle_response(self, service: Service) -> None:
        if service.call is not None:
            with suppress(ServiceDiedError):
                self._on_response.pop(service)()

    def _get_best_learner(self) -> LearnerHandle:
        return max(self.learners, key=lambda learner: -math.inf if learner.score is None else learner.score)

    def _update_policy(self) -> None:
        if (best := self._get_best_learner()).version != self._policy_version:
            self.learner_state.load(self.learner_state.select_acting_arrays(best.snapshot))
            self._policy_version = best.version

    def _get_services(self) -> list[Service]:
        services = [worker.service for worker in self.workers] + [learner.service for learner in self.learners]
        return [*services, self.evaluator, self.evolver]

    def _add_learner(self, index: int, snapshot: Arrays) -> LearnerHandle:
        learner = LearnerHandle(index, snapshot, next(self._versions))
        gpus = 1 / self.settings.learners if self.plan.device.type == "cuda" else 0
        get_factory = partial(self._get_learner_factory, learner)
        learner.service = self._create_service(f"Learner {index}", get_factory, num_gpus=gpus)
        self.learners.append(learner)
        return learner

    def _get_factory(self, role: type, seed_labels: list[Any], *arguments: Any, **changes: Any) -> Factory:
        """Each start gets its own seed, or a restarted rollout worker would repeat its first episodes."""
        settings = {"seed": derive_seed(self.settings.seed, *seed_labels, self.step), "device": "cpu", "threads": 1}
        plan = replace(self.plan, start_from=None).changed(**settings | changes)
        return partial(_create_role, role, plan, (self.task, *arguments))

    def _get_worker_factory(self, worker: RolloutWorkerHandle) -> Factory:
        noise = min(worker.index * self.settings.actor_noise_step, self.settings.actor_noise_limit)
        is_episodic = self.settings.whole_episodes and self.settings.n_envs > 1
        role = roles.EpisodicRolloutWorkerRole if is_episodic else roles.RolloutWorkerRole
        return self._get_factory(role, ["actor", worker.index, worker.service.start_count], noise)

    def _get_learner_factory(self, learner: LearnerHandle) -> Factory:
        if sampled := self.evolution["drawn"][learner.index]:
            logger.info("%s has %s.", learner.service.name, ", ".join(f"{k}={v}" for k, v in sampled.items()))
        overrides = {"device": self.settings.device, "threads": self.plan.settings.threads, **sampled}
        seed_labels = ["learner", learner.index, learner.service.start_count]
        return self._get_factory(roles.LearnerRole, seed_labels, learner.snapshot, learner.replay, **overrides)

    def _get_evolver_factory(self) -> Factory:
        arguments = self.settings, self.learner_state.get_weight_names(), self.evolution
        return lambda resources: Evolution(*arguments)


def _create_role(role: type, plan: Plan, arguments: tuple[Any, ...], resources: ExitStack) -> Any:
    resources.enter_context(borrowed_process(plan.settings.seed, plan.settings.threads or 1, plan.device))
    instance = role(plan, *arguments)
    return resources.enter_context(closing(instance)) if hasattr(instance, "close") else instance
