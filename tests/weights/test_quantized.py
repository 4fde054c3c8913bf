"""Quantised safetensors checkpoints, against the dense ones that they stand for."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule.backend import BLOCK_FORMATS, WEIGHT_FORMATS, Backend, Memory
from ferrule.conformance.seeded_checkpoint import random_blocks
from ferrule.conformance.tiny_models import GPT_NEOX, QWEN2
from ferrule.models.config import ModelConfig
from ferrule.models.zoo import find_family
from ferrule.weights.quantized.methods import find_scheme
from ferrule.worker.planning import Planner
from tests.support.ranks import assert_same, job, run_alone, run_split
from tests.support.tiny_models import save_random_model, save_tiny
from tests.weights.loading import EXACT, WeightOnly, formats_of, loaded, scores, values_of
from tests.weights.writers import FORMATS, compressed, nvfp4, save_quantized

DENSE = replace(QWEN2, hidden_size=128, mlp_size=384, num_heads=4, num_kv_heads=2)
UP = "model.layers.0.mlp.up_proj"


class Plain(WeightOnly):
    weight_formats = Backend.weight_formats


class OnlyGGUF(WeightOnly):
    weight_formats = frozenset({"dense", *BLOCK_FORMATS})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def dense(model):
        folder = tmp_path_factory.mktemp("dense")
        if model == "experts":
            sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "head_dim": 32}
            return save_tiny(folder, "qwen3_moe", **sizes, intermediate_size=128)
        model.save(folder)
        return folder

    @cache
    def saved(name, model=DENSE):
        return save_quantized(dense(model), tmp_path_factory.mktemp(name), FORMATS[name])

    return saved


@pytest.fixture
def edited(saved, tmp_path):
    def edited(name, changes=None, **fields):
        """None removes a tensor, and a function changes it."""
        stored, _ = saved(name)
        tensors = load_file(stored / "model.safetensors")
        for key, change in (changes or {}).items():
            old = tensors.pop(key, None)
            tensors |= {} if change is None else {key: change(old).contiguous()}
        save_file(tensors, tmp_path / "model.safetensors")
        config = json.loads((stored / "config.json").read_text())
        config["quantization_config"] |= fields
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return edited


@pytest.mark.parametrize("name", FORMATS)
def test_weights_stay_packed_and_exact(saved, name):
    stored, meant = saved(name)
    graph, expected = loaded(stored), values_of(loaded(meant))
    assert formats_of(graph) == set(FORMATS[name].loads_as.split())
    assert torch.equal(values_of(graph), expected)
    assert torch.equal(values_of(loaded(stored, Plain)), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_random_weights_take_the_checkpoints_formats(saved, name):
    stored, _ = saved(name)
    graph = loaded(stored, load_format="dummy")
    assert formats_of(graph) == set(FORMATS[name].loads_as.split())
    assert graph.nodes[-1].op.weight.format == "dense"


@pytest.mark.parametrize(
    ("name", "fields", "format"),
    [
        ("gptq", {"lm_head": True}, "int4_g128"),
        ("gptq", {"lm_head": True, "dynamic": {"+:lm_head": {"bits": 8}}}, "int8_g128"),
        ("gptq", {"lm_head": True, "dynamic": {"-:lm_head": {}}}, "dense"),
        ("awq", {"lm_head": True}, "int4_g128"),
        ("w4a16", {"ignore": []}, "int4_g128"),
        ("compressed-fp8-by-row", {"ignore": []}, "fp8_g128"),
        ("modelopt-nvfp4", {"exclude_modules": []}, "fp4_g16"),
        ("modelopt-nvfp4", {"exclude_modules": ["lm_head"]}, "dense"),
    ],
    ids=str,
)
def test_a_plan_counts_the_head_as_it_loads(tmp_path, name, fields, format):
    dense = save_random_model(tmp_path / "dense", "llama", intermediate_size=128, vocab_size=256)
    written = FORMATS[name]._replace(config=FORMATS[name].config | fields)
    stored, _ = save_quantized(dense, tmp_path, written, head=format != "dense")
    config = job(stored)
    model = ModelConfig.load(config.source, {})
    with closing(Planner(config, find_family(model), 2**30)) as planner:
        planned = planner.load().graph
    real = loaded(stored)
    assert real.nodes[-1].op.weight.format == format
    for end in (0, -1):  # the embedding and the head
        assert planned.nodes[end].work == real.nodes[end].work


def test_a_tied_head_is_planned_with_its_dense_embedding(tmp_path):
    dense = save_random_model(tmp_path / "dense", "llama", tie_word_embeddings=True)
    fields = {"quantization_config": FORMATS["w4a16"].config | {"ignore": []}}
    table, *_, head = loaded(dense, load_format="dummy", hf_overrides=fields).nodes
    assert head.op.weight is table.op.weight
    assert head.op.weight.format == "dense"


@pytest.mark.parametrize(
    ("name", "model"),
    [
        *((name, DENSE) for name in ("gptq-desc-act", "gptq-dynamic", "fp8-by-block")),
        *((name, "experts") for name in ("awq", "fp8-by-block", "modelopt-nvfp4", "mxfp4")),
        ("awq", replace(GPT_NEOX, hidden_size=128, head_dim=64, rotary_dim=16, mlp_size=256)),
    ],
    ids=lambda each: getattr(each, "model_type", each),
)
@pytest.mark.devices("cpu")
def test_scores_are_the_dense_models(saved, device, name, model):
    stored, meant = saved(name, model)
    fields = {
        "device": device,
        "options": EXACT if device == "cpu" else {"memory_utilization": 0.1},
    }
    np.testing.assert_allclose(scores(stored, **fields), scores(meant, **fields), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "formats"),
    [("gptq", {"int4_g32", "dense"}), ("fp8-by-block", {"fp8_g32", "dense"})],
)
def test_a_last_group_may_be_short(saved, name, formats):
    """The widths are 160, and 336, which is no multiple of any block."""
    stored, meant = saved(name, GPT_NEOX)
    assert formats_of(graph := loaded(stored)) == formats
    assert torch.equal(values_of(graph), values_of(loaded(meant)))


@pytest.mark.parametrize(
    ("name", "model", "kind"), [("gptq-desc-act", "experts", WeightOnly), ("awq", DENSE, OnlyGGUF)]
)
def test_what_no_kernel_holds_takes_8_bits_and_says_so(saved, caplog, name, model, kind):
    stored, meant = saved(name, model)
    graph, expected = loaded(stored, kind), values_of(loaded(meant))
    assert "q8_0" in formats_of(graph)
    assert "dense" not in formats_of(graph)
    assert (values_of(graph) - expected).norm() < 0.006 * expected.norm()
    assert f"{FORMATS[name].loads_as} became q8_0, which takes" in caplog.text


def test_weights_that_would_outgrow_the_device_are_refused_unread(saved, monkeypatch):
    stored, _ = saved("awq")
    monkeypatch.setattr(Memory, "free_bytes", lambda self: 2**20)
    monkeypatch.setattr("ferrule.weights.convert.Converter.stack", None)
    with pytest.raises(ValueError, match=r"take 2\.1 MiB, and 1\.0 MiB are free.*grow by 1\.6 MiB"):
        scores(stored, device="static")


def test_stacked_experts(saved, tmp_path):
    """As Qwen3-VL's are: transposed, with their scales."""
    stored, meant = saved("fp8-by-block", "experts")
    tensors = load_file(stored / "model.safetensors")
    config = json.loads((stored / "config.json").read_text())
    count = config.get("num_local_experts") or config["num_experts"]
    for module in {key.partition(".0.down")[0] for key in tensors if "experts.0.down" in key}:
        for part in ("weight", "weight_scale_inv"):
            gate, up, down = (
                torch.stack([tensors.pop(f"{module}.{i}.{x}_proj.{part}").T for i in range(count)])
                for x in ("gate", "up", "down")
            )
            ending = part.removeprefix("weight")
            tensors[f"{module}.gate_up_proj{ending}"] = torch.cat((gate, up), 2).contiguous()
            tensors[f"{module}.down_proj{ending}"] = down.contiguous()
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert formats_of(graph := loaded(tmp_path)) == {"fp8_g128"}
    assert torch.equal(values_of(graph), values_of(loaded(meant)))


