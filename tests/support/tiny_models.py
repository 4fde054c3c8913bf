"""Random models, written to a folder. Their weights are large enough for a mistake to show."""

import json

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


def save_quick_llama(folder):
    """The conformance suite's Llama, for tests that should not wait for transformers to import."""
    folder.mkdir(parents=True, exist_ok=True)
    LLAMA.save(folder)
    return folder


def save_random_model(folder, model_type, *, made_on="cpu", saved_as=torch.float32, **fields):
    """A model that transformers built. Its config.json has `fields` spelt exactly as given."""
    from transformers import AutoConfig, AutoModelForCausalLM

    grouped = {} if model_type == "gpt_neox" else {"num_key_value_heads": 2}
    config = json.dumps({"model_type": model_type, **TINY, **grouped, **fields})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(config)
    with torch.device(made_on):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=saved_as)
    generator = torch.Generator(made_on).manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator, device=made_on)
        if parameter.ndim == 1:
            parameter.data.copy_(0.25 * noise + name.endswith("weight"))
        else:
            parameter.data.copy_(1.25 * noise / parameter.shape[1] ** 0.5)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(config)
    return folder
