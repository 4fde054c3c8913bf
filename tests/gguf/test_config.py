"""What the metadata amounts to, and what is refused because it would change the answers."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ferrule import EngineArgs
from ferrule.frontend.model_defaults import ModelDefaults
from ferrule.models.config import ModelConfig
from ferrule.models.zoo import find_family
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


@pytest.mark.parametrize(
    ("given", "groups"),
    [({}, (8, 4)), ({"expert_count": 384}, (1, 1)), ({"expert_group_count": 1}, (1, 1))],
)
def test_deepseek_v3_gets_the_groups_that_older_files_leave_out(config_of, given, groups):
    settings = {key.removeprefix("llama."): x for key, x in METADATA.items() if "llama." in key}
    settings |= {"embedding_length": 7168, "expert_count": 256, "expert_used_count": 8}
    settings |= dict.fromkeys(("expert_shared_count", "expert_gating_func"), 2)
    settings |= dict.fromkeys(("attention.key_length", "attention.value_length"), 192)
    settings |= dict.fromkeys(("rope.dimension_count", "attention.kv_lora_rank"), 64)
    settings |= {"expert_feed_forward_length": 2048} | given
    metadata = {f"deepseek2.{key}": value for key, value in settings.items()}
    config = config_of(metadata | {"general.architecture": "deepseek2"})
    assert (config["n_group"], config["topk_group"]) == groups


@pytest.mark.parametrize("listed", [[0, 0, 16], [0, 48, 16]], ids=["as converted", "in full"])
def test_a_nemotron_with_dense_layers_beside_its_experts(config_of, listed):
    settings = {key.removeprefix("llama."): x for key, x in METADATA.items() if "llama." in key}
    settings |= {"block_count": 3, "feed_forward_length": listed}
    settings |= {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 16}
    settings |= {"expert_shared_feed_forward_length": 24}
    metadata = {f"nemotron_h_moe.{key}": value for key, value in settings.items()}
    heights = {"token_embd": 64, "blk.0.attn_output": 32, "blk.1.ffn_up": 48}
    heights |= {"blk.2.ffn_gate_inp": 4, "blk.2.ffn_up_shexp": 24}
    tensors = {f"{name}.weight": np.ones((n, 32), np.float32) for name, n in heights.items()}
    config = config_of(metadata | {"general.architecture": "nemotron_h_moe"}, tensors)
    assert config["layer_types"] == ["full_attention", "mlp", "moe"]
    assert (config["intermediate_size"], config["moe_intermediate_size"]) == (48, 16)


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
        ({"general.architecture": "mamba"}, "architecture is 'mamba'.* llama, .*phi3, qwen2"),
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


@pytest.mark.parametrize(
    ("num_rows", "message"), [(96, r"both .*attn_qkv.* and .*attn_k"), (32, "32 rows .* not fit")]
)
def test_a_fused_tensor_that_does_not_fit(config_of, num_rows, message):
    with pytest.raises(ValueError, match=message):
        config_of({}, TENSORS | {"blk.0.attn_qkv.weight": np.ones((num_rows, 32), "f")})


def attention_of(path, architecture, settings):
    """Of the first layer. The tensors only make the file whole."""
    settings = {"attention.layer_norm_rms_epsilon": 1e-5, "context_length": 32_768} | settings
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    tensors = {f"blk.{index}.attn_norm.weight": ONES for index in range(settings["block_count"])}
    tensors["token_embd.weight"] = TENSORS["token_embd.weight"]
    write(path, {"general.architecture": architecture} | metadata, tensors)
    return find_family(ModelConfig.load(ModelSource(str(path)), {})).outline.attention[0].spec


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        pytest.param({}, 4096, id="Mistral 7B v0.1"),
        pytest.param({"context_length": 8192, "block_count": 48}, 4096, id="a merge of it"),
        pytest.param({"rope.freq_base": 1e6}, None, id="v0.2"),
        pytest.param({"rope.freq_base": 5e5, "context_length": 8192}, None, id="Llama 3"),
        pytest.param({"rope.scaling.factor": 4.0}, None, id="stretched"),
        pytest.param({"feed_forward_length": 11_008}, None, id="another width"),
    ],
)
def test_mistrals_first_7b_gets_the_window_that_its_file_lacks(tmp_path, changes, window):
    from transformers import MistralConfig

    theirs = MistralConfig()  # its defaults are that model's
    settings = {
        "block_count": theirs.num_hidden_layers,
        "embedding_length": theirs.hidden_size,
        "feed_forward_length": theirs.intermediate_size,
        "attention.head_count": theirs.num_attention_heads,
        "attention.head_count_kv": theirs.num_key_value_heads,
        "rope.freq_base": theirs.rope_parameters["rope_theta"],
    }
    assert window in (None, theirs.sliding_window)
    assert attention_of(tmp_path / "a.gguf", "llama", settings | changes).cache.window == window


@pytest.mark.parametrize(
    ("architecture", "depth", "width", "num_heads", "head_dim", "scalar"),
    [
        ("gemma2", 46, 4608, 32, 128, 144),
        ("gemma2", 40, 4608, 32, 128, 144),
        ("gemma2", 46, 3584, 16, 256, 256),
        ("gemma3", 62, 5376, 32, 128, 168),
        ("gemma3", 70, 5376, 32, 128, 168),
        ("gemma3", 62, 3840, 16, 256, 256),
    ],
)
def test_gemmas_scale_goes_by_width_and_heads(
    tmp_path, architecture, depth, width, num_heads, head_dim, scalar
):
    settings = {
        "block_count": depth,
        "embedding_length": width,
        "feed_forward_length": 64,
        "attention.head_count": num_heads,
        "attention.key_length": head_dim,
        "attention.sliding_window": 1024,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0 if architecture == "gemma2" else None,
    }
    assert attention_of(tmp_path / "a.gguf", architecture, settings).scale == scalar**-0.5


def test_a_vocabulary_alone_is_no_model(config_of):
    with pytest.raises(ValueError, match="holds no whole model"):
        config_of(tiny_vocabulary(), {})


@pytest.mark.parametrize(
    ("stops", "others"),
    [
        ("<|return|> <|endoftext|> <|call|>", "<|end|> <|start|>"),
        ("<eos> <turn|> <|tool_response>", "<|turn> <tool_call|> </s>"),
        ("<|eot|> <|end_of_text|> <|eom|>", "<|header_end|>"),
        ("<|endoftext|> <|end|>", "<|user|>"),
    ],
    ids=["gpt-oss", "Gemma 4", "Llama 4", "Phi-3"],
)
def test_a_file_that_names_one_stop_token_has_all_of_the_published_models(tmp_path, stops, others):
    stops = stops.split()
    tokens = [*stops, *others.split()]
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 0}
    path = write(tmp_path / "a.gguf", METADATA | metadata, TENSORS)
    assert [tokens[i] for i in ModelDefaults.load(EngineArgs(path)).eos_token_ids] == stops


def test_stop_tokens_and_sampling_defaults(tmp_path):
    metadata = tiny_vocabulary() | {
        "tokenizer.ggml.eot_token_id": 9,
        "tokenizer.ggml.eom_token_id": 8,
        "tokenizer.ggml.suppress_tokens": [11, 12],
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    path = write(tmp_path / "a.gguf", METADATA | metadata, TENSORS)
    im_end = metadata["tokenizer.ggml.tokens"].index("<|im_end|>")
    assert ModelDefaults.load(EngineArgs(path)) == ModelDefaults(
        {"temperature": 0.6, "top_k": 20}, (2, 9, 8, im_end), (11, 12)
    )
    write(path, METADATA | metadata | {"tokenizer.ggml.eot_token_id": 64}, TENSORS)
    with pytest.raises(ValueError, match="stop token 64 is not among its 64 tokens"):
        ModelDefaults.load(EngineArgs(path))
