"""The update scheduler: when the sampler draws and the learner updates."""

from functools import partial
from typing import Any

import torch

from zoo.data.samplers.base import Sampler
from zoo.training.auto_settings import should_compile_prepare
from zoo.training.engine import Engine

STATISTICS_INTERVAL_STEPS = 256


class UpdateScheduler:
    """With replay, it holds updates at `updates_per_step`. Otherwise it updates whenever the sampler has new data."""

    def __init__(self, sampler: Sampler[Any], engine: Engine) -> None:
        self.sampler, self._counter = sampler, engine.learner.update_counter
        self.workload = sampler.describe_workload(sampler.settings)
        engine.roots["sampler"] = sampler
        self.update = engine.make_updater(sampler.make_batch, sampler.output_names)
        prepare = torch.no_grad()(partial(sampler.prepare, compute_extras=engine.learner.prepare))
        should_compile = should_compile_prepare(sampler.settings, self.workload)
        self._prepare = engine.accelerate(prepare, "prepare", should_compile, reuse_outputs=True)

    def is_warming_up(self, step_count: int) -> bool:
        """Return whether the actions after `step_count` environment steps are random."""
        return step_count < self.workload.warmup_steps

    def run_due_updates(self, step_count: int) -> None:
        """Perform the updates that are due after `step_count` environment steps, not counting fillers."""
        sampler, buffer, settings = self.sampler, self.sampler.buffer, self.sampler.settings
        if not sampler.uses_replay:
            self.learn_from_new_data()
            return
        learning_steps = step_count - self.workload.warmup_steps
        if learning_steps < 0 or buffer.time % settings.update_every:
            return
        seen_time = int(sampler.statistics.seen_time)
        is_stale = (buffer.time - seen_time) * buffer.n_envs >= min(STATISTICS_INTERVAL_STEPS, seen_time)
        # Looking for an outlier among tensors would wait for their device.
        if is_stale or buffer.step_format.device or sampler.statistics.has_unseen_outlier(buffer):
            sampler.statistics.update_from_buffer(buffer)
        for _ in range(self._counter.updates, int(learning_steps * settings.updates_per_step)):
            self.learn_from_draw()

    def learn_from_new_data(self) -> None:
        """Without replay: draw for as long as the sampler has data that no update has seen."""
        while self.sampler.has_new_data():
            self.sampler.statistics.update_from_buffer(self.sampler.buffer)
            self.learn_from_draw()

    def learn_from_draw(self) -> None:
        """Draw once, and perform an update on each batch of the draw."""
        sampler = self.sampler
        tensors = sampler.to_tensors(sampler.sample())
        for batch in sampler.split(self._prepare(tensors) if self.workload.prepare_size else tensors):
            if outputs := self.update(batch):
                sampler.receive_outputs(batch, outputs)
