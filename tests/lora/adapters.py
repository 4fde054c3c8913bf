"""Adapters that PEFT itself made and saved, and what PEFT computes with them."""

import json
import warnings

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ferrule import LLM, SamplingParams
from ferrule.lora.request import LoRARequest

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def _base(folder):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    sees = "vision_config" in (folder / "config.json").read_text()
    return (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
    )


def save_adapter(folder, model, seed=1, **options):
    """Its id is `seed`. It is strong enough to move logprobs by about 1."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(_base(model), config)
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                noise = torch.randn(parameter.shape, generator=generator)
                parameter.data.copy_(0.4 * noise / parameter.shape[-1] ** 0.5)
        adapted.float().save_pretrained(folder)
    return LoRARequest(folder.name, seed, str(folder))


def changed(folder, adapter, tensors=lambda tensors: tensors, **fields):
    """A copy, with other tensors or other fields in its config."""
    folder.mkdir(exist_ok=True)
    with open(f"{adapter.path}/adapter_config.json") as file:
        (folder / "adapter_config.json").write_text(json.dumps(json.load(file) | fields))
    stored = load_file(f"{adapter.path}/adapter_model.safetensors")
    save_file(tensors(stored), folder / "adapter_model.safetensors")
    return LoRARequest(adapter.name, adapter.adapter_id, str(folder))


@torch.no_grad()
def peft_rows(model, adapter, token_ids):
    """Row `i` is about the token after `token_ids[i]`."""
    from peft import PeftModel

    with warnings.catch_warnings(action="ignore"):
        adapted = PeftModel.from_pretrained(_base(model), adapter.path) if adapter else _base(model)
    logits = adapted(torch.tensor([token_ids]), use_cache=False).logits[0]
    return logits.double().log_softmax(-1).numpy()


def small_llm(model, **options):
    usual = {
        "device": "cpu",
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "max_model_len": 64,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 32,
        "max_logprobs": -1,
        "num_gpu_blocks_override": 32,
        "use_tqdm_on_load": False,
        "enable_lora": True,
        "max_loras": 2,
    }
    return LLM(str(model), **usual | options)


def generate(llm, adapters, prompt=range(3, 23), **params):
    """One prompt, with each of the adapters, in one batch."""
    usual = {"temperature": 0, "max_tokens": 5, "logprobs": -1, "ignore_eos": True}
    prompts = [{"prompt_token_ids": list(prompt)}] * len(adapters)
    params = SamplingParams(**usual | params)
    return llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)


def rows_of(output):
    """Whole rows of logprobs, the prompt's too if they were asked for."""
    rows = [*(output.prompt_logprobs or [None])[1:], *output.outputs[0].logprobs]
    return np.array([[row[token].logprob for token in range(len(row))] for row in rows])


def error_from_peft(model, output):
    token_ids, rows = [*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]], rows_of(output)
    return np.abs(rows - peft_rows(model, output.lora_request, token_ids)[-len(rows) :]).max()


def assert_match_peft(model, outputs):
    """The first has no adapter, and shows that the others' matter."""
    assert outputs[0].lora_request is None
    for output in outputs:
        assert error_from_peft(model, output) < 2e-4
    for output in outputs[1:]:
        assert np.abs(rows_of(output)[0] - rows_of(outputs[0])[0]).max() > 0.02
