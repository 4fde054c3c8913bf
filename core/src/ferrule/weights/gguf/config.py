"""The config.json that a GGUF file's metadata amounts to."""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from gguf import GGMLQuantizationType

from .architectures import ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT, drafting_layers, find_architecture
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
    "nextn_predict_layers",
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
_ATTENDS = {"attn_output": "full_attention"}
_SIGMOID = 2
_GRANITE_SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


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

    def layers_size(self, key: str, default: int | None = None) -> int:
        """A hybrid may list it for each layer, with 0 for those that have no such part."""
        if not isinstance(self.peek(key), Array):
            return self.size(key, default)
        size, *others = {*self.take(key, Array).read()} - {0} or {0}
        if others or type(size) is not int or size < 1:
            raise self.refusal(key)
        return size

    def ignore(self, *keys: str) -> None:
        self._left.difference_update(keys)

    def holds(self, module: str) -> bool:
        return any(f".{module}." in name for name in self.file.tensors)

    def layer_types(self, num_layers: int, kinds: dict[str, str], otherwise: str) -> list[str]:
        """Each layer's is told by its tensors: `kinds` has one for a module that it holds."""

        def kind(index: int) -> str:
            held = (k for m, k in kinds.items() if f"blk.{index}.{m}.weight" in self.file.tensors)
            return next(held, otherwise)

        return list(map(kind, range(num_layers)))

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
    num_layers -= len(drafting_layers(file))

    is_hybrid = architecture.model_type in _HYBRID_FIELDS
    size = settings.layers_size if is_hybrid else settings.size
    eps_key = "attention.layer_norm_rms_epsilon"
    if architecture.model_type == "nemotron_h" and settings.peek("attention.layer_norm_epsilon"):
        settings.ignore(eps_key)
        eps_key = "attention.layer_norm_epsilon"
    hidden_size, num_heads = map(settings.size, ("embedding_length", "attention.head_count"))
    head_dim = settings.size("attention.key_length", hidden_size // num_heads)
    if settings.size("attention.value_length", head_dim) != head_dim:
        raise settings.refusal("attention.value_length")
    fields = {
        "model_type": architecture.model_type,
        "dtype": _dtype(file),
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": size("feed_forward_length", 1 if is_hybrid else None),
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
    if own_fields := (_OWN_FIELDS | _HYBRID_FIELDS).get(architecture.model_type):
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


def _qwen_next(settings: _Settings, fields: Fields) -> Fields:
    """Only images need the sections of M-RoPE."""
    settings.ignore("attention.recurrent_layers", "full_attention_interval")
    settings.ignore("rope.dimension_sections")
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
    return own | _qwen3_moe(settings, fields) | {"shared_expert_intermediate_size": shared_size}


def _lfm2(settings: _Settings, fields: Fields) -> Fields:
    return {
        "layer_types": settings.layer_types(fields["num_hidden_layers"], _ATTENDS, "conv"),
        "norm_eps": fields["rms_norm_eps"],
        "conv_L_cache": settings.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(settings: _Settings, fields: Fields) -> Fields:
    if settings.take("expert_gating_func", int) != _SIGMOID:
        raise settings.refusal("expert_gating_func")
    own = {
        "num_dense_layers": settings.take("leading_dense_block_count", int, 0),
        "use_expert_bias": settings.holds("exp_probs_b"),
    }
    return _lfm2(settings, fields) | _qwen3_moe(settings, fields) | own


def _mamba(settings: _Settings) -> tuple[int, ...]:
    """Its heads, all their channels, the groups, the state's size and the convolution's."""
    keys = "time_step_rank", "inner_size", "group_count", "state_size", "conv_kernel"
    return tuple(
        settings.size(f"ssm.{key}", None if settings.holds("ssm_in") else 1) for key in keys
    )


def _granite(settings: _Settings, fields: Fields) -> Fields:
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


def _nemotron(settings: _Settings, fields: Fields) -> Fields:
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
    own |= _qwen3_moe(settings, fields)
    return own | {
        "n_routed_experts": own["num_experts"],
        "n_group": settings.size("expert_group_count", 1),
        "topk_group": settings.size("expert_group_used_count", 1),
        "routed_scaling_factor": settings.take("expert_weights_scale", float, 1.0),
        "moe_shared_expert_intermediate_size": settings.size("expert_shared_feed_forward_length"),
        "moe_latent_size": settings.take("moe_latent_size", int, 0) or None,
    }


_HYBRID_FIELDS: dict[str, Callable[[_Settings, Fields], Fields]] = {
    "granitemoehybrid": _granite,
    "lfm2": _lfm2,
    "lfm2_moe": _lfm2_moe,
    "nemotron_h": _nemotron,
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _qwen_next),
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
