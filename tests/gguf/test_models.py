"""Models in GGUF, against transformers on the weights that the files stand for."""

import json
import logging
import math

import gguf
import numpy as np
import pytest
import torch

from ferrule import LLM, SamplingParams
from ferrule.models.config import ModelConfig
from ferrule.models.zoo import find_family
from ferrule.weights.checkpoint import open_checkpoint
from ferrule.weights.source import ModelSource
from tests.gguf.files import (
    BLOCK_TYPES,
    DENSE_TYPES,
    Type,
    converted,
    fused,
    random_blocks,
    save_with_its_values,
    stored_as,
    tiny_llama,
    tiny_vocabulary,
    write,
)
from tests.support.hub import SMOL, model_folder
from tests.support.logprobs import greedy_completions, random_prompts, rows_of, small_worker
from tests.support.tiny_models import reference_rows, save_tiny
from tests.weights.loading import EXACT, loaded, values_of
from tests.weights.loading import scores as weight_scores

SMALL = {"device": "cpu", "num_gpu_blocks_override": 16, "use_tqdm_on_load": False}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
# Each is one of `TINY_MODELS`, less what GGUF has no way to say.
MODELS = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 48}),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "yarn": ("qwen3", {"rope_scaling": YARN | {"beta_fast": 8.0, "attention_factor": 1.3}}),
    "mistral": ("mistral", {}),
    "mixtral": ("mixtral", {"rope_theta": 1e6, "rms_norm_eps": 1e-5}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "sliding_window": None}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": []}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 32}),
    "gemma3": ("gemma3", {"query_pre_attn_scalar": 32}),
    "phi3": ("phi3", {"rms_norm_eps": 1e-5}),
    "phi4-mini": ("phi4-mini", {"rms_norm_eps": 1e-5}),
}


def rope_scaling(folder, architecture):
    """The metadata and the tensors that stand for a model's `rope_scaling`."""
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = json.loads((folder / "config.json").read_text())
    rope, keys, tensors = config.get("rope_scaling", {}), {}, {}
    if rope == LLAMA3:
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(folder), "cpu")
        tensors["rope_freqs.weight"] = 10_000 ** -np.linspace(0, 1, 16, False) / scaled.numpy()
    elif "long_factor" in rope:
        original = config["original_max_position_embeddings"]
        stretch = config["max_position_embeddings"] / original
        tensors = {f"rope_factors_{n}.weight": rope[f"{n}_factor"] for n in ("long", "short")}
        keys = {
            "dimension_count": 2 * len(rope["long_factor"]),
            "scaling.original_context_length": original,
            "scaling.attn_factor": math.sqrt(1 + math.log(stretch, original)),
        }
    elif rope:
        keys = {
            "scaling.type": rope["rope_type"],
            "scaling.factor": rope["factor"],
            "scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "scaling.yarn_beta_fast": rope.get("beta_fast"),
            "scaling.yarn_attn_factor": rope.get("attention_factor"),
        }
    metadata = {f"{architecture}.rope.{key}": value for key, value in keys.items()}
    return metadata, {name: np.array(each, np.float32) for name, each in tensors.items()}


def completions_of(model, device, prompts):
    with small_worker(model, device) as worker:
        return greedy_completions(worker, prompts, 4)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", MODELS)
