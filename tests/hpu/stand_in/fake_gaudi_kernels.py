"""The fused ops, each one op to the card and to torch.compile, and the compiler's entry point."""

import math

import fake_gaudi
import torch

_library = torch.library.Library("hpu", "DEF")


def _like_the_first(first, *_):
    return first.new_empty(first.shape)


def _norm_result(x, gamma, eps):
    return x.new_empty(x.shape, dtype=x.dtype if x.dtype == gamma.dtype else torch.float32)


def _define(schema, result=_like_the_first):
    def define(function):
        _library.define(schema)
        name = schema.partition("(")[0]
        _library.impl(name, function, "CPU")
        _library.impl(name, result, "Meta")
        return function

    return define


def _require(holds, fault):
    if not holds:
        raise RuntimeError(fault)


@_define("rms_norm(Tensor x, Tensor gamma, float eps) -> Tensor", _norm_result)
def _rms_norm(x, gamma, eps):
    _require(x.ndim == 3, "rms_norm takes [batch, length, size]")
    _require(gamma.shape == x.shape[-1:], "gamma does not match the input")
    normed = torch.nn.functional.rms_norm(x.float(), gamma.shape, gamma.float(), eps)
    return _norm_result(x, gamma, eps).copy_(normed)


@_define("rotary_pos_embedding(Tensor p, Tensor sin, Tensor cos, int mode) -> Tensor")
def _rotary(p, sin, cos, mode):
    _require(cos.shape == sin.shape == (len(p), 1, p.shape[2]), "cos and sin must be as wide as p")
    _require(p.dtype == cos.dtype == sin.dtype, "p, cos and sin differ in dtype")
    if mode == 0:
        half = p.shape[2] // 2
        partner = p.roll(half, 2) * torch.where(torch.arange(2 * half) < half, -1, 1)
    else:
        partner = torch.stack((-p[..., 1::2], p[..., ::2]), 3).flatten(2)
    return (p * cos + partner * sin).contiguous()


@_define(
    "sdpa_fwd(Tensor q, Tensor k, Tensor v, Tensor? mask, float? scale, bool is_causal) -> Tensor"
)
def _sdpa(q, k, v, mask, scale, is_causal):
    """As in the real kernel the mask is added, so a NaN that it hides still spreads."""
    _require(q.ndim == k.ndim == 4 and k.shape == v.shape, "q, k and v must be 4-D")
    _require(q.shape[1] % k.shape[1] == 0, "the heads do not form groups")
    _require(q.dtype == k.dtype == v.dtype, "q, k and v differ in dtype")
    _require(
        mask is None or (mask.ndim, mask.dtype) == (4, q.dtype), "the mask is 4-D, as q's type"
    )
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores + torch.full(scores.shape[2:], -math.inf).triu(1)
    weights = (scores if mask is None else scores + mask).softmax(3)
    return (weights.to(q.dtype).float() @ v).to(q.dtype)


@_define(
    "mixture_of_experts.fused_weights(Tensor hidden_states, Tensor expert_routing_table, "
    "Tensor router_weights, Tensor[] w12, Tensor[] w3, bool permuted_weights, str activation, "
    "int experts_min, int experts_max) -> Tensor"
)
def _experts(x, table, shares, w12, w3, is_permuted, activation, first, last):
    """A token's choices outside `first` to `last` add nothing."""
    _require(activation in ("gelu", "relu", "silu"), f"the activation {activation} is unknown")
    _require(len(w12) == len(w3) == last - first + 1, "the experts' range is not their count")
    _require(len(w12) <= 64, "the kernel takes up to 64 experts")
    _require(x.ndim == 2 and table.shape == shares.shape, "the routing is [tokens, choices]")
    _require(table.dtype == torch.int64, "the routing table is int64")
    _require({each.dtype for each in (shares, *w12, *w3)} == {x.dtype}, "the dtypes differ")
    result = torch.zeros(x.shape)
    for expert, matrices in enumerate(zip(w12, w3, strict=True), first):
        both, down = (each.T if is_permuted else each for each in matrices)
        rows, choices = (table == expert).nonzero(as_tuple=True)
        gate, up = (x[rows] @ both).chunk(2, 1)
        inner = getattr(torch.nn.functional, activation)(gate) * up
        result[rows] += (inner @ down).float() * shares[rows, choices, None]
    return result.to(x.dtype)


def register_compiler():
    if "hpu_backend" not in torch._dynamo.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(_compile, "hpu_backend")


def _compile(graph, examples):
    _require(not fake_gaudi.card.is_lazy, "torch.compile needs PT_HPU_LAZY_MODE=0")
    _require(all(isinstance(x, torch.Tensor) for x in examples), "a shape is dynamic")
    constants = [x for node in graph.graph.nodes for x in node.args if isinstance(x, float)]
    _require(not any(map(math.isnan, constants)), "an op with a NaN constant leaves the graph")
    fake_gaudi.card.traces.append(graph)

    def run(*args):
        with fake_gaudi.card.one_graph():
            return graph(*args)

    return run
