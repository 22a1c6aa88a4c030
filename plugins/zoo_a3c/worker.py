"""A3C: "Asynchronous Methods for Deep Reinforcement Learning" (Mnih et al. 2016).

Each worker runs A2C's rule (`zoo_a2c.learner`) on environments and weights of its own. After each update,
it applies its step to the shared weights and copies them back. Adam's moments are shared directly.
"""

import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from zoo.plugin import Episode, Loop, PlanParcel, State, borrowed_process, derive_seed
from zoo_a3c.shared import LocalWeights, SharedTensors, get_persistent_buffers


class WorkerResult(NamedTuple):
    episodes: list[Episode]
    metrics: dict[str, float]
    steps_per_second: float
    engine: str


class A3cWorker:
    """One worker's training loop. The runner calls its methods through `Worker.request`."""

    def __init__(self, parcel: PlanParcel, index: int, resources: ExitStack) -> None:
        plan = parcel.open()
        seed = derive_seed(plan.settings.seed, "a3c worker", index)
        plan = replace(plan.changed(seed=seed), render_mode=None if index else plan.render_mode)
        resources.enter_context(borrowed_process(seed, plan.settings.threads or 1))
        self.loop, self.index = Loop(plan, resources), index
        self.loop.envs.logs_mask_hint = not index

    def get_spaces(self) -> tuple[Any, Any]:
        return self.loop.envs.observation_space, self.loop.envs.action_space

    def start(self, state: State | None, shared: SharedTensors | None) -> SharedTensors:
        """The first worker creates the shared tensors from its own networks; the others receive them as `shared`."""
        loop = self.loop
        loop.start(state)
        shared = shared or SharedTensors.from_learner(loop.learner, loop.statistics)
        for name, buffer in (get_persistent_buffers(loop.learner) | get_persistent_buffers(loop.statistics)).items():
            buffer.data = shared.buffers[name]
        self.weights = LocalWeights(loop.learner, shared.weights)
        return shared

    def train(self, first_step: int, steps: int) -> WorkerResult:
        """Take `steps` steps, with schedules evaluated at the run's step `first_step`."""
        loop, start_time = self.loop, time.perf_counter()
        update_counter, episodes = loop.learner.update_counter, []
        loop.step = first_step
        while loop.step < first_step + steps:
            if self.index:
                # All workers must normalise identically, so only the first worker's steps count towards the statistics.
                loop.statistics.seen_time[...] = loop.sampler.buffer.time + 1
            updates = update_counter.updates
            episodes += loop.advance()
            if update_counter.updates > updates:
                self.weights.push()
        env_offset = self.index * loop.plan.settings.n_envs
        episodes = [replace(episode, env_index=env_offset + episode.env_index) for episode in episodes]
        metrics = loop.metrics() | {"updates": int(loop.learner.updates)}
        return WorkerResult(episodes, metrics, steps / (time.perf_counter() - start_time), loop.engine_name)

    def get_critic_arrays(self) -> State:
        self.weights.pull()
        return self.loop.get_critic_arrays()

    def state_dict(self) -> State:
        self.weights.pull()
        return self.loop.save()
