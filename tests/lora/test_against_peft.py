"""Logprobs with an adapter are PEFT's."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule import SamplingParams
from ferrule.backend.formats import fp8
from tests.gguf import files
from tests.lora.adapters import (
    ATTENTION,
    assert_match_peft,
    changed,
    error_from_peft,
    generate,
    peft_rows,
    rows_of,
    save_adapter,
    small_llm,
)
from tests.support.tiny_models import TINY_MODELS, save_tiny
from tests.vision import reference
from tests.vision.tiny import picture, save_idefics3, save_phi3v
from tests.weights.test_fp8 import Portable, scheme

pytestmark = pytest.mark.xdist_group("lora")

EXACT = {"backend_options": {"quantize_activations": False}}
OPTIONS = {
    "rslora": {"r": 16, "lora_alpha": 4, "use_rslora": True},
    "patterns": {
        "rank_pattern": {"v_proj": 3, r"layers\.1\.mlp\..*": 16},
        "alpha_pattern": {"model.layers.0.self_attn.q_proj": 30, "down_proj": 2.5},
    },
    "some modules": {"target_modules": ["k_proj", "up_proj"]},
    "some layers": {"target_modules": ["o_proj", "gate_proj"], "layers_to_transform": [1]},
}


class Adapting(Portable):
    features = frozenset({"lora"})


@pytest.mark.parametrize("name", TINY_MODELS)
def test_every_family(tmp_path, name):
    model = save_tiny(tmp_path / "model", name)
    targets = {
        **dict.fromkeys(["mixtral", "phimoe", "qwen3_moe", "glm4_moe"], ATTENTION),
        "gpt_oss": ATTENTION,
        **dict.fromkeys(
            ["deepseek_v3", "glm4_moe_lite"], r".*\.(q_._proj|kv_a_proj_with_mqa|o_proj)"
        ),
        "gemma4_moe": r".*\.(self_attn|mlp)\.\w+_proj",
        "llama4": [*ATTENTION, "gate_proj", "up_proj", "down_proj"],
        "opt-350m": ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"],
    }
    adapter = save_adapter(tmp_path / "a", model, target_modules=targets.get(name, "all-linear"))
    with small_llm(model) as llm:
        assert_match_peft(model, generate(llm, [None, adapter], prompt_logprobs=-1))


@pytest.mark.devices("cpu", "static")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": ["embed_tokens", "q_proj", "lm_head"]}),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gemma2", {"target_modules": ["embed_tokens", "lm_head"]}),  # tied, scaled and capped
        ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt_neox", {"target_modules": ["embed_in", "embed_out", "lm_head"]}),
        ("opt-350m", {"target_modules": ["embed_tokens", "lm_head"]}),
    ],
    ids=str,
)
def test_the_embedding_and_the_head(tmp_path, device, name, options):
    model = save_tiny(tmp_path / "model", name)
    adapter = save_adapter(tmp_path / "a", model, **options)
    with small_llm(model, device=device) as llm:
        assert_match_peft(model, generate(llm, [None, adapter], prompt_logprobs=-1))


@pytest.mark.devices("cpu", "static")
def test_peft_options_in_one_batch_with_too_few_slots(tmp_path, llama, device):
    made = [
        save_adapter(tmp_path / name, llama, seed, **options)
        for seed, (name, options) in enumerate(OPTIONS.items(), 1)
    ]
    with small_llm(llama, device=device) as llm:
        outputs = generate(llm, [None, *made])
        metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert [output.lora_request for output in outputs] == [None, *made]
    assert_match_peft(llama, outputs)
    assert metrics["ferrule:late_compilations"].value == 0


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, "pickle"], ids=str)
def test_other_ways_to_store_an_adapter(tmp_path, llama, adapters, stored):
    dtype = torch.float32 if stored == "pickle" else stored
    adapter = changed(tmp_path, adapters[1], lambda all: {k: v.to(dtype) for k, v in all.items()})
    if stored == "pickle":
        path = tmp_path / "adapter_model.safetensors"
        torch.save(load_file(path), tmp_path / "adapter_model.bin")
        path.unlink()
    with small_llm(llama) as llm:
        assert_match_peft(llama, generate(llm, [None, adapter]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_dtypes_err_no_more_with_an_adapter(llama, adapters, dtype):
    with small_llm(llama, dtype=dtype) as llm:
        outputs = generate(llm, [None, *adapters], prompt_logprobs=-1)
    base, *others = (error_from_peft(llama, output) for output in outputs)
    assert max(others) < 3 * base


def test_the_text_model_behind_an_image_tower(tmp_path):
    """A plain `q_proj` names the tower's modules too."""
    save_idefics3(model := tmp_path / "model")
    text = save_adapter(tmp_path / "a", model, target_modules=r".*text_model.*_proj")
    with small_llm(model) as llm:
        assert_match_peft(model, generate(llm, [None, text]))
        with pytest.raises(ValueError, match="the image encoder"):
            generate(llm, [save_adapter(tmp_path / "b", model, target_modules=["q_proj"])])


