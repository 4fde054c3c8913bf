"""The recurrent ops, as `Backend.lower` leaves them, against their references in float32."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import (
    NO_STATE,
    Backend,
    CausalConv,
    CausalConvSpec,
    GatedDelta,
    Graph,
    Layout,
    Node,
    Options,
    ScanSpec,
    Setup,
    Split,
    SplitSpec,
    SSMScan,
    Value,
)
from ferrule.backend.buffers import HOST

from .check import DTYPES, Check, make_check, require
from .graph_rig import Chunk, Context, GraphRig
from .seeded_checkpoint import exact, seeded
from .target import Target, open_backend, part_setup

# A token's error, as a share of its output.
_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_NUM_SLOTS = 6
_LAYERS: dict[str, tuple[type, CausalConvSpec | ScanSpec]] = {
    "convolution": (CausalConv, CausalConvSpec(num_channels=84, kernel_size=4, activation="silu")),
    "short-convolution": (CausalConv, CausalConvSpec(num_channels=300, kernel_size=3)),
    "gated-delta": (GatedDelta, ScanSpec(num_heads=4, num_key_heads=2, key_dim=24, value_dim=20)),
    "wide-gated-delta": (
        GatedDelta,
        ScanSpec(num_heads=2, num_key_heads=1, key_dim=128, value_dim=128),
    ),
    "ssm-scan": (SSMScan, ScanSpec(num_heads=4, num_key_heads=2, key_dim=24, value_dim=20)),
    "wide-ssm-scan": (SSMScan, ScanSpec(num_heads=2, num_key_heads=1, key_dim=128, value_dim=64)),
}


@dataclass(eq=False, kw_only=True)
class _Sequence(Context):
    """Its next chunk reads the slot `read`, and writes the slot `write`."""

    inputs: Tensor
    outputs: Tensor
    read: int
    write: int


class _Rig(GraphRig[_Sequence]):
    """One op, whose inputs are columns of the step's embeddings."""

    def __init__(self, backend: Backend, layer: str, dtype: str) -> None:
        setup, (_, spec) = part_setup(backend, dtype=dtype), _LAYERS[layer]
        graph = _graph(setup, layer)
        self._widths = graph.inputs["embeddings"].width, graph.outputs["hidden"].width
        states = [setup.buffers.zeros((_NUM_SLOTS + 1, *spec.state_shape), torch.float32)]
        super().__init__(backend, setup, graph, [], num_blocks=32, states=states)

    def sequence(self, name: str, length: int, slot: int, read: int = NO_STATE) -> _Sequence:
        return _Sequence(
            num_tokens=length,
            blocks=self._take_blocks(length),
            inputs=exact(torch.randn(length, self._widths[0], generator=seeded(name))),
            outputs=torch.zeros(length, self._widths[1]),
            read=read,
            write=slot,
        )

    def _run(self, chunks: Sequence[Chunk[_Sequence]], layout: Layout, verify: bool) -> None:
        slots = np.array([(each.read, each.write) for each, _ in chunks], np.int32)
        inputs = torch.cat([each.inputs[each.num_computed :][:count] for each, count in chunks])
        outputs = self._output(layout, inputs, state_slots=slots)
        for (each, count), start in zip(chunks, layout.query_starts.tolist(), strict=False):
            each.outputs[each.num_computed :][:count] = outputs[start : start + count]
            each.read = each.write


def _graph(setup: Setup, layer: str) -> Graph:
    (kind, spec), generator = _LAYERS[layer], seeded(layer)
    if isinstance(spec, CausalConvSpec):
        widths, width = [spec.num_channels], spec.num_channels
        weights = {"weight": torch.randn(spec.kernel_size, width, generator=generator)}
        if spec.activation:
            weights["bias"] = torch.randn(width, generator=generator)
    else:
        gates, width = [spec.num_heads] * (1 + (kind is GatedDelta)), spec.value_width
        widths = [2 * spec.key_width + width, *gates]
        weights = {  # some heads remember long, and some forget at once
            "rates": -torch.logspace(-2, 1, spec.num_heads),
            "dt_bias": torch.linspace(0.5, -3, spec.num_heads),
        }
        if kind is SSMScan:
            weights["skip"] = torch.randn(spec.num_heads, generator=generator)
    weights = {name: setup.buffers.put(name, tensor) for name, tensor in weights.items()}

    ends = list(accumulate(widths, initial=8))
    given, whole, parts = Value(ends[-1]), Value(ends[-1]), tuple(map(Value, widths))
    states, table, output = Value(), Value(), Value(width)
    nodes = [
        Node(Split(SplitSpec(columns=((0, given.width),))), (given,), (whole,)),
        Node(Split(SplitSpec(columns=tuple(pairwise(ends)))), (whole,), parts),
        Node(kind(spec, **weights), (*parts, states, table), (output,), layer=0),
    ]
    return Graph(
        nodes,
        inputs={"embeddings": given, "state_table": table},
        state={"state.0": states},
        outputs={"hidden": output},
        weights=weights,
    )


def _outputs(rig: _Rig) -> dict[str, Tensor]:
    long, short, late = (rig.sequence(*each) for each in (("a", 40, 3), ("b", 6, 1), ("c", 3, 5)))
    rig.step([(long, 18), (short, 1)])
    rig.step([(short, 1), (long, 1)])
    rig.step([(late, 2), (short, 2), (long, 1)])

    snapshot, long.write = long.read, 2
    fork, other_fork = rig.sequence("d", 18, 4, snapshot), rig.sequence("e", 2, 6, snapshot)
    rig.step([(fork, 17), (long, 16), (other_fork, 1), (late, 1), (short, 2)])
    reuse, late_fork = rig.sequence("f", 3, short.write), rig.sequence("g", 2, late.write, snapshot)
    rig.step([(reuse, 1), (other_fork, 1), (late_fork, 1), (fork, 1)])
    rig.step([(long, 4), (reuse, 2), (late_fork, 1)])
    return {
        "a prompt in chunks": long.outputs,
        "a prompt of one token": short.outputs,
        "a short prompt": late.outputs,
        "a prompt after a snapshot": fork.outputs,
        "a decode after a snapshot": other_fork.outputs,
        "a new sequence in a used slot": reuse.outputs,
        "a snapshot's second reader": late_fork.outputs,
    }


class _References(Backend):
    device = HOST


@lru_cache
def _expected(layer: str) -> dict[str, Tensor]:
    return _outputs(_Rig(_References(Options()), layer, "float32"))


def _steps(target: Target, layer: str, dtype: str) -> None:
    """A sequence's state comes from the slot that it reads, or is zeros for `NO_STATE`, and goes to
    the slot that it writes. A slot that is only read must not change, and padding touches none."""
    got = _outputs(_Rig(open_backend(target, "recurrent", dtype=dtype), layer, dtype))
    for case, expected in _expected(layer).items():
        errors = (got[case] - expected).norm(dim=1) / expected.norm(dim=1).mean()
        require(
            errors.max() <= _TOLERANCES[dtype],
            f"token {errors.argmax()} of {case} is off by {errors.max():.2%} of the reference's "
            f"(tolerance {_TOLERANCES[dtype]:.2%})",
        )


def checks() -> Iterator[Check]:
    for layer in _LAYERS:
        for dtype in DTYPES:
            yield make_check(f"recurrent/{layer}/{dtype}", "recurrent", _steps, layer, dtype)
