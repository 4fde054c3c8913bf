"""The fields of config.json that only the hybrids have."""

from collections.abc import Callable

from .settings import Fields, Settings, expert_fields, require_sigmoid_gating

_ATTENDS = {"attn_output": "full_attention"}
_GRANITE_SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def _qwen_next(settings: Settings, fields: Fields) -> Fields:
    settings.ignore("attention.recurrent_layers", "full_attention_interval")
    num_heads, num_layers = settings.size("ssm.time_step_rank"), fields["num_hidden_layers"]
    own = {
        "layer_types": settings.layer_types(num_layers, _ATTENDS, "linear_attention"),
        "partial_rotary_factor": 1.0,  # unless the rope's parameters have one
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_num_key_heads": settings.size("ssm.group_count"),
        "linear_num_value_heads": num_heads,
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_value_head_dim": settings.size("ssm.inner_size") // num_heads,
    }
    if fields["model_type"] == "qwen3_5_text":
        return own
    shared_size = settings.size("expert_shared_feed_forward_length")
    return own | expert_fields(settings, fields) | {"shared_expert_intermediate_size": shared_size}


def _lfm2(settings: Settings, fields: Fields) -> Fields:
    return {
        "layer_types": settings.layer_types(fields["num_hidden_layers"], _ATTENDS, "conv"),
        "norm_eps": fields["rms_norm_eps"],
        "conv_L_cache": settings.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(settings: Settings, fields: Fields) -> Fields:
    require_sigmoid_gating(settings)
    own = {
        "num_dense_layers": settings.take("leading_dense_block_count", int, 0),
        "use_expert_bias": settings.holds("exp_probs_b"),
    }
    return _lfm2(settings, fields) | expert_fields(settings, fields) | own


def _mamba(settings: Settings) -> tuple[int, ...]:
    """Its heads, all their channels, the groups, the state's size and the convolution's."""
    keys = "time_step_rank", "inner_size", "group_count", "state_size", "conv_kernel"
    return tuple(
        settings.size(f"ssm.{key}", None if settings.holds("ssm_in") else 1) for key in keys
    )


def _granite(settings: Settings, fields: Fields) -> Fields:
    """llama.cpp uses `rope.scaling.finetuned` to say whether the heads are rotated at all."""
    num_heads, width, num_groups, state_size, kernel_size = _mamba(settings)
    usual_scales = {"attention.scale": fields["head_dim"] ** -0.5}
    scales = {
        name: settings.take(key, float, 0.0) or usual_scales.get(key, 1.0)
        for name, key in _GRANITE_SCALES.items()
    }
    rotates = settings.take("rope.scaling.finetuned", bool, True)
    shared_size = settings.size("expert_shared_feed_forward_length", fields["intermediate_size"])
    return scales | {
        "layer_types": settings.layer_types(fields["num_hidden_layers"], _ATTENDS, "mamba"),
        "position_embedding_type": "rope" if rotates else "nope",
        "shared_intermediate_size": shared_size,
        "num_local_experts": settings.take("expert_count", int, 0),
        "num_experts_per_tok": settings.take("expert_used_count", int, 0),
        "mamba_n_heads": num_heads,
        "mamba_expand": max(width // fields["hidden_size"], 1),
        "mamba_n_groups": num_groups,
        "mamba_d_state": state_size,
        "mamba_d_conv": kernel_size,
    }


def nemotron_mlp_size(settings: Settings) -> int:
    """By the tensors: in a file that has experts too, the setting lists only their size."""
    settings.ignore("feed_forward_length")
    ups = (x for name, x in settings.file.tensors.items() if name.endswith(".ffn_up.weight"))
    return next((up.shape[0] for up in ups), 1)


def _nemotron(settings: Settings, fields: Fields) -> Fields:
    num_heads, width, num_groups, state_size, kernel_size = _mamba(settings)
    kinds = _ATTENDS | {"ssm_in": "mamba", "ffn_gate_inp": "moe"}
    own = {
        "layer_types": settings.layer_types(fields["num_hidden_layers"], kinds, "mlp"),
        "layer_norm_epsilon": fields["rms_norm_eps"],
        "mamba_num_heads": num_heads,
        "mamba_head_dim": width // num_heads,
        "n_groups": num_groups,
        "ssm_state_size": state_size,
        "conv_kernel": kernel_size,
    }
    if "moe" not in own["layer_types"]:
        return own
    settings.ignore("expert_shared_count")  # they are stored as one
    own |= expert_fields(settings, fields)
    return own | {
        "n_routed_experts": own["num_experts"],
        "n_group": settings.size("expert_group_count", 1),
        "topk_group": settings.size("expert_group_used_count", 1),
        "routed_scaling_factor": settings.take("expert_weights_scale", float, 1.0),
        "moe_shared_expert_intermediate_size": settings.size("expert_shared_feed_forward_length"),
        "moe_latent_size": settings.take("moe_latent_size", int, 0) or None,
    }


HYBRID_FIELDS: dict[str, Callable[[Settings, Fields], Fields]] = {
    "granitemoehybrid": _granite,
    "lfm2": _lfm2,
    "lfm2_moe": _lfm2_moe,
    "nemotron_h": _nemotron,
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _qwen_next),
}
