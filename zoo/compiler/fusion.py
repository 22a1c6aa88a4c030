"""Fusing a graph's operators into few Triton kernels, before it is captured as a CUDA graph."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from zoo.compiler import matmul_rewrite, operator_rewrite
from zoo.compiler.inductor import enable_deterministic_algorithms
from zoo.utils.signals import STOP_SIGNALS, block_signals

aten = torch.ops.aten

OPTIONS = {
    "fallback_random": True,  # The same random numbers as eager execution.
    "compile_threads": 1,  # No pool of processes that could outlive the run.
    "pattern_matcher": False,  # Its patterns are for inference, and some are chosen by timing.
    "deterministic": True,  # No timing chooses the order of a sum.
    "triton.autotune_pointwise": False,
    "unroll_reductions_threshold": matmul_rewrite.MAX_UNROLLED_GPU_SIZE + 1,
}
# Up to this many elements, a reduction in one kernel is faster than in two stages.
MAX_UNSPLIT_ELEMENTS = 2**18
# These read only the shape, dtype and layout of their tensor argument.
RANDOM_LIKE_OPERATORS = (aten.rand_like, aten.randn_like, aten.randint_like)


def fuse_graph(graph: fx.GraphModule, example: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """Return a function with the same arguments and results as `graph`. `example` is neither copied nor modified."""
    from torch._inductor import standalone_compile

    options = OPTIONS | {"split_reductions": _count_max_elements(graph) > MAX_UNSPLIT_ELEMENTS}
    function = operator_rewrite.make_rewritten_function(graph, operator_rewrite.GPU_RULES)
    graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*example)
    draws, noise = _hoist_random_operators(graph)
    with (
        # Ctrl-C reaches Triton's compilers too. They must finish, or the run would continue with other kernels.
        block_signals(STOP_SIGNALS),
        enable_deterministic_algorithms(),
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
    ):
        fused: Any = standalone_compile(
            graph, [*noise, *example], dynamic_shapes="from_example_inputs", options={"config_patches": options}
        )
    return lambda *tensors: fused(*[draw() for draw in draws], *tensors)


def _count_max_elements(graph: fx.GraphModule) -> int:
    """Return the size of the largest tensor that `graph` computes. Views don't count, since storage can be huge."""
    nodes = [node for node in graph.graph.nodes if node.op == "call_function"]
    values = [node.meta.get("val") for node in nodes if not getattr(node.target, "is_view", False)]
    return max((value.numel() for value in values if isinstance(value, Tensor)), default=0)


def _hoist_random_operators(module: fx.GraphModule) -> tuple[list[Callable[[], Tensor]], list[Tensor]]:
    """Make the random tensors the first inputs, since Inductor may reorder operators that share no data.

    Return a function that draws each, in eager order, and an example of each. If a draw depends on a tensor's values,
    none can move ahead of it, and the graph is left as it is.
    """
    graph = module.graph
    nodes = [node for node in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())]
    if any(node.all_input_nodes and node.target.overloadpacket not in RANDOM_LIKE_OPERATORS for node in nodes):
        return [], []
    draws: list[Callable[[], Tensor]] = []
    examples, first = [], next(iter(graph.nodes))
    for node in nodes:
        value = node.meta["val"]
        examples.append(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device))
        arguments = fx.node.map_arg(node.args, lambda _: examples[-1])
        draws.append(partial(node.target, *arguments, **node.kwargs))
        with graph.inserting_before(first):
            placeholder = graph.placeholder(f"noise{len(draws)}")
        placeholder.meta = copy.copy(node.meta)
        node.replace_all_uses_with(placeholder)
        graph.erase_node(node)
    graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    return draws, examples
