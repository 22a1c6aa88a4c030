"""The default training loop: one step of every environment, then the updates that are due."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from zoo.envs.episodes import Episode
from zoo.envs.spaces import Array
from zoo.envs.vector.batched import BatchedVectorEnv
from zoo.storage.weights import get_module_arrays, load_module, require_finite
from zoo.training.auto_settings import should_compile_acting
from zoo.training.collector import Collector
from zoo.training.engine import Engine
from zoo.training.plan import Plan
from zoo.training.runner import Runner
from zoo.training.scheduler import UpdateScheduler
from zoo.training.warm_start import get_critic_arrays
from zoo.utils.arrays import AnyArray, assign, to_numpy
from zoo.utils.errors import DivergedError
from zoo.utils.state import State, nested, section

SAMPLER_KEY = "feed"
"""The section of a checkpoint that holds the sampler's state."""
# Tensors are read on the host once in this many steps of each environment.
SYNC_INTERVAL_STEPS = 16


class Loop(Runner):
    """The default runner. In each `advance`, `collector` steps every environment into the buffer of `sampler`, and
    `scheduler` performs the updates of `learner` that are due."""

    def __init__(self, plan: Plan, resources: ExitStack) -> None:
        super().__init__(plan, resources)
        settings = plan.settings
        self.envs, self.env_rng = plan.make_envs_and_rng()
        resources.callback(self.envs.close)
        self.learner, self.policy = plan.make_learner(
            plan.make_task(self.envs.observation_space, self.envs.action_space)
        )
        if isinstance(self.envs, BatchedVectorEnv) and self._can_store_tensors(self.envs.tensor_device):
            self.envs.use_device(self.policy.device)
        step_format = self.envs.step_format
        self.statistics = plan.make_statistics(self.policy, settings.n_envs, step_format.device)
        self.engine = Engine(self.learner, settings.engine == "compiled", policy=self.policy)
        resources.callback(self.engine.close)
        self.sampler = plan.make_sampler(self.statistics, step_format)
        self.scheduler = UpdateScheduler(self.sampler, self.engine)
        accelerate = partial(
            self.engine.accelerate, name="acting", reuse_outputs=True, should_compile=should_compile_acting(settings)
        )
        # A custom environment may draw from torch's generator, or seed it.
        env_rng = None if plan.env_config.capabilities.has_episode_seeds else self.env_rng
        self.collector = Collector(self.envs, self.policy, self.sampler.buffer, self.learner, accelerate, env_rng)
        self.engine.roots["policy_state"] = self.collector.policy_state
        # A GPU can then learn from the earlier steps while the processor simulates the next one.
        self.defers_updates = self.sampler.uses_replay and plan.device.type == "cuda" and not step_format.device

    def start(self, state: State | None) -> None:
        if state is None:
            self.collector.start(sets_origins=self.plan.start_from is None)
            return
        load_module(self.learner, section("learner", state))
        load_module(self.statistics, section("scaling", state))
        for name, array in self.statistics.get_arrays().items():
            assign(array, state[f"statistics.{name}"])
        self.step, self.learner.update_counter.updates = state["step"], int(self.learner.updates)
        self.engine.compiled, self.engine.metrics = state["compiled"], dict(state["metrics"])
        self.collector.load_state_dict(section("collector", state))
        self.sampler.load_state_dict(section(SAMPLER_KEY, state))
        self.env_rng.state.numpy()[:] = state["env_stream"]

    def advance(self) -> list[Episode]:
        valid_masks = [self._collect_step()]
        if self.envs.step_format.device:
            # Until the masks are read, fillers count as steps. The margin keeps updates from passing the run's total.
            remaining_steps = (self.plan.settings.steps - self.step) // self.plan.settings.n_envs
            try:
                for _ in range(min(SYNC_INTERVAL_STEPS, remaining_steps) - 1):
                    self.scheduler.run_due_updates(self.step)
                    valid_masks.append(self._collect_step())
            except DivergedError:
                self.collector.pop_episodes()  # An invalid step would be the cause.
                raise
        if self.envs.step_format.has_fillers:
            self.step -= int(sum((~mask).sum() for mask in valid_masks if mask is not None))
        episodes = self.collector.pop_episodes()
        if not self.defers_updates:
            self.scheduler.run_due_updates(self.step)
        return episodes

    def save(self) -> State:
        return {
            "step": self.step,
            "compiled": self.engine.compiled,
            "metrics": list(self.engine.metrics.items()),
            "env_stream": np.array(self.env_rng.state.numpy()),
            **nested("learner", require_finite(get_module_arrays(self.learner))),
            **nested("scaling", get_module_arrays(self.statistics)),
            **nested("statistics", {name: to_numpy(array) for name, array in self.statistics.get_arrays().items()}),
            **nested(SAMPLER_KEY, self.sampler.state_dict()),
            **nested("collector", self.collector.state_dict()),
        }

    def get_critic_arrays(self) -> dict[str, Array]:
        return get_critic_arrays(self.learner, self.statistics)

    def metrics(self) -> dict[str, float]:
        return {"updates": self.learner.update_counter.updates, **self.engine.metrics}

    @property
    def engine_name(self) -> str:
        return "compiled" if self.engine.compiled else "eager"

    @property
    def can_save_after_error(self) -> bool:
        return isinstance(self.envs, BatchedVectorEnv) and not self.envs.saves_state

    def _can_store_tensors(self, device: torch.device | None) -> bool:
        sampler_class = self.plan.algorithm.load_sampler_class(self.plan.settings)
        is_supported = device == self.policy.device and self.policy.device.type in ("cpu", "cuda")
        return is_supported and sampler_class is not None and sampler_class.accepts_tensors

    def _collect_step(self) -> AnyArray | None:
        """Store one step, and count it in full. Returns its mask of real steps, or None if all are real."""
        self.learner.scalars.advance(self.step / self.plan.settings.steps)
        records = self.collector.select_actions(at_random=self.scheduler.is_warming_up(self.step))
        if self.defers_updates and self.step:
            self.scheduler.run_due_updates(self.step)
        step = self.collector.apply_actions(records)
        self.sampler.observe(step)
        self.step += self.plan.settings.n_envs
        return step.valid