def test_modelopts_own_file_stands_for_a_quantization_config(edited, saved):
    folder, (_, meant) = edited("modelopt-nvfp4"), saved("modelopt-nvfp4")
    (folder / "config.json").write_text((meant / "config.json").read_text())
    with pytest.raises(ValueError, match=r"q_proj\.weight has type torch\.uint8"):
        loaded(folder)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert torch.equal(values_of(loaded(folder)), values_of(loaded(meant)))


@pytest.mark.parametrize("name", ["llama4", "gpt_oss"])
def test_modelopts_stacked_experts(tmp_path, name):
    """They are transposed, with their columns still packed, and all have one factor."""
    meant = save_tiny(tmp_path / "meant", name, intermediate_size=64)
    dense, config = load_file(meant / "model.safetensors"), FORMATS["modelopt-nvfp4"].config
    tensors = dict(dense)
    for key in [key for key, x in dense.items() if x.ndim == 3]:
        parts, values = nvfp4(config, key, dense[key].mT.flatten(0, 1))
        tensors[key], tensors[f"{key}_weight_scale"], dense[key] = (
            x.unflatten(0, (len(dense[key]), -1)).mT.contiguous()
            for x in (parts["weight"], parts["weight_scale"], values)
        )
        tensors[f"{key}_weight_scale_2"] = parts["weight_scale_2"]
        tensors[f"{key}_input_scale"] = torch.tensor(3.0)
    stored = shutil.copytree(meant, tmp_path / "stored")
    save_file(dense, meant / "model.safetensors")
    save_file(tensors, stored / "model.safetensors")
    (stored / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    np.testing.assert_allclose(*(scores(x, options=EXACT) for x in (stored, meant)), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "added", "fields"),
    [
        ("fp8-by-tensor", f"{UP}.activation_scale", {"activation_scheme": "static"}),  # Mistral's
        ("modelopt-fp8", "model.layers.0.self_attn.k_proj.k_bias", {}),
        ("awq", None, {"zero_point": False}),
        ("gptq", None, {"checkpoint_format": "gptq_v2"}),
        ("gptq-v2-symmetric", None, {"checkpoint_format": "gptq"}),
        ("w8a16", None, compressed("int", 8, "channel", symmetric=True)),
    ],
)
def test_what_writers_add_or_misstate_changes_no_weight(edited, saved, name, added, fields):
    folder = edited(name, {added: lambda _: torch.tensor(3.0)} if added else {}, **fields)
    assert torch.equal(values_of(loaded(folder)), values_of(loaded(saved(name)[1])))


