"""Families of a few layers, each with something that a Llama lacks, for `Backend.lower` to meet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ferrule.backend import AttentionSpec, CacheSpec, ExpertMLPSpec, NormSpec, RouteSpec
from ferrule.backend.ops.pointwise import ActivationName
from ferrule.models import Family, Loader, ModelConfig, ModelSpec, Rotary, Traced

WIDTH = 256  # one block of a K-quant
VOCAB_SIZE = 259
NUM_EXPERTS = 4
CACHE = CacheSpec(num_kv_heads=2, head_dim=64)
ATTENTION = AttentionSpec(num_heads=4, scale=CACHE.head_dim**-0.5, cache=CACHE)
KV_WIDTH = CACHE.num_kv_heads * CACHE.head_dim
_NUM_POSITIONS = 1280

_ROUTERS = {
    "softmax": RouteSpec(num_active=2, routing="softmax"),
    "normalised": RouteSpec(num_active=2, routing="normalised"),
    "sparse_mixer": RouteSpec(num_active=2, routing="sparse_mixer", jitter=0.2),
    "biased": RouteSpec(num_active=2, routing="normalised_sigmoid", has_bias=True),
    "grouped": RouteSpec(num_active=2, routing="sigmoid", num_groups=2),
    "scaled": RouteSpec(num_active=2, routing="normalised", has_scales=True),
}
_EXPERTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "biased": {"has_bias": True},
    "ungated": {"gated": False, "has_bias": True},
    "clamped": {"limit": 1.0},
    "sharpened": {"alpha": 3.0},
    "offset": {"up_offset": 1.0},
    "scaling inputs": {"scales_input": True},
}


class SmallFamily(Family):
    """Its tensors are made up from their names, as `SeededCheckpoint` says."""

    def __init__(self, forward: Callable[[Loader, Traced], Traced]) -> None:
        super().__init__(ModelConfig("conformance", {}))
        self.spec = ModelSpec(vocab_size=VOCAB_SIZE, hidden_size=WIDTH)
        self.max_positions, self._forward = _NUM_POSITIONS, forward

    def forward(self, load: Loader, token_ids: Traced) -> Traced:
        return self._forward(load, token_ids)


def angles(share: float = 1.0, **rope: object) -> Rotary:
    config = ModelConfig("conformance", {"rope_scaling": rope})
    return Rotary(
        config, head_dim=CACHE.head_dim, theta=100, share=share, max_positions=_NUM_POSITIONS
    )


def norm(load: Loader, name: str, x: Traced, size: int = 0, *, centred: bool = False) -> Traced:
    spec = NormSpec(kind="layer" if centred else "rms", size=size or x.width, eps=1e-5)
    return load.norm(name, spec)(x)


def norm_groups(load: Loader, name: str, x: Traced) -> Traced:
    return load.norm_groups(x, name, NormSpec(kind="rms", size=CACHE.head_dim, eps=1e-5))


def route(load: Loader, scores: Traced, routing: str) -> Traced:
    spec = _ROUTERS[routing]
    bias = "router_bias" if spec.has_bias else None
    return load.route(scores, spec, bias, "router_scales" if spec.has_scales else None)


def experts(
    load: Loader,
    x: Traced,
    shares: Traced,
    activation: ActivationName = "silu",
    kind: str = "plain",
) -> Traced:
    sizes: Any = {"num_experts": NUM_EXPERTS, "hidden_size": WIDTH, "inner_size": WIDTH}
    spec = ExpertMLPSpec(num_active=2, activation=activation, **sizes | _EXPERTS[kind])
    parts = ("gate", "up", "out") if spec.gated else ("up", "out")
    matrices = [
        [load.matrix(f"{index}.{part}", WIDTH, WIDTH, bias=spec.has_bias) for part in parts]
        for index in range(NUM_EXPERTS)
    ]
    return load.experts(x, shares, spec, matrices)


_ROTARY = angles()
_LONG_ROTARY = angles(
    rope_type="longrope",
    original_max_position_embeddings=64,
    short_factor=[1] * 32,
    long_factor=[2] * 32,
    attention_factor=1,
)


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A `forward` with switches. The defaults make a Llama.

    Attributes:
        formats: Of the stored matrices. With several, a layer's take turns.
        output_norm: After attention and any gate, in groups, as Mamba 2 has it.
        mlp: With experts: none, one "beside" them, or one that is also "gated" by a sigmoid.
        shares_mlp: All layers use the same weights for it.
    """

    formats: Sequence[str] = ("dense",)
    embedding_scale: float = 1.0
    embedding_size: int = WIDTH
    learned_positions: bool = False
    takes_images: bool = False
    block: Literal["pre-norm", "post-norm", "sandwich", "parallel", "one-norm"] = "pre-norm"
    layer_norms: bool = False
    biases: bool = False
    branch_scale: float = 1.0
    head_norms: Literal["each", "across"] | None = None
    long_rotary: bool = False
    output_gate: bool = False
    output_norm: bool = False
    activation: ActivationName = "silu"
    is_gated: bool = True
    routing: str | None = None
    experts: str = "plain"
    mlp: Literal["beside", "gated"] | None = None
    shares_mlp: bool = False
    is_tied: bool = False
    logits_cap: float | None = None

    def __call__(self, load: Loader, token_ids: Traced) -> Traced:
        name = "scored_embedding" if self.routing else "embedding"
        table = load.matrix(name, VOCAB_SIZE, self.embedding_size)
        x = load.embed(token_ids, table, self.embedding_scale)
        if x.width != WIDTH:
            x = load.linear(x, "project_in", WIDTH)
        if self.learned_positions:
            x = x + load.embed(load.positions, load.matrix("embedding.at", _NUM_POSITIONS, WIDTH))
        if self.takes_images:
            x = load.overlay_images(x)
        for layer in load.layers("layers", 3):
            x = self._block(layer, x, load.at("shared") if self.shares_mlp else layer)
        x = self._norm(load, "norm", x)
        if table.width != WIDTH:
            x = load.linear(x, "project_out", table.width)
        logits = load.head(x, "head", table, tied=self.is_tied, bias=self.biases)
        return logits.soft_cap(self.logits_cap)

    def _block(self, layer: Loader, x: Traced, mlp: Loader) -> Traced:
        def attention(x: Traced) -> Traced:
            return self._attention(layer, x) * self.branch_scale

        def feed_forward(x: Traced) -> Traced:
            return self._feed_forward(mlp, x) * self.branch_scale

        def normed(name: str, x: Traced) -> Traced:
            return self._norm(layer, f"norm.{name}", x)

        match self.block:
            case "pre-norm":
                x = x + attention(normed("a", x))
                return x + feed_forward(normed("b", x))
            case "post-norm":
                x = normed("a", x + attention(x))
                return normed("b", x + feed_forward(x))
            case "sandwich":
                x = x + normed("after_a", attention(normed("a", x)))
                return x + normed("after_b", feed_forward(normed("b", x)))
            case "parallel":
                return x + attention(normed("a", x)) + feed_forward(normed("b", x))
            case "one-norm":
                y = normed("a", x)
                return attention(y) + feed_forward(y) + x

    def _attention(self, layer: Loader, x: Traced) -> Traced:
        q, k, v = (
            layer.linear(x, name, width, bias=self.biases)
            for name, width in (("q", WIDTH), ("k", KV_WIDTH), ("v", KV_WIDTH))
        )
        if self.head_norms:
            size = CACHE.head_dim * (self.head_norms == "each")
            q, k = norm(layer, "norm.q", q, size), norm(layer, "norm.k", k, size)
        q, k = (layer.rotate(y, _LONG_ROTARY if self.long_rotary else _ROTARY) for y in (q, k))
        heads = layer.attend(q, k, v, ATTENTION)
        if self.output_gate:
            heads = heads * layer.linear(x, "output_gate", WIDTH).activate("sigmoid")
        if self.output_norm:
            heads = norm_groups(layer, "norm.heads", heads)
        return layer.linear(heads, "attention.out", WIDTH, bias=self.biases)

    def _feed_forward(self, load: Loader, x: Traced) -> Traced:
        if not self.routing:
            return self._mlp(load, x)
        scores = load.linear(x, "router", NUM_EXPERTS, role="exact")
        shares = route(load, scores, self.routing)
        mixed = experts(load.at("experts"), x, shares, self.activation, self.experts)
        if self.mlp == "gated":
            gate = load.linear(x, "mlp_gate", 1, role="exact").activate("sigmoid")
            return mixed + gate * self._mlp(load, x)
        return mixed + self._mlp(load, x) if self.mlp else mixed

    def _mlp(self, load: Loader, x: Traced) -> Traced:
        inner = load.linear(x, "gate", WIDTH, bias=self.biases).activate(self.activation)
        if self.is_gated:
            inner = inner * load.linear(x, "up", WIDTH, bias=self.biases)
        return load.linear(inner, "mlp.out", WIDTH, bias=self.biases)

    def _norm(self, load: Loader, name: str, x: Traced) -> Traced:
        return norm(load, name, x, centred=self.layer_norms)

    def __str__(self) -> str:
        changes = {name: x for name, x in vars(self).items() if x != getattr(Decoder, name)}
        return f"a Llama with {changes or 'nothing changed'}"
