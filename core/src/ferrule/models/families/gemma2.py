"""Gemma 2: norms around attention and the MLP, a window in every other layer, and soft caps."""

from dataclasses import replace

import numpy as np
import torch

from ferrule.backend import Block, BlockSpec, Decoder, Norm, NormSpec

from ..config import ModelConfig
from ..family import ACTIVATIONS
from ..loader import Loader
from .llama import Llama
from .windows import layer_windows

_NORMS = {
    "attention_norm": "input_layernorm",
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}


class Gemma2(Llama):
    defaults = Llama.defaults | {
        "vocab_size": 256_000,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    }
    fits_float16 = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config = self.config
        scale = self._positive("query_pre_attn_scalar") ** -0.5
        score_cap, logit_cap = (
            self._positive(key) if key in config.fields else None
            for key in ("attn_logit_softcapping", "final_logit_softcapping")
        )
        self.attention = [
            replace(spec, scale=scale, cache=replace(spec.cache, soft_cap=score_cap))
            for spec in self.attention
        ]
        self.spec = replace(self.spec, soft_cap=logit_cap)
        activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
        self.mlp = replace(self.mlp, activation=activation)

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    def read_windows(self, num_layers: int) -> list[int | None]:
        return layer_windows(self.config, num_layers, self.slides)

    def build(self, load: Loader) -> Decoder:
        # Gemma rounds the scale to the model's dtype: in bfloat16, the root of 3584 is 59.75.
        root = torch.from_numpy(np.sqrt([self.spec.hidden_size]))
        self.embedding_scale = root.to(load.setup.dtype).item()
        return super().build(load)

    def build_block(self, load: Loader, name: str, index: int) -> Block:
        return load.block(
            BlockSpec(norms="around"),
            attention=self.build_attention(load, f"{name}.self_attn", index),
            mlp=self.build_mlp(load, f"{name}.mlp", index),
            **{
                role: self.build_norm(load, f"{name}.{stored}", self.norm)
                for role, stored in _NORMS.items()
            },
        )

    def build_norm(self, load: Loader, name: str, spec: NormSpec) -> Norm:
        return load.norm(name, spec, offset=1.0)

    def _positive(self, key: str) -> float:
        if value := self.config.number(key):
            return value
        raise self.config.error(f"{key}=0, which must be above 0")
