"""The fields of config.json that DeepSeek-V3 has. GLM-4.7-Flash is saved as the same."""

from .settings import Fields, Settings, deepseek_expert_fields

_LOG_MULTIPLIER_UNIT = 0.1  # a file has `mscale_all_dim` times this
_V3_SIZES, _V3_GROUPS = (7168, 256), {"n_group": 8, "topk_group": 4}


def deepseek_fields(settings: Settings, fields: Fields) -> Fields:
    """The oldest files give the heads' sizes under the keys that now give the latent's."""
    key_dim, value_dim = (
        settings.size(f"attention.{key}_mla", settings.size(f"attention.{key}"))
        for key in ("key_length", "value_length")
    )
    rotary_dim = settings.size("rope.dimension_count")
    rope = fields["rope_parameters"] | {"partial_rotary_factor": 1.0}
    if multiplier := settings.take("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), multiplier / _LOG_MULTIPLIER_UNIT)
    experts = deepseek_expert_fields(settings, fields)
    is_v3 = (fields["hidden_size"], experts["num_experts"]) == _V3_SIZES
    if is_v3 and settings.peek("expert_group_count") is None:  # older files leave the groups out
        experts |= _V3_GROUPS
    return experts | {
        "norm_topk_prob": settings.take("expert_weights_norm", bool, False),
        "q_lora_rank": settings.take("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": settings.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_dim - rotary_dim,
        "qk_rope_head_dim": rotary_dim,
        "v_head_dim": value_dim,
        "rope_parameters": rope,
    }
