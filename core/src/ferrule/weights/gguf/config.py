"""The config.json that a GGUF file's metadata amounts to."""

from collections import Counter
from collections.abc import Callable

from gguf import GGMLQuantizationType

from .architectures import ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT, drafting_layers, find_architecture
from .deepseek import deepseek_fields
from .gemma4 import gemma4_fields
from .hybrids import HYBRID_FIELDS, nemotron_mlp_size
from .mixtures import MIXTURE_FIELDS
from .reader import Array, GGUFFile
from .settings import Fields, Settings, expert_fields

_DTYPES = {
    GGMLQuantizationType.F32: "float32",
    GGMLQuantizationType.F16: "float16",
    GGMLQuantizationType.BF16: "bfloat16",
}
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_MISTRAL_V1 = {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000},
}
_MISTRAL_V1_WINDOW = 4096


def model_config(file: GGUFFile) -> Fields:
    architecture, settings = find_architecture(file), Settings(file)
    tensors = architecture.tensors(file)
    if (embedding := file.tensors.get("token_embd.weight")) is None:
        raise file.error("it has no tensor token_embd.weight, so it holds no whole model")
    num_layers = settings.size("block_count")
    num_held = len({name.split(".")[1] for name in file.tensors if name.startswith("blk.")})
    if num_held != num_layers:
        raise file.error(f"its block_count is {num_layers}, but it holds {num_held} layers")
    num_layers -= len(drafting_layers(file))

    is_hybrid = architecture.model_type in HYBRID_FIELDS
    size = settings.layers_size if is_hybrid else settings.size
    if architecture.model_type == "gemma4_text":
        size = settings.first_size
    eps_key = "attention.layer_norm_rms_epsilon"
    if architecture.model_type == "nemotron_h" and settings.peek("attention.layer_norm_epsilon"):
        settings.ignore(eps_key)
        eps_key = "attention.layer_norm_epsilon"
    if architecture.model_type == "nemotron_h":
        mlp_size = nemotron_mlp_size(settings)
    else:
        mlp_size = size("feed_forward_length", 1 if is_hybrid else None)
    hidden_size, num_heads = map(settings.size, ("embedding_length", "attention.head_count"))
    head_dim = settings.size("attention.key_length", hidden_size // num_heads)
    is_latent = settings.holds("attn_kv_a_mqa")
    if settings.size("attention.value_length", head_dim) != head_dim and not is_latent:
        raise settings.refusal("attention.value_length")
    fields = {
        "model_type": architecture.model_type,
        "dtype": _dtype(file),
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": mlp_size,
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": size("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "max_position_embeddings": settings.size("context_length"),
        "rms_norm_eps": settings.take(eps_key, float),
        "rope_parameters": _rope(settings, head_dim),
        "attention_bias": "model.layers.0.self_attn.o_proj.bias" in tensors,
        "mlp_bias": "model.layers.0.mlp.down_proj.bias" in tensors,
        "tie_word_embeddings": "lm_head.weight" not in tensors,
    }
    if own_fields := (_OWN_FIELDS | HYBRID_FIELDS | MIXTURE_FIELDS).get(architecture.model_type):
        fields |= own_fields(settings, fields)
    settings.check_all_taken()
    return fields


def _dtype(file: GGUFFile) -> str | None:
    """That of most weights. If they are quantised, the backend chooses."""
    sizes: Counter[GGMLQuantizationType] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type] += tensor.num_bytes
    return _DTYPES.get(sizes.most_common(1)[0][0])


def _rope(settings: Settings, head_dim: int) -> Fields:
    rope: Fields = {"rope_theta": settings.take("rope.freq_base", float, 10_000.0)}
    if (dim := settings.size("rope.dimension_count", head_dim)) != head_dim:
        # The size is this share of a head, rounded down, which must not come to one less.
        share = dim / head_dim
        rope["partial_rotary_factor"] = share if int(share * head_dim) == dim else share + 1e-9

    kind = settings.take("rope.scaling.type", str, "linear")
    old_factor = settings.take("rope.scale_linear", float, 1.0)
    factor = settings.take("rope.scaling.factor", float, old_factor) or 1.0
    if kind == "yarn":
        given = {key: settings.peek(f"rope.scaling.{key}") for key in _YARN}
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            **{
                _YARN[key]: settings.take(f"rope.scaling.{key}", type(value))
                for key, value in given.items()
                if value is not None
            },
        }
    if kind == "linear" and factor != 1:
        return rope | {"rope_type": "linear", "factor": factor}
    if kind not in ("linear", "longrope", "none"):
        raise settings.refusal("rope.scaling.type")
    if kind == "longrope" or ROPE_LONG in settings.file.tensors:
        original = settings.size("rope.scaling.original_context_length")
        return rope | {
            "rope_type": "longrope",
            "long_factor": settings.factors(ROPE_LONG),
            "short_factor": settings.factors(ROPE_SHORT),
            "attention_factor": settings.take("rope.scaling.attn_factor", float, 1.0),
            "original_max_position_embeddings": original,
        }
    if ROPE_DIVISORS in settings.file.tensors:
        return rope | {"rope_type": "divisors", "divisors": settings.factors(ROPE_DIVISORS)}
    return rope | {"rope_type": "default"}


