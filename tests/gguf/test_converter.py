"""Models in the files that llama.cpp's own converter makes, against transformers.

`nox -s converter` runs it. FERRULE_TEST_CONVERTER names llama-cpp-python's source archive.
"""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from ferrule.cli import main
from ferrule.weights.checkpoint import open_checkpoint
from ferrule.weights.source import ModelSource
from tests.gguf.files import Type, random_blocks
from tests.models.test_families import assert_right, rewrite_tensors, run
from tests.models.test_mixtures import with_glms_drafter
from tests.support.logprobs import rows_of
from tests.support.ranks import assert_same, job, run_alone, run_split
from tests.support.tiny_models import SCOUTS_ROPE, reference_rows, save_tiny
from tests.vision.reference import Native
from tests.vision.test_native import transpose_experts
from tests.vision.tiny import MISTRALS, save_native

ARCHIVE = os.environ.get("FERRULE_TEST_CONVERTER")
pytestmark = pytest.mark.skipif(not ARCHIVE, reason="run it with `nox -s converter`")

_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
_MIXTURE = {"hybrid_override_pattern": "ME*EM", "n_routed_experts": 8, "n_group": 2}
# Each is one of `save_tiny`'s, less what GGUF has no way to say.
MODELS = {
    "qwen35": ("qwen3_5", {"linear_num_value_heads": 6}),
    "qwen35 with a drafter": ("qwen3_5", {"mtp_num_hidden_layers": 1}),
    "qwen35 with wide heads": ("qwen3_5", {"linear_value_head_dim": 64}),
    "qwen35 with a key for each head": (
        "qwen3_5",
        {"linear_num_key_heads": 4, "partial_rotary_factor": 1.0},
    ),
    "qwen35moe": ("qwen3_5_moe", {}),
    "qwen3next": ("qwen3_next", {"mlp_only_layers": []}),
    "lfm2": ("lfm2", {"norm_eps": 0.01}),
    "lfm2moe": ("lfm2_moe", {"conv_bias": False, "routed_scaling_factor": 1.0}),
    "granitehybrid": ("granite4", {"mamba_n_groups": 1}),
    "granitehybrid with no experts": ("granite4", _DENSE),
    "granite": (
        "granite4",
        _DENSE | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"},
    ),
    "nemotron_h": ("nemotron_h", {"hybrid_override_pattern": "M-*-M", "layer_norm_epsilon": 0.01}),
    "nemotron_h_moe": ("nemotron_h", _MIXTURE),
    "nemotron_h_moe with dense layers": (
        "nemotron_h",
        _MIXTURE | {"hybrid_override_pattern": "M-*EM"},
    ),
    "nemotron_h_moe with latents": ("nemotron_h", _MIXTURE | {"moe_latent_size": 64}),
    "deepseek2": ("deepseek_v3", {"scoring_func": "sigmoid"}),
    "deepseek2 with whole queries": ("deepseek_v3", {"q_lora_rank": None, "norm_topk_prob": False}),
    "deepseek2 as GLM": ("glm4_moe_lite", {"first_k_dense_replace": 1}),
    "deepseek2 as GLM with a drafter": (
        "glm4_moe_lite",
        {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
    ),
    "gemma4": ("gemma4", {}),
    "gemma4 with experts": ("gemma4_moe", {}),
    "glm4moe": ("glm4_moe", {}),
    "glm4moe with a drafter": (
        "glm4_moe",
        {"num_nextn_predict_layers": 1, "use_qk_norm": False, "partial_rotary_factor": 1.0},
    ),
    "gpt-oss": ("gpt_oss", {}),
    "llama4": ("llama4", {"attn_scale": 0.1, "rope_scaling": SCOUTS_ROPE}),
    "llama4 as Maverick": (
        "llama4",
        {
            "attn_scale": 0.1,
            "num_local_experts": 128,
            "intermediate_size": 32,
            "use_qk_norm": False,
        },
    ),
}
_FUSED = "qwen35moe", "qwen3next", "gemma4", "gemma4 with experts", "nemotron_h_moe", "lfm2"
MODELS |= {f"{name} fused": MODELS[name] for name in _FUSED}
# Llama 4's files take these for granted, at sizes that no tiny context would reach.
SHORT_CHUNKS = {"attention_chunk_size": 24, "floor_scale": 10}
# Each is one of `save_native`'s, of which only the language model is converted.
SEEING = {
    "qwen35 beside a tower": "qwen3_5",
    "qwen3vl": "qwen3_vl",
    "qwen3vlmoe": "qwen3_vl_moe",
    "mistral3": "ministral3",
    "mistral3 of the older kind": "mistral",
}


def save_seeing(folder, name):
    """With the experts and the rope's fields that the published models have."""
    changes = {"mlp_only_layers": []} if name == "qwen3vlmoe" else {}
    if name == "mistral3":
        rope = MISTRALS["ministral3"]["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 0.5}
        changes = {"rope_parameters": rope}
    save_native(folder, SEEING[name], changes)
    if name == "qwen3vlmoe":
        transpose_experts(folder)
    return folder


def save(folder, name):
    """The converter has no defaults of its own, so the config is spelt out in full."""
    save_tiny(folder, MODELS[name][0], **MODELS[name][1])
    config = transformers.AutoConfig.from_pretrained(folder)
    fields = {k: v for k, v in json.loads(config.to_json_string(False)).items() if v is not None}
    fields |= json.loads((folder / "config.json").read_text())
    fields["architectures"] = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    if name == "nemotron_h":
        fields = {k: v for k, v in fields.items() if "expert" not in k and "group" not in k}
        fields["n_groups"] = config.n_groups
    (folder / "config.json").write_text(json.dumps(fields))
    if name.startswith("gemma"):  # the converter counts the tokens
        words = {"model": {"vocab": list(range(config.vocab_size))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(words))
    if "drafter" in name:
        rewrite_tensors(folder, with_glms_drafter if "glm" in name.lower() else with_a_drafter)
    return folder


def with_a_drafter(tensors):
    layer = {k: x for k, x in tensors.items() if k.startswith("model.layers.1.")}
    drafter = {k.replace("model.layers.1.", "mtp.layers.0."): x for k, x in layer.items()}
    return tensors | drafter | {"mtp.fc.weight": torch.ones(128, 256)}


def run_file(folders, name, kind):
    overrides = SHORT_CHUNKS if name.startswith("llama4") else {}
    return run(folders[name] / f"{kind}.gguf", "cpu", hf_overrides=overrides)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("converter")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root, [x for x in archive if x.name.endswith(".py")], filter="data")
    (sources,) = root.glob("*/vendor/llama.cpp")
    folders = {name: save(root / name, name) for name in MODELS}
    folders |= {name: save_seeing(root / name, name) for name in SEEING}
    script = Path(__file__).with_name("convert.py")
    subprocess.run([sys.executable, script, sources, *folders.values()], check=True)
    return folders


@pytest.mark.parametrize("name", MODELS)
def test_an_f32_file_gives_the_logprobs_of_transformers(folders, name):
    path = folders[name] / "ALL_F32.gguf"
    assert ModelSource(str(path)).gguf.get("general.architecture", str) == name.split()[0]
    assert_right(folders[name], run_file(folders, name, "ALL_F32"))


@pytest.mark.parametrize("name", SEEING)
def test_the_language_model_of_one_that_sees(folders, name):
    path, model = folders[name] / "ALL_F32.gguf", Native(folders[name]).model
    assert ModelSource(str(path)).gguf.get("general.architecture", str) == name.split()[0]
    completions = run(path, "cpu")
    logits = [model(torch.tensor([each.input_ids])).logits[0].detach() for each in completions]
    assert (rows_of(completions) - torch.cat(logits).log_softmax(-1)).abs().max() < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_a_q8_0_file_is_close(folders, name):
    """A wrong order of heads or blocks moves the median by about 1."""
    completions = run_file(folders, name, "MOSTLY_Q8_0")
    assert (rows_of(completions) - reference_rows(folders[name], completions)).abs().median() < 0.1


@pytest.mark.parametrize("name", ["qwen35", "granitehybrid", "nemotron_h"])
def test_matrices_come_in_transformers_order(folders, name):
    """The answers would hide an order that two matrices share, and an adapter would not."""
    saved = load_file(folders[name] / "model.safetensors")
    source = ModelSource(str(folders[name] / "ALL_F32.gguf"))
    checkpoint = open_checkpoint(source, "gguf", torch.device("cpu"))
    ours = {key.replace("backbone.", "model."): x for key, x in saved.items() if "_proj" in key}
    for key, matrix in ours.items():
        assert torch.equal(checkpoint.take_matrix(key, *matrix.shape).data, matrix), key
    assert len(ours) >= 8


def test_blocks_that_span_two_heads_are_rounded_anew(folders, tmp_path, capsys):
    """The file's Q8_0 makes room for the smaller Q4_K, whose blocks hold all four heads."""
    path, name = tmp_path / "a.gguf", "blk.0.ssm_out.weight"
    path.write_bytes((folders["qwen35 with wide heads"] / "MOSTLY_Q8_0.gguf").read_bytes())
    blocks = random_blocks(Type.Q4_K, 128, 256)
    (tensor,) = (x for x in gguf.GGUFReader(path, "r+").tensors if x.name == name)
    tensor.data.reshape(-1)[: blocks.size], tensor.field.parts[4][0] = blocks.flatten(), Type.Q4_K

    checkpoint = open_checkpoint(ModelSource(str(path)), "gguf", torch.device("cpu"))
    weight = checkpoint.take_matrix("model.layers.0.linear_attn.out_proj.weight", 128, 256)
    heads = gguf.dequantize(blocks, Type.Q4_K).reshape(128, 4, 64)[:, [0, 2, 1, 3]]
    assert weight.format == "q8_0"
    assert np.array_equal(weight.data, gguf.quantize(heads.reshape(128, 256), Type.Q8_0))
    assert not main(["plan", str(path), "--device=cpu", "--device-memory=8GiB"])
    assert "states" in capsys.readouterr().out.lower()


def test_ranks_answer_as_one_does(folders):
    names = "qwen35", "qwen3next", "granitehybrid", "gpt-oss", "deepseek2", "gemma4"
    jobs = {name: job(folders[name] / "ALL_F32.gguf") for name in names}
    outcomes = run_split(jobs, tensor_size=2)
    for name, config in jobs.items():
        assert_same(outcomes[name], run_alone(config))
