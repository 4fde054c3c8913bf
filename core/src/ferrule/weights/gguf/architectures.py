"""The architectures that can be read, and what transformers calls their tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gguf import GGMLQuantizationType

from .reader import GGUFFile, TensorInfo

ROPE_DIVISORS = "rope_freqs.weight"
ROPE_LONG, ROPE_SHORT = "rope_factors_long.weight", "rope_factors_short.weight"

_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_SANDWICH_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_ATTENTION = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}
_MLP_PARTS = ("gate", "up", "down")
_EXPERT_PARTS = (*_MLP_PARTS, "gate_up")
_NUMBERED = dict(zip(_MLP_PARTS, ("w1", "w3", "w2"), strict=True))
_MLP = {f"ffn_{part}": f"mlp.{part}_proj" for part in _MLP_PARTS}
_MIXTRAL_EXPERTS = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
}
_QWEN_EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in _EXPERT_PARTS},
}
_FUSED = {
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}
_QWEN_SHARED_EXPERT = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _MLP_PARTS},
}
_GATED_DELTA = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_MAMBA = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_LFM2 = {
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
    **_ATTENTION,
    "attn_output": "self_attn.out_proj",
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **{f"ffn_{part}": f"feed_forward.{name}" for part, name in _NUMBERED.items()},
    **{f"ffn_{part}_exps": f"feed_forward.experts.{{}}.{name}" for part, name in _NUMBERED.items()},
}
_GRANITE = {
    **_NORMS,
    **_ATTENTION,
    **{key: f"mamba.{name}" for key, name in _MAMBA.items()},
    "ffn_gate_inp": "block_sparse_moe.router",
    **{f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.{part}_proj" for part in _MLP_PARTS},
    **{f"ffn_{p}{end}": f"shared_mlp.{p}_proj" for p in _MLP_PARTS for end in ("", "_shexp")},
}
_NEMOTRON = {
    "attn_norm": "norm",
    **{key: f"mixer.{name}" for key, name in _MAMBA.items()},
    **{key: name.replace("self_attn", "mixer") for key, name in _ATTENTION.items()},
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    **{
        f"ffn_{part}{end}": f"mixer.{within}{part}_proj"
        for part in ("up", "down")
        for end, within in (("", ""), ("_exps", "experts.{}."), ("_shexp", "shared_experts."))
    },
}
_DEEPSEEK_EXPERTS = {
    **_QWEN_EXPERTS,
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in _MLP_PARTS},
}
_SECOND_NORM = {"post_attention_norm": "post_attention_layernorm"}
_GLM = _NORMS | _SECOND_NORM | _ATTENTION | _QK_NORMS | _MLP | _DEEPSEEK_EXPERTS
_GPT_OSS = {
    **(_NORMS | _SECOND_NORM | _ATTENTION | _QWEN_EXPERTS),
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
}
_LLAMA4 = {
    **(_NORMS | _ATTENTION),
    "ffn_gate_inp": "feed_forward.router",
    **{
        f"ffn_{part}{end}": f"feed_forward.{within}{part}_proj"
        for part in _MLP_PARTS
        for end, within in (("", ""), ("_exps", "experts.{}."), ("_shexp", "shared_expert."))
    },
}
_DEEPSEEK = {
    **(_NORMS | _ATTENTION | _MLP | _DEEPSEEK_EXPERTS),
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}
_GEMMA4 = {
    **(_SANDWICH_NORMS | _ATTENTION | _QK_NORMS | _MLP),
    **{f"ffn_{part}_exps": f"experts.{{}}.{part}_proj" for part in _EXPERT_PARTS},
    **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_GEMMA4_INPUTS = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_MAX_EXPERTS = 4096
_EXPERT_AXES = {"weight": 3, "bias": 2, "scale": 1}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    layer: Mapping[str, str]
    """A layer's modules. One with `{}` is a stack of experts, which each get a name.

    A tensor that is no module's weight or bias is listed by its whole name.
    """
    outside_layers: Mapping[str, str] = field(default_factory=dict)
    """Those that are not named as Llama's."""
    interleaves_rotary: bool = False
    """The two rows of Q or K that rotate together are neighbours, not half a head apart."""
    norms_include_one: bool = False
    """A norm's weight is its whole gain, where transformers saves the gain less one."""
    tiles_value_heads: bool = False
    """The delta rule's key heads take turns among the value heads, and do not each have a run."""
    gates_attention: bool = False
    """Q has a gate's rows too."""

    def tensors(self, file: GGUFFile) -> dict[str, TensorInfo]:
        """By transformers' names. The rotary factors are left out: they belong to the config.

        So are the calibrated scales of inputs, which are not rounded to 4 bits here.
        """
        renamed, tensors = {}, self._unfused(file)
        for name, tensor in tensors.items():
            module, _, suffix = name.rpartition(".")
            if name in (ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT) or suffix == "input_scale":
                continue
            weight = tensors.get(f"{module}.weight")
            is_nvfp4 = weight is not None and weight.type == GGMLQuantizationType.NVFP4
            new_name = self._rename(name, has_scale=is_nvfp4 and "gate_up" not in module)
            if new_name is None:
                raise file.error(f"a {self.model_type} model has no use for tensor {name!r:.80}")
            if "{}" not in new_name:
                renamed[new_name] = tensor
                continue
            if len(tensor.shape) != _EXPERT_AXES.get(suffix) or tensor.shape[0] > _MAX_EXPERTS:
                raise file.error(f"tensor {name}, of shape {[*tensor.shape]}, is no set of experts")
            expert = replace(tensor, shape=tensor.shape[1:])
            for index in range(tensor.shape[0]):
                own_name = new_name.format(index)
                own = replace(expert, offset=tensor.offset + index * expert.num_bytes)
                if "gate_up" in own_name:
                    renamed |= _split(file, own_name, own, "gate_up", {"gate": 1, "up": 1})
                else:
                    renamed[own_name] = own
        return renamed

    def _unfused(self, file: GGUFFile) -> dict[str, TensorInfo]:
        """The model's tensors, with those that the converter joined cut apart."""
        drafting = [f"blk.{index}." for index in drafting_layers(file)]
        tensors = {k: x for k, x in file.tensors.items() if not k.startswith(tuple(drafting))}
        for name, tensor in list(tensors.items()):
            if joined := self._joined(file, name):
                del tensors[name]
                parts = _split(file, name, tensor, *joined)
                if repeated := parts.keys() & tensors.keys():
                    raise file.error(f"it holds both {name!r:.80} and {min(repeated)!r:.80}")
                tensors |= parts
        return tensors

    def _joined(self, file: GGUFFile, name: str) -> tuple[str, dict[str, int]] | None:
        """The tensor's module, and its parts in order with the proportions of their rows."""
        if not (found := re.fullmatch(r"(blk\.[0-9]+)\.(\w+)\.\w+", name)):
            return None
        block, module = found.groups()
        output = file.tensors.get(f"{block}.attn_output.weight")
        if module == "attn_qkv" and output and "attn_q" in self.layer:
            query = output.shape[-1] * (1 + self.gates_attention)
            key = (file.tensors[name].shape[0] - query) // 2
            return module, {"attn_q": query, "attn_k": key, "attn_v": key}
        if module == "attn_qkv_gate":
            keys = _setting(file, "ssm.group_count") * _setting(file, "ssm.state_size")
            values = _setting(file, "ssm.inner_size")
            return module, {"attn_qkv": 2 * keys + values, "attn_gate": values}
        return (module, {"ssm_beta": 1, "ssm_alpha": 1}) if module == "ssm_beta_alpha" else None

    def _rename(self, name: str, *, has_scale: bool) -> str | None:
        prefix, names = "", {**_OUTSIDE_LAYERS, **self.outside_layers}
        if parts := re.fullmatch(r"blk\.([0-9]+)\.(.*)", name):
            prefix, name, names = f"model.layers.{parts[1]}.", parts[2], dict(self.layer)
        if name in names:
            return prefix + names[name]
        module, _, suffix = name.rpartition(".")
        is_known = module in names and suffix in ("weight", "bias", *["scale"] * has_scale)
        return f"{prefix}{names[module]}.{suffix}" if is_known else None


