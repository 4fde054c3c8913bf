"""Random models, written to a folder. Their weights are large enough for a mistake to show."""

import json
import re

import torch

from ferrule.conformance.tiny_models import LLAMA

TINY = {
    "vocab_size": 259,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}


def longrope(kind="longrope", num_pairs=16, **more):
    """With `SWITCH`. The two sets of factors are far enough apart for a mix-up to show."""
    return {
        "type": kind,
        "short_factor": [1 + index / 16 for index in range(num_pairs)],
        "long_factor": [1.5 + index / 2 for index in range(num_pairs)],
        **more,
    }


_LEARNT_BUFFERS = ("correction_bias", "expert_bias", "layer_scalar")
WINDOW = {"sliding_window": 20}
SWITCH = {"original_max_position_embeddings": 48}
SCOUTS_ROPE = {
    "rope_type": "llama3",
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 1.0,
    **SWITCH,
}
_PHI = {"pad_token_id": None, "eos_token_id": 2, **SWITCH}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, **WINDOW}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "final_logit_softcapping": 4.0, **WINDOW}
_SLIDING, _FULL = "sliding_attention", "full_attention"

# For each name, a `model_type` and the fields beside `TINY`, spelt as the published models do.
# A context of 64 tokens passes every window and rope switch.
TINY_MODELS = {
    "llama": ("llama", {}),
    "mistral": ("mistral", WINDOW),
    "qwen2": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, **WINDOW}),
    "qwen3": ("qwen3", {"head_dim": 64, "tie_word_embeddings": True}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
    "gemma3": (
        "gemma3_text",
        {
            **_GEMMA,
            "num_hidden_layers": 3,
            "sliding_window_pattern": 3,
            "rope_theta": 5000.0,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": [_SLIDING, _FULL] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": TINY["vocab_size"],
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 3,
            "layer_types": [_SLIDING, _FULL, _FULL],
            "num_key_value_heads": 4,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **_LATENT,
            "q_lora_rank": 96,
            "first_k_dense_replace": 1,
            "n_group": 4,
            "topk_group": 2,
            "rope_scaling": {
                "type": "yarn",
                "factor": 4.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                **SWITCH,
            },
        },
    ),
    "glm4_moe_lite": ("glm4_moe_lite", {**_LATENT, "q_lora_rank": 32, "rope_theta": 1000.0}),
    "cohere2": (
        "cohere2",
        {**WINDOW, "sliding_window_pattern": 2, "logit_scale": 0.75, "eos_token_id": 2},
    ),
    "phi3": ("phi3", {**_PHI, **WINDOW, "rope_scaling": longrope()}),
    "phi4-mini": (
        "phi3",
        {
            **_PHI,
            "partial_rotary_factor": 0.75,
            "rope_scaling": longrope(num_pairs=12),
            "tie_word_embeddings": True,
        },
    ),
    "opt": ("opt", {"ffn_dim": 192}),
    "opt-350m": ("opt", {"ffn_dim": 192, "do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    "gpt2": ("gpt2", {"n_inner": 192, "bos_token_id": 1, "eos_token_id": 2}),
    "gpt_neox": ("gpt_neox", {}),
    "mixtral": ("mixtral", {**_EXPERTS, **WINDOW}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 64,
            "norm_topk_prob": True,
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        {
            "head_dim": 32,
            "attention_bias": True,
            "use_qk_norm": True,
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
            "n_shared_experts": 2,
            "moe_intermediate_size": 32,
            "routed_scaling_factor": 1.5,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            **_EXPERTS,
            **WINDOW,
            "head_dim": 32,
            "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "truncate": False, **SWITCH},
        },
    ),
    "llama4": (
        "llama4_text",
        {
            **_EXPERTS,
            "num_hidden_layers": 3,
            "head_dim": 32,
            "intermediate_size_mlp": 96,
            "interleave_moe_layer_step": 2,
            "no_rope_layer_interval": 2,
            "attention_chunk_size": 24,
            "floor_scale": 10,
            "attn_scale": 0.3,
            "rope_theta": 1000.0,
        },
    ),
    "phimoe": (
        "phimoe",
        {
            **_EXPERTS,
            **SWITCH,
            "attention_bias": True,
            "lm_head_bias": True,
            "router_jitter_noise": 0.2,
            "rope_theta": 10_000.0,
            "rope_scaling": longrope(short_mscale=1.1, long_mscale=1.3, **SWITCH),
        },
    ),
}


_DELTA = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rms_norm_eps": 1e-3,  # or a head whose query misses every key would magnify its rounding
}
_SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 48,
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}

