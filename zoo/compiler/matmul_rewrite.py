"""Rewriting a graph's matmuls into faster forms before compilation."""

import torch
from torch import Tensor

# A matmul with a dimension of at most this size is fastest as a plain loop, which fuses with its neighbours.
MAX_UNROLLED_SIZE = 4
# For a few observations, a loop is faster than a call to MKL up to this many multiply-adds.
MAX_FUSED_ACTING_OPERATIONS = 2**14
# MKL is up to four times slower on a partial block of columns, so a narrow result is computed transposed.
MKL_BLOCK_COLUMNS = 16
# oneDNN takes 15 microseconds to start, so it is faster only from this many multiply-adds.
MIN_ONEDNN_OPERATIONS = 2**21
# On a GPU, a kernel's launch costs more than this many multiply-adds in a sum that fuses with its neighbours.
MAX_FUSED_GPU_OPERATIONS = 2**18
# A sum of at most this many terms is unrolled into an elementwise kernel, which stays faster for larger matmuls.
MAX_UNROLLED_GPU_SIZE = 32
MAX_UNROLLED_GPU_OPERATIONS = 2**22


def prefers_onednn() -> bool:
    """Return whether oneDNN is faster than torch's default, MKL, which uses half of an AMD processor's vector width."""
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu["cpu_name"] and bool(cpu.get("avx512_f"))


def rewrite_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Return `left @ right + bias` for matrices or batches of them, or None if the default operator is fastest."""
    rows, inner, columns = *left.shape[-2:], right.shape[-1]
    if left.dtype != torch.float32:
        return None
    # MKL pads a narrow result to a whole block of columns.
    if columns > 1 and rows * inner * max(columns, 32) >= MIN_ONEDNN_OPERATIONS and prefers_onednn():
        result = _multiply_with_onednn(left, right)
    elif rows <= MAX_UNROLLED_SIZE and left.stride(-1) == 1 and rows * inner * columns > MAX_FUSED_ACTING_OPERATIONS:
        result = left @ right
    elif inner <= MAX_UNROLLED_SIZE:
        terms = [left[..., k : k + 1] * right[..., k : k + 1, :] for k in range(inner)]
        result = sum(terms[1:], terms[0])
    elif rows <= MAX_UNROLLED_SIZE:
        result = _sum_weighted_rows(left.mT, right)
    elif columns <= MAX_UNROLLED_SIZE and left.stride(-1) == 1:
        result = torch.stack([(left * column).sum(-1) for column in materialize_tensor(right.mT).split(1, -2)], -1)
    elif columns <= MAX_UNROLLED_SIZE:
        result = _sum_weighted_rows(right, left.mT).mT
    elif columns < min(rows, 2 * MKL_BLOCK_COLUMNS) and columns % MKL_BLOCK_COLUMNS:
        result = (right.mT @ left.mT).mT
    else:
        result = left @ right  # The bias fuses with the activation.
    # Later views in the graph were traced for the default operator's layout.
    return (result if bias is None else result + bias).contiguous()


def rewrite_gpu_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Return `left @ right + bias` in the form that takes the fewest kernels, or None to keep the default operator."""
    if left.dtype != torch.float32:
        return None
    is_unrolled = left.shape[-1] <= MAX_UNROLLED_GPU_SIZE
    if left.numel() * right.shape[-1] <= (MAX_UNROLLED_GPU_OPERATIONS if is_unrolled else MAX_FUSED_GPU_OPERATIONS):
        result = (left.unsqueeze(-2) * right.mT.unsqueeze(-3)).sum(-1)
    else:
        result = left @ right  # The bias fuses with the activation.
    return (result if bias is None else result + bias).contiguous()


def _sum_weighted_rows(weights: Tensor, matrix: Tensor) -> Tensor:
    """Return `weights.mT @ matrix`, reading `matrix` along its rows."""
    return torch.stack([(column * matrix).sum(-2) for column in weights.split(1, -1)], -2)


def materialize_tensor(tensor: Tensor) -> Tensor:
    """Store `tensor` in row-major order. Inductor would otherwise recompute it at each use."""
    from torch._inductor.inductor_prims import force_stride_order

    materialized: Tensor = force_stride_order(tensor, torch.empty(tensor.shape, device="meta").stride())
    return materialized


def _multiply_with_onednn(left: Tensor, right: Tensor) -> Tensor:
    if left.ndim == 3:
        return torch.stack([_multiply_with_onednn(*pair) for pair in zip(left, right, strict=True)])
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(left.contiguous(), right.mT, None, "none", [], "")
    return result
