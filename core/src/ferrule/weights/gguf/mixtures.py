"""The fields of config.json that only gpt-oss, GLM-4.5 and Llama 4 have."""

from collections.abc import Callable

from .reader import Array
from .settings import Fields, Settings, deepseek_expert_fields, expert_fields

_MAVERICKS_EXPERTS = 128


def _gpt_oss(settings: Settings, fields: Fields) -> Fields:
    """Only the newest files say that its YaRN does not truncate."""
    experts, rope = expert_fields(settings, fields), fields["rope_parameters"]
    return experts | {
        "intermediate_size": experts["moe_intermediate_size"],
        "sliding_window": settings.size("attention.sliding_window"),
        "rope_parameters": {"truncate": False} | rope,
    }


def _glm4_moe(settings: Settings, fields: Fields) -> Fields:
    return deepseek_expert_fields(settings, fields) | {
        "partial_rotary_factor": 1.0,  # unless the rope's parameters have one
        "attention_bias": "blk.0.attn_q.bias" in settings.file.tensors,
        "use_qk_norm": settings.holds("attn_q_norm"),
    }


def _llama4(settings: Settings, fields: Fields) -> Fields:
    """A file has neither the chunks nor the heads' norm, which of the two models Maverick lacks."""
    if settings.peek("attention.sliding_window") is not None:  # 0 stands for no chunks
        raise settings.refusal("attention.sliding_window")
    experts, key = expert_fields(settings, fields), "attention.rope_pattern"
    return experts | {
        "no_rope_layers": settings.peek(key) and settings.take(key, Array).read(),
        "intermediate_size": experts["moe_intermediate_size"],
        "intermediate_size_mlp": fields["intermediate_size"],
        "interleave_moe_layer_step": settings.size("interleave_moe_layer_step"),
        "use_qk_norm": experts["num_experts"] != _MAVERICKS_EXPERTS,
    }


MIXTURE_FIELDS: dict[str, Callable[[Settings, Fields], Fields]] = {
    "glm4_moe": _glm4_moe,
    "gpt_oss": _gpt_oss,
    "llama4_text": _llama4,
}
