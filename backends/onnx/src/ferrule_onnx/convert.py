"""From a step's export to an ONNX model. It needs neither ONNX Runtime nor a chip."""

import logging
import warnings
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript import opset23 as op

from ferrule.backend import StepFunction

from .operators import FUNCTIONS

logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # each export would ask for torchvision


def to_onnx(step: StepFunction) -> bytes:
    aten = torch.ops.aten
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of torch's own code
        program: Any = torch.onnx.export(
            step.export(),
            opset_version=23,
            custom_translation_table={aten.linear.default: _linear, aten.split.Tensor: _split},
            optimize=False,  # the runtime does that, in a small part of the time
            verbose=False,
        )
    graph, signature = program.model.graph, step.signature
    for node in graph:  # those around each scatter move no axis, but copy the whole cache
        if (axes := node.attributes.get_ints("perm")) and list(axes) == sorted(axes):
            node.outputs[0].replace_all_uses_with(node.inputs[0], replace_graph_outputs=True)
            graph.remove(node, safe=True)
    updated = graph.outputs[len(signature.outputs) :]
    for value, name in zip(updated, signature.updates.values(), strict=True):
        _write_in_place(graph, value, name)
    for value, name in zip(graph.outputs, signature.outputs, strict=False):
        value.name = name
    model = ir.to_proto(ClearMetadataAndDocStringPass()(program.model).model)
    model.functions.extend(FUNCTIONS)
    return model.SerializeToString()


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """Gemm repacks its second operand in every run, unless the first is a single row."""
    if len(x.shape) != 2:
        y = op.MatMul(x, op.Transpose(weight))
    elif x.shape[0] == 1:
        y = op.Gemm(x, weight, transB=1)
    else:
        y = op.Transpose(op.Gemm(weight, x, transB=1))
    return y if bias is None else op.Add(y, bias)


def _split(x: Any, size: int, dim: int = 0) -> Any:
    """The exporter's own makes a sequence, and copies each part out of it again."""
    return [op.Slice(x, [i], [i + size], [dim]) for i in range(0, x.shape[dim], size)]


def _write_in_place(graph: ir.Graph, value: Any, name: str) -> None:
    """Make an output of each write to the buffer: bound to it, a scatter copies nothing else."""
    value.name, count = f"{name}@0", 0
    while (node := value.producer()) and node.op_type == "ScatterND":
        value, count = node.inputs[0], count + 1
        if value.producer():
            value.name = f"{name}@{count}"
            graph.outputs.append(value)