@pytest.mark.parametrize("name", ["gptq-asymmetric", "awq", "w8a8"])
def test_settings_where_older_writers_kept_them(edited, saved, name):
    folder = edited(name)
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config")
    if name == "w8a8":
        config["compression_config"] = settings
    elif name == "awq":
        old = {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}
        (folder / "quant_config.json").write_text(json.dumps(old))
    else:
        del settings["quant_method"]
        (folder / "quantize_config.json").write_text(json.dumps(settings))
        (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(values_of(loaded(folder)), values_of(loaded(saved(name)[1])))


@pytest.mark.parametrize("ours", ["model.", "model.language_model.", "language_model.model."])
def test_a_config_may_spell_a_wrappers_modules_otherwise(ours):
    theirs = "model.language_model.layers"
    group = compressed("int", 4, "group", group_size=128)["config_groups"]["group_0"]
    groups = {"group_0": group | {"targets": [rf"re:{theirs}\.1\."]}}
    listed = {f"{theirs}.1.mlp": {"quant_algo": "NVFP4"}}
    for settings in (
        FORMATS["awq"].config | {"modules_to_not_convert": ["model.layers.0."]},
        FORMATS["gptq"].config | {"dynamic": {rf"-:{theirs}\.0\.": {}}},
        FORMATS["modelopt-nvfp4"].config | {"ignore": [f"{theirs}.0.mlp*"]},
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": listed},
        {"quant_method": "compressed-tensors", "config_groups": groups},
    ):
        scheme = find_scheme("mine", {"text_config": {"quantization_config": settings}}, None)
        assert scheme.expected_coding(f"{ours}layers.0.mlp.up_proj") is None
        assert scheme.expected_coding(f"{ours}layers.1.mlp.up_proj").num_bits == 4


def test_a_model_outside_the_zoo_with_gptqs_biases_of_zeros(tmp_path):
    dense = save_random_model(tmp_path / "dense", "granite", intermediate_size=128)
    stored, meant = save_quantized(dense, tmp_path, FORMATS["gptq"])
    path = stored / "model.safetensors"
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    save_file(tensors | {f"{UP}.bias": torch.zeros(128)}, path)
    assert formats_of(graph := loaded(stored)) == {"int4_g128"}
    assert torch.equal(values_of(graph), values_of(loaded(meant)))


def test_a_wrapper_loads_in_the_zoo_and_is_never_dequantised_by_transformers(tmp_path):
    from tests.vision.test_native import transpose_experts
    from tests.vision.tiny import save_native

    save_native(dense := tmp_path / "dense", "qwen3_vl_moe", {})
    transpose_experts(dense)
    stored, meant = save_quantized(dense, tmp_path, FORMATS["fp8-by-tensor"])
    np.testing.assert_allclose(*(scores(x, options=EXACT) for x in (stored, meant)), atol=1e-4)
    with pytest.raises(ValueError, match=r"rearranges the weights of .*experts"):
        scores(stored, model_impl="transformers")


def test_only_a_bias_of_zeros_may_be_left_over(edited):
    assert formats_of(loaded(edited("gptq", {f"{UP}.bias": lambda _: torch.zeros(384)})))
    with pytest.raises(ValueError, match=f"no use for 1 tensors .{UP}.bias"):
        loaded(edited("gptq", {f"{UP}.bias": lambda _: torch.ones(384)}))


@pytest.mark.parametrize(
    ("name", "part", "change", "problem"),
    [
        ("gptq", "scales", None, "is missing"),
        ("gptq", "qzeros", None, "is missing"),
        ("gptq", "qweight", lambda x: x[:12], r"has shape \[12, 384\], not \[16, 384\]"),
        ("gptq", "qweight", lambda x: x.view(torch.int16), "has type torch.int16"),
        ("gptq-desc-act", "g_idx", None, "is missing"),
        ("gptq-desc-act", "g_idx", lambda x: x + 1, "does not put 32 columns in each group"),
        ("awq", "scales", lambda x: x.repeat(2, 1), r"has shape \[2, 384\], not \[1, 384\]"),
        ("w4a16-ordered", "weight_zero_point", None, "is missing"),
        ("w4a16-ordered", "weight_g_idx", None, "is missing"),
        ("w8a8", "weight_scale", None, "is missing"),
        ("fp8-by-block", "weight_scale_inv", None, "is missing"),
        ("fp8-by-block", "weight_scale_inv", lambda x: x[:2], "has shape .* 128 of 384 rows"),
        ("fp8-by-block", "weight", lambda x: x.view(torch.float8_e5m2), "has type .*e5m2"),
        ("nvfp4", "weight_global_scale", None, "is missing"),
        ("modelopt-nvfp4", "weight_scale_2", None, "is missing"),
        ("mxfp4", "weight_scale", lambda x: x.float(), "has type torch.float32"),
    ],
)
def test_a_bad_tensor_is_named(edited, name, part, change, problem):
    with pytest.raises(ValueError, match=f"tensor {UP}.{part} {problem}"):
        loaded(edited(name, {f"{UP}.{part}": change}))


@pytest.mark.parametrize(
    ("name", "fields", "problem"),
    [
        ("awq", {"group_size": 96}, r"q_proj\.scales is for groups of 96, which do not divide"),
        (
            "w4a16",
            compressed("int", 4, "group", group_size=48),
            r"weight_scale is for groups of 48",
        ),
        (
            "awq",
            {"quant_method": "bitsandbytes"},
            "quant_method='bitsandbytes', where Ferrule reads",
        ),
        ("awq", {"quant_method": "fp8"}, r"q_proj\.weight is missing"),
        ("awq", {"version": "GEMV"}, "version='gemv'"),
        ("gptq", {"bits": 3}, "bits=3, where Ferrule reads 4 or 8"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq", {"group_size": 0}, "group_size=0"),
        ("gptq", {"dynamic": {"+:(": {}}}, "no regular expression"),
        ("fp8-by-block", {"weight_block_size": [128]}, "two positive integers"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, "quant_algo='W4A8_AWQ'"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "a transform_config"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "compressed sparsity"),
        ("w4a16", {"config_groups": {}}, "no config_groups"),
        ("w4a16", {"ignore": "lm_head"}, "a list of names"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(edited, name, fields, problem):
    with pytest.raises(ValueError, match=problem):
        loaded(edited(name, **fields))


def test_a_file_that_is_cut_off_names_the_tensor(edited):
    path = edited("gptq") / "model.safetensors"
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ValueError, match=r"it is cut off in tensor model\.layers\.1\.self_attn\.v"):
        loaded(path.parent)


@pytest.mark.parametrize("name", ["int4_g128", "fp8_g128", "mxfp4", "fp4_g16"])
def test_a_compiler_can_trace_a_format(name):
    class Decode(torch.nn.Module):
        forward = staticmethod(WEIGHT_FORMATS[name].decode)

    blocks = random_blocks(4, 256, name, 1.0, None).view(-1, WEIGHT_FORMATS[name].num_bytes)
    program = torch.export.export(Decode(), (torch.zeros_like(blocks),))
    assert torch.equal(program.module()(blocks), Decode()(blocks))


@pytest.mark.slow
@pytest.mark.parametrize("tensor_size", [2, 3])
def test_ranks_answer_as_one(saved, tensor_size):
    """Three ranks straddle groups: a head is half of one, and an expert has two."""
    jobs = {name: job(saved(name)[0], options=EXACT) for name in FORMATS}
    jobs["dequantised"] = job(saved("gptq-desc-act")[0], device="static")
    for name in ("gptq", "gptq-desc-act", "awq", "fp8-by-block", "nvfp4", "mxfp4"):
        for whole in (False, True):
            options = EXACT | {"expert_parallel": whole}
            jobs[f"{name} experts {whole}"] = job(saved(name, "experts")[0], options=options)
    for name, outcomes in run_split(jobs, tensor_size=tensor_size).items():
        assert_same(outcomes, run_alone(jobs[name]))


_PEAK = """
import re, sys
from tests.weights.loading import scores
def status(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
scores(sys.argv[1], dtype="bfloat16")  # so that all code has been paged in
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
scores(sys.argv[2], dtype="bfloat16")
print(status("VmHWM") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("name", "num_layers"),
    [("gptq", 48), ("awq", 48), ("fp8-by-block", 48), ("modelopt-nvfp4", 192)],
)
def test_loading_takes_little_more_than_the_file(saved, tmp_path, name, num_layers):
    """NVFP4 grows by a ninth, so what any load takes besides fits only with a larger file."""
    wide = replace(DENSE, hidden_size=1024, mlp_size=4096, windows=(None,))
    (small, _), (one_layer, _) = saved(name), saved(name, wide)
    tensors = load_file(one_layer / "model.safetensors")
    layers = {
        key.replace(".0.", f".{index}."): tensor.clone()
        for key, tensor in tensors.items()
        for index in range(num_layers)
    }
    save_file(layers, tmp_path / "model.safetensors")
    config = json.loads((one_layer / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": num_layers}))
    peak = int(subprocess.check_output([sys.executable, "-c", _PEAK, small, tmp_path]))
    size, largest = (f(x.nbytes for x in layers.values()) for f in (sum, max))
    print(f"{name}: {peak / size:.3f} times the file's {size / 2**20:.0f} MiB")
    assert peak <= 1.15 * size + largest
