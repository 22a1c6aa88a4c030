"""Running a compiled package on the CPU: its calls are recorded once on fixed buffers, and then replayed.

A replay allocates nothing and builds no views, so it is faster than a C++ wrapper, which takes 10 s to compile.
"""

import ctypes
import os
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from zoo.compiler.errors import UntraceableError
from zoo.compiler.inductor import LIBRARY_NAME, WRAPPER_NAME
from zoo.compiler.tracing import get_storage_address

aten = torch.ops.aten

# An operator with no `out`, such as a convolution, is replayed with a copy of its result. Beyond this many bytes in
# one call, the copies cost more than the wrapper's Python.
MAX_COPIED_BYTES = 2**23
# Each of these allocates a tensor and calls this method on it, so the method alone draws the same numbers.
IN_PLACE_DRAWS: dict[Any, str] = {
    **dict.fromkeys([aten.randn.default, aten.randn_like.default], "normal_"),
    **dict.fromkeys([aten.rand.default, aten.rand_like.default], "uniform_"),
}

Step = Callable[[], object]


class Package:
    """A loaded package. Calling it runs Inductor's wrapper, which calls the fused kernels and torch's operators."""

    def __init__(self, content: bytes) -> None:
        self._recorder: _Recorder | None = None
        with (
            zipfile.ZipFile(BytesIO(content)) as archive,
            tempfile.TemporaryDirectory(prefix="zoo-load-", ignore_cleanup_errors=True) as directory,
        ):
            source, path = archive.read(WRAPPER_NAME), archive.extract(LIBRARY_NAME, directory)
            try:
                self._library = ctypes.CDLL(path)
            except OSError as error:
                reason = str(error).rpartition(f"{os.sep}{LIBRARY_NAME}: ")[2][:160]
                raise UntraceableError(
                    f"its compiled library can't be loaded ({reason}); the temporary directory must allow execution"
                ) from error
        namespace: dict[str, Any] = {"load_kernel": self._load_kernel}
        exec(source, namespace)
        self._call = namespace["call"]

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        results: Sequence[Tensor] = self._call(list(tensors))
        return results

    def record_graph(self, function: Callable[[], Sequence[Tensor]]) -> tuple[Step, list[Tensor]]:
        """Run `function`, which calls this package. Return a function that replays it, and its list of results."""
        self._recorder = recorder = _Recorder()
        try:
            with recorder:
                results = list(function())
        finally:
            self._recorder = None
        if recorder.copied_bytes > MAX_COPIED_BYTES:
            return lambda: _copy_tensors(results, function()), results
        steps = recorder.steps

        def replay() -> None:
            for step in steps:
                step()

        return replay, results

    def _load_kernel(self, name: str) -> Callable[..., None]:
        kernel = self._library[name]
        kernel.restype = ctypes.c_char_p

        def call_kernel(*tensors: Tensor) -> None:
            pointers = (ctypes.c_void_p * len(tensors))(*[tensor.data_ptr() for tensor in tensors])
            step = partial(_call_kernel, kernel, pointers, tensors)
            step()
            if self._recorder:
                self._recorder.steps.append(step)

        return call_kernel


def _call_kernel(kernel: Callable[[Any], bytes | None], pointers: Any, tensors: Sequence[Tensor]) -> None:
    """`tensors` keeps the memory at `pointers` allocated."""
    if message := kernel(pointers):
        raise RuntimeError(message.decode(errors="replace"))


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.copied_bytes = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step = partial(func, *args, **(kwargs or {}))
        result = step()
        results = _list_tensors(result)
        if result is not None and not results:  # It reads metadata, such as an address.
            return result
        addresses = set(map(get_storage_address, _list_tensors((args, kwargs))))
        if addresses.issuperset(map(get_storage_address, results)):
            self.steps.append(step)
        elif method_name := IN_PLACE_DRAWS.get(func):
            self.steps.append(getattr(result, method_name))
        elif isinstance(result, Tensor):
            self.steps.append(lambda: result.copy_(step()))
        else:
            self.steps.append(lambda: _copy_tensors(results, _list_tensors(step())))
        self.copied_bytes += sum(each.nbytes for each in results if get_storage_address(each) not in addresses)
        return result


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
