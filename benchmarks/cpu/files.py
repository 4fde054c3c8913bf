"""GGUF files of a hybrid and of two mixtures, with random weights, made by llama.cpp's own tools.

    python benchmarks/cpu/files.py LLAMA_CPP_SOURCES LLAMA_CPP_BUILD FOLDER

They have SmolLM2's tokenizer, and 1.5 to 1.6 billion weights.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ferrule.api.engine_args import DEFAULT_MODEL
from ferrule.cli.bench.shapes import ALL_SHAPES

# Each is a larger shape, cut down. The hybrid has the layers of Qwen3.5-2B.
MODELS = {
    "hybrid": (
        ALL_SHAPES["qwen3.5-9b"]
        | {"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 6144}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
        ("Q8_0", "Q4_K_M"),
    ),
    "mixture": (
        ALL_SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": 4, "num_experts": 64},
        ("Q8_0", "Q4_K_M"),
    ),
    "gpt-oss": (
        ALL_SHAPES["gpt-oss-20b"]
        | {"num_hidden_layers": 4, "num_local_experts": 12, "num_experts_per_tok": 2},
        ("MXFP4_MOE",),
    ),
}


def write_model(config, folder):
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    config = AutoConfig.for_model(**config | {"vocab_size": len(tokenizer)})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # So that each token's own embedding picks its experts, as it does once they are trained.
    model.get_input_embeddings().weight.data.normal_()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("sources", "build", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.models:
        config, mixes = MODELS[name]
        with TemporaryDirectory(dir=args.folder) as scratch:
            write_model(config, scratch)
            whole = Path(scratch, "whole.gguf")
            converter = [sys.executable, args.sources / "convert_hf_to_gguf.py", scratch]
            flags = ["--outtype=bf16", f"--outfile={whole}", *["--no-mtp"] * (name == "hybrid")]
            subprocess.run([*converter, *flags], check=True)
            for mix in mixes:
                path = args.folder / f"{name}-{mix}.gguf"
                subprocess.run([args.build / "bin/llama-quantize", whole, path, mix], check=True)


if __name__ == "__main__":
    main()