def drafting_layers(file: GGUFFile) -> range:
    """The last layers may only predict further tokens, and are then left unread."""
    count = _setting(file, "nextn_predict_layers", 0)
    end = _setting(file, "block_count") if count else 0
    if not 0 <= count <= min(end, len(file.tensors)):
        raise file.error(f"its nextn_predict_layers is {count}, of {end} layers in all")
    return range(end - count, end)


def _setting(file: GGUFFile, key: str, default: int | None = None) -> int:
    return file.get(f"{file.get('general.architecture', str)}.{key}", int, default)


def _split(
    file: GGUFFile, name: str, fused: TensorInfo, joined: str, counts: dict[str, int]
) -> dict[str, TensorInfo]:
    (num_rows, *rest), total = fused.shape, sum(counts.values())
    if min(counts.values()) < 1 or num_rows % total:
        raise file.error(f"the {num_rows} rows of tensor {name!r:.80} do not fit its parts")
    parts, offset = {}, fused.offset
    for module, count in counts.items():
        part = replace(fused, offset=offset, shape=(num_rows // total * count, *rest))
        parts[name.replace(joined, module)] = part
        offset += part.num_bytes
    return parts


_LLAMA = Architecture("llama", _NORMS | _ATTENTION | _MLP, interleaves_rotary=True)
_GEMMA = _SANDWICH_NORMS | _ATTENTION | _MLP
_QWEN3 = _NORMS | _ATTENTION | _QK_NORMS
_QWEN_NEXT = _GATED_DELTA | _ATTENTION | _QK_NORMS | _MLP | _QWEN_EXPERTS | _QWEN_SHARED_EXPERT
_QWEN3_NEXT = Architecture("qwen3_next", _QWEN_NEXT, norms_include_one=True, gates_attention=True)
_QWEN3_5 = replace(_QWEN3_NEXT, model_type="qwen3_5_text", tiles_value_heads=True)
_LFM2_NORM = {"token_embd_norm": "model.embedding_norm"}
_NEMOTRON_ENDS = {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}
_ARCHITECTURES = {
    "deepseek2": Architecture("deepseek_v3", _DEEPSEEK),
    "gemma2": Architecture("gemma2", _GEMMA, norms_include_one=True),
    "gemma3": Architecture("gemma3_text", _GEMMA | _QK_NORMS, norms_include_one=True),
    "gemma4": Architecture("gemma4_text", _GEMMA4, _GEMMA4_INPUTS),
    "glm4moe": Architecture("glm4_moe", _GLM),
    "gpt-oss": Architecture("gpt_oss", _GPT_OSS),
    **dict.fromkeys(
        ("granite", "granitehybrid"),
        Architecture("granitemoehybrid", _GRANITE, interleaves_rotary=True),
    ),
    "lfm2": Architecture("lfm2", _LFM2, _LFM2_NORM),
    "lfm2moe": Architecture("lfm2_moe", _LFM2, _LFM2_NORM),
    "llama": _LLAMA,
    "llama4": Architecture("llama4_text", _LLAMA4),
    "mistral3": replace(_LLAMA, model_type="mistral"),
    **dict.fromkeys(
        ("nemotron_h", "nemotron_h_moe"),
        Architecture("nemotron_h", _NEMOTRON, _NEMOTRON_ENDS, interleaves_rotary=True),
    ),
    "phi3": Architecture("phi3", _NORMS | _FUSED),
    "qwen2": Architecture("qwen2", _NORMS | _ATTENTION | _MLP),
    **dict.fromkeys(("qwen3", "qwen3vl"), Architecture("qwen3", _QWEN3 | _MLP)),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), Architecture("qwen3_moe", _QWEN3 | _QWEN_EXPERTS)),
    "qwen3next": _QWEN3_NEXT,
    "qwen35": _QWEN3_5,
    "qwen35moe": replace(_QWEN3_5, model_type="qwen3_5_moe_text"),
}


def find_architecture(file: GGUFFile) -> Architecture:
    if (kind := file.get("general.type", str, "model")) != "model":
        raise file.error(f"its general.type is {kind!r:.80}; pass the file of the model itself")
    name = file.get("general.architecture", str)
    if name not in _ARCHITECTURES:
        raise file.error(
            f"its architecture is {name!r:.80}, and GGUF is supported only for "
            f"{', '.join(_ARCHITECTURES)}; try the model's safetensors"
        )
    # Mistral and Mixtral are saved as Llama.
    if name == "llama" and file.get("llama.expert_count", int, 0):
        return replace(_LLAMA, model_type="mixtral", layer=_NORMS | _ATTENTION | _MIXTRAL_EXPERTS)
    if name == "llama" and file.get("llama.attention.sliding_window", int, 0):
        return replace(_LLAMA, model_type="mistral")
    return _ARCHITECTURES[name]
