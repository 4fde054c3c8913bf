"""A whole step for one bucket, as a backend's compiler gets it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

import ferrule

from .export import Signature, export_step, find_signature
from .setup import Setup

if TYPE_CHECKING:
    from torch.export import ExportedProgram

Program = Callable[[Tensor], dict[str, Tensor]]
"""A step, from its one packed int32 upload to its outputs, which are int32 or float32.

Pass them on by name, whichever they are. The engine's are the fields of `Samples`, and "logits"
with `Graphs.retains_logits`, or with `Graphs.samples_on_host` the "logits" alone.
"""


@dataclass(frozen=True, kw_only=True, eq=False)
class StepFunction:
    """A `Program` in eager PyTorch, which also knows the core's buffers that it may touch.

    Attributes:
        upload_size: The int32 values in the bucket's upload.
        weights: The buffers that steps only read, by name. `Buffers.write` changes LoRA's,
            and M-RoPE's table of angles.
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
        """The weights and the state."""
        return dict(sorted({**self.weights, **self.state}.items()))

    @property
    def key(self) -> str:
        """A name for a compiled program, equal in any process that could run the same one.

        It follows Ferrule's version, the backend's class, the model's graph, the options, the
        bucket and the number of cache blocks, but not the weights' values or the backend's version.
        Nothing describes the code in an `Opaque` op, so a graph with one gets new keys each time.
        """
        sizes = [(name, tuple(x.shape), x.dtype) for name, x in self.buffers.items()]
        text = f"{ferrule.__version__}\n{self.describe()}\n{self.upload_size}\n{sizes}"
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @cached_property
    def signature(self) -> Signature:
        """The inputs and outputs of `export`, at a small part of its cost."""
        return find_signature(self.function, self.upload_size, self.buffers)

    def export(self) -> "ExportedProgram":
        """The step as a pure function in ATen operators, with static shapes and no weights.

        An op that `Backend.lower` left alone is its reference, inlined. For a kernel to stay one
        node, `lower` must return a module that calls a `torch.library.custom_op`.
        """
        return export_step(self.function, self.upload_size, self.signature)


def setup_facts(setup: Setup) -> dict[str, Any]:
    """All in it that may change what a step computes."""
    place = replace(setup.options.placement, device_index=None, num_local_workers=1)
    options = replace(setup.options, memory_utilization=1, placement=place)
    return vars(setup) | {"options": asdict(options), "buffers": None}


def describe_setup(setup: Setup) -> str:
    return json.dumps(setup_facts(setup), sort_keys=True, default=repr)
