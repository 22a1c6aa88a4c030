"""Starting and resuming runs: read the spaces, resolve the settings once, then build the runner."""

import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import torch

from zoo.config.fields import Category
from zoo.config.parsing import SettingsSource, format_setting_value, merge_settings
from zoo.config.settings import Settings
from zoo.envs.config import EnvSource
from zoo.envs.vector.batched import BatchedVectorEnv
from zoo.registry.plugins import get_registry
from zoo.storage.agent_config import AgentConfig, AlgorithmRecord
from zoo.storage.checkpoints import archive_newer_checkpoints, load_checkpoint
from zoo.storage.environment.comparison import require_same_environment
from zoo.storage.environment.recording import make_env_record
from zoo.storage.environment.restoring import EnvOptions, restore_env_config
from zoo.storage.migrations import add_inherited_settings
from zoo.storage.run_directory import RunDirectory, RunRecord
from zoo.training.auto_settings import resolve_settings
from zoo.training.callbacks import Callbacks
from zoo.training.env_settings import adapt_to_batched_env, has_env_count, keep_env_kind
from zoo.training.loop import Loop
from zoo.training.plan import Plan
from zoo.training.run import Callback, Run
from zoo.training.run_config import RunConfig
from zoo.training.runner import Runner
from zoo.training.trainer import Trainer
from zoo.utils.errors import ZooError, explain_memory_errors, name_option
from zoo.utils.seeding import derive_seed
from zoo.utils.signals import defer_stop_signals
from zoo.utils.torch_state import borrowed_process, preserve_accelerator_rng


@explain_memory_errors()
def start_run(config: RunConfig, output_directory: Path | None, callbacks: Iterable[Callback]) -> Run:
    """The run directory is created only once the runner has been built."""
    listeners = Callbacks([*callbacks, *get_registry().create_callbacks()])
    if output_directory is not None:
        RunDirectory(output_directory).require_empty_directory()
    record = RunRecord(
        algorithm=AlgorithmRecord.from_algorithm(config.algorithm),
        environment=make_env_record(config.env_config),
        started_from_agent=config.start_from is not None,
        inherited_steps=AgentConfig.from_directory(config.start_from).total_steps if config.start_from else 0,
    )
    if not config.start_from:  # A fine-tuned run's config.yaml must not hold back a new actor.
        config = config.with_sources(SettingsSource("zoo", {"actor_warmup_updates": None, "actor_ramp_updates": None}))
    with open_runner(config) as (runner, resources), defer_stop_signals() as stop:
        directory = RunDirectory.create(output_directory, config.algorithm.name, config.env_config.name)
        with directory.hold_lock():
            directory.require_empty_directory()
            return Trainer(runner, directory, record, listeners, resources).train(None, stop)


@explain_memory_errors()
def resume_run(
    directory: RunDirectory,
    steps: int | str | None,
    checkpoint: int | None,
    callbacks: Iterable[Callback],
    env: EnvSource | None,
    ray_address: str | None,
    **options: Unpack[EnvOptions],
) -> Run:
    """Continue a run from `checkpoint`, or from its newest valid one. `steps` is a new total."""
    record = directory.read_record()
    with directory.hold_lock():
        env_config = restore_env_config(record.environment, env, options)
        record = record.model_copy(update={"environment": require_same_environment(record.environment, env_config)})
        algorithm, source_name = record.algorithm.get_installed(), str(directory.config)
        # A setting that is newer than the run takes its default, whatever the preset now says.
        values = add_inherited_settings(directory.read_settings(), algorithm.settings.model_fields)
        saved = merge_settings(algorithm.settings, [SettingsSource(source_name, values)])
        config = RunConfig(algorithm, env_config, (SettingsSource(source_name, saved.model_dump()),))
        if steps is not None and steps != saved.steps:
            record = record.model_copy(update={"was_extended": True})
            # A goal that was reached would end the longer run at once.
            goal = None if record.status == "finished" else saved.goal
            config = config.with_sources(SettingsSource("options", {"steps": steps, "goal": goal}))
        step, state = load_checkpoint(directory, checkpoint) or (0, None)
        if state is None and (record.started_from_agent or record.step):
            raise ZooError(f"{directory.path} has no checkpoint to resume from.")
        if config.merge_settings().steps < step:
            raise ZooError(f"{name_option('steps')} is the new total, and this run is already at step {step:,}.")
        if state is not None:
            _check_fixed_settings(saved, directory.checkpoints / str(step))
            config = keep_env_kind(config, state)
        listeners = Callbacks([*callbacks, *get_registry().create_callbacks()])
        with open_runner(replace(config, ray_address=ray_address)) as (runner, resources), defer_stop_signals() as stop:
            trainer = Trainer(runner, directory, record, listeners, resources)
            archive_newer_checkpoints(directory, step)
            return trainer.train(state, stop)


