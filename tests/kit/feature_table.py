"""The table in docs/backends.md. `python -m tests.kit.feature_table` renews it."""

import pkgutil
import re
import runpy
from contextlib import closing
from pathlib import Path

from ferrule.backend import WEIGHT_FORMATS, Options
from ferrule.worker.discovery import find_record

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "backends.md"
TABLE = re.compile(r"^\| Feature \|.*\n(?:\|.*\n)+", re.M)
BACKENDS = ("cpu", "cuda", "rocm", "xpu", "hpu", "xla", "jax", "onnx")
ROWS = {
    "[LoRA](lora.md)": {"lora"},
    "[Images](images.md)": {"images"},
    "[Hybrids](models.md)": {"recurrent"},
    "[Pooling models](embeddings.md)": {"pooling"},
    "Attention sinks": {"attention_sinks"},
    "Chunked attention": {"chunked_attention"},
    "Latent attention (MLA)": {"latent_attention"},
    "[Weight updates](training.md)": {"weight_updates"},
    "[Sleep](training.md#pause-and-sleep)": {"sleep"},
    "[Several ranks](parallel.md)": {"parallel"},
    "`deterministic`": {"deterministic"},
    "`kv_offloading_size`": {"host_cache"},
    "FP8 matmuls": {"fp8"},
    "FP8 cache": {"fp8_cache"},
    "[Quantised weights](quantization.md) stay small": set(WEIGHT_FORMATS),
    "16-bit dtypes": {"torch.bfloat16", "torch.float16"},
}
_LARGEST_CHIP_BYTES = 2**40


def words_of(backend):
    with closing(backend):
        return {*backend.features, *backend.weight_formats, *map(str, backend.dtypes)}


def declared(name):
    """By its planner, which stands for the backend where its chip or library is missing."""
    if name == "jax":  # `./run` does not install it, and this file of it needs no JAX
        path = ROOT / "backends/jax/src/ferrule_jax/declarations.py"
        return words_of(runpy.run_path(path)["Declarations"](Options()))
    record = find_record(name)
    if record.planner:
        words = words_of(pkgutil.resolve_name(record.planner)(Options(), _LARGEST_CHIP_BYTES))
    else:
        words = words_of(pkgutil.resolve_name(record.factory)(Options()))
    if name == "cuda":  # its class declares more than the planner that the GPUs share
        words |= pkgutil.resolve_name(record.factory).features
    return words


def table():
    columns = [declared(name) for name in BACKENDS]
    rows = [["Feature", *(f"[`{name}`]({name}.md)" for name in BACKENDS)]]
    rows += [
        [label, *("Yes" if words & each else "No" for each in columns)]
        for label, words in ROWS.items()
    ]
    header, *lines = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join((header, "|---" * len(rows[0]) + "|\n", *lines))


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
