"""Tracing of a tensor function into one graph, whose inputs include the state that it modifies in place."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from zoo.compiler.errors import UntraceableError
from zoo.data.batches import TensorFunction

aten = torch.ops.aten
# Methods that copy a tensor's value into Python, where a trace would record it as a constant.
VALUE_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "__repr__"}


@dataclass(frozen=True)
class Trace:
    """`graph` takes `state`, then the function's own inputs, and returns the values of `outputs`."""

    graph: fx.GraphModule
    state: list[Tensor]
    mutable_state: list[Tensor]
    """The tensors of `state` that are not read-only."""
    outputs: list[str]
    digest: str


def trace(
    function: TensorFunction, inputs: dict[str, Tensor], mutable: Iterable[Tensor], read_only: Iterable[Tensor] = ()
) -> Trace:
    """Trace `function`, with `mutable` and `read_only` as state. This executes it, so the caller must restore them."""
    outputs: list[str] = []

    def flat_function(*tensors: Tensor) -> list[Tensor]:
        with _ValueReadGuard():
            results = function(dict(zip(inputs, tensors, strict=True)))
        outputs.extend(results)
        # A copy, since a result may be an input or a view of state that later changes.
        return [result.detach().clone() for result in results.values()]

    graph = make_fx(flat_function)(*[tensor.clone() for tensor in inputs.values()])
    _check_static_shapes(graph)
    mutable_addresses = set(map(get_storage_address, mutable))
    state = _lift_state(graph, mutable_addresses | set(map(get_storage_address, read_only)))
    digest = hashlib.sha256(graph.code.encode())
    digest.update(repr([(tensor.shape, tensor.dtype) for tensor in [*state, *inputs.values()]]).encode())
    for node in graph.graph.find_nodes(op="get_attr"):
        constant = getattr(graph, node.target)
        digest.update(repr((constant.dtype, constant.shape, constant.tolist())).encode())
    mutable_state = [tensor for tensor in state if get_storage_address(tensor) in mutable_addresses]
    return Trace(graph, state, mutable_state, outputs, digest.hexdigest())


def get_storage_address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def get_full_storage(tensor: Tensor) -> Tensor:
    """Return the entire storage of `tensor` as a 1-D view."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


class TensorSnapshot:
    """Copies of the storages of `tensors`, and the RNG states of the CPU and their GPUs, to undo a trial call."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = {get_storage_address(each): get_full_storage(each) for each in tensors if each.numel()}
        self._copies = [(storage, storage.clone()) for storage in storages.values()]
        self._cpu_rng_state = torch.get_rng_state()
        gpus = {storage.device for storage in storages.values() if storage.is_cuda}
        self._gpu_rng_states = {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}

    def restore(self) -> None:
        for storage, saved in self._copies:
            storage.copy_(saved)
        torch.set_rng_state(self._cpu_rng_state)
        for gpu, rng_state in self._gpu_rng_states.items():
            torch.cuda.set_rng_state(rng_state, gpu)


class _ValueReadGuard(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in VALUE_READS:
            raise UntraceableError(f"it reads a tensor's value in Python ({func.__name__})")
        return func(*args, **(kwargs or {}))


def _check_static_shapes(graph: fx.GraphModule) -> None:
    for node in graph.graph.nodes:
        is_dynamic = torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
        if node.target is aten.index.Tensor:
            is_dynamic = any(index and index.meta["val"].dtype == torch.bool for index in node.args[1])
        if is_dynamic:
            raise UntraceableError(f"a shape depends on a tensor's values ({node.target})")


def _lift_state(module: fx.GraphModule, addresses: set[int]) -> list[Tensor]:
    """Make each storage at `addresses` a graph input, and each weight a view of it instead of a constant."""
    graph = module.graph
    first = next(iter(graph.nodes))
    lifted: dict[int, tuple[Tensor, fx.Node]] = {}
    lifted_names = set()
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(module, node.target)
        address = get_storage_address(tensor)
        if address not in addresses or not tensor.numel():
            continue
        if address not in lifted:
            with graph.inserting_before(first):
                lifted[address] = get_full_storage(tensor), graph.placeholder(f"state{len(lifted)}")
        start, source = tensor.storage_offset(), lifted[address][1]
        with graph.inserting_before(node):
            if tensor.is_contiguous():
                storage_slice = graph.call_function(aten.slice.Tensor, (source, 0, start, start + tensor.numel()))
                view = graph.call_function(aten.view.default, (storage_slice, list(tensor.shape)))
            else:
                view = graph.call_function(aten.as_strided.default, (source, [*tensor.shape], tensor.stride(), start))
        node.replace_all_uses_with(view)
        graph.erase_node(node)
        lifted_names.add(node.target)
    for name in lifted_names:
        delattr(module, name)  # Or the package would hold a copy of the weights.
    graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    return [tensor for tensor, _ in lifted.values()]
