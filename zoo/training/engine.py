"""Running a learner's functions eagerly or compiled. Both engines run the same code."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from zoo.compiler.errors import PythonSideEffectError, UntraceableError
from zoo.data.batches import TensorFunction
from zoo.learner.base import Learner
from zoo.learner.fine_tuning import ActorStepSchedule
from zoo.learner.metrics import DeviceMetrics, HostMetrics
from zoo.utils.errors import ZooError

logger = logging.getLogger("zoo")

# On the CPU, everything runs eagerly until this many updates are done, so that the C++ compiler works on one graph
# while the code of the next is generated. A count, so that the weights depend on neither the cache nor a resume.
EAGER_UPDATES = 2


class Engine:
    """`roots` names every object whose tensors the accelerated functions read or change."""

    def __init__(self, learner: Learner[Any], compiled: bool, **roots: Any) -> None:
        self.learner, self.compiled = learner.eval(), compiled
        lengths = [getattr(learner.settings, name, 0) or 0 for name in ("actor_warmup_updates", "actor_ramp_updates")]
        self._actor_schedule = ActorStepSchedule(learner, *lengths) if any(lengths) else None
        self._device, self._is_on_host = learner.updates.device, is_on_host(learner)
        self._metrics = HostMetrics() if self._is_on_host else DeviceMetrics(self._device)
        self.roots = {"learner": learner, "actor_schedule": self._actor_schedule, "metrics": self._metrics, **roots}
        self._has_compiled = False
        with learner.training_mode():
            pass  # Its first use stores a list, which would look like a side effect of the update.

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each scalar that updates have returned.

        On an accelerator, reading it waits for the device, and raises `DivergedError` if any value so far was not
        finite. On the CPU, the update itself raises.
        """
        return self._metrics.read()

    @metrics.setter
    def metrics(self, values: Mapping[str, float]) -> None:
        self._metrics.load(values)

    def make_updater(
        self, make_batch: Callable[[dict[str, Tensor]], Any], output_names: Sequence[str] = ()
    ) -> TensorFunction:
        """Return a function that performs one update on `make_batch(tensors)`.

        That function returns the results named in `output_names`, and stores the others in `metrics`.
        """
        learner, counter, schedule = self.learner, self.learner.update_counter, self._actor_schedule
        metrics, is_on_host = self._metrics, self._is_on_host
        method_name = f"{type(learner).__name__}.update"

        def update(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            with learner.training_mode(), schedule.scale_step() if schedule else nullcontext():
                results = learner.update(make_batch(tensors))
            if not (isinstance(results, dict) and all(isinstance(value, Tensor) for value in results.values())):
                raise ZooError(f"{method_name} should return a dict of tensors, such as {{'loss': loss}}.")
            if missing := [name for name in output_names if name not in results]:
                raise ZooError(f"{method_name} must return {missing[0]!r}, which is in Sampler.output_names.")
            scalars = {name: tensor for name, tensor in results.items() if name not in output_names}
            if name := next((name for name, tensor in scalars.items() if tensor.numel() != 1), None):
                raise ZooError(f"{method_name} returned {name!r}, which is not a scalar or in Sampler.output_names.")
            learner.updates.add_(1)
            if is_on_host:
                return results
            metrics.record(scalars)
            return {name: results[name] for name in output_names}

        accelerated = self.accelerate(update, "the update", reuse_outputs=not output_names)

        def run_update(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            results = accelerated(tensors)
            outputs = {name: results.pop(name).detach() for name in output_names}
            if is_on_host:
                metrics.record(results)
            counter.updates += 1
            return outputs

        return run_update

    def accelerate(
        self, function: TensorFunction, name: str, should_compile: bool = True, reuse_outputs: bool = False
    ) -> TensorFunction:
        """Compile `function` at its first call with each set of shapes and outcomes of `every`.

        Inputs must be contiguous, and on the CPU or the learner's device. Without `should_compile`, the function is
        only checked for side effects, since Python state that it changes could reach the update. With
        `reuse_outputs`, a call may overwrite the results of the previous one, which saves their copies.
        """
        variants: dict[Hashable, TensorFunction] = {}
        counter, eager_updates = self.learner.update_counter, EAGER_UPDATES if self._is_on_host else 0
        periods: dict[int, None] = {}  # Those that this function has passed to `every`.

        def run_eagerly(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            return function(self._move_to_device(inputs))

        def make_variant(inputs: dict[str, Tensor]) -> TensorFunction:
            from zoo.compiler import pipeline  # Eager runs are spared a second of imports.

            counter.periods.clear()
            trace = pipeline.trace_with_checks(function, inputs, self.roots)
            periods.update(counter.periods)
            if not should_compile:
                return run_eagerly
            self._has_compiled = True
            variant = pipeline.compile_trace(trace, inputs, name)
            return variant if reuse_outputs else _clone_outputs(variant)

        def run_variant(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            if not self.compiled:
                return run_eagerly(inputs)
            shapes = tuple([tensor.shape for tensor in inputs.values()])
            try:
                if not (variant := variants.get((counter.get_outcomes(periods), shapes))):
                    variant = make_variant(self._move_to_device(inputs))
                    variants[counter.get_outcomes(periods), shapes] = variant
                return variant(inputs) if counter.updates >= eager_updates else run_eagerly(inputs)
            except UntraceableError as error:
                logger.warning("Running eagerly: %s is not compiled, because %s.", name, error)
                self.compiled = False
                return error.results if isinstance(error, PythonSideEffectError) else run_eagerly(inputs)

        return run_variant

    def close(self) -> None:
        """Wait for any C++ compiler that is still running, so that it does not outlive a short run."""
        if self._has_compiled:
            from zoo.compiler.cache import wait_for_builds

            wait_for_builds()

    def _move_to_device(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._is_on_host:
            return inputs
        # CUDA has read pageable memory by the time the call returns, which other devices don't promise.
        non_blocking = self._device.type == "cuda"
        return {name: tensor.to(self._device, non_blocking=non_blocking) for name, tensor in inputs.items()}


def is_on_host(learner: Learner[Any]) -> bool:
    return learner.updates.is_cpu


def _clone_outputs(function: TensorFunction) -> TensorFunction:
    return lambda inputs: {name: tensor.clone() for name, tensor in function(inputs).items()}
