"""Gemma 4. Layers that see the whole context have wider heads than those that slide.

The small models give each layer an input of its own, and their last layers use earlier ones' keys
and values. The mixture has experts beside each MLP. In the large models, an image's tokens all
attend to each other in the layers that slide. None hears audio here.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from ferrule.backend import AttentionSpec, ExpertMLPSpec, Norm, RouteSpec
from ferrule.weights.stored import Matrix

from ..config import ModelConfig
from ..family import ImageEncoder
from ..loader import Loader
from ..rotary import ProportionalRotary, Rotary
from ..traced import Traced
from ..vision import gemma4, gemma4_unified
from ..vision.config import ImageConfig
from ..vision.loader import TowerLoader
from .llama import WRAPPED_HEAD_NAMES, WRAPPED_PREFIXES, Llama
from .mixture import take_experts
from .windows import FULL, SLIDING, layer_types, window

_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_UNIFIED = {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
}
_HEADS = ("num_key_value_heads", "head_dim")


class _Keys(NamedTuple):
    """A layer's keys and values before their norms, for the layers that share them."""

    layer: int
    key: Traced
    value: Traced
    key_norm: Norm


class Gemma4(Llama):
    defaults = Llama.defaults | {
        "vocab_size": 262_144,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": True,
    }
    fits_float16, has_partial_rotary = False, True

    def __init__(self, config: ModelConfig) -> None:
        self.whole_config, model_type = config, config.get("model_type")
        if model_type in ("gemma4", "gemma4_unified"):
            self.prefixes, self.head_names = WRAPPED_PREFIXES, WRAPPED_HEAD_NAMES
            self.leftovers += r"|model\.(audio_tower|embed_audio)\..*"
            config = config.nested("text_config")
        is_unified = model_type.startswith("gemma4_unified")
        self.vision = gemma4_unified if is_unified else gemma4
        config = config.with_defaults(self.defaults | (_UNIFIED if is_unified else {}))
        config.require(use_bidirectional_attention="vision")
        self.sees_ahead = "use_bidirectional_attention" in config.fields
        num_layers = config.size("num_hidden_layers")
        self.kinds = [*layer_types(config, num_layers, lambda i: (i + 1) % 6 != 0)[:-1], FULL]
        self.keys_are_values = config.flag("attention_k_eq_v", False)
        self.heads = self._read_heads(config)
        fixed = {"use_bidirectional_attention": None, "per_layer_config": None, "mlp_bias": False}
        activation = config.get("hidden_activation", "gelu_pytorch_tanh")
        super().__init__(config.replace(**fixed, hidden_act=activation))

        self.score_scale, self.logit_cap = 1.0, config.number("final_logit_softcapping", 0)
        self.input_size = int(config.number("hidden_size_per_layer_input", 0))
        self.num_input_ids = config.size("vocab_size_per_layer_input", 262_144)
        if self.input_size and self.num_input_ids < self.spec.vocab_size:
            raise config.error(f"vocab_size_per_layer_input={self.num_input_ids}, below vocab_size")
        self.first_sharer = num_layers - int(config.number("num_kv_shared_layers", 0))
        if self.first_sharer < 1 or {*self.kinds[: self.first_sharer]} != {*self.kinds}:
            raise config.error(
                f"num_kv_shared_layers={num_layers - self.first_sharer}, which leaves a type of "
                "layer no keys of its own"
            )
        sharers = "|".join(map(str, range(self.first_sharer, num_layers)))
        self.leftovers += rf"|.*\.layers\.({sharers})\.self_attn\.[kv]_(proj|norm)\..*"
        if len(set(zip(self.kinds, self.heads, strict=True))) > len({*self.kinds}):
            raise config.error("a per_layer_config in which layers of one type differ")
        self.sharers_mlp_size = self.mlp_size * (1 + config.flag("use_double_wide_mlp", False))
        self.experts = self._read_experts() if config.flag("enable_moe_block", False) else None
        if self.whole_config.get("vision_config") is not None:
            self.expect_images(self.vision.TENSORS)
        if self.takes_images and self.input_size:
            self.image_token_id = int(config.number("pad_token_id", 0))
            if self.image_token_id >= self.spec.vocab_size:
                raise config.error(f"pad_token_id={self.image_token_id}, past its vocabulary")

    def forward(self, load: Loader, token_ids: Traced) -> Traced:
        prefix, spec = load.find(self.prefixes, "embed_tokens.weight"), self.spec
        model = load.at(prefix.removesuffix(".")) if prefix else load
        table = model.matrix("embed_tokens", spec.vocab_size, spec.hidden_size)
        x = model.embed(token_ids, table, _root(spec.hidden_size, load.dtype))
        x = load.overlay_images(x) if self.takes_images else x
        inputs = self.layer_inputs(model, token_ids, x) if self.input_size else []
        shared: dict[str, _Keys] = {}
        for layer in model.layers("layers", self.num_layers):
            y = self.attend(layer, self.normalize(layer, "input_layernorm", x), shared)
            x = x + self.normalize(layer, "post_attention_layernorm", y)
            x = x + self.normalize(layer, "post_feedforward_layernorm", self.feed_forward(layer, x))
            if inputs:
                x = x + self.take_input(layer, x, inputs[layer.index])
            x = layer.gain(x, "layer_scalar", 1)
        x, head = self.normalize(model, "norm", x), load.find(self.head_names, ".weight")
        return load.head(x, head, table, tied=self.is_tied).soft_cap(self.logit_cap)

    def attend(self, layer: Loader, x: Traced, shared: dict[str, _Keys]) -> Traced:
        load, spec = layer.at("self_attn"), self.attention_spec(layer.index)
        kind, is_sharer = self.kinds[layer.index], layer.index >= self.first_sharer
        query_rows, query_norm = self.turning_heads(load, "q", spec.num_heads, spec.head_dim)
        query = query_norm(load.matmul(x, query_rows))
        if not is_sharer:
            shared[kind] = self.keys(load, x, spec)
        owner, key, value, key_norm = shared[kind]
        query, key = self.rotate(layer, query, key_norm(key))
        value = load.plain_norm(value, key_norm.spec)
        heads = load.attend(query, key, value, spec, cache_of=owner if is_sharer else None)
        return load.linear(heads, "o_proj", x.width, bias=self.out_bias)

    def keys(self, load: Loader, x: Traced, spec: AttentionSpec) -> _Keys:
        count, size = spec.cache.num_kv_heads, spec.head_dim
        key_rows, key_norm = self.turning_heads(load, "k", count, size)
        name = "k_proj" if self.keys_are_values and self.kinds[load.index] == FULL else "v_proj"
        key = load.matmul(x, key_rows)
        return _Keys(
            load.index, key, load.linear(x, name, count * size, bias=self.qkv_bias), key_norm
        )

    def turning_heads(self, load: Loader, part: str, count: int, size: int) -> tuple[Matrix, Norm]:
        """The matrix and the norm of queries or keys, with the channels that rotate first."""
        matrix = load.matrix(
            f"{part}_proj", count * size, self.spec.hidden_size, bias=self.qkv_bias
        )
        gain, rotary = load.stored(f"{part}_norm.weight", size), self.rotaries[load.index]
        if isinstance(rotary, ProportionalRotary):
            rows = torch.arange(matrix.num_rows).view(count, size)[:, rotary.order]
            matrix, gain = matrix.take(rows.flatten()), gain[rotary.order]
        return matrix, load.norm_of(f"{part}_norm", replace(self.norm, size=size), gain)

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        """`x` is the residual stream, as each branch has its own norm."""
        size = self.mlp_size if layer.index < self.first_sharer else self.sharers_mlp_size
        y = self.normalize(layer, "pre_feedforward_layernorm", x)
        if not (spec := self.experts):
            return self.gated_mlp(layer.at("mlp"), y, size)
        # Small ops come first, as a device can fetch the MLP's weights meanwhile, and no expert's.
        shares = self.shares(layer.at("router"), x, spec)
        x = self.normalize(layer, "pre_feedforward_layernorm_2", x)
        y = self.gated_mlp(layer.at("mlp"), y, size)
        y = self.normalize(layer, "post_feedforward_layernorm_1", y)
        x = layer.experts(x, shares, spec, take_experts(layer.at("experts"), spec))
        return y + self.normalize(layer, "post_feedforward_layernorm_2", x)

    def shares(self, load: Loader, x: Traced, spec: ExpertMLPSpec) -> Traced:
        gain = load.stored("scale", x.width).float() * x.width**-0.5
        x = load.norm_of("scale", self.norm, gain)(x)
        scores = load.linear(x, "proj", spec.num_experts, role="exact")
        route = RouteSpec(num_active=spec.num_active, routing="normalised")
        return load.route(scores, route, scales="per_expert_scale")

    def layer_inputs(self, model: Loader, token_ids: Traced, x: Traced) -> list[Traced]:
        """Each is part of a second embedding, and of a projection of the first."""
        size, width = self.input_size, self.num_layers * self.input_size
        table = model.matrix("embed_tokens_per_layer", self.num_input_ids, width)
        projected = model.linear(x, "per_layer_model_projection", width) * x.width**-0.5
        norm = model.norm("per_layer_projection_norm", replace(self.norm, size=size))
        both = norm(projected) + model.embed(token_ids, table, _root(size, model.dtype))
        return (both * 0.5**0.5).split(*[size] * self.num_layers)

    def take_input(self, layer: Loader, x: Traced, own: Traced) -> Traced:
        gate = layer.linear(x, "per_layer_input_gate", own.width).activate(self.mlp.activation)
        y = layer.linear(gate * own, "per_layer_projection", x.width)
        return self.normalize(layer, "post_per_layer_input_norm", y)

    def attention_spec(self, index: int) -> AttentionSpec:
        spec, (count, size) = super().attention_spec(index), self.heads[index]
        sees_ahead = self.takes_images and self.sees_ahead and self.kinds[index] == SLIDING
        cache = replace(spec.cache, num_kv_heads=count, head_dim=size, sees_ahead=sees_ahead)
        return replace(spec, cache=cache)

    def build_image_encoder(self, load: TowerLoader) -> ImageEncoder:
        images = ImageConfig.of_gemma4(self.whole_config)
        return self.vision.Encoder(load, images, self.spec.hidden_size)

    def read_windows(self, num_layers: int) -> list[int | None]:
        return [window(self.config) if kind == SLIDING else None for kind in self.kinds]

    def read_rotaries(self, num_layers: int, head_dim: int) -> list[Rotary]:
        given = self.config.get("rope_parameters", _ROPE)
        if not isinstance(given, dict) or not all(
            isinstance(given.get(k), dict) for k in self.kinds
        ):
            raise self.config.error(f"rope_parameters={given!r}: need some for each type of layer")
        layers = [(kind, size) for kind, (_, size) in zip(self.kinds, self.heads, strict=True)]
        rotaries = {layer: self._rotary(given[layer[0]], layer[1]) for layer in set(layers)}
        return [rotaries[layer] for layer in layers]

    def _rotary(self, rope: dict[str, object], head_dim: int) -> Rotary:
        config = self.config.replace(rope_parameters=rope, rope_scaling=None)
        if rope.get("rope_type") == "proportional":
            return ProportionalRotary.from_config(config, head_dim)
        rotary = Rotary.from_config(config, head_dim)
        if rotary.spec.dim != head_dim or rotary.switch:
            raise config.error(f"rope parameters {rope}, which this family lacks")
        return rotary

    def _read_heads(self, config: ModelConfig) -> list[tuple[int, int]]:
        """Each layer's number of KV heads, and their size."""
        wide = {"head_dim": config.size("global_head_dim", 512)}
        if self.keys_are_values and "num_global_key_value_heads" in config.fields:
            wide["num_key_value_heads"] = config.size("num_global_key_value_heads")
        usual = {index: wide for index, kind in enumerate(self.kinds) if kind == FULL}
        given = config.get("per_layer_config", usual)
        if not isinstance(given, dict) or not all(
            str(index).isdecimal() and isinstance(own, dict) and own.keys() <= {*_HEADS}
            for index, own in given.items()
        ):
            raise config.error(f"per_layer_config={given!r}; only {' and '.join(_HEADS)} may vary")
        changes, heads = {int(index): own for index, own in given.items()}, []
        for index in range(len(self.kinds)):
            count, size = map(config.replace(**changes.get(index, {})).size, _HEADS)
            if (num_heads := config.size("num_attention_heads")) % count:
                raise config.error(f"{num_heads} query heads, no multiple of {count} KV heads")
            heads.append((count, size))
        return heads

    def _read_experts(self) -> ExpertMLPSpec:
        return ExpertMLPSpec(
            num_experts=self.config.size("num_experts"),
            num_active=self.config.size("top_k_experts"),
            hidden_size=self.spec.hidden_size,
            inner_size=self.config.size("moe_intermediate_size"),
            activation=self.mlp.activation,
        )


def _root(size: int, dtype: torch.dtype) -> float:
    """Gemma rounds an embedding's scale to the model's dtype."""
    return torch.tensor(size**0.5, dtype=dtype).item()
