"""The ONNX export format, with graph rewrites for runtimes that support less than ONNX Runtime does."""

import math
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from onnxscript import ir, optimizer
from torch.export import ExportedProgram

from zoo.interop.export import NamedPolicy
from zoo.interop.export_check import Runtime
from zoo.utils.errors import ZooError

DEFAULT_OPSET, MIN_EXPORTER_OPSET, LAYER_NORMALIZATION_OPSET = 20, 18, 17
RECURRENT_LAYERS = {torch.ops.aten.lstm.input, torch.ops.aten.gru.input}
MAX_ONNX_BYTES = 2**31
# Operators that give the same values in float32 as in uint8.
DATA_MOVEMENT = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"}
    | {"Transpose", "Unsqueeze", "Where"}
)


def has_format(path: Path) -> bool:
    if path.stat().st_size > MAX_ONNX_BYTES:
        return False
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except Exception:  # The parser's error belongs to protobuf.
        return False
    return bool(model.ir_version and model.HasField("graph"))


def serialize(
    program: ExportedProgram, module: NamedPolicy, metadata: dict[str, str], opset: int = DEFAULT_OPSET
) -> tuple[bytes, Runtime]:
    if recurrent := RECURRENT_LAYERS & {node.target for node in program.graph.nodes}:
        # The exporter fails to trace an LSTM's loop over time. There is one step, so it is unrolled first.
        decompositions = torch.export.default_decompositions()
        program = program.run_decompositions({layer: decompositions[layer] for layer in recurrent})
    names: dict[str, Any] = {"input_names": module.input_names, "output_names": module.output_names}
    exported = torch.onnx.export(program, opset_version=max(opset, MIN_EXPORTER_OPSET), verbose=False, **names)
    assert exported is not None
    _lower_opset(exported.model, opset)
    graph = exported.model.graph
    _confine_uint8(graph)
    exported.rename_axes({str(value.shape[0]): "batch" for value in graph.inputs if value.shape})
    for node in graph.all_nodes():
        node.metadata_props.clear()
    graph.metadata_props.clear()
    exported.model.metadata_props.update(metadata)
    content = exported.model_proto.SerializeToString()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return content, lambda inputs: dict(zip(module.output_names, session.run(module.output_names, inputs), strict=True))


def _confine_uint8(graph: ir.Graph) -> None:
    """Keep uint8 at the graph's inputs and outputs, next to a Cast. TensorRT takes it nowhere else."""
    values = [*graph.inputs, *graph.initializers.values(), *(output for node in graph for output in node.outputs)]
    values = [value for value in values if value.dtype == ir.DataType.UINT8]
    consumers = {node.op_type for value in values for node in value.consumers()}
    if not consumers <= DATA_MOVEMENT | {"Cast", "Shape"}:
        return  # A plugin's network computes in uint8.
    for value in values:
        producer = value.producer()
        if producer is not None and producer.op_type in DATA_MOVEMENT:
            value.dtype = ir.DataType.FLOAT
            if value.is_graph_output():
                output = _append_cast(graph, value, ir.DataType.UINT8)
                output.name, value.name = value.name, f"{value.name}.float"
                graph.outputs[graph.outputs.index(value)] = output
        elif producer is not None and _is_integer_cast(producer) and not value.is_graph_output():
            producer.attributes["to"], value.dtype = ir.AttrInt64("to", ir.DataType.FLOAT), ir.DataType.FLOAT
        elif value.is_initializer() and value.const_value is not None:
            value.const_value = ir.tensor(value.const_value.numpy().astype("float32"), name=value.name)
            value.dtype = ir.DataType.FLOAT
        elif uses := [use for use in value.uses() if use.node.op_type != "Cast"]:
            widened = _append_cast(graph, value, ir.DataType.FLOAT)
            for node, index in uses:
                node.replace_input_with(index, widened)
    graph.sort()


def _lower_opset(model: ir.Model, opset: int) -> None:
    """Rewrite a model of `MIN_EXPORTER_OPSET` for an older one. ONNX's converter lacks Split and LayerNormalization."""
    if opset <= MIN_EXPORTER_OPSET:
        model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    if opset >= MIN_EXPORTER_OPSET:
        return
    graph = model.graph
    for node in list(graph):
        if node.op_type == "Split":
            _lower_split(graph, node)
        elif node.op_type == "LayerNormalization" and opset < LAYER_NORMALIZATION_OPSET:
            _expand_layer_normalization(graph, node)
        elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            _lower_reduction(node)
        elif node.op_type.startswith("Scatter") and node.attributes.get_string("reduction") == "none":
            del node.attributes["reduction"]
    optimizer.remove_unused_nodes(model)
    model.opset_imports[""] = opset
    try:
        onnx.checker.check_model(ir.to_proto(model))
    except onnx.checker.ValidationError as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise ZooError(f"This network can't be written in opset {opset}: {reason}. Use {MIN_EXPORTER_OPSET}.") from None


def _lower_split(graph: ir.Graph, node: ir.Node) -> None:
    """Before opset 18, unequal sizes are an input, and there is no `num_outputs`."""
    source, count = node.inputs[0], len(node.outputs)
    if node.attributes.pop("num_outputs", None) is None or source is None or source.shape is None:
        return
    length = source.shape[node.attributes.get_int("axis", 0)]
    if isinstance(length, int) and length % count:
        size = math.ceil(length / count)
        sizes = ir.node("Constant", [], {"value_ints": [size] * (count - 1) + [length - size * (count - 1)]})
        graph.insert_before(node, sizes)
        node.resize_inputs(2)
        node.replace_input_with(1, sizes.outputs[0])


def _lower_reduction(node: ir.Node) -> None:
    """Before opset 18, `axes` is an attribute."""
    node.attributes.pop("noop_with_empty_axes", None)
    if len(node.inputs) > 1 and (axes := node.inputs[1]) and (constant := ir.convenience.get_const_tensor(axes)):
        node.attributes["axes"] = ir.AttrInt64s("axes", constant.numpy().reshape(-1).tolist())
        node.resize_inputs(1)


def _expand_layer_normalization(graph: ir.Graph, node: ir.Node) -> None:
    def insert_node(operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        new = ir.node(operator, inputs, attributes)
        graph.insert_before(node, new)
        return new.outputs[0]

    source, scale, *bias = node.inputs
    assert source is not None and source.shape is not None
    axes = list(range(node.attributes.get_int("axis", -1) % len(source.shape), len(source.shape)))
    centered = insert_node("Sub", source, insert_node("ReduceMean", source, axes=axes))
    variance = insert_node("ReduceMean", insert_node("Mul", centered, centered), axes=axes)
    epsilon = insert_node("Constant", value_float=node.attributes.get_float("epsilon", 1e-5))
    std = insert_node("Sqrt", insert_node("Add", variance, epsilon))
    result = insert_node("Mul", insert_node("Div", centered, std), scale)
    if bias and bias[0] is not None:
        result = insert_node("Add", result, bias[0])
    ir.convenience.replace_nodes_and_values(graph, node, [node], [], node.outputs[:1], [result])


def _is_integer_cast(node: ir.Node) -> bool:
    """Whether `node` casts from bool or int8, as for a mask, whose values are the same in every dtype."""
    source = node.inputs[0] if node.op_type == "Cast" else None
    return source is not None and source.dtype in (ir.DataType.BOOL, ir.DataType.INT8)


def _append_cast(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    node = ir.node("Cast", [value], {"to": int(dtype)})
    (output,) = node.outputs
    output.name, output.dtype, output.shape = f"{value.name}.{dtype.name.lower()}", dtype, value.shape
    graph.append(node)
    return output