# The same for the models with recurrent layers.
TINY_HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _SHARED_EXPERT),
    "qwen3_next": ("qwen3_next", {**_DELTA, **_SHARED_EXPERT, "mlp_only_layers": [1]}),
    "lfm2": (
        "lfm2",
        {
            "num_hidden_layers": 3,
            "full_attn_idxs": [1],
            "block_ff_dim": 200,
            "block_multiple_of": 32,
        },
    ),
    "lfm2_moe": (
        "lfm2_moe",
        {
            **_LFM2,
            "conv_bias": True,
            "num_dense_layers": 1,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "routed_scaling_factor": 1.5,
        },
    ),
    "granite4": (
        "granitemoehybrid",
        {
            **_EXPERTS,
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "position_embedding_type": "nope",
            "shared_intermediate_size": 96,
            "mamba_n_heads": 8,
            "mamba_d_state": 16,
            "mamba_chunk_size": 32,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.1,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.3,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            "num_hidden_layers": 5,
            "hybrid_override_pattern": "M-*EM",
            "head_dim": 32,
            "mamba_num_heads": 4,
            "mamba_head_dim": 32,
            "n_groups": 2,
            "ssm_state_size": 16,
            "chunk_size": 32,
            "time_step_limit": [0.0, float("inf")],
            "n_routed_experts": 4,
            "moe_intermediate_size": 32,
            "moe_shared_expert_intermediate_size": 48,
            "routed_scaling_factor": 1.5,
        },
    ),
}

NEMOTRON_3_NANO = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "vocab_size": 131_072,
    "max_position_embeddings": 262_144,
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}


def save_tiny(folder, name, **fields):
    """One of `TINY_MODELS` or `TINY_HYBRIDS`, with `fields` changed."""
    model_type, own = (TINY_MODELS | TINY_HYBRIDS)[name]
    return save_random_model(folder, model_type, **own | fields)


@torch.no_grad()
def reference_rows(folder, completions, dtype=torch.float64):
    """transformers' logprobs for the rows of `completions`, with no cache and no batch.

    Under longrope a row takes the angles of its sequence's length when it was computed.
    """
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(  # only eager attention has Gemma 2's soft cap
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    rope = getattr(model.config, "rope_parameters", None) or {}
    switch = rope["original_max_position_embeddings"] if "long_factor" in rope else float("inf")
    short_factor = rope.get("short_factor")

    def logits(token_ids):
        if short_factor and model.config.model_type == "phimoe":
            # The published model takes the long factors past the switch; transformers never does.
            rope["short_factor"] = rope["long_factor"] if len(token_ids) > switch else short_factor
        return model(torch.tensor([token_ids]), use_cache=False).logits[0]

    rows = []
    for each in completions:
        whole = logits(each.input_ids)
        if len(each.request.prompt_ids) <= switch < len(whole):
            whole[:switch] = logits(each.input_ids[:switch])
        rows.append(whole[-len(each.rows) :])
    return torch.cat(rows).double().log_softmax(-1)


def save_quick_llama(folder):
    """The conformance suite's Llama, for tests that should not wait for transformers to import."""
    folder.mkdir(parents=True, exist_ok=True)
    LLAMA.save(folder)
    return folder


def save_random_model(
    folder, model_type, *, made_on="cpu", saved_as=torch.float32, respelt=False, **fields
):
    """A model that transformers built. Its config.json has `fields` spelt exactly as given.

    If `respelt`, the config and the tensors' names are those that transformers now uses itself.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    grouped = {} if model_type in ("gpt_neox", "gpt2", "opt") else {"num_key_value_heads": 2}
    config = json.dumps({"model_type": model_type, **TINY, **grouped, **fields})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(config)
    with torch.device(made_on):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=saved_as)
    randomize(model)
    model.save_pretrained(folder, save_original_format=not respelt)
    if not respelt:
        (folder / "config.json").write_text(config)
    return folder


def randomize(model):
    generator = torch.Generator(model.device).manual_seed(0)
    biases = [each for each in model.named_buffers() if each[0].endswith(_LEARNT_BUFFERS)]
    adds_one_to_gains = model.config.model_type.startswith(("qwen3_5", "qwen3_next"))
    for name, parameter in (*model.named_parameters(), *biases):
        noise = torch.randn(parameter.shape, generator=generator, device=model.device)
        if name.endswith("A_log"):  # from heads that remember a whole context to those that forget
            parameter.data.copy_(torch.linspace(-4, 1, len(noise)))
        elif parameter.ndim == 3 and "conv" in name:
            parameter.data.copy_(0.6 * noise)
        elif parameter.ndim > 3:  # a tower's patches
            parameter.data.copy_(noise / parameter[0].numel() ** 0.5)
        elif re.search(r"(linear_attn|mamba|mixer)\.out_proj\.weight", name):
            # These mixers multiply their inputs together, which magnifies rounding layer by layer.
            parameter.data.copy_(0.4 * noise / parameter.shape[1] ** 0.5)
        elif adds_one_to_gains and re.search(r"(?<!linear_attn\.)(?<!merger\.)norm\.weight", name):
            parameter.data.copy_(0.25 * noise)
        elif name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            parameter.data.copy_(0.25 * noise + 1)
        elif model.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            parameter.data.copy_((0.25 * noise + 1) / len(noise) ** 0.5)  # it has no other scale
        elif model.config.model_type == "gpt_oss" and parameter.ndim == 3:
            gain = 4 if "gate_up" in name else 0.15  # enough for many values to meet the limit
            parameter.data.copy_(gain * noise / parameter.shape[1] ** 0.5)
        elif parameter.ndim <= 1:
            parameter.data.copy_(0.25 * noise + name.endswith("weight"))
        else:
            parameter.data.copy_(1.25 * noise / parameter.shape[1] ** 0.5)