def _window(settings: Settings, _: Fields) -> Fields:
    return {"sliding_window": settings.take("attention.sliding_window", int, 0) or None}


def _llama(_: Settings, fields: Fields) -> Fields:
    """llama.cpp saves Mistral as Llama, with no window. Only v0.1 of the 7B had one.

    It and its fine-tunes are known by their sizes and their rope, whose base later became 1e6.
    """
    is_mistral_v1 = all(fields[key] == value for key, value in _MISTRAL_V1.items())
    if is_mistral_v1 and fields["max_position_embeddings"] > _MISTRAL_V1_WINDOW:
        return {"model_type": "mistral", "sliding_window": _MISTRAL_V1_WINDOW}
    return {}


def _mistral(settings: Settings, fields: Fields) -> Fields:
    """Ministral 3 is the one that sharpens its attention."""
    own, rope = _window(settings, fields), fields["rope_parameters"]
    if log_multiplier := settings.take("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope = rope | {"mscale": 1.0, "mscale_all_dim": log_multiplier}
    if beta := settings.take("attention.temperature_scale", float, 0.0):
        own["model_type"], rope = "ministral3", rope | {"llama_4_scaling_beta": beta}
    return own | {"rope_parameters": rope}


def _mixtral(settings: Settings, fields: Fields) -> Fields:
    return _window(settings, fields) | {
        "num_local_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
    }


def _phi3(settings: Settings, fields: Fields) -> Fields:
    key, length = "rope.scaling.original_context_length", fields["max_position_embeddings"]
    original = settings.size(key, length)
    return _window(settings, fields) | {"original_max_position_embeddings": original}


def _gemma(settings: Settings, fields: Fields, *, period: int, width_of_27b: int) -> Fields:
    """The file has no attention scale. Only in the 27B models is it not that of a head's size.

    Those are known by their width and heads, which pruning or stacking layers leaves alone.
    """
    num_layers, window = fields["num_hidden_layers"], _window(settings, fields)
    if isinstance(settings.peek("attention.sliding_window_pattern"), Array):
        slides = settings.take("attention.sliding_window_pattern", Array).read()
    else:
        period = settings.size("attention.sliding_window_pattern", period)
        slides = [(index + 1) % period for index in range(num_layers)]
    width, num_heads = fields["hidden_size"], fields["num_attention_heads"]
    is_27b = (width, num_heads) == (width_of_27b, 32)
    return window | {
        "dtype": "bfloat16",  # as trained: its activations overflow float16
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": [
            "sliding_attention" if each and window["sliding_window"] else "full_attention"
            for each in slides
        ],
        "query_pre_attn_scalar": width // num_heads if is_27b else fields["head_dim"],
    }


def _gemma2(settings: Settings, fields: Fields) -> Fields:
    return _gemma(settings, fields, period=2, width_of_27b=4608) | {
        key: settings.take(key, float)
        for key in ("attn_logit_softcapping", "final_logit_softcapping")
    }


def _gemma3(settings: Settings, fields: Fields) -> Fields:
    local_theta = settings.take("rope.freq_base_swa", float, 10_000.0)
    return _gemma(settings, fields, period=6, width_of_27b=5376) | {
        "final_logit_softcapping": settings.take("final_logit_softcapping", float, 0.0) or None,
        "rope_parameters": {
            "full_attention": fields["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": local_theta},
        },
    }


_OWN_FIELDS: dict[str, Callable[[Settings, Fields], Fields]] = {
    "deepseek_v3": deepseek_fields,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gemma4_text": gemma4_fields,
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "phi3": _phi3,
    "qwen3_moe": expert_fields,
}
