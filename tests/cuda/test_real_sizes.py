"""Layers as wide as real models', whose steps take every tile, cut contexts and share prefixes."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from ferrule.backend import Backend, Options
from ferrule.cli.bench.shapes import ALL_SHAPES
from ferrule.conformance.adapter_checks import random_adapter
from ferrule.conformance.driver import complete, new_engine
from ferrule.conformance.scenarios import Traffic
from ferrule.weights.source import ModelSource
from ferrule.worker import worker as worker_module
from ferrule.worker.protocol import WorkerConfig

pytestmark = pytest.mark.gpu

VOCAB_SIZE = 1031
LORA = {"num_adapter_slots": 3, "max_adapter_rank": 16}


def start(folder, shape, dtype="auto", **options):
    cut = {"num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": VOCAB_SIZE}
    config = ALL_SHAPES[shape] | cut
    (folder / "config.json").write_text(json.dumps(config))
    config = WorkerConfig(
        source=ModelSource(str(folder)),
        device="cuda",
        options=Options(**options),
        dtype=dtype,
        load_format="dummy",
        max_model_len=2048,
        max_num_seqs=300,
        max_num_batched_tokens=2048,
        max_logprobs=-1,
        num_blocks=2048,
        show_progress=False,
    )
    return closing(worker_module.Worker(config))


def adapter_for(worker, request):
    """With LoRA, three requests in four have one. It is in the worker's dtype."""
    targets, seed = list(worker.info.adapter_targets), int(request.request_id) % 4
    return random_adapter(worker.info, targets, 16, seed)[0] if targets and seed else None


def crowded(worker, **narrowing):
    """The batch shrinks from 300 rows to one, through every size of tile."""
    traffic = Traffic(worker, "crowded")
    counts = [(200, 130), (20, 90), (3, 40), (300, 20), (40, 10), (700, 9)]
    requests = [traffic.request(length, 4 + i, n=n) for i, (length, n) in enumerate(counts)]
    requests.append(traffic.request(1500, 14))
    requests = [replace(each, adapter=adapter_for(worker, each)) for each in requests]
    completions = complete(new_engine(worker, **narrowing), requests)
    assert worker.num_late_compilations() == 0
    return [each for each in completions if each.index % 25 == 0]


def alone(worker, completion):
    """The same rows, from one lone prompt."""
    prompt = np.array(completion.input_ids, np.int32)
    adapter = adapter_for(worker, completion.request)
    request = Traffic(worker, "alone").request(prompt, 1, adapter=adapter)
    rows = []
    for length in range(len(completion.request.prompt_ids), len(completion.input_ids) + 1):
        shorter = replace(request, prompt_ids=request.prompt_ids[:length])
        rows += complete(new_engine(worker), [shorter])[0].rows
    return np.stack(rows)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("llama-3.1-8b", {}),
        ("llama-3.2-1b", LORA),
        ("pythia-2.8b", {}),
        ("qwen2-7b", {"quantization": "fp8", "fp8_cache": True}),
        ("llama-3.1-8b-gptq", {}),
        ("qwen3.5-9b", {}),
        ("glm-4.7-flash", {}),
        ("gpt-oss-20b-mxfp4", {}),
    ],
)
def test_deterministic_logits_are_bit_identical(tmp_path, shape, options):
    with start(tmp_path, shape, deterministic=True, **options) as worker:
        for narrowing in ({}, {"max_num_tokens": 333, "num_blocks": 200}):
            for completion in crowded(worker, **narrowing):
                assert np.isfinite(completion.rows).all()
                assert np.array_equal(completion.rows, alone(worker, completion))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("llama-3.1-8b", {}),
        ("llama-3.2-1b", {}),
        ("pythia-2.8b", {}),
        ("qwen2-7b", {}),
        ("llama-3.1-8b", {"quantization": "fp8"}),
        ("llama-3.2-1b", LORA),
        ("llama-3.2-1b", LORA | {"quantization": "fp8"}),
        ("llama-3.2-1b", LORA | {"quantization": "q8_0"}),
    ],
)
def test_errors_are_no_worse_than_the_portable_layers(tmp_path, monkeypatch, shape, options):
    with start(tmp_path, shape, **options) as worker:
        completions = crowded(worker)

    def portable(name, options):
        backend = Backend(options)
        backend.device = torch.device("cuda")
        backend.weight_formats = frozenset({"dense", "fp8", "q8_0"})
        backend.features |= {"lora"}
        return name, backend

    def portable_rows(dtype, **options):
        with start(tmp_path, shape, dtype, **options) as worker:
            return np.concatenate([alone(worker, each) for each in completions])

    monkeypatch.setattr(worker_module, "create_backend", portable)
    truth = portable_rows("float32", **{k: v for k, v in options.items() if v != "fp8"})
    theirs = np.abs(portable_rows("auto", **options) - truth)
    ours = np.abs(np.concatenate([each.rows for each in completions]) - truth)
    assert ours.mean() <= 1.5 * theirs.mean()
    assert ours.max() <= 1.5 * theirs.max()
