"""The architectures that can be read, and what transformers calls their tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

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
_MLP = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
_MIXTRAL_EXPERTS = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
}
_QWEN_EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
}
_FUSED = {
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}
_MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Architecture:
    model_type: str
    layer: Mapping[str, str]
    """A layer's modules. One with `{}` is a stack of experts, which each get a name."""
    interleaves_rotary: bool = False
    """The two rows of Q or K that rotate together are neighbours, not half a head apart."""
    norms_include_one: bool = False
    """A norm's weight is its whole gain, where transformers saves the gain less one."""

    def tensors(self, file: GGUFFile) -> dict[str, TensorInfo]:
        """By transformers' names. The rotary factors are left out: they belong to the config."""
        renamed = {}
        for name, tensor in self._unfused(file).items():
            if name in (ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT):
                continue
            if (new_name := self._rename(name)) is None:
                raise file.error(f"a {self.model_type} model has no use for tensor {name!r:.80}")
            if "{}" not in new_name:
                renamed[new_name] = tensor
                continue
            if len(tensor.shape) != 3 or tensor.shape[0] > _MAX_EXPERTS:
                raise file.error(f"tensor {name}, of shape {[*tensor.shape]}, is no set of experts")
            expert = replace(tensor, shape=tensor.shape[1:])
            for index in range(tensor.shape[0]):
                offset = tensor.offset + index * expert.num_bytes
                renamed[new_name.format(index)] = replace(expert, offset=offset)
        return renamed

    def _unfused(self, file: GGUFFile) -> dict[str, TensorInfo]:
        """The file's tensors, with those that the converter's `--fuse-qkv` joined cut apart."""
        tensors = dict(file.tensors)
        if "attn_qkv" not in self.layer:
            for name in [name for name in tensors if ".attn_qkv." in name]:
                parts = _split_qkv(file, name, tensors.pop(name))
                if repeated := parts.keys() & tensors.keys():
                    raise file.error(f"it holds both {name!r:.80} and {min(repeated)!r:.80}")
                tensors |= parts
        return tensors

    def _rename(self, name: str) -> str | None:
        if not (parts := re.fullmatch(r"(?:blk\.([0-9]+)\.)?(\w+)\.(weight|bias)", name)):
            return None
        index, module, suffix = parts.groups()
        prefix, modules = (f"model.layers.{index}.", self.layer) if index else ("", _OUTSIDE_LAYERS)
        return f"{prefix}{modules[module]}.{suffix}" if module in modules else None


def _split_qkv(file: GGUFFile, name: str, fused: TensorInfo) -> dict[str, TensorInfo]:
    """The rows of all queries come first, then those of the keys, then those of the values."""
    key = f"{file.get('general.architecture', str)}.attention.head_count"
    num_kv_heads = file.get(f"{key}_kv", int, num_heads := file.get(key, int))
    counts = {"attn_q": num_heads, "attn_k": num_kv_heads, "attn_v": num_kv_heads}
    (num_rows, *rest), total = fused.shape, sum(counts.values())
    if min(counts.values()) < 1 or num_rows % total:
        raise file.error(f"the {num_rows} rows of tensor {name!r:.80} are not {total} equal heads")
    parts, offset = {}, fused.offset
    for module, count in counts.items():
        part = replace(fused, offset=offset, shape=(num_rows // total * count, *rest))
        parts[name.replace("attn_qkv", module)] = part
        offset += part.num_bytes
    return parts


_LLAMA = Architecture("llama", _NORMS | _ATTENTION | _MLP, interleaves_rotary=True)
_GEMMA = _SANDWICH_NORMS | _ATTENTION | _MLP
_ARCHITECTURES = {
    "gemma2": Architecture("gemma2", _GEMMA, norms_include_one=True),
    "gemma3": Architecture("gemma3_text", _GEMMA | _QK_NORMS, norms_include_one=True),
    "llama": _LLAMA,
    "phi3": Architecture("phi3", _NORMS | _FUSED),
    "qwen2": Architecture("qwen2", _NORMS | _ATTENTION | _MLP),
    "qwen3": Architecture("qwen3", _NORMS | _ATTENTION | _QK_NORMS | _MLP),
    "qwen3moe": Architecture("qwen3_moe", _NORMS | _ATTENTION | _QK_NORMS | _QWEN_EXPERTS),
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
