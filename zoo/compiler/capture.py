"""Running a trace on fixed buffers, as CUDA graphs and the CPU's recorded calls both require."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from zoo.compiler.tracing import TensorSnapshot, Trace
from zoo.data.batches import TensorFunction

GraphRecorder = Callable[[Callable[[], Sequence[Tensor]]], tuple[Callable[[], object], Sequence[Tensor]]]
"""Runs a function, and returns one that replays it and the result tensors that each replay overwrites."""


def capture_trace(
    traced: Trace, function: Callable[..., Sequence[Tensor]], inputs: dict[str, Tensor], record: GraphRecorder
) -> TensorFunction:
    """Return a function that replays `function`, which is `traced.graph` or a compiled form of it.

    Addresses are fixed, so inputs are copied in, from any device, and the next call overwrites the results.
    """
    static_inputs = [tensor.detach().clone() for tensor in inputs.values()]
    snapshot = TensorSnapshot([*traced.mutable_state, *static_inputs])
    try:
        with torch.no_grad():
            replay, results = record(lambda: function(*traced.state, *static_inputs))
    finally:
        snapshot.restore()
    outputs = dict(zip(traced.outputs, results, strict=True))

    def run_graph(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        torch._foreach_copy_(static_inputs, list(inputs.values()), non_blocking=True)
        replay()
        return outputs.copy()

    return run_graph
