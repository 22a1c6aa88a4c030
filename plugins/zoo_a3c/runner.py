"""A3C's main process. It performs no updates: it assigns steps to the workers, and reads the networks they train."""

from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from zoo.plugin import Episode, Plan, PlanParcel, Runner, State, Worker, ZooError, nested, section
from zoo_a3c import A3cSettings
from zoo_a3c.shared import LocalWeights, get_persistent_buffers
from zoo_a3c.worker import A3cWorker, WorkerResult

# Long enough that messages cost little, and short enough that a run stops promptly.
REQUEST_SECONDS = 0.05


class A3c(Runner):
    """Steps are counted when they are assigned, so that the workers together never exceed `steps`."""

    def __init__(self, plan: Plan, resources: ExitStack) -> None:
        settings = plan.settings
        assert isinstance(settings, A3cSettings)
        if plan.device.type != "cpu":
            raise ZooError(f"a3c shares its networks in the CPU's memory. With device={plan.device}, use a2c.")
        super().__init__(plan, resources)

        self.workers: list[Worker] = []
        for index in range(settings.workers or 1):
            worker = Worker.serve(partial(A3cWorker, PlanParcel(plan), index), f"A3C worker {index}")
            resources.callback(worker.close)
            worker.request("get_spaces")
            self.workers.append(worker)
        spaces = [worker.receive() for worker in self.workers]
        self.learner, self.policy = plan.make_learner(plan.make_task(*spaces[0]))

        self._busy: set[Worker] = set()
        self._episodes: list[Episode] = []
        self._last_result = WorkerResult([], {"updates": 0}, 0.0, settings.engine)

    def start(self, state: State | None) -> None:
        self.step, shared = state["step"] if state else 0, None
        for index, worker in enumerate(self.workers):
            shared = worker.call("start", section(f"worker{index}", state or {}) or None, shared)
        assert shared is not None
        self._shared, self._weights = shared, LocalWeights(self.learner, shared.weights)
        self._read_networks()
        if state:
            self._last_result = self._last_result._replace(metrics=dict(state["metrics"]))

    def advance(self) -> list[Episode]:
        previous_step, eval_every = self.step, self.plan.settings.eval_every
        for worker in self.workers:
            if worker not in self._busy and (steps := self._get_request_steps()):
                worker.request("train", self.step, steps)
                self._busy.add(worker)
                self.step += steps
        ready = wait([worker.connection for worker in self._busy], 2 * REQUEST_SECONDS)
        # An evaluation must use the weights after all counted steps.
        waits_for_all = self.is_finished or bool(eval_every and self.step // eval_every > previous_step // eval_every)
        self._receive_results([worker for worker in self._busy if waits_for_all or worker.connection in ready])
        episodes, self._episodes = self._episodes, []
        return episodes

    def save(self) -> State:
        self._receive_results(list(self._busy))
        state = {"step": self.step, "metrics": list(self._last_result.metrics.items())}
        for index, worker in enumerate(self.workers):
            state |= nested(f"worker{index}", worker.call("state_dict"))
        return state

    def get_critic_arrays(self) -> dict[str, Any]:
        self._receive_results(list(self._busy))
        arrays: dict[str, Any] = self.workers[0].call("get_critic_arrays")
        return arrays

    def metrics(self) -> dict[str, float]:
        return self._last_result.metrics

    @property
    def engine_name(self) -> str:
        return self._last_result.engine

    def _get_request_steps(self) -> int:
        """Return a multiple of `n_envs` that is small enough that no log row, evaluation or checkpoint is skipped."""
        settings = self.plan.settings
        periods = settings.log_every, settings.eval_every, settings.checkpoint_every
        steps = min(
            int(self._last_result.steps_per_second * REQUEST_SECONDS),
            *(period // len(self.workers) for period in periods if period),
        )
        return min(max(steps, settings.n_envs), settings.steps - self.step) // settings.n_envs * settings.n_envs

    def _receive_results(self, workers: list[Worker]) -> None:
        for worker in workers:
            self._last_result = worker.receive()
            self._episodes += self._last_result.episodes
            self._busy.remove(worker)
        self._read_networks()

    def _read_networks(self) -> None:
        """Copy the shared networks, so that the policy is constant from its evaluation until it is saved."""
        self._weights.pull()
        for name, buffer in get_persistent_buffers(self.policy).items():
            buffer.copy_(self._shared.buffers[name])
