"""FP8 weights, rounded at load or read from a checkpoint in the compressed-tensors layout."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ferrule import LLM, EngineArgs
from ferrule.backend import Backend, Linear, Options
from ferrule.conformance.driver import complete, new_engine
from ferrule.conformance.reference import ReferenceModel
from ferrule.conformance.scenarios import Traffic
from ferrule.conformance.tiny_models import GPT_NEOX, QWEN2
from ferrule.models.config import ModelConfig
from ferrule.models.model import load_model
from ferrule.models.zoo import find_family
from ferrule.weights.checkpoint import open_checkpoint
from ferrule.weights.source import ModelSource
from ferrule.worker import worker
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.resolve import resolve

FLOAT8 = {"type": "float", "num_bits": 8}


class Portable(Backend):
    device = torch.device("cpu")
    weight_formats = frozenset({"dense", "fp8"})


def scheme(strategy="channel", inputs=FLOAT8):
    group = {"weights": FLOAT8 | {"strategy": strategy}, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def save(model, folder, strategy, *, dense="nothing", changes=None):
    """Returns the model whose dense weights are exactly what the checkpoint stands for."""
    model.save(folder)
    tensors, meant = dict(model.weights), replace(model)
    for name, weight in model.weights.items():
        if weight.ndim == 2 and ".layers." in name and dense not in name:
            peaks = weight.abs().amax(1, keepdim=True)
            scales = (peaks if strategy == "channel" else peaks.amax(0)) / 448
            tensors[name], tensors[f"{name}_scale"] = (
                (weight / scales).to(torch.float8_e4m3fn),
                scales,
            )
            tensors[name.replace("weight", "input_scale")] = torch.ones(1)
            meant.weights[name] = tensors[name].float() * scales
    save_file(tensors | (changes or {}), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": scheme(strategy)})
    )
    return meant


@pytest.fixture
def start(tmp_path, request, monkeypatch):
    device = "cuda" if "cuda" in (request.config.getoption("--device") or []) else "portable"
    if device == "portable":
        monkeypatch.setattr(
            worker, "create_backend", lambda name, options: (name, Portable(options))
        )
    workers = []

    def start(**fields):
        config = WorkerConfig(
            source=ModelSource(str(tmp_path)),
            device=device,
            dtype="float16" if device == "cuda" else "float32",
            max_model_len=64,
            max_num_seqs=1,
            max_logprobs=-1,
            num_blocks=8,
            **fields,
        )
        workers.append(worker.Worker(config))
        return workers[-1]

    yield start
    for each in workers:
        each.close()


def scored(running):
    request = Traffic(running, "fp8").request(60, 1, prompt_logprobs=running.info.vocab_size)
    (completion,) = complete(new_engine(running), [request])
    return completion.input_ids, np.stack(completion.rows)


def matrices(folder, quantization=None):
    """Each matmul's weight as loaded, dequantised, and how many were FP8."""
    source = ModelSource(str(folder))
    config = WorkerConfig(
        source=source, dtype="float32", options=Options(quantization=quantization)
    )
    family = find_family(ModelConfig.load(source, {}))
    backend = Portable(config.options)
    setup = resolve(config, family, "portable", backend).setup
    checkpoint = open_checkpoint(source, "auto", setup.device, family.scheme)
    graph = load_model(family, checkpoint, backend, setup).graph
    weights = [node.op.weight for node in graph.nodes if node.is_a(Linear)]
    dequantised = [
        w.data if w.scales is None else w.data.float() * w.scales[:, None] for w in weights
    ]
    return dequantised, sum(weight.format == "fp8" for weight in weights)


@pytest.mark.on_device
@pytest.mark.parametrize("model", [QWEN2, GPT_NEOX], ids=lambda model: model.model_type)
@pytest.mark.parametrize(
    ("strategy", "dense", "num_fp8"), [("channel", "nothing", 8), ("tensor", "layers.1.mlp", 6)]
)
def test_a_checkpoint_means_its_values_times_its_scales(
    tmp_path, start, model, strategy, dense, num_fp8
):
    meant = save(model, tmp_path, strategy, dense=dense)
    got, (token_ids, rows) = matrices(tmp_path), scored(start())
    meant.save(tmp_path)
    torch.testing.assert_close(got, (matrices(tmp_path)[0], num_fp8), rtol=0, atol=0)
    # What is left is the rounding of activations to three bits, a few percent in each matmul.
    expected = ReferenceModel(meant).logprobs(token_ids).numpy()
    assert 0.001 < np.std(rows - expected) / np.std(expected) < 0.1


@pytest.mark.parametrize("model", [QWEN2, GPT_NEOX], ids=lambda model: model.model_type)
def test_rounding_at_load_gives_what_a_checkpoint_holds(tmp_path, model):
    model.save(tmp_path)
    rounded = matrices(tmp_path, "fp8")
    save(model, tmp_path, "channel")
    torch.testing.assert_close(rounded, matrices(tmp_path), rtol=0, atol=0)


def test_queries_keys_and_values_may_differ_in_format(tmp_path, start):
    meant = save(QWEN2, tmp_path, "channel", dense="k_proj")
    token_ids, rows = scored(start())
    expected = ReferenceModel(meant).logprobs(token_ids).numpy()
    assert 0.001 < np.std(rows - expected) / np.std(expected) < 0.1


def test_scales_of_the_wrong_size_are_refused(tmp_path, start):
    save(
        QWEN2,
        tmp_path,
        "channel",
        changes={"model.layers.0.mlp.up_proj.weight_scale": torch.ones(7)},
    )
    with pytest.raises(ValueError, match=r"up_proj\.weight_scale has shape \[7\], not \[256, 1\]"):
        start()


@pytest.mark.parametrize("option", ["quantization", "kv_cache_dtype"])
def test_a_backend_without_fp8_refuses_before_reading_weights(tmp_path, option):
    QWEN2.save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"(?i)static backend does not support fp8"):
        LLM(str(tmp_path), device="static", skip_tokenizer_init=True, **{option: "fp8"})
    with pytest.raises(ValueError, match=f"{option}.*fp8"):
        EngineArgs(**{option: "int2"})
