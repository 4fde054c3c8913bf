"""`Backend.lower`: a lowered graph gives the logits that its ops' references give in float32."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import field, make_dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ferrule.backend import (
    WEIGHT_FORMATS,
    Activation,
    Add,
    Attend,
    Backend,
    Elementwise,
    Embedding,
    ExpertMLP,
    Graph,
    Linear,
    Norm,
    Options,
    Rotary,
    Route,
    Split,
    Work,
)
from ferrule.backend.buffers import HOST

from .check import Check, make_check, require
from .lowering_rig import Forward, LoweringRig
from .odd_graphs import OPS, Alone, RandomGraph
from .small_families import Decoder
from .target import Target, Unsupported, open_backend

# A row's error, as a share of its logits. Kernels for a format may round inputs to 8 bits.
_TOLERANCES = {"dense": 0.04, "fp8": 0.2, **dict.fromkeys(WEIGHT_FORMATS, 0.06)}
_FLOAT32_TOLERANCE = 1e-3
_SCALE_TOLERANCE = 0.02
_FORMATS = ("fp8", *WEIGHT_FORMATS)
_NUM_RANDOM_GRAPHS = 12
_DECODERS = {
    "plain": Decoder(),
    "head-norms": Decoder(head_norms="each"),
    "norms-across-heads": Decoder(head_norms="across"),
    "long-rotary": Decoder(long_rotary=True),
    "output-gate": Decoder(output_gate=True),
    "gated-group-norm": Decoder(output_gate=True, output_norm=True),
    "norms-around": Decoder(block="sandwich"),
    "norms-after": Decoder(block="post-norm"),
    "parallel": Decoder(block="parallel", layer_norms=True, biases=True, is_gated=False),
    "parallel-with-one-norm": Decoder(block="one-norm"),
    "scaled-branches": Decoder(branch_scale=0.3),
    "shared-mlp": Decoder(shares_mlp=True, biases=True),
    "relu": Decoder(activation="relu"),
    "embedding-scale": Decoder(embedding_scale=4.0, is_tied=True),
    "embedding-size": Decoder(embedding_size=128),
    "learned-positions": Decoder(learned_positions=True),
    "given-embeddings": Decoder(takes_images=True),
    "logits-cap": Decoder(logits_cap=1.0),
    "experts/softmax": Decoder(routing="softmax"),
    "experts/normalised": Decoder(routing="normalised"),
    "experts/sparse-mixer": Decoder(routing="sparse_mixer"),
    "experts/sigmoid-with-a-bias": Decoder(routing="biased"),
    "experts/sigmoid-in-groups": Decoder(routing="grouped"),
    "experts/scaled-shares": Decoder(routing="scaled"),
    "experts/biases": Decoder(routing="normalised", experts="biased"),
    "experts/limit": Decoder(routing="normalised", experts="clamped"),
    "experts/alpha": Decoder(routing="normalised", experts="sharpened"),
    "experts/up-offset": Decoder(routing="normalised", experts="offset"),
    "experts/scaled-inputs": Decoder(routing="normalised", experts="scaling inputs"),
    "experts/ungated": Decoder(routing="normalised", experts="ungated", activation="relu2"),
    "experts/beside-an-mlp": Decoder(routing="softmax", mlp="beside"),
    "experts/beside-a-gated-mlp": Decoder(routing="normalised", mlp="gated", shares_mlp=True),
    **{f"format/{name}": Decoder(formats=(name,)) for name in _FORMATS},
    "format/mixed": Decoder(formats=("q8_0", "q4_k", "dense")),
    **{f"experts/{name}": Decoder(formats=(name,), routing="normalised") for name in _FORMATS},
}


class _References(Backend):
    device = HOST
    dtypes = (torch.float32,)
    weight_formats = frozenset({"dense", *_FORMATS})


@lru_cache(maxsize=128)
def _expected(forward: Forward, num_adapter_slots: int, **how: Any) -> tuple[Tensor, str]:
    """The references' logits, and the graph's listing."""
    rig = LoweringRig(_References(Options(num_adapter_slots=num_adapter_slots)), forward, **how)
    return rig.logits(), rig.listing


def _compare(
    backend: Backend, forward: Forward, tolerance: float, dtype: str | None = None, **how: Any
) -> None:
    got = LoweringRig(backend, forward, dtype=dtype, **how).logits()
    expected, listing = _expected(forward, backend.options.num_adapter_slots, **how)
    model = f"for {forward}" + f":\n{listing}" * isinstance(forward, RandomGraph)
    require(got.isfinite().all(), f"the lowered graph's logits are not numbers, {model}")
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
    require(
        errors.max() <= tolerance,
        f"row {errors.argmax()} of the lowered graph's logits is off by {errors.max():.3%} of the "
        f"references' (tolerance {tolerance:.1%}), {model}",
    )
    scale = (got * expected).sum() / expected.square().sum()  # rounding's errors cancel in it
    require(
        abs(scale - 1) <= _SCALE_TOLERANCE,
        f"the lowered graph's logits are {scale:.3f} times the references', {model}",
    )


def _decoder(target: Target, decoder: Decoder) -> None:
    """`lower` must leave an op alone unless `spec.only_uses` the fields that its kernel follows."""
    backend = open_backend(target, *["images"] * decoder.takes_images)
    if missing := [name for name in decoder.formats if name not in backend.weight_formats]:
        raise Unsupported(f"{target.device} does not declare the weight format {missing[0]}")
    tolerance = max(_TOLERANCES[name] for name in decoder.formats)
    _compare(backend, decoder, tolerance, formats=decoder.formats)


def _odd_graph(target: Target, forward: Forward, *features: str) -> None:
    """Ops come in any order, and a value may have several readers. A kernel may skip or overwrite
    only a value that nothing else reads."""
    backend = open_backend(target, *features)
    if torch.float32 in backend.dtypes:
        _compare(backend, forward, _FLOAT32_TOLERANCE, "float32")
    else:
        _compare(backend, forward, _TOLERANCES["dense"])


def _declines(target: Target, kind: type[nn.Module], later: Callable[[Any], None]) -> None:
    """A later release may add a field to a spec, a value to a field, or a subclass to an op.
    `lower` cannot know what that computes, and must leave it to its own `forward`: compare types
    with `is`, ask `spec.only_uses`, and list the values that a kernel handles."""

    def change(graph: Graph) -> None:
        nodes = [node for node in graph.nodes if node.is_a(kind)]
        for node in [node for node in nodes if node.layer == 1] or nodes:
            known, node.op = node.op, copy(node.op)
            node.op.forward = partial(_reversed, known)
            later(node.op)
            node.work = (Work.of(node.op, node.name),)

    decoder = Decoder(routing="softmax") if kind in (Route, ExpertMLP) else Decoder(logits_cap=3)
    _compare(open_backend(target), decoder, _TOLERANCES["dense"], change=change)


def _reversed(op: nn.Module, *inputs: Any) -> Any:
    """What `op` gives, with its columns in reverse. The channels that route tokens stay."""

    def reverse(x: Tensor) -> Tensor:
        kept = 4 * (x.shape[1] > 4)
        return torch.cat((x[:, :kept], x[:, kept:].flip(1)), dim=1) if kept else x.flip(1)

    return tree_map(reverse, op(*inputs))


def _new_value(op: Any, **fields: str) -> None:
    op.spec = replace(op.spec, **fields)


def _new_field(op: Any) -> None:
    novelty, bases = [("novelty", int, field(default=0))], (type(op.spec),)
    later = make_dataclass("LaterSpec", novelty, bases=bases, frozen=True, kw_only=True)
    op.spec = later(**vars(op.spec), novelty=1)


def _new_class(op: Any) -> None:
    op.__class__ = type(f"Later{type(op).__name__}", (type(op),), {})


_UNKNOWNS: dict[str, tuple[type[nn.Module], Callable[[Any], None]]] = {
    "routing": (Route, partial(_new_value, routing="later")),
    "activation": (Activation, partial(_new_value, activation="later")),
    "experts-activation": (ExpertMLP, partial(_new_value, activation="later")),
    "norm": (Norm, partial(_new_value, kind="later")),
    "function": (Elementwise, partial(_new_value, function="later")),
    **{
        f"{kind.__name__.lower()}-field": (kind, _new_field)
        for kind in (Embedding, Linear, Norm, Rotary, Split, Add)
    },
    **{
        f"{kind.__name__.lower()}-subclass": (kind, _new_class)
        for kind in (Linear, Norm, Rotary, Attend)
    },
}


def random_check(seed: int) -> Check:
    features = ["lora"] * (seed % 3 == 2)
    name = "-".join((f"lower/random/{seed}", *features))
    return make_check(name, "lower-random", _odd_graph, RandomGraph(seed), *features)


def checks() -> Iterator[Check]:
    for name, decoder in _DECODERS.items():
        yield make_check(f"lower/{name}", f"lower/{name}", _decoder, decoder)
    for name in OPS:
        yield make_check(f"lower/op/{name}", "lower-op", _odd_graph, Alone(name))
    yield from map(random_check, range(_NUM_RANDOM_GRAPHS))
    for name, unknown in _UNKNOWNS.items():
        yield make_check(f"lower/unknown/{name}", "lower-unknown", _declines, *unknown)
