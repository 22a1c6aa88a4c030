"""Compiling a graph for the CPU with Inductor, whose interface is semi-private.

A package is a zip of Inductor's Python wrapper and of one library with all of its kernels. Inductor would build a
library for each kernel, and parse its headers for 3 s each time.
"""

import ast
import gc
import inspect
import logging
import os
import platform
import re
import shutil
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx

from zoo.compiler import matmul_rewrite, operator_rewrite
from zoo.utils.resources import PROCESS_DIRECTORY
from zoo.utils.signals import STOP_SIGNALS, block_signals

WRAPPER_NAME = "wrapper.py"
LIBRARY_NAME = "kernels.pyd" if os.name == "nt" else "kernels.so"
# torch's headers give thousands of warnings, and debug information adds a tenth to the compiler's time.
EXTRA_FLAGS = [] if os.name == "nt" else ["-w", "-g0"]

OPTIONS = {
    "fallback_random": True,  # The same random numbers as eager execution.
    "compile_threads": 1,  # No pool of processes that could outlive the run.
    "fx_graph_cache": False,
    "pattern_matcher": False,  # Its patterns are for inference, and those for oneDNN fail on changing weights.
    "graph_partition": False,  # The wrapper is then one function, `call`.
    "alignment_asserts": False,
    "cpp.enable_floating_point_contract_flag": "fast",  # Fused multiply-adds.
    "cpp.vec_isa_ok": True,  # Probing each instruction set with a test program takes 20 s.
    "cpp.use_decompose_tanh": True,  # Through exp, which is several times faster.
}

# A C++ exception, such as an index out of bounds, would abort the process if it reached ctypes.
ENTRY_POINT = """
extern "C" {export} const char* run_{name}(void** pointers) {{
    static thread_local std::string message;
    try {{
        {name}({arguments});
        return nullptr;
    }} catch (const std::exception& error) {{
        return (message = error.what()).c_str();
    }}
}}
"""


def has_compiler() -> bool:
    return any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]))


def describe_target() -> str:
    """Return a description of everything that a compiled package depends on, apart from its graph."""
    cpu = sorted(torch.cpu.get_capabilities().items())
    sources = [inspect.getsource(module) for module in (matmul_rewrite, operator_rewrite, sys.modules[__name__])]
    return repr((torch.__version__, cpu, torch.get_num_threads(), OPTIONS, sources, _describe_cpp_runtime()))


def _describe_cpp_runtime() -> list[object]:
    """Return the C and C++ runtime versions: machines can share a cache, and a package may not load on older ones."""
    libraries = []
    with suppress(OSError):
        mappings = (PROCESS_DIRECTORY / "maps").read_text(encoding="utf-8", errors="replace")
        libraries = re.findall(r"/(lib(?:std)?c\+\+[^/\s]*)", mappings)  # Such as libstdc++.so.6.0.30.
    return [platform.system(), platform.machine(), platform.libc_ver(), platform.mac_ver()[0], sorted(set(libraries))]


def generate_code(graph: fx.GraphModule, example: Sequence[Tensor]) -> Callable[[Path], None]:
    """Generate the code of `graph`. Return a function that compiles it into a package at a path, in any thread."""
    # On import, it warns of a CUDA toolkit without a GPU, which a CPU kernel has no use for.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    with _pause_garbage_collector(), warnings.catch_warnings(action="ignore"):
        from torch._inductor import config, cpp_builder, cpu_vec_isa

        with config.patch(OPTIONS):
            wrapper, kernels = _split_module(*_lower_graph(graph, example))
            options = cpp_builder.CppTorchDeviceOptions(
                vec_isa=cpu_vec_isa.pick_vec_isa(), device_type="cpu", extra_flags=EXTRA_FLAGS
            )
    return partial(_build_package, wrapper, kernels, options)


