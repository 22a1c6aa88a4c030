"""A resolved run, and the factories for its environments, learner and sampler."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from zoo.config.parsing import SettingsSource, merge_settings
from zoo.config.settings import Settings
from zoo.data.samplers.base import Sampler
from zoo.data.statistics import Statistics
from zoo.envs.config import EnvConfig
from zoo.envs.spaces import Space
from zoo.envs.vector.base import StepFormat, VectorEnv
from zoo.envs.vector.factory import make_vector_env
from zoo.learner.base import Learner
from zoo.learner.optimizers import check_optimizers
from zoo.learner.precision import enable_bf16
from zoo.nn.policy import Policy
from zoo.nn.task import Task
from zoo.parallel.context import WorkerContext
from zoo.registry.algorithm import Algorithm
from zoo.registry.plugins import get_registry
from zoo.storage.agent_directory import apply_image_settings, make_policy, make_task
from zoo.training import warm_start
from zoo.utils.errors import ZooError, name_option
from zoo.utils.seeding import derive_seed
from zoo.utils.torch_state import TorchRng


@dataclass(frozen=True)
class Plan:
    """A run whose settings are resolved, with methods that build its parts.

    It can be pickled, so a worker process can build its own shard of the run; see `PlanParcel`.
    """

    algorithm: Algorithm
    env_config: EnvConfig
    settings: Settings
    start_from: Path | None = None
    """The directory of the agent that the run starts from."""
    render_mode: str | None = None
    """The render mode of the first environment."""
    ray_address: str | None = None
    """`local` or a cluster's address, for a runner that uses Ray."""
    _prebuilt: dict[Any, tuple[VectorEnv, TorchRng]] = field(default_factory=dict, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prebuilt": {}}

    @property
    def device(self) -> torch.device:
        """The learner's device."""
        return torch.device(self.settings.device)

    def changed(self, **settings: Any) -> Plan:
        """Return a copy with these settings replaced and validated."""
        sources = [SettingsSource("the run", self.settings.model_dump()), SettingsSource("options", settings)]
        return replace(self, settings=merge_settings(type(self.settings), sources))

    def make_envs(self) -> VectorEnv:
        """Return `n_envs` training environments, in this process or in `env_workers` others. The caller closes them."""
        return self.make_envs_and_rng()[0]

    def make_envs_and_rng(self) -> tuple[VectorEnv, TorchRng]:
        """Like `make_envs`, with the torch generator that they were built under, to enter around their code."""
        envs, rng = self._take_envs(has_env_count=True)
        if len(envs.rows) != self.settings.n_envs:
            envs.close()
            raise ZooError(
                f"{self.env_config.name} is a vector environment with num_envs={len(envs.rows):,}, and a worker of "
                f"{self.algorithm.name} needs {self.settings.n_envs:,}. Pass a factory of single environments."
            )
        return envs, rng

    def prebuild_envs(self, resources: ExitStack, has_env_count: bool = True) -> VectorEnv:
        """Build the environments, and keep them for `make_envs`: a simulator may allow only one instance.

        Args:
            resources: Closes them if they are never asked for.
            has_env_count: If false, a batched environment's own default for `num_envs` replaces `n_envs`.
        """
        envs, rng = self._take_envs(has_env_count)
        self._prebuilt[self._get_prebuilt_key(len(envs.rows))] = envs, rng
        resources.callback(self._close_prebuilt)
        return envs

    def read_task(self, resources: ExitStack) -> Task:
        """Return the task of the environments that `prebuild_envs(resources)` builds."""
        envs = self.prebuild_envs(resources)
        return self.make_task(envs.observation_space, envs.action_space)

    def _take_envs(self, has_env_count: bool) -> tuple[VectorEnv, TorchRng]:
        if prebuilt := self._prebuilt.pop(self._get_prebuilt_key(), None):
            return prebuilt
        self._close_prebuilt()
        with (rng := TorchRng(derive_seed(self.settings.seed, "environments"))):
            return make_vector_env(self.env_config, self.settings, self.render_mode, has_env_count), rng

    def _get_prebuilt_key(self, env_count: int | None = None) -> tuple[Any, ...]:
        settings = self.settings
        return env_count or settings.n_envs, settings.env_workers, settings.seed, settings.action_mask, self.render_mode

    def _close_prebuilt(self) -> None:
        while self._prebuilt:
            self._prebuilt.popitem()[1][0].close()

    def make_task(self, observation_space: Space, action_space: Space) -> Task:
        """Return the `Task` for these spaces. Raises `ZooError` if the algorithm can't take the actions."""
        hint = f"For your own, name its module in {name_option('imports', '--import')} or call zoo.register_encoder."
        task, algorithm = make_task(observation_space, action_space, self.settings, hint), self.algorithm
        kind, is_bounded = task.action_kind, task.has_bounded_actions
        if algorithm.supports_actions(kind, is_bounded):
            return task
        others = ", ".join(get_registry().find_algorithms_for(kind, is_bounded)) or "no installed algorithm"
        problem, remedy = f"takes {' or '.join(algorithm.actions)} actions", f"For {kind} actions, use"
        if kind in algorithm.actions:
            problem, remedy = "needs finite bounds on its actions", "Give the Box real bounds, or use"
        raise ZooError(
            f"{algorithm.name} {problem}, and {self.env_config.name} has {action_space}. {remedy}: {others}."
        )

    def make_learner(self, task: Task) -> tuple[Learner[Any], Policy]:
        """Return a new learner on the run's device, and the policy around its actor."""
        with self.device, apply_image_settings(task, self.settings) as task:
            learner = self.algorithm.load_learner_class()(task, self.settings.adapt_to_task(task))
        policy = make_policy(task, learner.saved_actor, self.settings).move_to(self.device)
        check_optimizers(learner)
        if self.settings.precision == "bf16":
            enable_bf16(learner)
        if self.start_from:
            warm_start.load_networks(self.start_from, learner, policy)
        return learner.eval(), policy

    def make_statistics(self, policy: Policy, n_envs: int, storage: torch.device | None = None) -> Statistics:
        """Return the running statistics that keep `policy` normalised. With `start_from`, they continue the agent's.

        `storage` is the device of the buffer's tensors, or None for NumPy arrays.
        """
        settings = self.settings
        rewards = settings.gamma, settings.normalize_rewards, settings.reward_scale
        statistics = Statistics(policy, n_envs, *rewards, storage).to(self.device)
        if self.start_from:
            warm_start.load_statistics(self.start_from, statistics, settings.steps)
        return statistics

    def make_sampler(self, statistics: Statistics, step_format: StepFormat | None = None) -> Sampler[Any]:
        """Return the algorithm's sampler, with an empty buffer. `step_format` is the environments'."""
        if not (sampler_class := self.algorithm.load_sampler_class(self.settings)):
            raise ZooError(
                f"{type(self.settings).__name__} must subclass OffPolicySettings or OnPolicySettings, "
                "or the Algorithm must name a sampler."
            )
        return sampler_class(self.settings, statistics, step_format or StepFormat())


class PlanParcel:
    """Wraps `plan` for a worker process, with the user's modules, hooks and encoder that a new process lacks."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._context = plan, WorkerContext(plan.env_config, [plan.settings.encoder])

    def open(self) -> Plan:
        """Install the modules, hooks and encoder in the calling process, and return the plan."""
        self._context.install(ExitStack())
        return self._plan
