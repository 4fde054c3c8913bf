"""DeepSeek-V3 and R1, and GLM-4.7-Flash: latent attention, and experts after the first layers."""

import math
from dataclasses import replace

import torch

from ferrule.backend import CacheSpec, LatentAttentionSpec
from ferrule.weights.stored import Matrix

from ..config import ModelConfig
from ..loader import Loader
from ..rotary import evens_first
from ..traced import Traced
from .llama import Llama
from .mixture import DeepSeekMixture
from .mtp import MTP

_LATENT_EPS = 1e-6  # whatever the other norms have
_DEEPSEEK = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
_GLM = {
    "max_position_embeddings": 202_752,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
    "rms_norm_eps": 1e-5,
}


class DeepSeek(Llama):
    def __init__(self, config: ModelConfig) -> None:
        config.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
        is_glm = config.get("model_type") == "glm4_moe_lite"
        fixed = {"head_dim": config.size("qk_rope_head_dim", 64), "num_key_value_heads": 1}
        config = config.with_defaults(_GLM if is_glm else _DEEPSEEK)
        super().__init__(config.replace(**fixed, mlp_bias=False))
        config = self.config
        self.query_rank = config.size("q_lora_rank") if "q_lora_rank" in config.fields else None
        self.interleaves = config.flag("rope_interleave", "rope_interleave" not in config.nulls)
        latent_dim, key_dim = config.size("kv_lora_rank", 512), config.size("qk_nope_head_dim")
        self.attention = LatentAttentionSpec(
            num_heads=self.num_heads,
            scale=(key_dim + self.head_dim) ** -0.5 * self._yarn_gain() ** 2,
            cache=CacheSpec(
                num_kv_heads=1, head_dim=latent_dim + self.head_dim, latent_dim=latent_dim
            ),
            key_dim=key_dim,
            value_dim=config.size("v_head_dim"),
        )
        self.kinds = self._mlp_kinds(is_glm)
        if "sparse" in self.kinds:
            self.mixture = DeepSeekMixture(self)
        self.leftovers += rf"|model\.layers\.{self.num_layers}\..*"  # its MTP layer

    def build_mtp(self) -> MTP | None:
        return MTP.after_layers(self)

    def self_attention(self, layer: Loader, x: Traced) -> Traced:
        load, spec, rotary = layer.at("self_attn"), self.attention, self.rotaries[layer.index]
        query, rotary_query = self.queries(load, x)
        down = load.matrix("kv_a_proj_with_mqa", spec.head_dim, x.width, bias=self.qkv_bias)
        to_latent, to_key = down.split(spec.latent_dim, spec.rotary_dim)
        latent = self.latent_norm(load, "kv_a_layernorm", load.matmul(x, to_latent))
        rotary_key = load.matmul(x, self._paired(to_key))
        rotary_query, rotary_key = (load.rotate(y, rotary) for y in (rotary_query, rotary_key))
        heads = load.attend_latent(query, rotary_query, latent, rotary_key, "kv_b_proj", spec)
        return load.linear(heads, "o_proj", x.width, bias=self.out_bias)

    def queries(self, load: Loader, x: Traced) -> tuple[Traced, Traced]:
        """Of all heads, the channels that meet the latent, and those that rotate."""
        spec, name = self.attention, "q_proj"
        if self.query_rank:
            x, name = load.linear(x, "q_a_proj", self.query_rank, bias=self.qkv_bias), "q_b_proj"
            x = self.latent_norm(load, "q_a_layernorm", x)
        matrix = load.matrix(name, spec.num_heads * (spec.key_dim + spec.rotary_dim), x.width)
        heads = torch.arange(matrix.num_rows).view(spec.num_heads, -1)
        plain, turning = (
            matrix.take(rows.flatten()) for rows in heads.tensor_split([spec.key_dim], 1)
        )
        return load.matmul(x, plain), load.matmul(x, self._paired(turning))

    def latent_norm(self, load: Loader, name: str, x: Traced) -> Traced:
        return load.norm(name, replace(self.norm, size=x.width, eps=_LATENT_EPS))(x)

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        if self.kinds[layer.index] == "dense":
            return super().feed_forward(layer, x)
        return self.mixture.with_shared(layer.at("mlp"), x)

    def _paired(self, matrix: Matrix) -> Matrix:
        return evens_first(matrix, self.head_dim) if self.interleaves else matrix

    def _yarn_gain(self) -> float:
        """Of all channels of queries and keys, beside the rotation's own."""
        rope = self.rotaries[0].parameters
        if rope.get("rope_type") == "default" or not (weight := rope.number("mscale_all_dim", 0)):
            return 1.0
        return 1 + 0.1 * weight * math.log(max(rope.number("factor"), 1))

    def _mlp_kinds(self, is_glm: bool) -> list[str]:
        num_dense = 1 if is_glm else self.config.number("first_k_dense_replace", 3)
        usual = ["dense" if index < num_dense else "sparse" for index in range(self.num_layers)]
        kinds = self.config.get("mlp_layer_types", usual) if is_glm else usual
        is_whole = isinstance(kinds, list) and len(kinds) == self.num_layers
        if not is_whole or any(kind not in ("dense", "sparse") for kind in kinds):
            raise self.config.error(
                f"mlp_layer_types={kinds}: need {self.num_layers} of dense or sparse"
            )
        return kinds