def _lower_graph(graph: fx.GraphModule, example: Sequence[Tensor]) -> tuple[str, dict[str, Tensor]]:
    """Return the source of Inductor's Python module for `graph`, and the constants that it names."""
    from torch._guards import TracingContext, tracing
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import CacheBase
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir
    from torch._inductor.virtualized import V
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    fakes = [fake_mode.from_tensor(tensor) for tensor in example]
    function = torch.func.functionalize(operator_rewrite.make_rewritten_function(graph, operator_rewrite.CPU_RULES))
    with (
        # Ctrl-C reaches the C++ compiler too, which Inductor runs to read its version.
        block_signals(STOP_SIGNALS),
        enable_deterministic_algorithms(),
        _patch_onednn_lowering(),
        patch.object(AsyncCompile, "cpp_pybinding"),
        patch.object(CacheBase, "get_system", return_value={"hash": ""}),  # It would hash all of Triton, for 0.4 s.
        tempfile.TemporaryDirectory(prefix="zoo-compile-") as directory,
        temporary_cache_dir(directory),
        torch.no_grad(),
    ):
        logging.getLogger("torch._inductor").setLevel(logging.ERROR)
        # One trace rewrites, functionalises and decomposes. AOTAutograd would take three.
        graph = make_fx(function, select_decomp_table(), tracing_mode="fake", _allow_non_fake_inputs=True)(*fakes)
        graph.graph.eliminate_dead_code()
        with tracing(TracingContext(fake_mode)), V.set_fake_mode(fake_mode):
            output: Any = compile_fx_inner(graph, fakes, is_inference=True)
    return output.source_code, output.constants


def _split_module(source: str, constants: dict[str, Tensor]) -> tuple[str, str]:
    """Return a wrapper that needs no import of Inductor, and the C++ source of the kernels that it loads."""
    from torch._inductor.codegen.cpp import get_export_declaration

    # Inductor's `extern_kernels` holds functions of torch, under their own names.
    wrapper, kernels = ["import torch", "from math import inf, nan", "extern_kernels = torch"], []
    statements = ast.parse(source).body
    call = next(each for each in statements if isinstance(each, ast.FunctionDef) and each.name == "call")
    used_names = {node.id for node in ast.walk(call) if isinstance(node, ast.Name)} - {"extern_kernels", *constants}
    for name, tensor in constants.items():
        allocation = f"torch.empty_strided({tuple(tensor.shape)}, {tensor.stride()}, dtype={tensor.dtype})"
        wrapper.append(f"{name} = {allocation}.copy_(torch.tensor({tensor.tolist()}, dtype={tensor.dtype}))")
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), arguments)):
                types, code = map(ast.literal_eval, arguments)
                casts = ", ".join(f"static_cast<{each}>(pointers[{index}])" for index, each in enumerate(types))
                kernels.append(re.sub(r"\bkernel\(", f"{name}(", code, count=1))
                kernels.append(ENTRY_POINT.format(export=get_export_declaration(), name=name, arguments=casts))
                wrapper.append(f"{name} = load_kernel('run_{name}')")
            case ast.Assign([ast.Name(name)]) if name in used_names:
                wrapper.append(ast.unparse(statement))
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                if any((alias.asname or alias.name) in used_names for alias in aliases):
                    wrapper.append(ast.unparse(statement))
    return "\n".join([*wrapper, ast.unparse(call)]), "\n".join(kernels)


def _build_package(wrapper: str, kernels: str, options: Any, path: Path) -> None:
    from torch._inductor.cpp_builder import CppBuilder

    # Ctrl-C reaches the C++ compiler too. It must finish, or the run would continue with another engine.
    with block_signals(STOP_SIGNALS), tempfile.TemporaryDirectory(prefix="zoo-compile-") as directory:
        source_path = Path(directory, "kernels.cpp")
        source_path.write_text(kernels, encoding="utf-8")
        builder = CppBuilder("kernels", str(source_path), options, directory)
        builder.build()
        with zipfile.ZipFile(path, "w") as package:
            package.writestr(WRAPPER_NAME, wrapper)
            package.write(builder.get_target_file_path(), LIBRARY_NAME)


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Inductor allocates millions of objects, and each full collection scans all of them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()  # The objects are now in the oldest generation, so no collection is due at once.
            gc.enable()


@contextmanager
def _patch_onednn_lowering() -> Iterator[None]:
    """Lower oneDNN's matmul to a direct call, since Inductor's own lowering requires constant weights."""
    from torch._inductor import ir, lowering, mkldnn_ir

    def lower_linear(*arguments: Any) -> Any:
        return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*arguments))

    operators = [torch.ops.mkldnn._linear_pointwise.default] if matmul_rewrite.prefers_onednn() else []
    with patch.dict(lowering.lowerings, dict.fromkeys(operators, lower_linear)):
        yield


@contextmanager
def enable_deterministic_algorithms() -> Iterator[None]:
    """Enable deterministic algorithms, without which an embedding's update on two threads varies between runs."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)
