"""Compilation of a function into a kernel, after checks that this preserves its behaviour."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from zoo.compiler import cuda_graphs, fusion, inductor
from zoo.compiler.cache import Build, request_package
from zoo.compiler.capture import capture_trace
from zoo.compiler.cpu_graphs import Package
from zoo.compiler.errors import PythonSideEffectError, UntraceableError, summarize_error
from zoo.compiler.side_effects import PythonStateSnapshot
from zoo.compiler.tracing import TensorSnapshot, Trace, trace
from zoo.data.batches import TensorFunction

logger = logging.getLogger("zoo")


def trace_with_checks(function: TensorFunction, inputs: dict[str, Tensor], roots: Mapping[str, Any]) -> Trace:
    """Call `function` eagerly to detect side effects, then trace it twice. Tensors and torch's RNGs are restored.

    `roots` names the objects from which its state is reachable. Raises `UntraceableError` if a check fails.
    """
    before = PythonStateSnapshot(roots)
    mutable = before.list_mutable_tensors()
    snapshot = TensorSnapshot([*mutable, *inputs.values()])
    results = function(inputs)
    if changed := before.find_first_change(PythonStateSnapshot(roots)):
        raise PythonSideEffectError(changed, results)
    traces = []
    try:
        for _ in range(2):
            snapshot.restore()
            traces.append(trace(function, inputs, mutable, before.read_only_tensors))
    except UntraceableError:
        raise
    except Exception as error:
        raise UntraceableError(f"tracing it failed ({summarize_error(error)})") from error
    finally:
        snapshot.restore()
    if traces[0].digest != traces[1].digest:
        raise UntraceableError("two traces of it differ, so it depends on something besides tensors")
    return traces[0]


def compile_trace(traced: Trace, inputs: dict[str, Tensor], name: str) -> TensorFunction:
    """Return `traced` compiled for the device of `inputs`. Its results are valid until its next call.

    On the CPU, the C++ compiler runs in the background, so the first call may wait for it or raise `UntraceableError`.
    `name` is for the log.
    """
    return _compile_for_cuda(traced, inputs, name) if is_on_cuda(inputs) else _compile_for_cpu(traced, inputs, name)


def is_on_cuda(inputs: dict[str, Tensor]) -> bool:
    return any(tensor.is_cuda for tensor in inputs.values())


def _compile_for_cuda(traced: Trace, inputs: dict[str, Tensor], name: str) -> TensorFunction:
    example = [*traced.state, *inputs.values()]
    record = partial(cuda_graphs.record_graph, device=example[-1].device)
    try:
        return capture_trace(traced, fusion.fuse_graph(traced.graph, example), inputs, record)
    except Exception as error:
        logger.debug("Fusing failed.", exc_info=True)
        logger.warning("Capturing %s unfused, because fusing its kernels failed (%s).", name, summarize_error(error))
    try:
        return capture_trace(traced, traced.graph, inputs, record)
    except RuntimeError as error:
        raise UntraceableError(f"capturing it as a CUDA graph failed ({summarize_error(error)})") from error


def _compile_for_cpu(traced: Trace, inputs: dict[str, Tensor], name: str) -> TensorFunction:
    example = {key: tensor.clone() for key, tensor in inputs.items()}

    def generate_code() -> Build:
        if not inductor.has_compiler():
            raise UntraceableError("no C++ compiler is installed")
        logger.info("Compiling %s; later runs reuse it.", name)
        with _convert_compiler_errors(), torch.random.fork_rng(devices=[]):
            return inductor.generate_code(traced.graph, [*traced.state, *example.values()])

    content = request_package(traced.digest, generate_code)

    @cache
    def load_function() -> TensorFunction:
        with _convert_compiler_errors():
            package = Package(content.result())
            return capture_trace(traced, package, example, package.record_graph)

    return lambda inputs: load_function()(inputs)


@contextmanager
def _convert_compiler_errors() -> Iterator[None]:
    try:
        yield
    except UntraceableError:
        raise
    except Exception as error:
        logger.debug("The compiler failed.", exc_info=True)
        raise UntraceableError(f"compiling it failed ({summarize_error(error)})") from error
