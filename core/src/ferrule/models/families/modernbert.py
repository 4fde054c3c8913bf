"""ModernBERT: rotary positions, a gated MLP, a norm before each branch, and mostly windows."""

from ferrule.backend import NormSpec

from ..config import ModelConfig
from ..family import ACTIVATIONS, ModelSpec
from ..pooling.encoder import Encoder
from ..pooling.loader import PoolingLoader
from ..rotary import Rotary
from ..traced import Traced
from .windows import FULL, SLIDING, layer_types

_THETAS = {FULL: ("global_rope_theta", 160_000), SLIDING: ("local_rope_theta", 10_000)}


class ModernBert(Encoder):
    defaults = Encoder.defaults | {"max_position_embeddings": 8192}
    leftovers = r"(head|decoder|classifier)\..*"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config = self.config
        config.require(is_causal=False, causal_mask=False)
        hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.spec = ModelSpec(vocab_size=config.size("vocab_size"), hidden_size=hidden_size)
        self.max_positions = config.size("max_position_embeddings")
        period, count = (
            config.size("global_attn_every_n_layers", 3),
            config.size("num_hidden_layers"),
        )
        self.kinds = layer_types(config, count, lambda index: index % period != 0)
        self.attention = {
            FULL: self.attention_spec(num_heads),
            SLIDING: self.attention_spec(num_heads, config.size("local_attention", 128) // 2 + 1),
        }
        self.rotaries = {
            kind: Rotary.from_config(
                config.replace(
                    rope_theta=config.number(*_THETAS[kind]),
                    rope_parameters=config.get("rope_parameters", {}).get(kind),
                ),
                spec.head_dim,
            )
            for kind, spec in self.attention.items()
        }
        self.norm = NormSpec(kind="layer", size=hidden_size, eps=config.number("norm_eps", 1e-5))
        self.activation = config.choice("hidden_activation", ACTIVATIONS, "gelu")
        self.mlp_size = config.size("intermediate_size")
        modes = {"cls": "first", "mean": "mean"}
        self.classifier_mode = config.choice("classifier_pooling", modes, "cls")

    def forward(self, load: PoolingLoader, token_ids: Traced) -> Traced:  # type: ignore[override]
        model, spec = load.find(["model."], "embeddings.tok_embeddings.weight"), self.spec
        table = load.matrix(f"{model}embeddings.tok_embeddings", spec.vocab_size, spec.hidden_size)
        x = self.normalize(load, f"{model}embeddings.norm", load.embed(token_ids, table))
        for layer in load.layers(f"{model}layers", len(self.kinds)):
            assert isinstance(layer, PoolingLoader)
            normed = self.normalize(layer, "attn_norm", x) if layer.index else x
            x = x + self.self_attention(layer, normed)
            x = x + self.feed_forward(layer, self.normalize(layer, "mlp_norm", x))
        return self.normalize(load, f"{model}final_norm", x)

    def self_attention(self, layer: PoolingLoader, x: Traced) -> Traced:
        kind, bias = self.kinds[layer.index], self.config.flag("attention_bias", False)
        qkv = layer.matrix("attn.Wqkv", 3 * x.width, x.width, bias=bias)
        q, k, v = (layer.matmul(x, part) for part in qkv.split(*[x.width] * 3))
        q, k = (layer.rotate(heads, self.rotaries[kind]) for heads in (q, k))
        return layer.linear(
            layer.attend(q, k, v, self.attention[kind]), "attn.Wo", x.width, bias=bias
        )

    def feed_forward(self, layer: PoolingLoader, x: Traced) -> Traced:
        size, bias = self.mlp_size, self.config.flag("mlp_bias", False)
        both = layer.matrix("mlp.Wi", 2 * size, x.width, bias=bias)
        gate, up = (layer.matmul(x, part) for part in both.split(size, size))
        return layer.linear(gate.activate(self.activation) * up, "mlp.Wo", x.width, bias=bias)

    def normalize(self, load: PoolingLoader, name: str, x: Traced) -> Traced:
        return load.norm(name, self.norm, bias=self.config.flag("norm_bias", False))(x)

    def classify(self, load: PoolingLoader, pooled: Traced, num_labels: int) -> Traced:
        return self.classify_tokens(load, pooled, num_labels)

    def classify_tokens(self, load: PoolingLoader, x: Traced, num_labels: int) -> Traced:
        bias = self.config.flag("classifier_bias", False)
        x = load.linear(x, "head.dense", x.width, bias=bias, role="exact")
        x = x.activate(self.config.choice("classifier_activation", ACTIVATIONS, "gelu"))
        return super().classify_tokens(load, self.normalize(load, "head.norm", x), num_labels)