def test_an_f32_file_gives_the_logprobs_of_transformers(tmp_path, device, name):
    folder = save_tiny(tmp_path / "model", MODELS[name][0], **MODELS[name][1])
    metadata, tensors = converted(folder)
    more_metadata, more_tensors = rope_scaling(folder, metadata["general.architecture"])
    path = write(tmp_path / "a.gguf", metadata | more_metadata, tensors | more_tensors)
    completions = completions_of(path, device, random_prompts(259, 9, 200))
    expected = reference_rows(folder, completions)
    torch.testing.assert_close(rows_of(completions), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", ["biases", "gemma3"])
def test_a_fused_file_gives_the_logprobs_of_the_plain_one(tmp_path, name):
    metadata, tensors = converted(save_tiny(tmp_path / "model", MODELS[name][0], **MODELS[name][1]))
    assert len(fused(tensors)) < len(tensors)
    rows = []
    for form in (dict, fused):
        path = write(
            tmp_path / f"{form.__name__}.gguf", metadata, stored_as(form(tensors), Type.Q8_0)
        )
        rows.append(rows_of(completions_of(path, "cpu", random_prompts(259, 9))))
    assert torch.equal(*rows)


def test_experts_of_mixed_types_take_8_bits_with_a_warning(tmp_path, caplog):
    metadata, tensors = converted(save_tiny(tmp_path / "model", "qwen3_moe", mlp_only_layers=[]))
    gates = {name: each for name, each in tensors.items() if "ffn_gate_exps" in name}
    stored = stored_as(tensors, Type.Q8_0) | stored_as(gates, Type.Q4_0)
    with small_worker(write(tmp_path / "a.gguf", metadata, stored), "cpu"):
        assert "q4_0 became q8_0" in caplog.text


@pytest.mark.parametrize("kind", [*DENSE_TYPES, *BLOCK_TYPES], ids=lambda kind: kind.name)
def test_queries_of_every_type_come_in_transformers_order(tmp_path, kind):
    metadata, tensors = tiny_llama(256)
    name = "blk.0.attn_q.weight"
    is_dense = kind in DENSE_TYPES
    data = gguf.quantize(tensors[name], kind) if is_dense else random_blocks(kind, 256, 256)
    path = write(tmp_path / "a.gguf", metadata, tensors | {name: (data, kind)})
    checkpoint = open_checkpoint(ModelSource(str(path)), "gguf", torch.device("cpu"))
    weight = checkpoint.take_matrix("model.layers.0.self_attn.q_proj.weight", 256, 256)
    assert weight.format == ("dense" if is_dense else kind.name.lower())
    heads = gguf.dequantize(data, kind).reshape(8, 32, 256)
    expected = np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1).reshape(256, 256)
    np.testing.assert_array_equal(weight.dequantized(torch.float32), expected)


def test_types_that_a_backend_lacks_are_dequantised(tmp_path, caplog):
    paths = save_with_its_values(tmp_path, "Q4_K Q6_K Q8_0 Q5_0 IQ2_S")
    with caplog.at_level(logging.WARNING, "ferrule"):
        actual, expected = (completions_of(p, "static", random_prompts(64, 20)) for p in paths)
    assert torch.equal(rows_of(actual), rows_of(expected))
    assert caplog.text.count("MiB more") == 1


@pytest.mark.parametrize(
    "kinds", ["IQ4_XS Q2_K F16 Q3_K IQ2_XS MXFP4 IQ4_NL", "IQ1_M IQ3_S TQ1_0 IQ3_XXS NVFP4"]
)
def test_rarer_types_stay_small_and_exact(tmp_path, caplog, kinds):
    stored, dense = save_with_its_values(tmp_path, kinds)
    actual, expected = (weight_scores(path, options=EXACT) for path in (stored, dense))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert "became table_iq" in caplog.text
    assert "q8_0" not in caplog.text
    assert "dequantised" not in caplog.text


def test_nvfp4_has_a_factor_for_each_matrix_and_expert(tmp_path):
    metadata, dense = converted(save_tiny(tmp_path / "model", "mixtral"))
    stored, random = dict(dense), np.random.default_rng(0)
    for seed, name in enumerate(x for x in dense if "blk" in x and dense[x].ndim > 1):
        (*experts, _, width), module = dense[name].shape, name.removesuffix(".weight")
        data = random_blocks(Type.NVFP4, dense[name].size // width, width, seed)
        data = data.reshape(*dense[name].shape[:-1], -1)
        factors = random.uniform(0.5, 2, experts or 1).astype(np.float32)
        stored |= {name: (data, Type.NVFP4), f"{module}.scale": factors}
        stored[f"{module}.input_scale"] = 3 * factors
        dense[name] = gguf.dequantize(data, Type.NVFP4) * factors.reshape(*experts, 1, 1)
    paths = (write(tmp_path / f"{i}.gguf", metadata, x) for i, x in enumerate((stored, dense)))
    torch.testing.assert_close(*(values_of(loaded(x)) for x in paths), rtol=1e-6, atol=0)

    stored["blk.0.attn_q.weight"] = dense["blk.0.attn_q.weight"]
    with pytest.raises(ValueError, match=r"no use for tensor 'blk\.0\.attn_q\.scale'"):
        loaded(write(tmp_path / "a.gguf", metadata, stored))


def test_experts_whose_gates_and_ups_are_fused(tmp_path):
    metadata, plain = converted(save_tiny(tmp_path / "model", "qwen3_moe", mlp_only_layers=[]))
    joined = dict(plain)
    for name in (name for name in plain if "gate_exps" in name):
        parts = joined.pop(name), joined.pop(name.replace("gate", "up"))
        joined[name.replace("gate", "gate_up")] = np.concatenate(parts, 1)
    paths = (write(tmp_path / f"{i}.gguf", metadata, x) for i, x in enumerate((joined, plain)))
    assert torch.equal(*(values_of(loaded(path)) for path in paths))


def test_types_with_a_free_minimum_take_8_bits(tmp_path, caplog):
    stored, dense = (values_of(loaded(x)) for x in save_with_its_values(tmp_path, "Q4_1 Q5_1"))
    assert (stored - dense).norm() < 0.005 * dense.norm()
    assert "q4_1 became q8_0, q5_1 became q8_0" in caplog.text


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0], ids=lambda kind: kind.name)
def test_quantising_at_load_equals_a_file_quantised_by_gguf(tmp_path, kind):
    folder = save_tiny(tmp_path / "model", "llama")
    metadata, tensors = converted(folder)
    vocabulary = {name: tensors[name] for name in ("token_embd.weight", "output.weight")}
    stored = stored_as(tensors, kind) | stored_as(vocabulary, Type.Q8_0)
    path = write(tmp_path / "a.gguf", metadata, stored)

    def scores(model, **options):
        llm = LLM(model, skip_tokenizer_init=True, **SMALL, **options)
        params = SamplingParams(temperature=0, logprobs=0, detokenize=False)
        (output,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, params, use_tqdm=False)
        return output.outputs[0].cumulative_logprob

    assert scores(folder, quantization=kind.name.lower()) == scores(path) != scores(folder)


