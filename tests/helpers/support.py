"""Short runs, and ways to compare what they saved."""

import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import zoo
from zoo.registry.plugins import get_registry
from zoo.training.launch import resolve_plan
from zoo.training.loop import Loop
from zoo.training.run_config import RunConfig
from zoo.utils.torch_state import borrowed_process

TINY = {"steps": 200, "hidden": [16], "eval_every": 0, "warmup_steps": 50, "batch_size": 16, "rollout_steps": 32}
TINY |= {"epochs": 2, "n_envs": 1, "updates_per_step": 1, "engine": "eager"}


def make_tiny_settings(algorithm, **overrides):
    """Settings for a run of a fraction of a second."""
    known = get_registry().get_algorithm(algorithm).settings.model_fields
    return {name: value for name, value in TINY.items() if name in known} | overrides


def train_tiny(algorithm, env, **overrides):
    return zoo.train(algorithm, env, progress=False, **make_tiny_settings(algorithm, **overrides))


def make_plan(algorithm, env, *arguments, **options):
    """The resolved plan for these arguments of `zoo.train`."""
    with ExitStack() as resources:
        return resolve_plan(RunConfig.from_arguments(algorithm, env, *arguments, **options), resources)


@contextmanager
def open_started_runner(runner_class, algorithm, env, **overrides):
    config = RunConfig.from_arguments(algorithm, env, **make_tiny_settings(algorithm, **overrides))
    with borrowed_process(config.merge_settings().seed), ExitStack() as resources:
        runner = runner_class(resolve_plan(config, resources), resources)
        runner.start(None)
        yield runner


def start_loop(algorithm, env, **overrides):
    """The default loop with no run directory, to step by hand and look into."""
    return open_started_runner(Loop, algorithm, env, **overrides)


def run_to_completion(loop):
    while not loop.is_finished:
        loop.advance()
    return loop


def load_weights(run):
    """The final agent's tensors, for a run or its directory."""
    return load_file(Path(getattr(run, "path", run)) / "agent" / "model.safetensors")


def have_same_weights(first, second):
    actual, expected = load_weights(first), load_weights(second)
    return actual.keys() == expected.keys() and all(np.array_equal(actual[name], expected[name]) for name in actual)


def wait_until(condition, process):
    deadline = time.monotonic() + 900
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


class StopAt(zoo.Callback):
    """Stops at the first row of metrics from `step` on."""

    def __init__(self, step):
        self.step = step

    def on_metrics(self, run, metrics):
        if run.step >= self.step:
            run.stop()
