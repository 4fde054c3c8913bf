"""Tracing a step into a pure function of the buffers that it touches, for other compilers."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .buffers import HOST, NO_DATA

Function = Callable[[Tensor], dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class Signature:
    """What an exported step takes and gives, in order. All names are distinct identifiers.

    Attributes:
        inputs: The buffers that it takes after the upload, "packed". It uses every one.
        outputs: Its results, as tensors with a shape and a dtype but no data.
        updates: The results that follow those: each is the new contents of the input named here.
    """

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    updates: Mapping[str, str]


def find_signature(function: Function, upload_size: int, known: Mapping[str, Tensor]) -> Signature:
    """By a run with no data. A buffer that a backend made for itself is named by its turn."""
    fakes: dict[int, Tensor] = {}
    touched: list[Tensor] = []

    def stand_in(x: Tensor) -> Tensor:
        if not is_fake(x) and id(x) not in fakes:
            touched.append(x)
            fakes[id(x)] = _like(x, HOST)
        return fakes.get(id(x), x)

    with torch.inference_mode(False), torch.no_grad(), FakeTensorMode(), _Substitution(stand_in):
        outputs = function(_upload(upload_size))

    known_names, taken = {id(x): name for name, x in known.items()}, {"packed", *outputs}

    def identifier(name: str) -> str:
        stem = re.sub(r"\W|^(?=\d)", "_", name).lower()
        names = (f"{stem}_{index}" if index else stem for index in count())
        taken.add(name := next(each for each in names if each not in taken))
        return name

    inputs = {identifier(known_names.get(id(x), "buffer")): x for x in touched}
    written = [name for name, x in inputs.items() if fakes[id(x)]._version]
    return Signature(
        inputs=inputs,
        outputs={name: _like(x, NO_DATA) for name, x in outputs.items()},
        updates={identifier(f"new_{name}"): name for name in written},
    )


def export_step(function: Function, upload_size: int, signature: Signature) -> ExportedProgram:
    with FakeTensorMode():
        packed = _upload(upload_size)
        buffers = {name: _like(x, HOST) for name, x in signature.inputs.items()}
    program = torch.export.export(_PureStep(function, signature), (packed,), buffers, strict=False)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of torch's own code
        program = program.run_decompositions({})  # decomposes nothing, and ends in-place operators
    for node in list(program.graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
        elif node.target is torch.ops.aten.clone.default and _is_a_copy_to_update(node, signature):
            node.replace_all_uses_with(node.args[0])
            program.graph.erase_node(node)
    program.graph_module.recompile()
    return program


class _PureStep(nn.Module):
    """It writes to copies, and returns them: converters drop or refuse a write to an input."""

    def __init__(self, function: Function, signature: Signature) -> None:
        super().__init__()
        self._function, self._signature = function, signature

    def forward(self, packed: Tensor, **buffers: Tensor) -> dict[str, Tensor]:
        inputs, updates = self._signature.inputs, self._signature.updates
        buffers |= {name: buffers[name].clone() for name in updates.values()}
        given = {id(x): buffers[name] for name, x in inputs.items()}
        with _Substitution(lambda x: given.get(id(x), x)):
            outputs = self._function(packed)
        return outputs | {output: buffers[name] for output, name in updates.items()}


class _Substitution(TorchFunctionMode):
    """Each tensor goes through `replace` on its way into any of torch's functions."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, self._replace, (args, kwargs or {}))
        if function is Tensor.index_put_:  # ONNX, for one, scatters only by int64
            args = args[0], [index.long() for index in args[1]], *args[2:]
        return function(*args, **kwargs)


def _is_a_copy_to_update(clone: Any, signature: Signature) -> bool:
    return clone.args[0].op == "placeholder" and clone.args[0].name in signature.updates.values()


def _upload(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.int32, device=HOST)


def _like(x: Tensor, device: torch.device) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=device)
