"""Tiny random models of every causal and image-text type that transformers has."""

import copy
import inspect
from contextlib import suppress

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from tests.support.tiny_models import TINY, randomize

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

_MOST_WEIGHTS = 60e6
_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
# Fields on which others depend, in the order in which they are left alone.
_KEPT = [(), ("num_hidden_layers",), ("head_dim",), ("num_hidden_layers", "head_dim")]
# Each is set in the configs that have such a field.
_SMALL = TINY | {
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rotary_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "vocab_size_per_layer_input": 259,
    "hidden_size_per_layer_input": 16,
    "num_kv_shared_layers": 0,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "depth": 1,
    "out_hidden_size": TINY["hidden_size"],
    "index_num_heads": 2,
    **dict.fromkeys(("num_layers", "encoder_layers", "decoder_layers"), 2),
    "n_group": 2,
    **dict.fromkeys(("topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(
        (
            "ffn_dim",
            "encoder_ffn_dim",
            "decoder_ffn_dim",
            "mlp_dim",
            "dff",
            "ffn_hidden_size",
            "expert_ffn_hidden_size",
        ),
        192,
    ),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"), 32),
    "qk_rope_head_dim": 16,
    "unpadded_vocab_size": 259,
    "initializer_range": 0.25,  # nGPT divides its stored gains by it
}
_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [4, 6, 6]}}
# What the configs of these types need besides, as their defaults do not run or do not fit those.
_OWN = {
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"rope_theta": 10_000.0, "clip_qkv": 2.0}},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [32, 32],
        "rope_parameters": _ROPE | {"mrope_section": [6, 6, 4]},
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 8},
    "zaya": {"num_experts_per_tok": 1},
    **dict.fromkeys(("glm4v_text", "glm_ocr_text", "hunyuan_vl_text"), _MROPE),
}


def tiny_config(kind, kept=()):
    """With `kept` fields as they are by default."""
    default, fields = kind(), {*inspect.signature(kind).parameters} - {*kept}
    given = {kind.attribute_map.get(name, name): value for name, value in _SMALL.items()}
    given = {name: value for name, value in given.items() if name in fields}
    if getattr(default, "sliding_window", None):
        given["sliding_window"] = 20
    if "kv_lora_rank" in fields:
        given.pop("head_dim", None)
        given["num_key_value_heads"] = TINY["num_attention_heads"]
    for name in kind.sub_configs:
        if part := getattr(default, name, None):
            given[name] = tiny_config(type(part), kept).to_dict()
    if "head_dim" in kept and "hidden_size" in given:  # sections of rope add up to a head's size
        given["hidden_size"] = 512
    return kind(**given | copy.deepcopy(_OWN.get(kind.model_type, {})))


@torch.no_grad()
def save(model_type, folder):
    """It as transformers loads it again. None if that cannot make it small, or run it on text."""
    is_a_wrapper = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = AutoModelForImageTextToText if is_a_wrapper else AutoModelForCausalLM
    for kept in _KEPT:
        with suppress(Exception):
            config = tiny_config(CONFIG_MAPPING[model_type], kept)
            with torch.device("meta"):
                sizes = map(torch.numel, auto.from_config(config, **_PLAIN).state_dict().values())
            if sum(sizes) > _MOST_WEIGHTS:
                continue
            model = auto.from_config(config, dtype=torch.float32, **_PLAIN).eval()
            model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)
            randomize(model)
            model.save_pretrained(folder)
            loaded, report = auto.from_pretrained(folder, output_loading_info=True, **_PLAIN)
            loaded.load_state_dict(model.state_dict())  # youtu's loader zeroes the padding's row
            return None if any(report.values()) else loaded
    return None