@contextmanager
def open_runner(config: RunConfig) -> Iterator[tuple[Runner, ExitStack]]:
    """Yield the runner and the stack of its resources, with the process seeded and its threads set."""
    seed = derive_seed(config.merge_settings().seed, "training")
    # Networks are built on one thread, since their initial weights would otherwise depend on the count.
    with borrowed_process(seed, threads=1), ExitStack() as resources:
        plan = resolve_plan(config, resources)
        resources.enter_context(preserve_accelerator_rng(seed, plan.device))
        runner = _load_runner_class(config)(plan, resources)
        torch.set_num_threads(runner.plan.settings.threads or 1)
        yield runner, resources


def resolve_plan(config: RunConfig, resources: ExitStack) -> Plan:
    """Resolve the `auto` settings. Where that needs the spaces, the plan holds the built environments."""
    settings = config.merge_settings()
    if config.ray_address:
        settings = settings.model_copy(update={"vector_entry_point": False})
    plan = Plan(
        config.algorithm, config.env_config, settings, config.start_from, config.render_mode, config.ray_address
    )
    if _may_train_on_batched_env(config, settings):
        envs = plan.prebuild_envs(resources, has_env_count(config))
        if isinstance(envs, BatchedVectorEnv):
            plan = replace(plan, settings=(settings := adapt_to_batched_env(config, settings, envs)))
    # Ray's workers build their own environments, so the driver needs only one.
    probe = plan.changed(n_envs=1, env_workers=0) if config.ray_address else plan
    return replace(plan, settings=resolve_settings(config, settings, lambda: probe.read_task(resources).has_images))


def _may_train_on_batched_env(config: RunConfig, settings: Settings) -> bool:
    """Only building a factory's environment shows its kind. Other runners build environments in workers."""
    env_config = config.env_config
    if not issubclass(_load_runner_class(config), Loop):
        if env_config.capabilities.has_one_instance:
            raise ZooError(f"{config.algorithm.name} builds environments in its workers, so it can't take an instance.")
        return False
    return not env_config.is_builtin and (env_config.is_always_batched or not settings.env_workers)


def _load_runner_class(config: RunConfig) -> type[Runner]:
    name = config.algorithm.ray_runner if config.ray_address else config.algorithm.runner
    if config.ray_address and not name:
        raise ZooError(
            f"One run of {config.algorithm.name} can't be distributed on Ray. The runs of several seeds can."
        )
    return pkgutil.resolve_name(name) if name else Loop


def _check_fixed_settings(settings: Settings, checkpoint: Path) -> None:
    """Refuse an edit of config.yaml that the checkpoint can't follow."""
    saved = AgentConfig.from_directory(checkpoint).parse_settings().model_dump(mode="json")
    edited = settings.model_dump(mode="json")
    changed = {name for name in settings.get_names(Category.FIXED) if saved[name] != edited[name]}
    if (saved["reward_scale"] == "auto") != (edited["reward_scale"] == "auto"):
        changed.add("reward_scale")
    if name := min(changed, default=None):
        raise ZooError(
            f"{name} is {format_setting_value(edited[name])} in config.yaml, but {checkpoint} was trained with "
            f"{format_setting_value(saved[name])}. Change it back, or start a new run with "
            f"{name_option('start_from', '--from')}."
        )
