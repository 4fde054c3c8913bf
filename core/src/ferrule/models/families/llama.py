"""Llama, and the many models saved under its name. Most other families are variations on it."""

from functools import partial

from torch import nn

from ferrule.backend import (
    AttentionSpec,
    Block,
    BlockSpec,
    CacheSpec,
    Decoder,
    DecoderSpec,
    MLPSpec,
    Norm,
    NormSpec,
    SelfAttention,
)
from ferrule.weights.stored import Matrix

from ..config import ModelConfig
from ..family import ACTIVATIONS, Family
from ..loader import Loader
from ..rotary import Rotary


class Llama(Family):
    prefixes: tuple[str, ...] = ("model.",)
    """What may come before `embed_tokens`, `layers` and `norm` in the tensors' names."""
    head_names: tuple[str, ...] = ("lm_head",)
    takes_embeddings = False
    """For a family that sees images, and so defines `build_image_encoder`."""
    has_head_norms = False
    has_partial_rotary = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config = self.config
        config.require(is_causal=True, use_bidirectional_attention=False, per_layer_config={})
        hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.spec = DecoderSpec(
            vocab_size=config.size("vocab_size"),
            hidden_size=hidden_size,
            takes_embeddings=self.takes_embeddings,
        )
        num_kv_heads = config.size("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise config.error(f"{num_heads} query heads, no multiple of {num_kv_heads} KV heads")
        head_dim = config.size("head_dim", hidden_size // num_heads)
        num_layers, eps = config.size("num_hidden_layers"), config.number("rms_norm_eps", 1e-6)

        self.rotaries = self.read_rotaries(num_layers, head_dim)
        dims = {rotary.spec.dim for rotary in self.rotaries}
        if dims != {head_dim} and not self.has_partial_rotary:  # engines differ on what it means
            raise config.error("a partial_rotary_factor, which this family lacks; remove it")
        self.max_positions = max(rotary.max_positions for rotary in self.rotaries)
        head_norm = NormSpec(kind="rms", size=head_dim, eps=eps) if self.has_head_norms else None
        self.attention = [
            AttentionSpec(
                num_heads=num_heads,
                scale=head_dim**-0.5,
                cache=CacheSpec(
                    num_kv_heads=num_kv_heads,
                    head_dim=head_dim,
                    window=window if window and window < self.max_positions else None,
                ),
                rotary=rotary.spec,
                head_norm=head_norm,
            )
            for window, rotary in zip(self.read_windows(num_layers), self.rotaries, strict=True)
        ]
        self.norm = NormSpec(kind="rms", size=hidden_size, eps=eps)
        self.mlp = MLPSpec(activation=config.choice("hidden_act", ACTIVATIONS, "silu"), gated=True)
        self.mlp_size = config.size("intermediate_size")
        self.qkv_bias = self.out_bias = config.flag("attention_bias", False)
        self.mlp_bias, self.head_bias = config.flag("mlp_bias", False), False
        self.embedding_scale = 1.0

    def read_windows(self, num_layers: int) -> list[int | None]:
        return [None] * num_layers

    def read_rotaries(self, num_layers: int, head_dim: int) -> list[Rotary]:
        return [Rotary.from_config(self.config, head_dim)] * num_layers

    def build(self, load: Loader) -> Decoder:
        prefix = load.find(self.prefixes, "embed_tokens.weight")
        spec, tied = self.spec, self.config.flag("tie_word_embeddings", False)
        embedding = load.matrix(f"{prefix}embed_tokens", spec.vocab_size, spec.hidden_size)
        head = load.find(self.head_names, ".weight")
        return load.decoder(
            embedding=embedding,
            embedding_scale=self.embedding_scale,
            block=lambda index: self.build_block(load, f"{prefix}layers.{index}", index),
            norm=self.build_norm(load, f"{prefix}norm", self.norm),
            head=load.head(head, embedding, tied=tied, bias=self.head_bias),
        )

    def build_block(self, load: Loader, name: str, index: int) -> Block:
        return load.block(
            BlockSpec(),
            attention_norm=self.build_norm(load, f"{name}.input_layernorm", self.norm),
            attention=self.build_attention(load, f"{name}.self_attn", index),
            mlp_norm=self.build_norm(load, f"{name}.post_attention_layernorm", self.norm),
            mlp=self.build_mlp(load, f"{name}.mlp", index),
        )

    def build_norm(self, load: Loader, name: str, spec: NormSpec) -> Norm:
        return load.norm(name, spec)

    def build_attention(self, load: Loader, name: str, index: int) -> SelfAttention:
        spec = self.attention[index]
        q_size = spec.num_heads * spec.cache.head_dim
        kv_size = spec.cache.num_kv_heads * spec.cache.head_dim
        query, key, value = self.take_qkv(load, name, q_size, kv_size)
        out = load.matrix(f"{name}.o_proj", self.spec.hidden_size, q_size, bias=self.out_bias)
        query_norm = key_norm = None
        if spec.head_norm:
            query_norm = self.build_norm(load, f"{name}.q_norm", spec.head_norm)
            key_norm = self.build_norm(load, f"{name}.k_norm", spec.head_norm)
        return load.attention(
            index, query, key, value, out, query_norm=query_norm, key_norm=key_norm
        )

    def take_qkv(self, load: Loader, name: str, q_size: int, kv_size: int) -> list[Matrix]:
        return [
            load.matrix(f"{name}.{part}_proj", size, self.spec.hidden_size, bias=self.qkv_bias)
            for part, size in (("q", q_size), ("k", kv_size), ("v", kv_size))
        ]

    def build_mlp(self, load: Loader, name: str, index: int) -> nn.Module:
        matrix, hidden = partial(load.matrix, bias=self.mlp_bias), self.spec.hidden_size
        return load.mlp(
            self.mlp,
            gate=matrix(f"{name}.gate_proj", self.mlp_size, hidden),
            up=matrix(f"{name}.up_proj", self.mlp_size, hidden),
            down=matrix(f"{name}.down_proj", hidden, self.mlp_size),
        )
