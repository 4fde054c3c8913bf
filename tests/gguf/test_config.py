"""What the metadata amounts to, and what is refused because it would change the answers."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ferrule import EngineArgs
from ferrule.api.model_defaults import ModelDefaults
from ferrule.weights.source import ModelSource
from tests.gguf.files import stored_as, tiny_llama, tiny_vocabulary, write

METADATA, TENSORS = tiny_llama()
ONES = np.ones(16, np.float32)


@pytest.fixture
def config_of(tmp_path):
    def config_of(metadata, tensors=TENSORS):
        path = write(tmp_path / "a.gguf", METADATA | metadata, tensors)
        return ModelSource(str(path)).json("config.json")

    return config_of


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(Type.F32, "float32"), (Type.F16, "float16"), (Type.BF16, "bfloat16"), (Type.Q8_0, None)],
)
def test_the_dtype_is_that_of_the_matrices(config_of, kind, dtype):
    assert config_of({}, stored_as(TENSORS, kind))["dtype"] == dtype


def test_metadata_that_changes_nothing_is_accepted(config_of):
    harmless = {
        "general.quantized_by": "someone",
        "quantize.imatrix.entries_count": 7,
        "llama.attention.causal": True,
        "llama.expert_count": 0,
        "llama.expert_shared_feed_forward_length": 0,  # as in Qwen3-Coder
        "llama.mm.tokens_per_image": 256,  # as in Google's files of Gemma 3
        "llama.vision.block_count": 27,
        "llama.rope.scaling.type": "none",
        "llama.rope.scaling.factor": 4.0,
        "llama.vocab_size": 64,
    }
    assert config_of(harmless) == config_of({})


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture is 'mamba'.* llama, phi3, qwen2"),
        ({"general.type": "adapter"}, "general.type is 'adapter'"),
        ({"llama.attention.causal": False}, "'llama.attention.causal' is False"),
        ({"llama.attention.scale": 0.5}, "'llama.attention.scale' is 0.5"),
        ({"llama.expert_shared_feed_forward_length": 64}, "feed_forward_length' is 64"),
        ({"llama.pooling_type": 3}, "'llama.pooling_type' is 3"),
        ({"llama.yet_to_be_invented": [1, 2]}, r"yet_to_be_invented' is \[2 of INT32\]"),
        ({"llama.rope.scaling.type": "cubic"}, "'llama.rope.scaling.type' is 'cubic'"),
        ({"llama.rope.scaling.attn_factor": 1.5}, "attn_factor' is 1.5"),
        ({"llama.attention.value_length": 16}, "value_length' is 16"),
        ({"llama.attention.head_count": 0}, "head_count' is 0"),
        ({"llama.attention.head_count": [1, 2]}, "head_count is .*, which is no int"),
        ({"llama.context_length": None}, "has no llama.context_length"),
        ({"llama.block_count": 2**30}, "block_count is 1073741824, but it holds 1 layers"),
    ],
)
def test_metadata_that_is_refused(config_of, metadata, message):
    with pytest.raises(ValueError, match=message):
        config_of(metadata)


@pytest.mark.parametrize(
    ("metadata", "name", "message"),
    [
        ({}, "blk.0.attn_sinks.weight", "a llama model has no use for tensor 'blk.0.attn_sinks"),
        ({}, "blk.0.attn_q_norm.weight", "no use for tensor 'blk.0.attn_q_norm"),
        ({"llama.vision.block_count": 1}, "v.post_ln.weight", "no use for tensor 'v.post_ln"),
        ({}, "blk.0.attn_q.scale", "no use for tensor 'blk.0.attn_q.scale'"),
        ({"llama.rope.scaling.factor": 2.0}, "rope_freqs.weight", "no use for rope_freqs"),
    ],
)
def test_a_tensor_is_never_skipped(config_of, metadata, name, message):
    with pytest.raises(ValueError, match=message):
        config_of(metadata, TENSORS | {name: ONES})


def test_a_vocabulary_alone_is_no_model(config_of):
    with pytest.raises(ValueError, match="holds no whole model"):
        config_of(tiny_vocabulary(), {})


def test_stop_tokens_and_sampling_defaults(tmp_path):
    metadata = tiny_vocabulary() | {
        "tokenizer.ggml.eot_token_id": 9,
        "tokenizer.ggml.eom_token_id": 8,
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    path = write(tmp_path / "a.gguf", METADATA | metadata, TENSORS)
    im_end = metadata["tokenizer.ggml.tokens"].index("<|im_end|>")
    assert ModelDefaults.load(EngineArgs(path)) == ModelDefaults(
        {"temperature": 0.6, "top_k": 20}, (2, 9, 8, im_end)
    )
    write(path, METADATA | metadata | {"tokenizer.ggml.eot_token_id": 64}, TENSORS)
    with pytest.raises(ValueError, match="stop token 64 is not among its 64 tokens"):
        ModelDefaults.load(EngineArgs(path))