@pytest.fixture
def path(tmp_path):
    metadata, tensors = tiny_llama()
    return write(tmp_path / "a.gguf", metadata | tiny_vocabulary(), stored_as(tensors, Type.Q8_0))


def test_a_chat_ends_at_a_stop_token_that_only_the_vocabulary_names(path):
    llm = LLM(path, load_format="gguf", quantization="gguf", **SMALL)
    im_end = llm.get_tokenizer().convert_tokens_to_ids("<|im_end|>")
    params = SamplingParams(logit_bias={im_end: 100})
    (output,) = llm.chat([{"role": "user", "content": "ab"}], params, use_tqdm=False)
    assert llm.get_tokenizer().decode(output.prompt_token_ids) == "<s>ab"
    completion = output.outputs[0]
    assert (completion.text, [*completion.token_ids]) == ("", [im_end])
    assert completion.finish_reason == "stop"


def test_another_tokenizer_spares_reading_the_files_own(tmp_path):
    metadata, tensors = tiny_llama()
    path = write(tmp_path / "a.gguf", metadata | {"tokenizer.ggml.model": "rwkv"}, tensors)
    llm = LLM(path, tokenizer=model_folder(SMOL), **SMALL)
    assert llm.generate("!", use_tqdm=False)[0].prompt_token_ids == [17]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blk.0.ffn_up.weight": None}, r"no tensor for model\.layers\.0\.mlp\.up_proj\.weight"),
        ({"blk.0.attn_k.weight": np.ones((16, 32), "f")}, r"k_proj.* \[16, 32\], not \[32, 32\]"),
        ({"output.bias": np.ones(64, "f")}, r"no use for 1 tensors \(lm_head\.bias\)"),
        ({"output_norm.weight": np.ones(32, np.int32)}, "type I32, which .* cannot dequantise"),
    ],
    ids=["missing", "misshapen", "unused", "integers"],
)
def test_a_tensor_that_does_not_fit(tmp_path, changes, message):
    metadata, tensors = tiny_llama()
    tensors = {name: each for name, each in (tensors | changes).items() if each is not None}
    with pytest.raises(ValueError, match=message):
        LLM(write(tmp_path / "a.gguf", metadata, tensors), skip_tokenizer_init=True, **SMALL)


def test_a_plan_gets_formats_and_no_data(path):
    checkpoint = open_checkpoint(ModelSource(str(path)), "auto", torch.device("meta"))
    weight = checkpoint.take_matrix("model.layers.0.self_attn.q_proj.weight", 32, 32)
    assert (weight.format, weight.data.shape, weight.data.is_meta) == ("q8_0", (32, 34), True)


def test_an_override_gives_a_window(path):
    overrides = {"model_type": "mistral", "sliding_window": 16}
    family = find_family(ModelConfig.load(ModelSource(str(path)), overrides))
    assert family.outline.attention[0].spec.cache.window == 16


def test_a_load_format_that_is_not_the_models(path):
    with pytest.raises(ValueError, match=r"'safetensors' is not the format of .*leave load_f"):
        open_checkpoint(ModelSource(str(path)), "safetensors", torch.device("cpu"))
    with pytest.raises(ValueError, match=r"'gguf' is not the format of .*pass a \.gguf file"):
        open_checkpoint(ModelSource(str(path.parent)), "gguf", torch.device("cpu"))


def test_transformers_code_is_refused_for_the_format(path):
    with pytest.raises(ValueError, match="it is in GGUF; leave model_impl out"):
        small_worker(path, "cpu", model_impl="transformers")
