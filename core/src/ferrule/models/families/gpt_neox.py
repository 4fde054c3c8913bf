"""GPT-NeoX and Pythia."""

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
from ..rotary import Rotary


class GPTNeoX(Family):
    leftovers = r".*\.attention\.(bias|masked_bias)|.*\.rotary_emb\.inv_freq"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config.require(is_causal=True, per_layer_config={})
        hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.spec = DecoderSpec(vocab_size=config.size("vocab_size"), hidden_size=hidden_size)
        if hidden_size % num_heads:
            raise config.error(f"hidden_size={hidden_size}, no multiple of {num_heads} heads")
        head_dim = hidden_size // num_heads

        rotary = Rotary(
            config,
            head_dim=head_dim,
            theta=config.number("rotary_emb_base", 10_000),
            share=config.number("rotary_pct", 0.25),
            max_positions=config.size("max_position_embeddings", 2048),
        )
        attention = AttentionSpec(
            num_heads=num_heads,
            scale=head_dim**-0.5,
            cache=CacheSpec(num_kv_heads=num_heads, head_dim=head_dim),
            rotary=rotary.spec,
        )
        self.attention = [attention] * config.size("num_hidden_layers")
        self.rotaries = [rotary] * len(self.attention)
        self.max_positions = rotary.max_positions
        eps = config.number("layer_norm_eps", 1e-5)
        self.norm = NormSpec(kind="layer", size=hidden_size, eps=eps)
        self.block = BlockSpec(parallel_residual=config.flag("use_parallel_residual", True))
        self.mlp = MLPSpec(activation=config.choice("hidden_act", ACTIVATIONS, "gelu"), gated=False)
        self.mlp_size = config.size("intermediate_size")
        self.attention_bias = config.flag("attention_bias", True)

    def build(self, load: Loader) -> Decoder:
        embedding = load.matrix("gpt_neox.embed_in", self.spec.vocab_size, self.spec.hidden_size)
        head = load.find(["embed_out", "lm_head"], ".weight")
        return load.decoder(
            embedding=embedding,
            block=partial(self._block, load),
            norm=load.norm("gpt_neox.final_layer_norm", self.norm),
            head=load.head(head, embedding, tied=self.config.flag("tie_word_embeddings", False)),
        )

    def _block(self, load: Loader, index: int) -> Block:
        layer, hidden, bias = f"gpt_neox.layers.{index}", self.spec.hidden_size, self.attention_bias
        qkv = load.matrix(f"{layer}.attention.query_key_value", 3 * hidden, hidden, bias=bias)
        query, key, value = qkv.deinterleave(3, self.attention[index].cache.head_dim)
        out = load.matrix(f"{layer}.attention.dense", hidden, hidden, bias=bias)
        return load.block(
            self.block,
            attention_norm=load.norm(f"{layer}.input_layernorm", self.norm),
            attention=load.attention(index, query, key, value, out),
            mlp_norm=load.norm(f"{layer}.post_attention_layernorm", self.norm),
            mlp=load.mlp(
                self.mlp,
                up=load.matrix(f"{layer}.mlp.dense_h_to_4h", self.mlp_size, hidden, bias=True),
                down=load.matrix(f"{layer}.mlp.dense_4h_to_h", hidden, self.mlp_size, bias=True),
            ),
        )
