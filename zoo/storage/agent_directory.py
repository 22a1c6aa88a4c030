"""Saving an agent directory, and loading one as untrusted input."""

import platform
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

from zoo.config.settings import Settings
from zoo.envs.space_json import MAX_ELEMENT_COUNT, space_from_json
from zoo.envs.spaces import Array, Space
from zoo.nn.actors import Actor
from zoo.nn.images import set_image_padding
from zoo.nn.policy import Policy
from zoo.nn.task import Task
from zoo.registry.plugins import get_registry
from zoo.storage import weights
from zoo.storage.agent_config import CONFIG, CRITIC, WEIGHTS, AgentConfig
from zoo.storage.card import write_card
from zoo.storage.commands import repeat_option
from zoo.utils.errors import ZooError, is_command_line, name_option
from zoo.utils.torch_state import TorchRng
from zoo.utils.version import get_installed_version

MAX_OBSERVED_VALUES = 2**25


def make_task(observation_space: Space, action_space: Space, settings: Settings, encoder_hint: str) -> Task:
    encoder = get_registry().get_encoder(settings.encoder, encoder_hint) if settings.encoder else None
    task = Task(observation_space, action_space, settings.frame_stack, settings.action_mask, encoder)
    for leaf in (*task.observations.leaves, *task.actions.leaves):
        if leaf.kind == "integer" and sum(leaf.choices) >= MAX_ELEMENT_COUNT:
            problem = f"needs a one-hot of {sum(leaf.choices):,} values; the limit is {MAX_ELEMENT_COUNT - 1:,}"
            remedy = "Use a MultiDiscrete with one small dimension for each independent choice."
            raise ZooError(f"{leaf.name} is {leaf.space}, which {problem}. {remedy}")
    size = sum(sum(leaf.choices) if leaf.kind == "integer" else leaf.size for leaf in task.leaves)
    if size * settings.frame_stack > MAX_OBSERVED_VALUES:
        stacked = f" in each of frame_stack={settings.frame_stack} frames" * (settings.frame_stack > 1)
        raise ZooError(f"An observation has {size:,} values{stacked}; the limit is {MAX_OBSERVED_VALUES:,} in all.")
    return task


@contextmanager
def apply_image_settings(task: Task, settings: Settings) -> Iterator[Task]:
    """Yield the task to build one policy's networks from, with the image padding and scaling of `settings` applied."""
    scales_images = settings.normalize_observations and settings.observation_scaling == "robust"
    with set_image_padding(settings.pad_images):
        yield task.with_image_scalers(settings.observation_clip) if scales_images else task


def make_policy(task: Task, actor: Actor, settings: Settings) -> Policy:
    is_robust = settings.observation_scaling == "robust"
    return Policy(task, actor, settings.normalize_observations, settings.observation_clip, is_robust).eval()


def get_library_versions() -> dict[str, str]:
    libraries = {library.__name__: str(library.__version__) for library in (torch, gymnasium, np)}
    return {"zoo": get_installed_version(), "python": platform.python_version(), **libraries}


def save_agent(directory: Path, config: AgentConfig, policy: Policy, critic: dict[str, Array] | None = None) -> None:
    """Write an agent directory. The config is written last, because it marks the directory as complete."""
    arrays = weights.require_finite(weights.get_module_arrays(policy))
    directory.mkdir(parents=True, exist_ok=True)
    (directory / CRITIC).unlink(missing_ok=True)  # A crash must not leave the critics of an earlier policy.
    weights.write_arrays(directory / WEIGHTS, arrays)
    if critic and not weights.find_non_finite(critic):
        weights.write_arrays(directory / CRITIC, critic)
    write_card(directory, config)
    config.write(directory / CONFIG)


def load_policy(directory: Path, config: AgentConfig) -> Policy:
    settings, arrays = config.parse_settings(str(directory / CONFIG)), weights.read_arrays(directory / WEIGHTS)
    algorithm = config.algorithm.get_installed()
    learner = algorithm.load_learner_class()
    hint = f"Call zoo.register_encoder first, or add {name_option('imports', '--import')}."
    if imports := list(config.environment.imports):
        option = shlex.join(repeat_option("--import", imports)) if is_command_line.get() else f"imports={imports}"
        hint = f"If you trust the code, add: {option}"
    try:
        if name := weights.find_non_finite(arrays):
            raise ZooError(f"the tensor {name[:200]!r} is not finite")
        spaces = space_from_json(config.observation_space), space_from_json(config.action_space)
        task = make_task(*spaces, settings, hint)
        if not algorithm.supports_actions(task.action_kind, task.has_bounded_actions):
            raise ZooError(f"{algorithm.name} doesn't take these {task.action_kind} actions")
        saved_value_count = sum(array.size for array in arrays.values())
        with TorchRng(0), _limit_parameter_count(saved_value_count), apply_image_settings(task, settings) as task:
            policy = make_policy(task, learner.build_actor(task, settings.adapt_to_task(task)), settings)
        weights.load_module(policy, arrays)
    except (ZooError, RuntimeError, MemoryError) as error:
        raise ZooError(f"The agent {directory} can't be loaded: {str(error).splitlines()[0].rstrip('.')}.") from None
    return policy.requires_grad_(False)


@contextmanager
def _limit_parameter_count(saved_value_count: int) -> Iterator[None]:
    """Abort construction once the network is larger than its weights file. Uninitialised layers use no memory."""
    remaining = 2 * saved_value_count  # A constructor may replace a layer that it has made.

    def count_parameter(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal remaining
        remaining -= 0 if parameter is None else parameter.numel()
        if remaining < 0:
            raise ZooError("its settings describe a larger network than its weights hold")

    with nn.modules.module.register_module_parameter_registration_hook(count_parameter):
        yield
