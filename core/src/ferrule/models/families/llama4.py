"""Llama 4: attention within chunks, and a share that scales an expert's input.

Every fourth layer sees the whole context. It knows no positions, but sharpens as the context grows.
Of a checkpoint that could also see, only the text model runs.
"""

from dataclasses import replace

from ferrule.backend import AttentionSpec

from ..config import ModelConfig
from ..loader import Loader
from ..rotary import SharpenedAngles, Unrotated, evens_first
from ..traced import Traced
from .hybrid import mixer_types
from .llama import WRAPPED_HEAD_NAMES, WRAPPED_PREFIXES, Llama
from .mixture import Mixture
from .windows import FULL

_CHUNKED = "chunked_attention"
_KEEP_LENGTHS = dict.fromkeys(("default", "llama3", "linear", "divisors"))


class Llama4(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_experts_per_tok": 1,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000,
        "attention_chunk_size": 8192,
    }

    def __init__(self, config: ModelConfig) -> None:
        if config.get("model_type") == "llama4":
            self.prefixes, self.head_names = WRAPPED_PREFIXES, WRAPPED_HEAD_NAMES
            self.leftovers += r"|(model\.)?(vision_model|multi_modal_projector)\..*"
            config = config.nested("text_config")
        super().__init__(config.replace(mlp_bias=False))
        config, rotary = self.config, self.rotaries[0]
        self.rotates = self._read_rotating(self.num_layers)
        # The norm belongs after the rotation. Before it, it is the same, and joins its kernel.
        rotary.parameters.choice("rope_type", _KEEP_LENGTHS)
        self.normalizes_heads = config.flag("use_qk_norm", True)
        self.temperature = None
        if config.get("attn_temperature_tuning", True):  # the first configs have 4 for true
            beta, period = config.number("attn_scale", 0.1), config.size("floor_scale", 8192)
            self.temperature = SharpenedAngles(Unrotated(rotary.spec), beta, period, lead=1)

        step = config.size("interleave_moe_layer_step", 1)
        self.sparse_layers = config.indices("moe_layers", range(step - 1, self.num_layers, step))
        self.mixture = Mixture(self, self.mlp_size, "sigmoid", scales_input=True)
        self.mixture.is_transposed = True
        self.dense_size = config.size("intermediate_size_mlp", 16_384)

    def read_windows(self, num_layers: int) -> list[int | None]:
        config = self.config
        has_chunks = "attention_chunk_size" in config.fields
        usual = [_CHUNKED if x and has_chunks else FULL for x in self._read_rotating(num_layers)]
        kinds = mixer_types(config, num_layers, usual, _CHUNKED)
        return [None if kind == FULL else config.size("attention_chunk_size") for kind in kinds]

    def attention_spec(self, index: int) -> AttentionSpec:
        spec = super().attention_spec(index)
        return replace(spec, cache=replace(spec.cache, is_chunked=bool(spec.cache.window)))

    def self_attention(self, layer: Loader, x: Traced) -> Traced:
        sizes = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        *rotated, values = self.take_qkv(layer, "self_attn", *sizes)
        q, k = (layer.matmul(x, evens_first(matrix, self.head_dim)) for matrix in rotated)
        v = layer.matmul(x, values)
        if self.rotates[layer.index]:
            if self.normalizes_heads:
                q, k = (layer.plain_norm(heads, self.head_norm) for heads in (q, k))
            q, k = self.rotate(layer, q, k)
        elif self.temperature:
            q = layer.rotate(q, self.temperature)
        heads = layer.attend(q, k, v, self.attention_spec(layer.index))
        return layer.linear(heads, "self_attn.o_proj", x.width, bias=self.out_bias)

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        load = layer.at("feed_forward")
        if layer.index not in self.sparse_layers:
            return self.gated_mlp(load, x, self.dense_size)
        shared = self.gated_mlp(load.at("shared_expert"), x, self.mlp_size)
        return shared + self.mixture(load, x, "router")

    def _read_rotating(self, num_layers: int) -> list[bool]:
        """In spite of its name, `no_rope_layers` has a 1 for each layer that rotates."""
        period = self.config.size("no_rope_layer_interval", 4)
        flags = self.config.get("no_rope_layers") or [(i + 1) % period for i in range(num_layers)]
        if not isinstance(flags, list) or len(flags) < num_layers:
            raise self.config.error(f"no_rope_layers={flags!r}, which must list {num_layers} flags")
        return list(map(bool, flags[:num_layers]))
