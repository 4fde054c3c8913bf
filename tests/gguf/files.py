"""Small GGUF files, written with the `gguf` package in the way of llama.cpp's converter."""

import json
import re
from collections import defaultdict

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
}
_SETTINGS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "sliding_window": "attention.sliding_window",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}


def write(path, metadata, tensors=None, **options):
    """A tensor is a float32 array, or its bytes and their type. A value of None is left out."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def converted(folder):
    """The metadata and the float32 tensors of a model that transformers saved."""
    config = json.loads((folder / "config.json").read_text())
    name = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    settings = {theirs: config[ours] for ours, theirs in _SETTINGS.items() if ours in config}
    settings.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    settings["attention.key_length"] = settings["attention.value_length"] = config.get("head_dim")
    metadata = {f"{name}.{key}": value for key, value in settings.items()}

    code = next(code for code, each in gguf.MODEL_ARCH_NAMES.items() if each == name)
    names, tensors, experts = gguf.get_tensor_name_map(code, 8), {}, defaultdict(dict)
    for key, tensor in load_file(folder / "model.safetensors").items():
        if name == "llama" and (role := re.search(r"\.([qk])_proj", key)):
            count = config["num_attention_heads" if role[1] == "q" else "num_key_value_heads"]
            first, second = np.split(np.arange(len(tensor)).reshape(count, -1), 2, axis=1)
            tensor = tensor[np.dstack([first, second]).ravel()]
        if name.startswith("gemma") and key.endswith("norm.weight"):
            tensor = tensor + 1
        if expert := re.fullmatch(r"(.*experts)\.(\d+)(.*)", key):
            stack = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", expert[1]) + expert[3]
            experts[stack][int(expert[2])] = tensor
        else:
            tensors[key] = tensor
    tensors |= {key: np.stack([e[i] for i in sorted(e)]) for key, e in experts.items()}
    renamed = {names.get_name(key, (".weight", ".bias")): each for key, each in tensors.items()}
    return {"general.architecture": name, **metadata}, renamed


def fused(tensors):
    """As with the converter's `--fuse-qkv`."""
    tensors = dict(tensors)
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{role}")) for role in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
    return tensors


def stored_as(tensors, kind):
    """Vectors stay float32, as they do in real files."""
    return {
        name: (gguf.quantize(tensor, kind), kind) if tensor.ndim > 1 else tensor
        for name, tensor in tensors.items()
    }


def random_blocks(kind, num_rows, width, seed=0):
    """`gguf` quantises to few types. These are random bytes, less the blocks of wild scale."""
    num_values, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = num_rows * width // num_values
    blocks = np.random.default_rng(seed).integers(
        256, size=(2**21 // num_values, num_bytes), dtype=np.uint8
    )
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    tame = blocks[peaks < 0.3]
    assert len(tame) > 16
    return tame[np.random.default_rng(seed).integers(len(tame), size=count)].reshape(num_rows, -1)


def tiny_llama(width=32, vocab_size=64):
    """Metadata and tensors, made without transformers."""
    settings = {
        "block_count": 1,
        "context_length": 64,
        "embedding_length": width,
        "feed_forward_length": width,
        "attention.head_count": width // 32,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    random = np.random.default_rng(0)
    shapes = {"token_embd": (vocab_size, width)} | {
        f"blk.0.{name}": (width, width)
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    }
    tensors = {
        f"{name}.weight": random.normal(0, width**-0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[f"{name}.weight"] = np.ones(width, np.float32)
    return {f"llama.{key}": value for key, value in settings.items()}, tensors


def save_with_its_values(folder, kinds):
    """A file whose matrices take turns among these types, and one of the same weights in F32."""
    metadata, dense = tiny_llama(256)
    kinds, stored = [Type[name] for name in kinds.split()], dict(dense)
    for seed, name in enumerate(name for name in dense if dense[name].ndim > 1):
        kind, shape = kinds[seed % len(kinds)], dense[name].shape
        is_dense = kind in DENSE_TYPES
        data = gguf.quantize(dense[name], kind) if is_dense else random_blocks(kind, *shape, seed)
        stored[name], dense[name] = (data, kind), gguf.dequantize(data, kind)
    metadata["llama.context_length"] = 256
    return [write(folder / f"{i}.gguf", metadata, t) for i, t in enumerate((stored, dense))]


def byte_level_vocabulary(tokenizer, pre):
    """The metadata for a byte-level tokenizer of transformers."""
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    types = [gguf.TokenType.NORMAL.value] * len(tokens)
    for added in saved["added_tokens"]:
        types[added["id"]] = int(gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"])
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in saved["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def tiny_vocabulary(size=64):
    """Of SentencePiece's kind, with no bytes to fall back on."""
    pieces = [*"▁abcdefgh", "ab", "▁a", "▁ab"]
    tokens = ["<unk>", "<s>", "</s>", "<|im_end|>", *pieces]
    padding = [f"[PAD{index}]" for index in range(len(tokens), size)]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [2, 3, 3, 3] + [1] * len(pieces) + [5] * len(padding),
        "tokenizer.ggml.scores": [-float(index) for index in range(size)],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
    }


def can_dequantize(kind):
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


DENSE_TYPES = (Type.F32, Type.F16, Type.BF16)
BLOCK_TYPES = [kind for kind in Type if kind not in DENSE_TYPES and can_dequantize(kind)]
