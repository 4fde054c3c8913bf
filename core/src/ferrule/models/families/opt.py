"""OPT: learned positions, norms before or after, and perhaps a narrower embedding."""

from ferrule.backend import AttentionSpec, CacheSpec, NormSpec

from ..config import ModelConfig
from ..family import ACTIVATIONS, Family, ModelSpec
from ..loader import Loader
from ..traced import Traced

_FIRST_POSITION = 2  # the rows before it are for padding


class OPT(Family):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config.require(is_causal=True, layer_norm_elementwise_affine=True, per_layer_config={})
        hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
        if hidden_size % num_heads:
            raise config.error(f"hidden_size={hidden_size}, no multiple of {num_heads} heads")
        self.spec = ModelSpec(vocab_size=config.size("vocab_size"), hidden_size=hidden_size)
        self.embedding_size = config.size("word_embed_proj_dim", hidden_size)
        self.norms_before = config.flag("do_layer_norm_before", True)
        self.has_final_norm = self.norms_before and not config.flag(
            "_remove_final_layer_norm", False
        )
        self.max_positions = config.size("max_position_embeddings", 2048)
        cache = CacheSpec(num_kv_heads=num_heads, head_dim=hidden_size // num_heads)
        self.attention = AttentionSpec(num_heads=num_heads, scale=cache.head_dim**-0.5, cache=cache)
        self.num_layers = config.size("num_hidden_layers")
        self.norm = NormSpec(kind="layer", size=hidden_size, eps=1e-5)
        self.activation = config.choice("activation_function", ACTIVATIONS, "relu")
        self.mlp_size, self.bias = config.size("ffn_dim"), config.flag("enable_bias", True)

    def forward(self, load: Loader, token_ids: Traced) -> Traced:
        model = load.at(load.find(["model.decoder", "decoder"], ".embed_tokens.weight"))
        hidden, num_rows = self.spec.hidden_size, _FIRST_POSITION + self.max_positions
        table = model.matrix("embed_tokens", self.spec.vocab_size, self.embedding_size)
        positions = model.matrix("embed_positions", num_rows, hidden)
        x = load.embed(token_ids, table)
        if self.embedding_size != hidden:
            x = model.linear(x, "project_in", hidden, role="exact")
        x = x + load.embed(load.positions, positions.rows(range(_FIRST_POSITION, num_rows)))
        for layer in model.layers("layers", self.num_layers):
            x = self.block(layer, x)
        if self.has_final_norm:
            x = model.norm("final_layer_norm", self.norm)(x)
        if self.embedding_size != hidden:
            x = model.linear(x, "project_out", self.embedding_size, role="exact")
        return load.head(x, "lm_head", table, tied=self.config.flag("tie_word_embeddings", True))

    def block(self, layer: Loader, x: Traced) -> Traced:
        for branch, name in (self.self_attention, "self_attn"), (self.feed_forward, "final"):
            norm = layer.norm(f"{name}_layer_norm", self.norm)
            x = x + branch(layer, norm(x)) if self.norms_before else norm(x + branch(layer, x))
        return x

    def self_attention(self, layer: Loader, x: Traced) -> Traced:
        q, k, v = (layer.linear(x, f"self_attn.{p}_proj", x.width, bias=self.bias) for p in "qkv")
        heads = layer.attend(q, k, v, self.attention)
        return layer.linear(heads, "self_attn.out_proj", x.width, bias=self.bias)

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        inner = layer.linear(x, "fc1", self.mlp_size, bias=self.bias).activate(self.activation)
        return layer.linear(inner, "fc2", x.width, bias=self.bias)
