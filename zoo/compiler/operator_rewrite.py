"""Replacing a graph's operators with forms that Inductor compiles to faster code."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from zoo.compiler.matmul_rewrite import materialize_tensor, rewrite_gpu_matmul, rewrite_matmul

aten = torch.ops.aten

Rules = Mapping[Any, Callable[..., Any]]
"""For an operator, a function with its arguments that returns its result, or None to keep the operator."""

# tanh(x) = x * P(x^2) / Q(x^2), fitted by weighted least squares on [0, TANH_LIMIT], beyond which float32 gives 1. The
# relative error is under 4e-7 in float32. Coefficients start from the highest power.
TANH_NUMERATOR = (1.34198199e-08, 2.06612622e-05, 0.00349899591, 0.133839801, 1.0)
TANH_DENOMINATOR = (7.80472874e-07, 0.000329103816, 0.0258902069, 0.46717301, 1.0)
TANH_LIMIT = 9.0
# On fewer elements, the time saved is too little to amortise generating the code of 20 more operators.
MIN_RATIONAL_TANH_SIZE = 4096


def make_rewritten_function(graph: fx.GraphModule, rules: Rules) -> Callable[..., Any]:
    """Return a function to trace, which runs `graph` with `rules` applied."""
    rewriter = _Rewriter(graph, rules)
    return lambda *inputs: rewriter.run(*inputs)


def rewrite_tanh(x: Tensor) -> Tensor | None:
    """Return tanh(x) from multiply-adds and one division, which take a fraction of the time of an exponential."""
    if x.dtype != torch.float32 or x.numel() < MIN_RATIONAL_TANH_SIZE:
        return None
    x = x.clamp(-TANH_LIMIT, TANH_LIMIT)
    square = x * x
    result = x * _evaluate_polynomial(TANH_NUMERATOR, square) / _evaluate_polynomial(TANH_DENOMINATOR, square)
    return _materialize_if_contiguous(result.clamp(-1, 1))


def _evaluate_polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    result = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


def _rewrite_softplus(x: Tensor, *arguments: Any) -> Tensor:
    """Give it a loop of its own, which is vectorised. Inlined in a sum over a few actions, it would be scalar."""
    return _materialize_if_contiguous(aten.softplus.default(_materialize_if_contiguous(x), *arguments))


def _rewrite_expm1(x: Tensor) -> Tensor:
    """Compute Adam's bias corrections once, and not for each parameter."""
    return _materialize_if_contiguous(x.expm1())


def _remove_detach(x: Tensor) -> Tensor:
    """Autograd leaves one for each saved tensor, and each node takes time to trace."""
    return x


def _materialize_if_contiguous(tensor: Tensor) -> Tensor:
    """Later views in the graph were traced for the tensor's layout, so it must not change."""
    return materialize_tensor(tensor) if tensor.is_contiguous() else tensor


def _rewrite_batch_norm(*arguments: Any) -> Any:
    """Return the result of the variant whose schema declares that it modifies the running statistics."""
    running_mean = arguments[3]
    return None if running_mean is None else aten._native_batch_norm_legit.default(*arguments)


def _make_matmul_rules(rewrite: Callable[..., Tensor | None]) -> Rules:
    def rewrite_with_bias(bias: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
        return rewrite(left, right, bias)

    rules = dict.fromkeys([aten.mm.default, aten.bmm.default], rewrite)
    return rules | dict.fromkeys([aten.addmm.default, aten.baddbmm.default], rewrite_with_bias)


GPU_RULES = _make_matmul_rules(rewrite_gpu_matmul)
CPU_RULES: Rules = {
    **_make_matmul_rules(rewrite_matmul),
    aten.detach.default: _remove_detach,
    aten.tanh.default: rewrite_tanh,
    aten.softplus.default: _rewrite_softplus,
    aten.expm1.default: _rewrite_expm1,
    aten.native_batch_norm.default: _rewrite_batch_norm,
}


class _Rewriter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, rules: Rules) -> None:
        super().__init__(graph)
        self._rules = rules

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = self._rules[target](*args) if target in self._rules and not kwargs else None
        return target(*args, **kwargs) if result is None else result
