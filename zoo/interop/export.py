"""Tracing an agent's policy, and writing it in one of the formats in formats.py."""

import importlib
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from zoo.agents.agent import Agent
from zoo.data.batches import Arrays
from zoo.interop.export_check import NEXT_STATE, STATE, check_export, make_example_inputs
from zoo.interop.formats import FORMATS
from zoo.nn.policy import Policy
from zoo.utils.errors import ZooError, match_name, name_option
from zoo.utils.files import write_output
from zoo.utils.torch_state import borrowed_process

OPSETS = range(15, 24)
# A batch of 0 or 1 would be traced as a constant, and a common size could be mistaken for another axis.
TRACE_BATCH_SIZE = 5

Tensors = Tensor | dict[str, Tensor]


class NamedPolicy(nn.Module):
    """One policy step, from a dict of tensors to a dict of tensors. A single input or output is a bare tensor."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self._dtypes = {leaf.name: torch.from_numpy(np.zeros(0, leaf.dtype)).dtype for leaf in policy.task.leaves}
        self._state_names = list(policy.make_initial_state(1))
        self.input_names = [*self._dtypes, *(STATE + name for name in self._state_names)]
        self.output_names = [leaf.name for leaf in policy.task.actions.leaves]
        self.output_names += [NEXT_STATE + name for name in self._state_names]

    def forward(self, inputs: Tensors) -> Tensors:
        named = to_tensor_dict(inputs, self.input_names)
        raw = {name: named[name].to(dtype) for name, dtype in self._dtypes.items()}
        actions, state = self.policy.forward(raw, {name: named[STATE + name] for name in self._state_names})
        outputs = [*actions, *(state[name] for name in self._state_names)]
        return _unwrap_single(dict(zip(self.output_names, outputs, strict=True)))


def export_agent(
    agent: Agent, path: Path, format: str | None = None, opset: int | None = None, force: bool = False
) -> None:
    """Export the policy. `path` is written only after the serialised model has reproduced the agent's actions."""
    suffix = path.suffix.lower().removeprefix(".")
    default_format = suffix if suffix in FORMATS else "onnx"
    format = match_name(format or default_format, FORMATS, "format", f"Use {' or '.join(FORMATS)}.")
    if suffix in FORMATS and suffix != format:
        raise ZooError(f"The name {path} doesn't match the format {format}. End it in .{format}.")
    if opset is not None and (format != "onnx" or opset not in OPSETS):
        raise ZooError(f"opset is for the format onnx, and must be from {OPSETS[0]} to {OPSETS[-1]}, got {opset}.")
    if path.is_dir():
        raise ZooError(f"{path} is a directory. Name a file, such as {path / f'agent.{format}'}.")
    exporter = importlib.import_module(FORMATS[format])
    # The content decides, since a file's name may not match its format.
    has_content = path.is_file() and path.stat().st_size > 0
    if not force and (path.is_block_device() or (has_content and not exporter.has_format(path))):
        remedy = f"Choose another name, or replace it with {name_option('force')}."
        raise ZooError(f"{path} exists, and its format is not {format}. {remedy}")
    module, options = NamedPolicy(agent.policy).eval(), {"opset": opset} if opset else {}
    try:
        with borrowed_process(0), _suppress_output():
            content, runtime = exporter.serialize(_trace_policy(module), module, _make_metadata(agent), **options)
            check_export(runtime, agent.policy)
    except ZooError, OSError:
        raise
    except Exception as error:
        raise ZooError(f"This agent's network can't be exported to {format}: {_format_root_cause(error)}") from error
    write_output(path, content)


def _trace_policy(module: NamedPolicy) -> ExportedProgram:
    example = to_tensors(make_example_inputs(module.policy, TRACE_BATCH_SIZE, np.random.default_rng(0)))
    batch = Dim("batch")
    shapes = {name: {0: batch} for name in example} if isinstance(example, dict) else {0: batch}
    with torch.no_grad():
        program = torch.export.export(module, (example,), dynamic_shapes=(shapes,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It would put this machine's paths in the file.
    return program


def _make_metadata(agent: Agent) -> dict[str, str]:
    config = agent.config
    return {
        "algorithm": config.algorithm.name,
        "environment": config.environment.name,
        "observation_space": json.dumps(config.observation_space),
        "action_space": json.dumps(config.action_space),
    }


def to_tensors(arrays: Arrays) -> Tensors:
    return _unwrap_single({name: torch.from_numpy(array) for name, array in arrays.items()})


def to_tensor_dict(tensors: Tensors, names: list[str]) -> dict[str, Tensor]:
    return tensors if isinstance(tensors, dict) else {names[0]: tensors}


def _unwrap_single(named: dict[str, Tensor]) -> Tensors:
    return named if len(named) > 1 else next(iter(named.values()))


def _format_root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return " ".join([*str(error).strip().splitlines()[:1], f"({type(error).__name__})"])[:400]


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Silence the internal diagnostics of torch's exporters. `check_export` decides whether the file is correct."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(disabled)
