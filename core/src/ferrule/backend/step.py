"""A whole step for one bucket, as a backend's compiler gets it."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .buffers import HOST

Program = Callable[[Tensor], dict[str, Tensor]]
"""A step, from its one packed int32 upload to its outputs.

Those are the fields of `Samples`, and "logits" with `Graphs.retains_logits`. With
`Graphs.samples_on_host` there is only "logits", in float32.
"""


@dataclass(frozen=True, kw_only=True, eq=False)
class StepFunction:
    """A `Program` in eager PyTorch, which also knows every buffer that it touches.

    Attributes:
        upload_size: The int32 values in the bucket's upload.
        weights: The buffers that steps only read, by name.
        state: The buffers that steps may write in place: the caches and the sampler's.
        describe: Gives a text that differs whenever the computation does.
    """

    function: Program
    upload_size: int
    weights: Mapping[str, Tensor]
    state: Mapping[str, Tensor]
    describe: Callable[[], str]

    def __call__(self, packed: Tensor) -> dict[str, Tensor]:
        return self.function(packed)

    @property
    def buffers(self) -> dict[str, Tensor]:
        """The weights and the state, by their names among the inputs of `export`."""
        named = sorted({**self.weights, **self.state}.items())
        return {re.sub(r"\W", "_", name).lower(): buffer for name, buffer in named}

    @property
    def key(self) -> str:
        """A name for a compiled program, equal in any process that could run the same one.

        It follows Ferrule's version, the model's graph, the options, the bucket and the sizes of
        all buffers, and so of the cache. It does not follow the weights' values.
        """
        sizes = [(name, tuple(x.shape), x.dtype) for name, x in self.buffers.items()]
        text = f"{version('ferrule')}\n{self.describe()}\n{self.upload_size}\n{sizes}"
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def export(self) -> "torch.export.ExportedProgram":
        """The step as ATen operators, with static shapes, no weights and no mutation.

        Its inputs are "packed" and then `buffers`, by keyword. Its `graph_signature` lists, in
        `user_inputs_to_mutate`, the outputs that are new contents for the state.
        """
        buffers = self.buffers
        # Pages that are never touched take no memory.
        examples = {name: torch.empty_like(x, device=HOST) for name, x in buffers.items()}
        packed = torch.empty(self.upload_size, dtype=torch.int32, device=HOST)
        module = _WithNamedBuffers(self.function, {id(x): name for name, x in buffers.items()})
        return torch.export.export(module, (packed,), examples, strict=False).run_decompositions({})


class _WithNamedBuffers(nn.Module):
    def __init__(self, function: Program, names: Mapping[int, str]) -> None:
        super().__init__()
        self._function, self._names = function, names

    def forward(self, packed: Tensor, **buffers: Tensor) -> dict[str, Tensor]:
        with _Substitution({key: buffers[name] for key, name in self._names.items()}):
            return self._function(packed)


class _Substitution(TorchFunctionMode):
    """Wherever a tensor of one of these ids is used, the given one is used instead."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = args, kwargs or {}
        args, kwargs = tree_map_only(Tensor, lambda x: self._tensors.get(id(x), x), given)
        return function(*args, **kwargs)
