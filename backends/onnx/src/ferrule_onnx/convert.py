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
    signature = step.signature
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of torch's own code
        program = torch.onnx.export(
            step.export(),
            output_names=[*signature.outputs, *signature.updates],
            opset_version=23,
            custom_translation_table={torch.ops.aten.linear.default: _linear},
            optimize=False,  # the runtime does that, in a small part of the time
            verbose=False,
        )
    assert program
    graph = program.model.graph
    results = {value.name: value for value in graph.outputs}
    for output, name in signature.updates.items():
        _write_in_place(graph, results[output], name)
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


def _write_in_place(graph: ir.Graph, value: ir.Value, name: str) -> None:
    """Make an output of each write to the buffer: bound to it, a scatter copies nothing else."""
    value.name, count = f"{name}@0", 0
    while (node := value.producer()) and node.op_type == "ScatterND":
        value, count = node.inputs[0], count + 1
        if value.producer():
            value.name = f"{name}@{count}"
            graph.outputs.append(value)
