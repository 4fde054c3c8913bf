"""Starting from a real 16 GB safetensors file, against the rate at which the disk reads it.

python benchmarks/gpu/load.py FOLDER    # on the disk to test; the file is written, then removed
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from ferrule import LLM
from ferrule.cli.bench.shapes import SHAPES
from ferrule.conformance.tiny_models import TinyModel

LLAMA_8B = TinyModel(
    model_type="llama",
    hidden_size=4096,
    mlp_size=14_336,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    rotary_dim=128,
    windows=(None,) * 32,
    vocab_size=128_256,
)


def evict(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(path):
    buffer = bytearray(2**24)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def start(folder, **options):
    small = {"max_model_len": 64, "max_num_seqs": 1, "num_gpu_blocks_override": 8}
    LLM(folder, skip_tokenizer_init=True, **small, **options).close()


def report(what, work):
    began = time.perf_counter()
    work()
    print(f"{what:40} {time.perf_counter() - began:5.1f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        path = Path(folder, "model.safetensors")
        Path(folder, "config.json").write_text(json.dumps(SHAPES["llama-3.1-8b"]))
        noise = (0.02 * torch.randn(14_336)).bfloat16()
        save_file(
            {
                name: noise[: shape[-1]].expand(shape).clone(memory_format=torch.contiguous_format)
                for name, shape in LLAMA_8B._shapes().items()
            },
            path,
        )
        start(folder, load_format="dummy")  # builds the kernels
        report("start with random weights", lambda: start(folder, load_format="dummy"))
        report("start from the page cache", lambda: start(folder))
        evict(path)
        report(f"read {path.stat().st_size / 1e9:.1f} GB from disk", lambda: read(path))
        evict(path)
        report("start from disk", lambda: start(folder))
