"""Heuristics that resolve each `auto` setting, such as the engine, the threads and the device.

They follow from the settings, the spaces and the hardware, never from a timer or a cache, so a seed fixes the run.
"""

import logging
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import torch

from zoo.agents.evaluation import SCORE_EPISODES
from zoo.config.settings import Settings
from zoo.data.samplers.base import Workload
from zoo.registry.algorithm import Algorithm
from zoo.storage.agent_config import AgentConfig
from zoo.training.run_config import RunConfig
from zoo.utils.errors import ZooError, is_command_line
from zoo.utils.resources import count_usable_cores
from zoo.utils.torch_state import find_device, has_gpu

# What compiling saves on a small network, and what a first compile costs.
SECONDS_SAVED_PER_UPDATE = 0.6e-3
SECONDS_SAVED_PER_ACTION = 0.06e-3
COMPILER_LOAD_SECONDS = 9
COMPILE_SECONDS_PER_GRAPH = 4
# From this batch size, fusing saves whole passes over the hidden layers' activations, which outweighs the calls.
MIN_LARGE_BATCH_SIZE = 2048
SECONDS_SAVED_PER_ACTIVATION = 20e-9
# That makes a whole run three times as fast, so it need only amortise the tracing that a cached graph still needs.
TRACE_SECONDS = 3
# Compiling saves the overhead of a call on few steps, and memory traffic on many. In these ranges it saves little.
EAGER_ACTING_ENV_COUNTS = range(16, 64)
EAGER_PREPARE_SIZES = range(1024, 16384)
# A CUDA graph saves about 2 ms of each update, and takes a few seconds to trace.
MIN_UPDATES_FOR_CUDA_GRAPHS = 1000
# Work is counted in multiply-adds of a forward pass through the hidden layers.
MIN_BATCH_WORK_FOR_THREADS = 2**23
MAX_AUTO_THREADS = 8
# A GPU acts more slowly and takes seconds to start, so it needs this much work for each step and in total.
MIN_STEP_WORK_FOR_GPU = 2**24
MIN_TOTAL_WORK_FOR_GPU = 2**37
IMAGE_ENCODER_WORK = 2**23
MAX_ACTOR_WARMUP_UPDATES = 2500

logger = logging.getLogger("zoo")