def test_phi3_vision_with_an_image(tmp_path):
    """The published model is Phi-3 with a tower inside it, so an adapter has Phi-3's names."""
    from peft import PeftModel

    model, text, image = save_phi3v(tmp_path / "model"), "<|image_1|>What?", picture(56, 56)
    expected = reference.Phi3V(model)
    expected.parts.decoder.save_pretrained(tmp_path / "text")
    adapter = save_adapter(tmp_path / "a", tmp_path / "text")
    prompt = {"prompt": text, "multi_modal_data": {"image": image}}
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=5, ignore_eos=True)
    with small_llm(model, skip_tokenizer_init=False, max_model_len=96) as llm:
        base, adapted = llm.generate([prompt] * 2, params, lora_request=[None, adapter])
    reference.assert_matches(base, expected, text, [image])
    expected.parts.decoder = PeftModel.from_pretrained(expected.parts.decoder, adapter.path)
    reference.assert_matches(adapted, expected, text, [image])
    assert abs(adapted.outputs[0].cumulative_logprob - base.outputs[0].cumulative_logprob) > 0.02


def test_gemma3_saved_with_its_tower(tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = save_tiny(tmp_path / "text", "gemma3")
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 32}
    config = Gemma3Config(
        text_config=json.loads((text / "config.json").read_text()),
        vision_config=tower | {"num_hidden_layers": 1},
    )
    whole, weights = Gemma3ForConditionalGeneration(config), load_file(text / "model.safetensors")
    whole.model.language_model.load_state_dict(
        {name.removeprefix("model."): tensor for name, tensor in weights.items()}
    )
    whole.save_pretrained(model := tmp_path / "model")
    adapter = save_adapter(tmp_path / "a", model, target_modules=r".*language_model.*_proj")
    with small_llm(model, language_model_only=True) as llm:
        assert_match_peft(model, generate(llm, [None, adapter]))


def test_a_checkpoint_whose_names_lack_the_models_prefix(tmp_path):
    """As the published GPT-2 does."""
    model = save_tiny(tmp_path / "model", "gpt2")
    adapter, path = save_adapter(tmp_path / "a", model), model / "model.safetensors"
    bare = {name.removeprefix("transformer."): t.clone() for name, t in load_file(path).items()}
    save_file(bare, path, metadata={"format": "pt"})
    with small_llm(model) as llm:
        assert_match_peft(model, generate(llm, [None, adapter]))


