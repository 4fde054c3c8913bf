"""GPT-NeoX and Pythia."""

from ferrule.backend import AttentionSpec, CacheSpec, NormSpec

from ..config import ModelConfig
from ..family import ACTIVATIONS, Family, ModelSpec
from ..loader import Loader
from ..rotary import Rotary
from ..traced import Traced


class GPTNeoX(Family):
    leftovers = r".*\.attention\.(bias|masked_bias)|.*\.rotary_emb\.inv_freq"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config.require(is_causal=True, per_layer_config={})
        hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.spec = ModelSpec(vocab_size=config.size("vocab_size"), hidden_size=hidden_size)
        if hidden_size % num_heads:
            raise config.error(f"hidden_size={hidden_size}, no multiple of {num_heads} heads")
        head_dim = hidden_size // num_heads

        self.rotary = Rotary(
            config,
            head_dim=head_dim,
            theta=config.number("rotary_emb_base", 10_000),
            share=config.number("rotary_pct", 0.25),
            max_positions=config.size("max_position_embeddings", 2048),
        )
        self.max_positions = self.rotary.max_positions
        cache = CacheSpec(num_kv_heads=num_heads, head_dim=head_dim)
        self.attention = AttentionSpec(num_heads=num_heads, scale=head_dim**-0.5, cache=cache)
        self.num_layers, eps = (
            config.size("num_hidden_layers"),
            config.number("layer_norm_eps", 1e-5),
        )
        self.norm = NormSpec(kind="layer", size=hidden_size, eps=eps)
        self.is_parallel = config.flag("use_parallel_residual", True)
        self.activation = config.choice("hidden_act", ACTIVATIONS, "gelu")
        self.mlp_size = config.size("intermediate_size")
        self.attention_bias = config.flag("attention_bias", True)

    def forward(self, load: Loader, token_ids: Traced) -> Traced:
        table = load.matrix("gpt_neox.embed_in", self.spec.vocab_size, self.spec.hidden_size)
        x = load.embed(token_ids, table)
        for layer in load.layers("gpt_neox.layers", self.num_layers):
            y = x + self.self_attention(layer, layer.norm("input_layernorm", self.norm)(x))
            norm = layer.norm("post_attention_layernorm", self.norm)
            x = y + self.feed_forward(layer, norm(x if self.is_parallel else y))
        x = load.norm("gpt_neox.final_layer_norm", self.norm)(x)
        head = load.find(["embed_out", "lm_head"], ".weight")
        return load.head(x, head, table, tied=self.config.flag("tie_word_embeddings", False))

    def self_attention(self, layer: Loader, x: Traced) -> Traced:
        bias, head_dim = self.attention_bias, self.attention.cache.head_dim
        qkv = layer.matrix("attention.query_key_value", 3 * x.width, x.width, bias=bias)
        q, k, v = (layer.matmul(x, part) for part in qkv.deinterleave(3, head_dim))
        q, k = (layer.rotate(heads, self.rotary) for heads in (q, k))
        heads = layer.attend(q, k, v, self.attention)
        return layer.linear(heads, "attention.dense", x.width, bias=bias)

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        inner = layer.linear(x, "mlp.dense_h_to_4h", self.mlp_size, bias=True)
        return layer.linear(
            inner.activate(self.activation), "mlp.dense_4h_to_h", x.width, bias=True
        )
