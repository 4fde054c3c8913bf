"""Llama, and the many models saved under its name. Most other families are variations on it."""

from collections.abc import Iterable

from ferrule.backend import AttentionSpec, CacheSpec, MLPSpec, Norm, NormSpec
from ferrule.weights.stored import Matrix

from ..config import ModelConfig
from ..family import ACTIVATIONS, Family, ModelSpec
from ..loader import Loader
from ..rotary import Rotary
from ..traced import Traced

# Where the text model is in a checkpoint that also has a tower, in LLaVA's layouts.
WRAPPED_PREFIXES = "language_model.model.", "model.language_model.", "model.language_model.model."
WRAPPED_HEAD_NAMES = "language_model.lm_head", "lm_head"


class Llama(Family):
    prefixes: tuple[str, ...] = ("model.",)
    """What may come before the embedding, `layers` and the final norm in the tensors' names."""
    embedding_name, final_norm_name = "embed_tokens", "norm"
    head_names: tuple[str, ...] = ("lm_head",)
    has_head_norms = False
    has_partial_rotary = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config = self.config
        config.require(is_causal=True, use_bidirectional_attention=False, per_layer_config={})
        hidden_size, self.num_heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.spec = ModelSpec(vocab_size=config.size("vocab_size"), hidden_size=hidden_size)
        self.num_kv_heads = config.size("num_key_value_heads", self.num_heads)
        if self.num_heads % self.num_kv_heads:
            raise config.error(
                f"{self.num_heads} query heads, no multiple of {self.num_kv_heads} KV heads"
            )
        self.head_dim = config.size("head_dim", hidden_size // self.num_heads)
        self.num_layers, eps = config.size("num_hidden_layers"), config.number("rms_norm_eps", 1e-6)

        self.rotaries = self.read_rotaries(self.num_layers, self.head_dim)
        dims = {rotary.spec.dim for rotary in self.rotaries}
        if dims != {self.head_dim} and not self.has_partial_rotary:  # engines differ on its meaning
            raise config.error("a partial_rotary_factor, which this family lacks; remove it")
        self.max_positions = max(rotary.max_positions for rotary in self.rotaries)
        self.windows = self.read_windows(self.num_layers)
        self.norm = NormSpec(kind="rms", size=hidden_size, eps=eps)
        self.head_norm = NormSpec(kind="rms", size=self.head_dim, eps=eps)
        self.mlp = MLPSpec(activation=config.choice("hidden_act", ACTIVATIONS, "silu"), gated=True)
        self.mlp_size = config.size("intermediate_size")
        self.qkv_bias = self.out_bias = config.flag("attention_bias", False)
        self.mlp_bias, self.head_bias = config.flag("mlp_bias", False), False
        self.embedding_scale, self.score_scale = 1.0, self.head_dim**-0.5
        self.score_cap: float | None = None
        self.is_tied = config.flag("tie_word_embeddings", False)

    def read_windows(self, num_layers: int) -> list[int | None]:
        return [None] * num_layers

    def read_rotaries(self, num_layers: int, head_dim: int) -> list[Rotary]:
        return [Rotary.from_config(self.config, head_dim)] * num_layers

    def forward(self, load: Loader, token_ids: Traced) -> Traced:
        model, spec = load.find(self.prefixes, f"{self.embedding_name}.weight"), self.spec
        table = load.matrix(model + self.embedding_name, spec.vocab_size, spec.hidden_size)
        x = load.embed(token_ids, table, self.embedding_scale)
        x = self.blocks(load, load.layers(f"{model}layers", self.num_layers), x)
        x = self.normalize(load, model + self.final_norm_name, x)
        head = load.find(self.head_names, ".weight")
        return load.head(x, head, table, tied=self.is_tied, bias=self.head_bias)

    def blocks(self, load: Loader, layers: Iterable[Loader], x: Traced) -> Traced:
        if self.takes_images:
            x = load.overlay_images(x)
        for layer in layers:
            x = self.block(layer, x)
        return x

    def block(self, layer: Loader, x: Traced) -> Traced:
        x = x + self.self_attention(layer, self.normalize(layer, "input_layernorm", x))
        return x + self.feed_forward(layer, self.normalize(layer, "post_attention_layernorm", x))

    def self_attention(self, layer: Loader, x: Traced) -> Traced:
        q, k, v = self.project_qkv(layer, "self_attn", x)
        if self.has_head_norms:
            q = self.build_norm(layer, "self_attn.q_norm", self.head_norm)(q)
            k = self.build_norm(layer, "self_attn.k_norm", self.head_norm)(k)
        heads = layer.attend(*self.rotate(layer, q, k), v, self.attention_spec(layer.index))
        return layer.linear(heads, "self_attn.o_proj", self.spec.hidden_size, bias=self.out_bias)

    def rotate(self, layer: Loader, query: Traced, key: Traced) -> tuple[Traced, Traced]:
        rotary = self.rotaries[layer.index]
        return layer.rotate(query, rotary), layer.rotate(key, rotary)

    def project_qkv(self, layer: Loader, name: str, x: Traced) -> list[Traced]:
        sizes = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        return [layer.matmul(x, part) for part in self.take_qkv(layer, name, *sizes)]

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        return self.gated_mlp(layer.at("mlp"), x, self.mlp_size)

    def gated_mlp(self, load: Loader, x: Traced, size: int) -> Traced:
        gate = load.linear(x, "gate_proj", size, bias=self.mlp_bias)
        up = load.linear(x, "up_proj", size, bias=self.mlp_bias)
        inner = gate.activate(self.mlp.activation) * up
        return load.linear(inner, "down_proj", x.width, bias=self.mlp_bias)

    def normalize(self, load: Loader, name: str, x: Traced) -> Traced:
        return self.build_norm(load, name, self.norm)(x)

    def build_norm(self, load: Loader, name: str, spec: NormSpec) -> Norm:
        return load.norm(name, spec)

    def take_qkv(self, load: Loader, name: str, q_size: int, kv_size: int) -> list[Matrix]:
        return [
            load.matrix(f"{name}.{part}_proj", size, self.spec.hidden_size, bias=self.qkv_bias)
            for part, size in (("q", q_size), ("k", kv_size), ("v", kv_size))
        ]

    def attention_spec(self, index: int) -> AttentionSpec:
        window = self.windows[index]
        cache = CacheSpec(
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            window=window if window and window < self.max_positions else None,
            soft_cap=self.score_cap,
        )
        return AttentionSpec(num_heads=self.num_heads, scale=self.score_scale, cache=cache)
