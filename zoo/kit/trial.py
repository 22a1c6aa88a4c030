"""The small runs that the conformance suite checks. Each is trained once, when a check first needs it."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from zoo import api
from zoo.config.parsing import SettingsSource, merge_settings
from zoo.config.settings import MinibatchSettings, OffPolicySettings, OnPolicySettings, Settings
from zoo.kit import tasks
from zoo.registry.algorithm import Algorithm
from zoo.registry.plugins import get_registry
from zoo.training.auto_settings import describe_workload
from zoo.training.run import Callback, Run

# An algorithm gets the values of each base class of its settings. Its presets for the suite's tasks override them.
SMALL_SETTINGS: dict[type[Settings], dict[str, Any]] = {
    Settings: {"steps": 80_000, "hidden": (32, 32), "learning_rate": 3e-3},
    OffPolicySettings: {"steps": 8_000, "warmup_steps": 100, "batch_size": 64, "n_envs": 1, "updates_per_step": 1},
    OnPolicySettings: {"n_envs": 8, "rollout_steps": 8},
    MinibatchSettings: {"epochs": 4, "batch_size": 32},
}
GOAL = 0.9
SHORT_RUN_UPDATES, SHORT_RUN_ROLLOUTS = 60, 6


class Trial:
    """One algorithm on the suite's task for one kind of action."""

    def __init__(self, algorithm: Algorithm, kind: str, directory: Path, overrides: Sequence[SettingsSource]) -> None:
        self.algorithm, self.kind, self.directory = algorithm, kind, directory
        self.env = f"{tasks.__name__}:{tasks.ENV_IDS[kind]}"
        small = [values for base, values in SMALL_SETTINGS.items() if issubclass(algorithm.settings, base)]
        presets = get_registry().get_preset_sources(algorithm, tasks.ENV_IDS[kind])
        self._sources = [*(SettingsSource("the suite", values) for values in small), *presets, *overrides]
        self.settings = merge_settings(algorithm.settings, self._sources)
        self.stop_step, self.short_steps = _plan_short_run(algorithm, self.settings)
        self._outcomes: dict[str, Run | Exception] = {}

    @property
    def trained_run(self) -> Run:
        return self.train_to_goal("learned")

    @property
    def reference_run(self) -> Run:
        """The short run that other runs are compared with."""
        return self.train_short("reference")

    def train_to_goal(self, name: str, engine: str = "eager") -> Run:
        """Train until the return reaches `GOAL`, or for `settings.steps` steps."""
        interval = max(self.settings.steps // 32, 1)
        return self._train(name, (), engine, goal=GOAL, eval_every=interval, eval_episodes=20, final_episodes=200)

    def train_short(self, name: str, engine: str = "eager", callbacks: Iterable[Callback] = ()) -> Run:
        """Train for `short_steps`. Every step is logged, so a callback can stop at any, and checkpoint 0 is kept."""
        n_envs = self.settings.n_envs  # With evaluation off, n_envs is 1 unless it is given explicitly.
        schedule = {"log_every": n_envs, "eval_every": 0, "checkpoint_every": 0, "keep_checkpoints": 3}
        return self._train(name, callbacks, engine, steps=self.short_steps, n_envs=n_envs, **schedule)

    def _train(self, name: str, callbacks: Iterable[Callback], engine: str, **settings: Any) -> Run:
        """Return the run called `name`, or raise its exception. Either is cached."""
        config = [*self._sources, SettingsSource("the suite", {"engine": engine, **settings})]
        options: dict[str, Any] = {"config": config, "callbacks": callbacks, "progress": False}
        if name not in self._outcomes:
            try:
                self._outcomes[name] = api.train(self.algorithm.name, self.env, out=self.directory / name, **options)
            except Exception as error:
                self._outcomes[name] = error
        if isinstance(outcome := self._outcomes[name], Exception):
            raise outcome
        return outcome


def _plan_short_run(algorithm: Algorithm, settings: Settings) -> tuple[int, int]:
    """Return a mid-episode step with updates before and after it, and the short run's last step."""
    workload = describe_workload(algorithm, settings)
    learning_steps = SHORT_RUN_ROLLOUTS * workload.round_steps or settings.steps / 40
    if (sampler := algorithm.load_sampler_class(settings)) and sampler.uses_replay:
        learning_steps = max(learning_steps, SHORT_RUN_UPDATES * workload.batch_size / workload.samples_per_step)
    steps = (workload.warmup_steps + fraction * learning_steps for fraction in (0.5, 1))
    middle, last = (math.ceil(step / settings.n_envs) for step in steps)
    return (middle | 1) * settings.n_envs, last * settings.n_envs
