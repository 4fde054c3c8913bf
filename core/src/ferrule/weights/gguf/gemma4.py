"""The fields of config.json that Gemma 4 has."""

from .reader import Array
from .settings import Fields, Settings

_STILL = 1e29  # a file divides the frequencies of the pairs that do not rotate by more than this


def gemma4_fields(settings: Settings, fields: Fields) -> Fields:
    """The keys with no suffix describe the layers that see the whole context."""
    slides = settings.take("attention.sliding_window_pattern", Array).read()
    if len(slides) != fields["num_hidden_layers"]:
        raise settings.refusal("attention.sliding_window_pattern")
    head_dim = settings.size("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if settings.size(key, head_dim) != head_dim:
            raise settings.refusal(key)
    counts = settings.sizes("attention.head_count_kv", fields["num_attention_heads"])
    num_shared = settings.take("attention.shared_kv_layers", int, 0)
    first_full = next((index for index, each in enumerate(slides) if not each), 0)
    values = {f"blk.{first_full}.{module}.weight" for module in ("attn_v", "attn_qkv")}
    own = {
        "dtype": "bfloat16",  # as trained: its activations overflow float16
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": settings.size("attention.sliding_window"),
        "per_layer_config": {
            str(i): {"num_key_value_heads": n, "head_dim": head_dim if each else fields["head_dim"]}
            for i, (n, each) in enumerate(zip(counts, slides, strict=True))
        },
        "attention_k_eq_v": values.isdisjoint(settings.file.tensors),
        "num_kv_shared_layers": num_shared,
        "use_double_wide_mlp": len(set(settings.sizes("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": settings.take("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": fields["vocab_size"],
        "final_logit_softcapping": settings.take("final_logit_softcapping", float, 0.0) or None,
        "rope_parameters": {
            "full_attention": _proportional(fields["rope_parameters"]),
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": settings.take("rope.freq_base_swa", float, 10_000.0),
            },
        },
    }
    if not settings.holds("ffn_gate_inp"):
        settings.ignore("expert_feed_forward_length")
        return own
    return own | {
        "enable_moe_block": True,
        "num_experts": settings.size("expert_count"),
        "top_k_experts": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
    }


def _proportional(rope: Fields) -> Fields:
    divisors = rope.get("divisors", [])
    count = divisors.count(1)
    if not count or any(each < _STILL for each in divisors[count:]):
        return rope
    share = (count + 0.25) / len(divisors)  # which no rounding takes to a pair less
    return {
        "rope_type": "proportional",
        "rope_theta": rope["rope_theta"],
        "partial_rotary_factor": share,
    }
