"""The conformance checks. Each returns a description of its result, or raises `CheckFailed` or `CheckSkipped`.

A check's function name is the name that `zoo plugin check --only` takes.
"""

import logging
from collections.abc import Callable
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np

from zoo import api
from zoo.compiler.inductor import has_compiler
from zoo.envs.spaces import Array
from zoo.kit.trial import Trial
from zoo.storage.agent_config import WEIGHTS, AgentConfig
from zoo.storage.run_directory import RunDirectory
from zoo.storage.weights import read_arrays
from zoo.training.run import Callback, Run
from zoo.utils.formatting import format_number

# Lower than the goal that ends the run, since the final score comes from other episodes.
MIN_RETURN = 0.8
# Compiled code rounds differently. A different update rule changes the weights by far more.
MAX_DRIFT = 1e-3


class CheckFailed(Exception):
    """The algorithm violates the plugin contract."""


class CheckSkipped(Exception):
    """The check does not apply to the algorithm, or can't run on this machine."""


def learns(trial: Trial) -> str:
    return _require_min_return(trial.trained_run)


def loads(trial: Trial) -> str:
    """Compare the loaded agent's score with the in-memory policy's. A score includes a checksum of the actions."""
    run = trial.trained_run
    assert run.score
    if api.evaluate(run.path, trial.env, episodes=run.score.episodes) != run.score:
        raise CheckFailed("the loaded agent acts differently; keep all of the actor's tensors in parameters or buffers")
    return f"the same actions in {run.score.episodes} episodes"


def reproduces(trial: Trial) -> str:
    if not trial.algorithm.reproducible:
        raise CheckSkipped("it declares that a seed does not fix its weights")
    advice = "draw random numbers with torch, and keep no state outside the learner"
    _require_reference_weights(trial, trial.train_short("again"), f"one seed gave two results; {advice}")
    return "the same weights from one seed"


def resumes(trial: Trial) -> str:
    stopped = trial.train_short("resumed", callbacks=[_StopAt(trial.stop_step)])
    stop_step, run = stopped.step, api.resume(stopped.path, env=trial.env, progress=False)
    if not trial.algorithm.reproducible:
        if not stop_step < run.step or not _compute_weight_change(run, stop_step).any():
            raise CheckFailed(f"it learned nothing more after a stop at step {stop_step:,}")
        return f"continues from step {stop_step:,}; not reproducible, so not compared"
    advice = "keep all that changes in parameters or buffers"
    _require_reference_weights(trial, run, f"a stop at step {stop_step:,} changed the result; {advice}")
    return f"the same weights after a stop at step {stop_step:,}"


def exports(trial: Trial) -> str:
    """`api.export` runs each file and compares its actions with the agent's."""
    for name in ("onnx", "pt2"):
        api.export(trial.trained_run.path, trial.directory / f"agent.{name}")
    return "ONNX and pt2 act as the agent does"


def compiles(trial: Trial) -> str:
    if trial.settings.engine == "eager":
        raise CheckSkipped("its settings choose the eager engine")
    if not has_compiler():
        raise CheckSkipped("no C++ compiler is installed")
    if not trial.algorithm.reproducible:
        return f"{_require_min_return(_train_compiled(trial.train_to_goal))}; not reproducible, so not compared"
    change, run = _compute_reference_change(trial), _train_compiled(trial.train_short)
    # Not the largest difference, because Adam magnifies rounding in the few weights that have no true gradient.
    errors = np.abs(_compute_weight_change(run) - change)[change != 0]
    drift = np.quantile(errors, 0.9) / np.median(np.abs(change[change != 0]))
    detail = f"weights differ from eager ones by {drift:.4%} of their movement"
    if not drift <= MAX_DRIFT:
        raise CheckFailed(f"{detail}; the update depends on something that a trace freezes")
    return detail


CHECKS = {check.__name__: check for check in (learns, loads, reproduces, resumes, exports, compiles)}


class _StopAt(Callback):
    def __init__(self, step: int) -> None:
        self.step = step

    def on_metrics(self, run: Run, metrics: dict[str, Any]) -> None:
        if run.step >= self.step:
            run.stop()


def _read_weights(run: Run, step: int) -> dict[str, Array]:
    return read_arrays(RunDirectory(run.path).checkpoints / str(step) / WEIGHTS)


def _require_min_return(run: Run) -> str:
    assert run.score
    detail = f"returns {format_number(run.score.mean_return)} after {run.step:,} steps"
    if run.score.mean_return < MIN_RETURN:
        raise CheckFailed(f"{detail}; a random policy returns 0, and a pass takes {MIN_RETURN}")
    return detail


def _train_compiled(train: Callable[..., Run]) -> Run:
    """Call `train` with the compiled engine. If it falls back to eager, fail with the warning that it logged."""
    handler, logger = BufferingHandler(capacity=1000), logging.getLogger("zoo")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        run = train("compiled", engine="compiled")
    finally:
        logger.removeHandler(handler)
    if AgentConfig.from_directory(RunDirectory(run.path).agent).settings["engine"] != "compiled":
        raise CheckFailed(" ".join(record.getMessage() for record in handler.buffer) or "it ran eagerly")
    return run


def _require_reference_weights(trial: Trial, run: Run, message: str) -> None:
    _compute_reference_change(trial)
    actual, expected = _read_weights(run, run.step), _read_weights(trial.reference_run, trial.reference_run.step)
    if not all(np.array_equal(actual[name], expected[name]) for name in expected):
        raise CheckFailed(message)


def _compute_reference_change(trial: Trial) -> Array:
    """Return the reference run's weight change. It must be non-zero, since two untrained runs are trivially equal."""
    run = trial.reference_run
    if not (change := _compute_weight_change(run)).any():
        raise CheckFailed(f"the actor did not change in {run.step:,} steps, so there is nothing to compare")
    return change


def _compute_weight_change(run: Run, start_step: int = 0) -> Array:
    """Return the change in the actor's weights since `start_step`, as one flat array."""
    first, last = _read_weights(run, start_step), _read_weights(run, run.step)
    names = [name for name in sorted(last) if name.startswith("actor.")]
    return np.concatenate([np.subtract(last[name], first[name], dtype=float).ravel() for name in names])
