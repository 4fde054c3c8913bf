"""What LoRA and structured output cost on `batch32`, against the same engine with neither.

    python benchmarks/gpu/features.py llama-3.1-8b TOKENIZER_FOLDER

Weights are random. The vocabulary decides what a mask costs, so give the shape's own tokenizer.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from ferrule import LLM, SamplingParams
from ferrule.cli.bench.shapes import SHAPES, write_shape
from ferrule.cli.bench.workloads import WORKLOADS
from ferrule.lora.request import LoRARequest

WORKLOAD = WORKLOADS["batch32"]
NUM_ADAPTERS, RANK = 8, 16
FIELDS = {
    "name": {"type": "string", "maxLength": 30},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "code": {"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
    "active": {"type": "boolean"},
    "note": {"type": "string", "maxLength": 200},
}
RECORD = {"properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": {"type": "object"} | RECORD, "minItems": 50}  # never ends early


def write_adapter(config, folder):
    """A change to every projection of every layer."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    sizes = {f"self_attn.{name}_proj": (width, width) for name in "qo"}
    sizes |= {f"self_attn.{name}_proj": (kv_width, width) for name in "kv"}
    sizes |= {f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
    sizes["mlp.down_proj"], tensors = (width, inner), {}
    for layer in range(config["num_hidden_layers"]):
        for name, (height, depth) in sizes.items():
            prefix = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{prefix}.lora_A.weight"] = (torch.randn(RANK, depth) / depth**0.5).bfloat16()
            tensors[f"{prefix}.lora_B.weight"] = (torch.randn(height, RANK) / 50).bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.partition(".")[2] for name in sizes]
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return str(folder)


def tokens_per_second(llm, adapters=None, **settings):
    """The median of three runs, after one that loads adapters and starts llguidance."""
    sampling = {"temperature": WORKLOAD.temperature, "top_p": WORKLOAD.top_p}
    params, rates = SamplingParams(max_tokens=WORKLOAD.max_tokens, **sampling, **settings), []
    llm.reset_prefix_cache()
    for repeat in range(4):
        jobs = WORKLOAD.jobs(repeat)
        prompts = [{"prompt_token_ids": job.prompt_ids} for job in jobs]
        began = time.perf_counter()
        outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        rates.append(WORKLOAD.num_generated(jobs) / (time.perf_counter() - began))
        assert {len(output.outputs[0].token_ids) for output in outputs} == {WORKLOAD.max_tokens}
    return statistics.median(rates[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "shape", choices=[n for n, c in SHAPES.items() if c["model_type"] == "llama"]
    )
    parser.add_argument("tokenizer")
    args = parser.parse_args()

    def report(name, rate):
        print(f"{name:28}{rate:10,.0f} tokens/s{rate / plain:7.0%}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        options = write_shape(args.shape, Path(folder)) | {"tokenizer": args.tokenizer}
        with LLM(**options) as llm:
            report("plain", plain := tokens_per_second(llm, ignore_eos=True))
            report("JSON schema", tokens_per_second(llm, structured_outputs={"json": SCHEMA}))
        adapters = [
            LoRARequest(str(n), n + 1, write_adapter(SHAPES[args.shape], Path(folder, str(n))))
            for n in range(NUM_ADAPTERS)
        ]
        with LLM(**options, enable_lora=True, max_loras=NUM_ADAPTERS, max_lora_rank=RANK) as llm:
            in_turn = [adapters[index % NUM_ADAPTERS] for index in range(WORKLOAD.num_prompts)]
            rate = tokens_per_second(llm, in_turn, ignore_eos=True)
            report(f"{NUM_ADAPTERS} adapters of rank {RANK}", rate)
            report("enable_lora, no adapter", tokens_per_second(llm, ignore_eos=True))


if __name__ == "__main__":
    main()
