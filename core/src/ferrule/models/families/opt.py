"""OPT: learned positions, norms before or after, and perhaps a narrower embedding."""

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

_FIRST_POSITION = 2  # the rows before it are for padding


class OPT(Family):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config.require(is_causal=True, layer_norm_elementwise_affine=True, per_layer_config={})
        hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
        if hidden_size % num_heads:
            raise config.error(f"hidden_size={hidden_size}, no multiple of {num_heads} heads")
        embedding_size = config.size("word_embed_proj_dim", hidden_size)
        norms_before = config.flag("do_layer_norm_before", True)
        self.spec = DecoderSpec(
            vocab_size=config.size("vocab_size"),
            hidden_size=hidden_size,
            embedding_size=None if embedding_size == hidden_size else embedding_size,
            learned_positions=True,
            has_final_norm=norms_before and not config.flag("_remove_final_layer_norm", False),
        )
        self.max_positions = config.size("max_position_embeddings", 2048)
        cache = CacheSpec(num_kv_heads=num_heads, head_dim=hidden_size // num_heads)
        attention = AttentionSpec(num_heads=num_heads, scale=cache.head_dim**-0.5, cache=cache)
        self.attention = [attention] * config.size("num_hidden_layers")
        self.block = BlockSpec(norms="before" if norms_before else "after")
        self.norm = NormSpec(kind="layer", size=hidden_size, eps=1e-5)
        activation = config.choice("activation_function", ACTIVATIONS, "relu")
        self.mlp = MLPSpec(activation=activation, gated=False)
        self.mlp_size, self.bias = config.size("ffn_dim"), config.flag("enable_bias", True)

    def build(self, load: Loader) -> Decoder:
        prefix = load.find(["model.decoder.", "decoder."], "embed_tokens.weight")
        spec, hidden, narrow = self.spec, self.spec.hidden_size, self.spec.embedding_size
        embedding = load.matrix(f"{prefix}embed_tokens", spec.vocab_size, narrow or hidden)
        num_rows = _FIRST_POSITION + self.max_positions
        positions = load.matrix(f"{prefix}embed_positions", num_rows, hidden)
        norm = load.norm(f"{prefix}final_layer_norm", self.norm) if spec.has_final_norm else None
        tied = self.config.flag("tie_word_embeddings", True)
        return load.decoder(
            embedding=embedding,
            project_in=load.matrix(f"{prefix}project_in", hidden, narrow) if narrow else None,
            positions=positions.rows(range(_FIRST_POSITION, num_rows)),
            block=lambda index: self._block(load, f"{prefix}layers.{index}", index),
            norm=norm,
            project_out=load.matrix(f"{prefix}project_out", narrow, hidden) if narrow else None,
            head=load.head("lm_head", embedding, tied=tied),
        )

    def _block(self, load: Loader, name: str, index: int) -> Block:
        matrix, hidden = partial(load.matrix, bias=self.bias), self.spec.hidden_size
        query, key, value, out = (
            matrix(f"{name}.self_attn.{part}_proj", hidden, hidden)
            for part in ("q", "k", "v", "out")
        )
        return load.block(
            self.block,
            attention_norm=load.norm(f"{name}.self_attn_layer_norm", self.norm),
            attention=load.attention(index, query, key, value, out),
            mlp_norm=load.norm(f"{name}.final_layer_norm", self.norm),
            mlp=load.mlp(
                self.mlp,
                up=matrix(f"{name}.fc1", self.mlp_size, hidden),
                down=matrix(f"{name}.fc2", hidden, self.mlp_size),
            ),
        )
