"""GGUF files of a shape with random weights, against the same shape in 16 bits.

    python benchmarks/gpu/quantised.py llama-3.1-8b single,batch32

Each file is written to a temporary folder, timed in a process of its own, and deleted.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from compare import WORKLOADS, measure
from gguf import GGMLQuantizationType as Type

from ferrule.api.speculation import NO_DRAFTS
from ferrule.cli.bench.shapes import SHAPES, write_shape

MIXES = ("Q8_0", "Q4_K_M", "Q4_0")
# Where a block has its float16 factors, and the spread of what they multiply.
FACTORS = {
    Type.Q8_0: {0: 74},
    Type.Q4_0: {0: 4.6},
    Type.Q4_K: {0: 450, 2: 50},
    Type.Q6_K: {208: 1370},
}


def tensor_type(mix, name, layer, num_layers):
    """Q4_K_M gives six bits to the head, and to two of the matrices in half of the layers."""
    if mix != "Q8_0" and name == "output":
        return Type.Q6_K
    if mix != "Q4_K_M":
        return Type[mix]
    edge = num_layers // 8
    is_favoured = not edge <= layer < 7 * num_layers // 8 or (layer - edge) % 3 == 2
    return Type.Q6_K if is_favoured and name in ("attn_v", "ffn_down") else Type.Q4_K


@cache
def random_matrix(kind, num_rows, width):
    """Layers share their matrices, which costs the GPU as much, and the host next to nothing."""
    num_values, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    random, count = np.random.default_rng(num_rows), num_rows * width // num_values
    blocks = np.frombuffer(bytearray(random.bytes(count * num_bytes)), np.uint8).reshape(count, -1)
    for start, spread in FACTORS[kind].items():
        factors = random.standard_normal((count, 1), np.float32) * width**-0.5 / spread
        blocks[:, start : start + 2] = factors.astype(np.float16).view(np.uint8)
    return blocks.reshape(num_rows, -1)


def write_file(config, mix, path):
    width, inner, num_layers = (
        config[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers")
    )
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(num_layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    def add(name, role, layer, *shape):
        kind = tensor_type(mix, role, layer, num_layers)
        writer.add_tensor(f"{name}.weight", random_matrix(kind, *shape), raw_dtype=kind)

    is_tied, ones = config["tie_word_embeddings"], np.ones(width, np.float32)
    for name in ["token_embd"] + ["output"] * (not is_tied):
        add(name, "output" if is_tied else name, 0, config["vocab_size"], width)
    writer.add_tensor("output_norm.weight", ones)
    heights = {"attn_q": width, "attn_k": kv_width, "attn_v": kv_width, "attn_output": width}
    heights |= {"ffn_gate": inner, "ffn_up": inner, "ffn_down": width}
    for layer in range(num_layers):
        for name, height in heights.items():
            add(f"blk.{layer}.{name}", name, layer, height, inner if name == "ffn_down" else width)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    random_matrix.cache_clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "shape", choices=[n for n, c in SHAPES.items() if c["model_type"] == "llama"]
    )
    parser.add_argument("workloads", help=f"comma-separated, from {', '.join(WORKLOADS)}")
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=MIXES[:2])
    parser.add_argument("--json", type=Path, help="write every figure here, each step's too")
    args = parser.parse_args()
    names, results = args.workloads.split(","), {}
    if unknown := set(names) - WORKLOADS.keys():
        parser.error(f"no workload is called {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    for mix in ("bf16", *args.mixes):
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as process:
            options = write_shape(args.shape, Path(folder))
            if mix != "bf16":
                options |= {"model": f"{folder}/random.gguf", "load_format": "auto"}
                options["speculative_config"] = NO_DRAFTS
                write_file(SHAPES[args.shape], mix, options["model"])
            job = process.submit(measure, "ferrule", names, options, time.time())
            results[mix] = job.result()
        for name in names:
            rate, plain = (results[each][name]["tokens_per_second"] for each in (mix, "bf16"))
            print(f"{mix:8}{name:10}{rate:12,.1f} tokens/s{rate / plain:7.2f} x bf16", flush=True)
        if args.json:
            args.json.write_text(json.dumps({"shape": args.shape} | results) + "\n")


if __name__ == "__main__":
    main()
