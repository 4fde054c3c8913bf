"""The config.json that a GGUF file's metadata amounts to."""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from gguf import GGMLQuantizationType

from .architectures import ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT, find_architecture
from .reader import Array, GGUFFile

T = TypeVar("T")
Fields = dict[str, Any]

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
_DESCRIPTIVE = (
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
    "vocab_size",  # the embedding's rows decide
)
_OF_THE_TOWER = ("mm.", "vision.")  # whose tensors are in another file, or else are refused
_NEUTRAL = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_gating_func": 1,  # softmax
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_MISTRAL_V1 = {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000},
}
_MISTRAL_V1_WINDOW = 4096


class _Settings:
    """The metadata under the architecture's name. What nobody takes would be ignored in silence."""

    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self._prefix = file.get("general.architecture", str) + "."
        self._left = {
            key.removeprefix(self._prefix) for key in file.metadata if key.startswith(self._prefix)
        }
        self._left_tensors = {ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT} & file.tensors.keys()

    def peek(self, key: str) -> Any:
        return self.file.metadata.get(self._prefix + key)

    def take(self, key: str, kind: type[T], default: T | None = None) -> T:
        self._left.discard(key)
        return self.file.get(self._prefix + key, kind, default)

    def size(self, key: str, default: int | None = None) -> int:
        if (value := self.take(key, int, default)) < 1:
            raise self.refusal(key)
        return value

    def factors(self, name: str) -> list[float]:
        self._left_tensors.discard(name)
        tensor = self.file.tensors.get(name)
        if not tensor or tensor.type != GGMLQuantizationType.F32 or len(tensor.shape) != 1:
            raise self.file.error(f"tensor {name} must be a vector of F32")
        return np.frombuffer(tensor.read(), "<f4").tolist()

    def check_all_taken(self) -> None:
        for key in sorted(self._left.difference(_DESCRIPTIVE)):
            if not key.startswith(_OF_THE_TOWER) and self.peek(key) != _NEUTRAL.get(key):
                raise self.refusal(key)
        if self._left_tensors:
            raise self.file.error(f"its rope scaling has no use for {min(self._left_tensors)}")

    def refusal(self, key: str) -> ValueError:
        return self.file.error(
            f"{self._prefix + key!r:.80} is {self.peek(key)!r:.80}, which is not supported; "
            "try the model's safetensors"
        )


def model_config(file: GGUFFile) -> Fields:
    architecture, settings = find_architecture(file), _Settings(file)
    tensors = architecture.tensors(file)
    if (embedding := file.tensors.get("token_embd.weight")) is None:
        raise file.error("it has no tensor token_embd.weight, so it holds no whole model")
    num_layers = settings.size("block_count")
    num_held = len({name.split(".")[1] for name in file.tensors if name.startswith("blk.")})
    if num_held != num_layers:
        raise file.error(f"its block_count is {num_layers}, but it holds {num_held} layers")

    hidden_size, num_heads = map(settings.size, ("embedding_length", "attention.head_count"))
    head_dim = settings.size("attention.key_length", hidden_size // num_heads)
    if settings.size("attention.value_length", head_dim) != head_dim:
        raise settings.refusal("attention.value_length")
    fields = {
        "model_type": architecture.model_type,
        "dtype": _dtype(file),
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "max_position_embeddings": settings.size("context_length"),
        "rms_norm_eps": settings.take("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(settings, head_dim),
        "attention_bias": "model.layers.0.self_attn.o_proj.bias" in tensors,
        "mlp_bias": "model.layers.0.mlp.down_proj.bias" in tensors,
        "tie_word_embeddings": "lm_head.weight" not in tensors,
    }
    if own_fields := _OWN_FIELDS.get(architecture.model_type):
        fields |= own_fields(settings, fields)
    settings.check_all_taken()
    return fields


def _dtype(file: GGUFFile) -> str | None:
    """That of most weights. If they are quantised, the backend chooses."""
    sizes: Counter[GGMLQuantizationType] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type] += tensor.num_bytes
    return _DTYPES.get(sizes.most_common(1)[0][0])


def _rope(settings: _Settings, head_dim: int) -> Fields:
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


def _window(settings: _Settings, _: Fields) -> Fields:
    return {"sliding_window": settings.take("attention.sliding_window", int, 0) or None}


def _llama(_: _Settings, fields: Fields) -> Fields:
    """llama.cpp saves Mistral as Llama, with no window. Only v0.1 of the 7B had one.

    It and its fine-tunes are known by their sizes and their rope, whose base later became 1e6.
    """
    is_mistral_v1 = all(fields[key] == value for key, value in _MISTRAL_V1.items())
    if is_mistral_v1 and fields["max_position_embeddings"] > _MISTRAL_V1_WINDOW:
        return {"model_type": "mistral", "sliding_window": _MISTRAL_V1_WINDOW}
    return {}


def _mixtral(settings: _Settings, fields: Fields) -> Fields:
    return _window(settings, fields) | {
        "num_local_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
    }


def _phi3(settings: _Settings, fields: Fields) -> Fields:
    key, length = "rope.scaling.original_context_length", fields["max_position_embeddings"]
    original = settings.size(key, length)
    return _window(settings, fields) | {"original_max_position_embeddings": original}


def _qwen3_moe(settings: _Settings, _: Fields) -> Fields:
    return {
        "num_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "norm_topk_prob": settings.take("expert_weights_norm", bool, True),
    }


def _gemma(settings: _Settings, fields: Fields, *, period: int, width_of_27b: int) -> Fields:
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


def _gemma2(settings: _Settings, fields: Fields) -> Fields:
    return _gemma(settings, fields, period=2, width_of_27b=4608) | {
        key: settings.take(key, float)
        for key in ("attn_logit_softcapping", "final_logit_softcapping")
    }


def _gemma3(settings: _Settings, fields: Fields) -> Fields:
    local_theta = settings.take("rope.freq_base_swa", float, 10_000.0)
    return _gemma(settings, fields, period=6, width_of_27b=5376) | {
        "final_logit_softcapping": settings.take("final_logit_softcapping", float, 0.0) or None,
        "rope_parameters": {
            "full_attention": fields["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": local_theta},
        },
    }


_OWN_FIELDS: dict[str, Callable[[_Settings, Fields], Fields]] = {
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "llama": _llama,
    "mistral": _window,
    "mixtral": _mixtral,
    "phi3": _phi3,
    "qwen3_moe": _qwen3_moe,
}