@pytest.mark.parametrize("kind", ["file", "at load"])
def test_quantised_base_models(tmp_path, llama, adapters, kind):
    """PEFT gets the weights that the blocks stand for. A GGUF Llama has q and k permuted."""
    blocks, rounded = files.Type.Q8_0, save_tiny(tmp_path / "rounded", "llama")
    tensors = {name: t.numpy() for name, t in load_file(llama / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            tensors[name] = gguf.dequantize(gguf.quantize(tensor, blocks), blocks)
    tensors = {name: torch.from_numpy(tensor) for name, tensor in tensors.items()}
    save_file(tensors, rounded / "model.safetensors", metadata={"format": "pt"})

    metadata, stored = files.converted(llama)
    file = files.write(tmp_path / "llama.gguf", metadata, files.stored_as(stored, blocks))
    model, options = (file, {}) if kind == "file" else (llama, {"quantization": "q8_0"})
    with small_llm(model, **options, **EXACT) as llm:
        assert_match_peft(rounded, generate(llm, [None, *adapters[:2]]))


@pytest.mark.parametrize("kind", ["checkpoint", "at load"])
def test_fp8_base_models(tmp_path, llama, adapters, kind, monkeypatch):
    """PEFT gets the weights that FP8 stands for. It rounds no input, so at last neither do we."""
    stored, rounded = (shutil.copytree(llama, tmp_path / name) for name in ("stored", "rounded"))
    tensors, meant = (load_file(llama / "model.safetensors") for _ in range(2))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        values, scales = fp8.quantize_rows(tensors[name])
        tensors |= {name: values, f"{name}_scale": scales[:, None]}
        meant[name] = values.float() * scales[:, None]
    save_file(tensors, stored / "model.safetensors")
    save_file(meant, rounded / "model.safetensors", metadata={"format": "pt"})
    model, options = (stored, {"hf_overrides": {"quantization_config": scheme()}})
    if kind == "at load":
        model, options = llama, {"quantization": "fp8"}

    monkeypatch.setattr("ferrule.worker.worker.create_backend", lambda n, o: (n, Adapting(o)))
    with small_llm(model, enable_prefix_caching=False, **options) as llm:
        base, *others = (error_from_peft(rounded, o) for o in generate(llm, [None, *adapters]))
        assert 2e-3 < max(others) < 3 * base
        monkeypatch.setattr(fp8, "quantize_rows", lambda x: (x, x.new_ones(len(x))))
        assert_match_peft(rounded, generate(llm, [None, *adapters]))


def test_random_base_weights_take_a_real_adapter(llama, adapters):
    with small_llm(llama, load_format="dummy") as llm:
        base, adapted = map(rows_of, generate(llm, [None, adapters[0]]))
    assert np.abs(base[0] - adapted[0]).max() > 0.02


@pytest.mark.parametrize(
    "sizes",
    [
        {"tensor_parallel_size": 3},
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param(
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=pytest.mark.slow
        ),
        pytest.param({"data_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_several_processes(llama, adapters, sizes):
    with small_llm(llama, **sizes) as llm:
        assert_match_peft(llama, generate(llm, [None, *adapters, adapters[0]]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_neox", "gpt2", "phi3"])
def test_fused_matrices_on_uneven_ranks(tmp_path, name):
    model = save_tiny(tmp_path / "model", name)
    with small_llm(model, tensor_parallel_size=3) as llm:
        assert_match_peft(model, generate(llm, [None, save_adapter(tmp_path / "a", model)]))


@pytest.mark.slow
def test_ranks_whose_shares_straddle_quantised_blocks(tmp_path):
    model = save_tiny(tmp_path / "model", "llama", hidden_size=64, intermediate_size=64)
    adapter, rows = save_adapter(tmp_path / "a", model), []
    for size in (1, 3):
        with small_llm(model, quantization="q8_0", tensor_parallel_size=size, **EXACT) as llm:
            rows.append(rows_of(generate(llm, [adapter])[0]))
    assert np.abs(rows[0] - rows[1]).max() < 2e-4
    assert np.abs(rows[0][0] - peft_rows(model, None, list(range(3, 23)))[-1]).max() > 0.2
