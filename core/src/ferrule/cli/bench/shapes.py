"""The dimensions of well-known models, to be filled with random weights. Nothing is downloaded."""

import json
from pathlib import Path
from typing import Any

_MAX_MODEL_LEN, _LONG_MODEL_LEN = 8192, 32_768


def _decoder(
    family: str, *, layers: int, width: int, mlp: int, heads: int, vocab: int, **others: Any
) -> dict[str, Any]:
    classes = {"llama": "Llama", "qwen2": "Qwen2", "qwen3_moe": "Qwen3Moe", "gpt_neox": "GPTNeoX"}
    classes |= {"qwen3_5_text": "Qwen3_5", "qwen3_5_moe_text": "Qwen3_5Moe"}
    classes |= {"gpt_oss": "GptOss", "gemma4_text": "Gemma4", "glm4_moe_lite": "Glm4MoeLite"}
    return {
        "model_type": family,
        "architectures": [f"{classes[family]}ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "vocab_size": vocab,
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        **others,
    }


def _llama3(*, rope_factor: float, **sizes: Any) -> dict[str, Any]:
    return _decoder(
        "llama",
        heads=32,
        vocab=128_256,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        max_position_embeddings=131_072,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        **sizes,
    )


def _qwen3_5(family: str, **sizes: Any) -> dict[str, Any]:
    """The language model alone."""
    return _decoder(
        family,
        heads=16,
        vocab=248_320,
        head_dim=256,
        full_attention_interval=4,
        linear_conv_kernel_dim=4,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        rms_norm_eps=1e-6,
        max_position_embeddings=262_144,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        **sizes,
    )


SHAPES = {
    "llama-3.1-8b": _llama3(layers=32, width=4096, mlp=14_336, rope_factor=8.0),
    "llama-3.2-1b": _llama3(
        layers=16, width=2048, mlp=8192, rope_factor=32.0, tie_word_embeddings=True
    ),
    "pythia-2.8b": _decoder(
        "gpt_neox",
        layers=32,
        width=2560,
        mlp=10_240,
        heads=32,
        vocab=50_304,
        dtype="float16",
        rotary_pct=0.25,
        max_position_embeddings=2048,
    ),
    "qwen2-7b": _decoder(
        "qwen2",
        layers=28,
        width=3584,
        mlp=18_944,
        heads=28,
        vocab=152_064,
        num_key_value_heads=4,
        rms_norm_eps=1e-6,
        rope_theta=1_000_000.0,
        max_position_embeddings=32_768,
    ),
    "qwen3-30b-a3b": _decoder(
        "qwen3_moe",
        layers=48,
        width=2048,
        mlp=6144,
        heads=32,
        vocab=151_936,
        head_dim=128,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        rms_norm_eps=1e-6,
        rope_theta=1_000_000.0,
        max_position_embeddings=40_960,
    ),
}
ALL_SHAPES = SHAPES | {
    "qwen3.5-9b": _qwen3_5(
        "qwen3_5_text", layers=32, width=4096, mlp=12_288, num_key_value_heads=4
    ),
    "qwen3.5-35b-a3b": _qwen3_5(
        "qwen3_5_moe_text",
        layers=40,
        width=2048,
        mlp=512,
        num_key_value_heads=2,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "gemma-4-26b-a4b": _decoder(
        "gemma4_text",
        layers=30,
        width=2816,
        mlp=2112,
        heads=16,
        vocab=262_144,
        head_dim=256,
        num_key_value_heads=8,
        global_head_dim=512,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 5,
        sliding_window=1024,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        final_logit_softcapping=30.0,
        tie_word_embeddings=True,
        max_position_embeddings=262_144,
    ),
    "glm-4.7-flash": _decoder(
        "glm4_moe_lite",
        layers=47,
        width=2048,
        mlp=10_240,
        heads=20,
        vocab=154_880,
        num_key_value_heads=20,
        q_lora_rank=768,
        kv_lora_rank=512,
        qk_nope_head_dim=192,
        qk_rope_head_dim=64,
        v_head_dim=256,
        n_routed_experts=64,
        num_experts_per_tok=4,
        moe_intermediate_size=1536,
        routed_scaling_factor=1.8,
        rms_norm_eps=1e-5,
        rope_theta=1_000_000.0,
        max_position_embeddings=202_752,
    ),
    "gpt-oss-20b": _decoder(
        "gpt_oss",
        layers=24,
        width=2880,
        mlp=2880,
        heads=64,
        vocab=201_088,
        head_dim=64,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=4,
        sliding_window=128,
        rms_norm_eps=1e-5,
        max_position_embeddings=131_072,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 150_000.0,
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    ),
}
"""With those whose layers do not all keep keys and values of the whole context."""
_QUANTISED: dict[tuple[str, str], dict[str, Any]] = {
    ("llama-3.1-8b", "gptq"): {"bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    ("llama-3.1-8b", "fp8"): {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ("gpt-oss-20b", "mxfp4"): {
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "lm_head",
        ]
    },
}
ALL_SHAPES |= {
    f"{name}-{method}": ALL_SHAPES[name]
    | {"quantization_config": {"quant_method": method} | fields}
    for (name, method), fields in _QUANTISED.items()
}


def write_shape(name: str, folder: Path, *, is_long: bool = False) -> dict[str, Any]:
    """Makes `folder` a model of this shape, and gives the engine options that load it."""
    config = ALL_SHAPES[name]
    (folder / "config.json").write_text(json.dumps(config))
    max_len = min(config["max_position_embeddings"], _LONG_MODEL_LEN if is_long else _MAX_MODEL_LEN)
    return {"model": str(folder), "load_format": "dummy", "max_model_len": max_len}
