"""Adapters of experts and routers give PEFT's logprobs."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ferrule import EngineArgs
from tests.lora.adapters import (
    assert_match_peft,
    changed,
    error_from_peft,
    generate,
    rows_of,
    save_adapter,
    small_llm,
)
from tests.support.tiny_models import save_tiny
from tests.training.test_on_kernels import interpreted  # noqa: F401

slow = pytest.mark.slow
ON = {"enable_expert_lora": True}
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def adapter_of(folder, model, seed=1, parameters=BOTH, **options):
    options = {"target_modules": [], "target_parameters": parameters, "lora_alpha": 40} | options
    return save_adapter(folder, model, seed, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("mixture") / "model", "qwen3_moe")


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    folder, patterns = tmp_path_factory.mktemp("adapters"), {"rank_pattern": {"down_proj": 3}}
    with_router = [*BOTH, "mlp.gate.weight"]
    return [
        adapter_of(folder / "a", model, 1, target_modules=["q_proj"], use_rslora=True, **patterns),
        adapter_of(folder / "b", model, 2, with_router, alpha_pattern={"gate.weight": 9}),
        adapter_of(folder / "c", model, 3, BOTH[1:]),
    ]


@pytest.fixture(scope="module")
def llm(model):
    with small_llm(model, **ON) as llm:
        yield llm


def test_several_in_a_batch_with_too_few_slots(llm, model, adapters):
    assert_match_peft(model, generate(llm, [None, *adapters], prompt_logprobs=-1))
    llm.update_weights(model)
    assert_match_peft(model, generate(llm, [None, adapters[1]]))


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        {"pipeline_parallel_size": 2},
        {"model_impl": "transformers"},
        {"device": "static", "max_num_seqs": 2, "max_num_batched_tokens": 4, "max_model_len": 32},
    ],
    ids=str,
)
def test_on_other_engines(model, adapters, options):
    with small_llm(model, **ON | options) as llm:
        assert_match_peft(model, generate(llm, [None, *adapters[:2]]))


@slow
def test_quantised_experts_whose_slices_are_padded(tmp_path):
    model = save_tiny(tmp_path / "model", "qwen3_moe", moe_intermediate_size=96)
    adapter, rows = adapter_of(tmp_path / "a", model), []
    options = ON | {"quantization": "q8_0", "backend_options": {"quantize_activations": False}}
    for size in (1, 2):
        with small_llm(model, **options, tensor_parallel_size=size) as llm:
            rows += map(rows_of, generate(llm, [adapter], max_tokens=1))
    assert np.abs(rows[0] - rows[1]).max() < 2e-4


@slow
@pytest.mark.parametrize(
    "name",
    """mixtral phimoe glm4_moe deepseek_v3 gpt_oss llama4 gemma4_moe qwen3_5_moe qwen3_next lfm2_moe
    granite4""".split(),  # noqa: SIM905
)
def test_each_family(tmp_path, name):
    model = save_tiny(tmp_path / "model", name)
    adapter = adapter_of(tmp_path / "a", model)
    with small_llm(model, **ON) as llm:
        assert_match_peft(model, generate(llm, [None, adapter], prompt_logprobs=-1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"tensor_parallel_size": 2}, marks=slow),
        pytest.param({"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=slow),
    ],
    ids=str,
)
def test_experts_with_no_gate(tmp_path, options):
    """Either parameter has the shape of the other, transposed."""
    model, names = save_tiny(tmp_path / "model", "nemotron_h"), ["experts.down_proj", "up_proj"]
    both, down, up = (
        adapter_of(tmp_path / str(seed), model, seed, own, rank_pattern={"down_proj": 3})
        for seed, own in enumerate((names, names[:1], names[1:]), 1)
    )
    name = "base_model.model.model.layers.3.mixer.experts.0.gate_proj.lora_{}.weight"
    gate = changed(
        tmp_path / "gate", up, lambda _: {name.format(k): torch.ones(8, 8) for k in "AB"}
    )
    with small_llm(model, **ON | options) as llm:
        with pytest.raises(ValueError, match="experts have no gate"):
            generate(llm, [gate])
        with pytest.raises(ValueError, match="config and weights belong together"):
            generate(llm, [changed(tmp_path / "odd", up, target_parameters=names)])
        assert_match_peft(model, generate(llm, [None, both, down, up]))


@pytest.mark.parametrize("names", [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")])
def test_a_module_for_each_expert(llm, model, adapters, tmp_path, names):
    """Today's transformers has no such modules, so the change is merged into the checkpoint."""
    from tests.training.policies import Policy

    stored, factors, merged = load_file(model / "model.safetensors"), {}, {}
    generator = torch.Generator().manual_seed(0)
    for name, weight in stored.items():
        if ".experts." in name and ".experts.1." not in name:
            rank, module = 3 if ".experts.2." in name else 8, name.removesuffix(".weight")
            shapes = (rank, weight.shape[1]), (len(weight), rank)
            a, b = (0.1 * torch.randn(shape, generator=generator) for shape in shapes)
            merged[name] = weight + 40 / rank * b @ a
            for own, given in zip(("gate_proj", "up_proj", "down_proj"), names, strict=True):
                module = module.replace(own, given)
            factors |= {
                f"base_model.model.{module}.lora_{k}.weight": x
                for k, x in zip("AB", (a, b), strict=True)
            }
    fields = {
        "target_parameters": None,
        "rank_pattern": {r"experts\.2\.\w+": 3},
        "alpha_pattern": {},
    }
    adapter = changed(tmp_path / "a", adapters[2], lambda _: factors, **fields)
    plain, output = generate(llm, [None, adapter])
    output.lora_request, folder = None, Policy(model).changed(tmp_path / "merged", merged).folder
    assert error_from_peft(folder, output) < 2e-4 < 0.02 < error_from_peft(folder, plain)


