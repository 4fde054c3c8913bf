"""What vLLM 0.26 needs, beyond Ferrule's arguments, to run a shape as its published model."""

import json
from pathlib import Path

from ferrule.cli.bench.shapes import ALL_SHAPES


def vllm_options(shape, folder):
    """It writes vLLM's own config for the shape into `folder`."""
    config = dict(ALL_SHAPES[shape])
    weights = __name__.replace("vllm_options", "vllm_weights")  # beside this, however imported
    options = {"worker_extension_cls": f"{weights}.Loaded"}
    kind, quantization = config["model_type"], config.get("quantization_config", {})
    if quantization.get("quant_method") == "gptq":  # with no files it would quantise no layer
        layers = [f"self_attn.{x}_proj" for x in "qkvo"]
        layers += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
        config["quantization_config"] = quantization | {"modules_in_block_to_quantize": [layers]}
    if kind.startswith("qwen3_5"):  # it knows these only with a vision tower, which it may skip
        (name,) = config.pop("architectures")
        config["rope_parameters"] = config["rope_parameters"] | {
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        }
        config["mamba_ssm_dtype"] = "float32"  # as published, and as Ferrule keeps states
        config = {
            "model_type": kind.removesuffix("_text"),
            "architectures": [name.replace("CausalLM", "ConditionalGeneration")],
            "text_config": config,
            "tie_word_embeddings": config["tie_word_embeddings"],
        }
        options |= {"language_model_only": True, "gdn_prefill_backend": "triton"}
        options["enable_prefix_caching"] = True  # which is its default for the others
    if kind == "gemma4_text":  # it reads sizes that transformers has moved into each layer's config
        sizes = {key: config[key] for key in ("global_head_dim", "num_global_key_value_heads")}
        options["hf_overrides"] = {"per_layer_config": None} | sizes
        options["attention_backend"] = "TRITON_ATTN"  # FlashAttention 4 is a package of its own
    if kind == "glm4_moe_lite":
        config["first_k_dense_replace"] = 1
    own = Path(folder, "vllm")
    own.mkdir(exist_ok=True)
    (own / "config.json").write_text(json.dumps(config))
    return options | {"hf_config_path": str(own)}
