"""GPT-2: learned positions, and matrices that are stored transposed."""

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

from ..config import ModelConfig
from ..family import ACTIVATIONS, Family
from ..loader import Loader


class GPT2(Family):
    leftovers = r".*\.attn\.(bias|masked_bias)"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config.require(is_causal=True, add_cross_attention=False, per_layer_config={})

        def size(key: str, alias: str, default: int) -> int:
            return config.size(alias if alias in config.fields else key, default)

        hidden_size = size("n_embd", "hidden_size", 768)
        num_heads = size("n_head", "num_attention_heads", 12)
        if hidden_size % num_heads:
            raise config.error(f"n_embd={hidden_size}, no multiple of {num_heads} heads")
        self.spec = DecoderSpec(
            vocab_size=config.size("vocab_size"), hidden_size=hidden_size, learned_positions=True
        )
        self.max_positions = size("n_positions", "max_position_embeddings", 1024)

        cache = CacheSpec(num_kv_heads=num_heads, head_dim=hidden_size // num_heads)
        scale = cache.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
        self.attention = [
            AttentionSpec(num_heads=num_heads, scale=scale / (1 + by_depth * index), cache=cache)
            for index in range(size("n_layer", "num_hidden_layers", 12))
        ]
        eps = config.number("layer_norm_epsilon", 1e-5)
        self.norm = NormSpec(kind="layer", size=hidden_size, eps=eps)
        activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
        self.mlp = MLPSpec(activation=activation, gated=False)
        self.mlp_size = config.size("n_inner", 4 * hidden_size)

    def build(self, load: Loader) -> Decoder:
        prefix, hidden = load.find(["transformer.", ""], "wte.weight"), self.spec.hidden_size
        embedding = load.matrix(f"{prefix}wte", self.spec.vocab_size, hidden)
        tied = self.config.flag("tie_word_embeddings", True)
        return load.decoder(
            embedding=embedding,
            positions=load.matrix(f"{prefix}wpe", self.max_positions, hidden),
            block=lambda index: self._block(load, f"{prefix}h.{index}", index),
            norm=load.norm(f"{prefix}ln_f", self.norm),
            head=load.head("lm_head", embedding, tied=tied),
        )

    def _block(self, load: Loader, name: str, index: int) -> Block:
        matrix, hidden = partial(load.matrix, bias=True, transposed=True), self.spec.hidden_size
        query, key, value = matrix(f"{name}.attn.c_attn", 3 * hidden, hidden).split(*[hidden] * 3)
        out = matrix(f"{name}.attn.c_proj", hidden, hidden)
        return load.block(
            BlockSpec(),
            attention_norm=load.norm(f"{name}.ln_1", self.norm),
            attention=load.attention(index, query, key, value, out),
            mlp_norm=load.norm(f"{name}.ln_2", self.norm),
            mlp=load.mlp(
                self.mlp,
                up=matrix(f"{name}.mlp.c_fc", self.mlp_size, hidden),
                down=matrix(f"{name}.mlp.c_proj", hidden, self.mlp_size),
            ),
        )
