"""Recording a function as a CUDA graph, which launches all of its kernels in one call."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# cuBLAS and cuDNN initialise in their first calls, which a capture forbids.
WARM_UP_CALLS = 3


def record_graph(
    function: Callable[[], Sequence[Tensor]], device: torch.device
) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """Capture `function`. Return a function that replays it, and the result tensors that each replay overwrites."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_CALLS):
                function()
        with torch.cuda.graph(graph, stream=stream):
            results = function()
    return graph.replay, results
