"""Today's models at their published sizes, cut to a few seeded layers, against transformers.

`nox -s shapes` runs it. The largest takes 25 GB of the device's memory, and 10 GB of disk.
"""

import gc
import shutil

import pytest
import torch

from ferrule.cli.bench.shapes import ALL_SHAPES, SHAPES
from tests.support.logprobs import (
    greedy_completions,
    random_prompts,
    rows_of,
    small_worker,
    transformers_rows,
)
from tests.support.tiny_models import SCOUTS_ROPE, save_random_model

pytestmark = [pytest.mark.slow, pytest.mark.devices("cuda")]

VOCAB_SIZE = 4099
LENGTHS = (1300, 200, 13)  # the first passes every window and chunk
_HEADS = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131_072}
MODELS = {
    name: fields
    for name, fields in ALL_SHAPES.items()
    if name not in SHAPES and "quantization_config" not in fields
} | {
    "glm-4.5-air": _HEADS
    | {
        "model_type": "glm4_moe",
        "hidden_size": 4096,
        "intermediate_size": 10_944,
        "num_attention_heads": 96,
        "attention_bias": True,
        "n_routed_experts": 128,
        "moe_intermediate_size": 1408,
        "num_hidden_layers": 3,
    },
    "deepseek-v3 with few experts": {
        "model_type": "deepseek_v3",
        "hidden_size": 7168,
        "intermediate_size": 18_432,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "n_routed_experts": 16,
        "moe_intermediate_size": 2048,
        "first_k_dense_replace": 1,
        "num_hidden_layers": 2,
        "max_position_embeddings": 4096,
    },
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "max_position_embeddings": 4096,
    },
    "llama-4-scout": _HEADS
    | {
        "model_type": "llama4_text",
        "hidden_size": 5120,
        "intermediate_size": 8192,
        "num_attention_heads": 40,
        "num_local_experts": 16,
        "rope_scaling": SCOUTS_ROPE | {"original_max_position_embeddings": 8192},
        "num_hidden_layers": 2,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 512,
        "floor_scale": 512,
    },
}


def cut(fields):
    """Up to the first layer that attends to the whole context, and at least four."""
    kinds = fields.get("layer_types", ["full_attention"])
    count = min(max(kinds.index("full_attention") + 1, 4), fields["num_hidden_layers"])
    listed = {"layer_types": kinds[:count]} if "layer_types" in fields else {}
    tokens = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return fields | listed | tokens | {"num_hidden_layers": count}


@pytest.fixture
def folder(tmp_path, device):
    if not torch.get_device_module(device).is_available():
        pytest.skip(f"torch {torch.__version__} finds no {device} device")
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_is_as_close_as_in_transformers(device, folder, record_property, name):
    """By the median, as a rounding that swaps two experts moves a whole row."""

    def theirs(dtype):
        gc.collect()
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return transformers_rows(folder, completions, dtype, run_on=device, **eager)

    save_random_model(folder, made_on=device, saved_as=torch.bfloat16, **cut(MODELS[name]))
    sizes = {"max_model_len": 2048, "max_num_batched_tokens": 1100, "max_num_seqs": 512}
    with small_worker(folder, device, dtype="bfloat16", num_blocks=256, **sizes) as worker:
        completions = greedy_completions(worker, random_prompts(VOCAB_SIZE, *LENGTHS), 16)
        assert worker.num_late_compilations() == 0
    truth = theirs(torch.float32)
    error, own = (
        (x - truth).abs().median() for x in (rows_of(completions), theirs(torch.bfloat16))
    )
    record_property("measured", f"{name}: off by {error:.4f}, and transformers by {own:.4f}")
    assert error < 1.5 * own
