"""Llama, and the many models saved under its name."""

from functools import partial

from ferrule.backend import (
    AttentionSpec,
    Block,
    BlockSpec,
    CacheSpec,
    Decoder,
    DecoderSpec,
    MLPSpec,
    NormSpec,
)

from .config import ModelConfig
from .family import ACTIVATIONS, Family
from .loader import Loader
from .rotary import Rotary


class Llama(Family):
    default_max_positions = 2048

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.spec = DecoderSpec(vocab_size=config.size("vocab_size"), hidden_size=hidden_size)
        num_kv_heads = config.size("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise config.error(f"{num_heads} query heads, no multiple of {num_kv_heads} KV heads")
        head_dim = config.size("head_dim", hidden_size // num_heads)

        self.rotary = Rotary(
            config,
            head_dim=head_dim,
            theta=config.number("rope_theta", 10_000),
            share=config.number("partial_rotary_factor", 1.0),
            max_positions=config.size("max_position_embeddings", self.default_max_positions),
        )
        if self.rotary.spec.dim != head_dim:  # transformers ignores it here, and other engines obey
            raise config.error("a partial_rotary_factor, which this family lacks; remove it")
        self.attention = [
            AttentionSpec(
                num_heads=num_heads,
                scale=head_dim**-0.5,
                cache=CacheSpec(num_kv_heads=num_kv_heads, head_dim=head_dim, window=window),
                rotary=self.rotary.spec,
            )
            for window in self.windows(config.size("num_hidden_layers"))
        ]
        self.rotaries = [self.rotary] * len(self.attention)
        self.max_positions = self.rotary.max_positions
        self.norm = NormSpec(kind="rms", size=hidden_size, eps=config.number("rms_norm_eps", 1e-6))
        self.mlp = MLPSpec(activation=config.choice("hidden_act", ACTIVATIONS, "silu"), gated=True)
        self.mlp_size = config.size("intermediate_size")
        self.qkv_bias = self.out_bias = config.flag("attention_bias", False)
        self.mlp_bias = config.flag("mlp_bias", False)

    def windows(self, num_layers: int) -> list[int | None]:
        return [None] * num_layers

    def build(self, load: Loader) -> Decoder:
        embedding = load.matrix("model.embed_tokens", self.spec.vocab_size, self.spec.hidden_size)
        tied = self.config.flag("tie_word_embeddings", False)
        return load.decoder(
            embedding=embedding,
            block=partial(self._block, load),
            norm=load.norm("model.norm", self.norm),
            head=load.head("lm_head", embedding, tied=tied),
        )

    def _block(self, load: Loader, index: int) -> Block:
        layer, spec, hidden = f"model.layers.{index}", self.attention[index], self.spec.hidden_size
        q_size = spec.num_heads * spec.cache.head_dim
        kv_size = spec.cache.num_kv_heads * spec.cache.head_dim
        return load.block(
            BlockSpec(),
            attention_norm=load.norm(f"{layer}.input_layernorm", self.norm),
            attention=load.attention(
                index,
                load.matrix(f"{layer}.self_attn.q_proj", q_size, hidden, bias=self.qkv_bias),
                load.matrix(f"{layer}.self_attn.k_proj", kv_size, hidden, bias=self.qkv_bias),
                load.matrix(f"{layer}.self_attn.v_proj", kv_size, hidden, bias=self.qkv_bias),
                load.matrix(f"{layer}.self_attn.o_proj", hidden, q_size, bias=self.out_bias),
            ),
            mlp_norm=load.norm(f"{layer}.post_attention_layernorm", self.norm),
            mlp=load.mlp(
                self.mlp,
                gate=load.matrix(
                    f"{layer}.mlp.gate_proj", self.mlp_size, hidden, bias=self.mlp_bias
                ),
                up=load.matrix(f"{layer}.mlp.up_proj", self.mlp_size, hidden, bias=self.mlp_bias),
                down=load.matrix(
                    f"{layer}.mlp.down_proj", hidden, self.mlp_size, bias=self.mlp_bias
                ),
            ),
        )