def test_factors_that_an_older_peft_saved_the_other_way_round(llm, model, adapters, tmp_path):
    count = json.loads((model / "config.json").read_text())
    count = count.get("num_experts") or count["num_local_experts"]

    def swap(tensors):
        swapped = {}
        for name, a in tensors.items():
            if name.endswith("lora_A.weight"):
                b = tensors[other := name.replace("lora_A", "lora_B")]
                swapped[name] = b.unflatten(1, (-1, count)).permute(2, 1, 0).flatten(0, 1)
                swapped[other] = a.unflatten(0, (count, -1)).permute(2, 1, 0).flatten(1)
        return {name: x.contiguous() for name, x in swapped.items()}

    new = adapter_of(tmp_path / "new", model, 7)
    ours, theirs = generate(llm, [changed(tmp_path / "old", new, swap), new])
    assert np.abs(rows_of(ours) - rows_of(theirs)).max() < 1e-5


def test_what_is_refused(llm, model, adapters, tmp_path):
    with small_llm(model) as plain, pytest.raises(ValueError, match="enable_expert_lora=True"):
        generate(plain, adapters[2:])
    with pytest.raises(ValueError, match="needs enable_lora"):
        EngineArgs(**ON)
    name = "base_model.model.model.layers.0.mlp.experts.99.w1.lora_{}.weight"
    stray = {name.format(k): torch.ones(8, 8) for k in "AB"}
    for change, words in [
        ({"r": 4}, "config and weights belong together"),
        (
            {"tensors": lambda all: {k: x[:-1, :-1].clone() for k, x in all.items()}},
            "for this model",
        ),
        ({"tensors": lambda all: all | stray}, "twice"),
        ({"tensors": lambda _: stray}, "experts with one such matrix"),
    ]:
        with pytest.raises(ValueError, match=words):
            generate(llm, [changed(tmp_path / "a", adapters[2], **change)])
        shutil.rmtree(tmp_path / "a")


@slow
def test_a_square_matrix_alone_is_refused(tmp_path):
    model = save_tiny(tmp_path / "model", "qwen3_moe", hidden_size=128, moe_intermediate_size=64)
    both, alone = (adapter_of(tmp_path / str(n), model, n, BOTH[:n]) for n in (2, 1))
    with small_llm(model, **ON) as llm:
        assert_match_peft(model, generate(llm, [None, both]))
        with pytest.raises(ValueError, match="either way round"):
            generate(llm, [alone])


@slow
def test_beside_the_gpus_kernels(model, adapters, interpreted):  # noqa: F811
    sizes = {"max_model_len": 16, "max_num_batched_tokens": 4, "max_num_seqs": 1, "max_loras": 1}
    with small_llm(model, **ON | sizes, device=interpreted, dtype="float16") as llm:
        plain, output = generate(llm, [None, adapters[1]], prompt=[5, 9, 11], max_tokens=1)
    assert error_from_peft(model, output) < 0.1 * np.abs(rows_of(output) - rows_of(plain)).max()


@pytest.mark.gpu
def test_on_a_gpu(model, adapters):
    with small_llm(model, **ON, device="cuda", gpu_memory_utilization=0.04) as llm:
        assert_match_peft(model, generate(llm, [None, *adapters], prompt_logprobs=-1))