def resolve_settings(config: RunConfig, settings: Settings, has_images: Callable[[], bool]) -> Settings:
    """Replace each `auto` that the run needs. `has_images` builds the environment, so it is called only if needed."""
    has_images, workload = cache(has_images), describe_workload(config.algorithm, settings)
    device = _choose_device(config.algorithm, settings, workload, has_images)
    settings, can_compile = settings.model_copy(update={"device": str(device)}), device.type in ("cpu", "cuda")
    if settings.engine == "compiled" and not can_compile:
        raise ZooError(f"engine=compiled runs on the CPU and on CUDA. With device={device}, set engine=eager.")
    values: dict[str, Any] = {
        "engine": "compiled" if can_compile and _should_compile(settings, workload) else "eager",
        "threads": settings.threads or _choose_thread_count(settings, workload, has_images),
        "eval_every": max(settings.steps // 10, 2500) if settings.goal is None else max(settings.steps // 25, 1000),
        "log_every": max(settings.steps // 100, 100),
        "final_episodes": SCORE_EPISODES
        if config.env_config.capabilities.has_cheap_instances
        else settings.eval_episodes,
    }
    # Other runs leave these at auto, so that their config.yaml suits a later run with `start_from`.
    if config.start_from:
        lengths = _plan_fine_tuning(config, settings, AgentConfig.from_directory(config.start_from))
        values["actor_warmup_updates"], values["actor_ramp_updates"] = lengths
    automatic = {name: value for name, value in values.items() if getattr(settings, name) in (None, "auto")}
    return settings.model_copy(update=automatic)


def describe_workload(algorithm: Algorithm, settings: Settings) -> Workload:
    """Return the sampler's workload, or an empty one for a runner that uses no sampler."""
    sampler_class = algorithm.load_sampler_class(settings)
    return sampler_class.describe_workload(settings) if sampler_class else Workload()


def suggest_gpu(reason: str, device: str) -> None:
    """`auto` stays on the CPU until tests/integration/test_on_cuda.py has passed on the present CUDA path."""
    option = f"--device {device}" if is_command_line.get() else f"device={device!r}"
    logger.warning(
        "%s. To learn there, pass %s; auto stays on the CPU, as zoo's CUDA path is untested.", reason, option
    )


def should_compile_acting(settings: Settings) -> bool:
    return _is_on_cuda(settings) or settings.n_envs not in EAGER_ACTING_ENV_COUNTS


def should_compile_prepare(settings: Settings, workload: Workload) -> bool:
    return workload.prepare_size > 0 and (_is_on_cuda(settings) or workload.prepare_size not in EAGER_PREPARE_SIZES)


def _should_compile(settings: Settings, workload: Workload) -> bool:
    if _is_on_cuda(settings):
        return workload.update_count >= MIN_UPDATES_FOR_CUDA_GRAPHS
    if workload.batch_size >= MIN_LARGE_BATCH_SIZE:
        activation_count = workload.update_count * workload.batch_size * sum(settings.hidden)
        if activation_count * SECONDS_SAVED_PER_ACTIVATION > TRACE_SECONDS:
            return True
    seconds_saved = workload.update_count * SECONDS_SAVED_PER_UPDATE
    if should_compile_acting(settings):
        seconds_saved += settings.steps / settings.n_envs * SECONDS_SAVED_PER_ACTION
    graph_count = 1 + should_compile_acting(settings) + should_compile_prepare(settings, workload)
    return seconds_saved > COMPILER_LOAD_SECONDS + graph_count * COMPILE_SECONDS_PER_GRAPH


def _plan_fine_tuning(config: RunConfig, settings: Settings, agent: AgentConfig) -> tuple[int, int]:
    """Return `actor_warmup_updates` and `actor_ramp_updates`."""
    workload, sampler = describe_workload(config.algorithm, settings), config.algorithm.load_sampler_class(settings)
    # An actor that learns from replay follows its critics' gradient, so it needs far better critics.
    warmup_updates = min(
        workload.update_count / (3 if sampler and sampler.uses_replay else 10), MAX_ACTOR_WARMUP_UPDATES
    )
    # The longer the agent has trained, the more a short run's narrow data could undo, and the slower the ramp.
    trained = describe_workload(config.algorithm, settings.model_copy(update={"steps": agent.total_steps}))
    ramp_updates, env, saved = trained.update_count / 2, config.env_config, agent.environment
    # Any other task may need another policy, so the ramp must end well within the run.
    if not env.is_builtin or (env.name, env.kwargs, ()) != (saved.name, saved.kwargs, saved.wrappers):
        ramp_updates = min(ramp_updates, workload.update_count / 4)
    return int(warmup_updates), int(ramp_updates)


def _choose_device(
    algorithm: Algorithm, settings: Settings, workload: Workload, has_images: Callable[[], bool]
) -> torch.device:
    if settings.device != "auto":
        return find_device(settings.device)
    if not algorithm.tested_on_gpu or algorithm.runner:
        return torch.device("cpu")
    step_work = workload.samples_per_step * (_count_hidden_work(settings) + has_images() * IMAGE_ENCODER_WORK)
    total_work = step_work * (settings.steps - workload.warmup_steps)
    is_heavy = step_work * settings.n_envs >= MIN_STEP_WORK_FOR_GPU and total_work >= MIN_TOTAL_WORK_FOR_GPU
    if is_heavy and has_gpu():
        suggest_gpu("This run should be faster on a GPU", "cuda")
    return torch.device("cpu")


def _choose_thread_count(settings: Settings, workload: Workload, has_images: Callable[[], bool]) -> int:
    is_wide = workload.batch_size * _count_hidden_work(settings) >= MIN_BATCH_WORK_FOR_THREADS
    if _is_on_cuda(settings) or not (is_wide or has_images()):
        return 1
    return min(count_usable_cores(), MAX_AUTO_THREADS)


def _count_hidden_work(settings: Settings) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(settings.hidden))


def _is_on_cuda(settings: Settings) -> bool:
    return settings.device.startswith("cuda")
