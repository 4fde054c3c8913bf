"""Seeded checkpoints, small enough to write on the spot and sharp enough to show a mistake."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class TinyModel:
    model_type: str
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int
    windows: tuple[int | None, ...] = (None, None)
    """One for each layer."""
    is_tied: bool = False
    vocab_size: int = 259
    theta: float = 10_000.0
    eps: float = 1e-5

    def save(self, folder: Path) -> None:
        """Write the model as transformers would."""
        (folder / "config.json").write_text(json.dumps(self._config()))
        save_file(self.weights, folder / "model.safetensors", metadata={"format": "pt"})

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """Float32 values that bfloat16 and float16 hold too, so that loading rounds nothing."""
        generator = torch.Generator().manual_seed(0)
        weights = {}
        for name, shape in self._shapes().items():
            noise = torch.randn(shape, generator=generator)
            if len(shape) == 1:
                values = 0.25 * noise + name.endswith("weight")
            else:
                is_sharp = any(part in name for part in ("embed", "head", "q_proj", "query"))
                values = (1.5 if is_sharp else 1.0) * noise / shape[1] ** 0.5
            weights[name] = values.bfloat16().half().float()
        return weights

    def _config(self) -> dict[str, Any]:
        config: dict[str, Any] = {
            "model_type": self.model_type,
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.mlp_size,
            "num_hidden_layers": len(self.windows),
            "num_attention_heads": self.num_heads,
            "max_position_embeddings": 4096,
            "tie_word_embeddings": self.is_tied,
        }
        if self.model_type == "gpt_neox":
            share = self.rotary_dim / self.head_dim
            return config | {
                "rotary_pct": share,
                "rotary_emb_base": self.theta,
                "layer_norm_eps": self.eps,
            }
        if any(self.windows):
            config |= {
                "use_sliding_window": True,
                "sliding_window": next(filter(None, self.windows)),
                "layer_types": [f"{'sliding' if w else 'full'}_attention" for w in self.windows],
            }
        return config | {
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "rope_theta": self.theta,
            "rms_norm_eps": self.eps,
        }

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, mlp, vocab = self.hidden_size, self.mlp_size, self.vocab_size
        q_size, kv_size = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
        }
        if self.model_type == "gpt_neox":
            root, embedding, norm, head = "gpt_neox", "embed_in", "final_layer_norm", "embed_out"
            layer |= {
                "attention.query_key_value": (3 * hidden, hidden),
                "attention.dense": (hidden, hidden),
                "mlp.dense_h_to_4h": (mlp, hidden),
                "mlp.dense_4h_to_h": (hidden, mlp),
            }
            biased: tuple[str, ...] = (*layer, norm)
        else:
            root, embedding, norm, head = "model", "embed_tokens", "norm", "lm_head"
            layer |= {
                "self_attn.q_proj": (q_size, hidden),
                "self_attn.k_proj": (kv_size, hidden),
                "self_attn.v_proj": (kv_size, hidden),
                "self_attn.o_proj": (hidden, q_size),
                "mlp.gate_proj": (mlp, hidden),
                "mlp.up_proj": (mlp, hidden),
                "mlp.down_proj": (hidden, mlp),
            }
            biased = ("q_proj", "k_proj", "v_proj") if self.model_type == "qwen2" else ()

        modules = {f"{root}.{embedding}": (vocab, hidden), f"{root}.{norm}": (hidden,)}
        for index in range(len(self.windows)):
            modules |= {f"{root}.layers.{index}.{name}": shape for name, shape in layer.items()}
        if not self.is_tied:
            modules[head] = (vocab, hidden)
        biases = {f"{name}.bias": s[:1] for name, s in modules.items() if name.endswith(biased)}
        return {f"{name}.weight": shape for name, shape in modules.items()} | biases


LLAMA = TinyModel(
    model_type="llama",
    hidden_size=128,
    mlp_size=320,
    num_heads=4,
    num_kv_heads=2,
    head_dim=64,
    rotary_dim=64,
    is_tied=True,
)
QWEN2 = TinyModel(
    model_type="qwen2",
    hidden_size=192,
    mlp_size=256,
    num_heads=3,
    num_kv_heads=1,
    head_dim=64,
    rotary_dim=64,
    windows=(21, None),
    theta=1e6,
)
GPT_NEOX = TinyModel(
    model_type="gpt_neox",
    hidden_size=160,
    mlp_size=336,
    num_heads=2,
    num_kv_heads=2,
    head_dim=80,
    rotary_dim=20,
)
MODELS = (LLAMA, QWEN2, GPT_NEOX)
