"""The keys under which a backend may keep what it has compiled."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from ferrule.backend import (
    Graph,
    Mul,
    Node,
    Opaque,
    OpaqueSpec,
    Options,
    Placement,
    Region,
    Value,
)
from ferrule.conformance.seeded_checkpoint import SeededCheckpoint
from ferrule.conformance.small_families import CACHE, Decoder, SmallFamily
from ferrule.conformance.target import part_setup
from ferrule.conformance.tiny_models import GPT_NEOX
from ferrule.models.model import load_model
from tests.kit.keys import Keyed, keys_of

NEOX = replace(GPT_NEOX, hidden_size=64, mlp_size=32, head_dim=32, rotary_dim=8, vocab_size=32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    NEOX.save(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def keys(folder):
    return keys_of(folder)


def test_each_bucket_and_each_set_of_sampling_stages_has_its_own(keys):
    assert len(set(keys)) == len(keys) == 4


def test_another_process_with_another_hash_seed_has_the_same(folder, keys):
    program = f"from tests.kit.keys import keys_of; print(*keys_of({str(folder)!r}))"
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    how = {"cwd": Path(__file__).parents[2], "env": os.environ | {"PYTHONHASHSEED": seed}}
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True, **how).split() == keys
    )


def test_what_changes_no_program_changes_no_key(tmp_path, keys):
    NEOX.save(tmp_path)
    save_file({name: -x for name, x in NEOX.weights.items()}, tmp_path / "model.safetensors")
    options = {
        "memory_utilization": 0.1,
        "placement": Placement(num_local_workers=2),
        "backend_options": {"depth": 2, "speed": 1},
    }
    assert keys_of(tmp_path, options=options) == keys


@pytest.mark.parametrize(
    "change",
    [
        {"num_blocks": 5},
        {"dtype": "bfloat16"},
        {"block_size": 8},
        {"max_logprobs": 3},
        {"backend": "Other"},
        {"hf_overrides": {"layer_norm_eps": 1e-3}},
        {"hf_overrides": {"use_parallel_residual": False}},
        {"options": {"deterministic": True}},
        {"options": {"quantization": "q8_0"}},
        {"options": {"max_adapter_rank": 8}},
        {"options": {"backend_options": {"speed": 2, "depth": 2}}},
    ],
    ids=str,
)
def test_what_may_change_a_program_changes_its_key(folder, keys, change):
    assert set(keys_of(folder, **change)).isdisjoint(keys)


def test_another_version_has_other_keys(folder, keys, monkeypatch):
    monkeypatch.setattr("ferrule.__version__", "99.0")
    assert set(keys_of(folder)).isdisjoint(keys)


def layer_keys(formats=("dense",), **switches):
    backend = Keyed(Options())
    backend.weight_formats |= set(formats)
    setup, family = part_setup(backend, cache_groups=(CACHE,)), SmallFamily(Decoder(**switches))
    graph = load_model(family, SeededCheckpoint(formats), backend, setup).graph
    return [region.key for region in graph.regions() if region.nodes[0].layer is not None]


def test_layers_share_a_key_only_if_they_compute_alike():
    kinds = [
        layer_keys(),
        layer_keys(block="parallel"),
        layer_keys(biases=True),
        layer_keys(activation="relu"),
        layer_keys(["q4_0"]),
        layer_keys(["q4_k"]),  # of as many bytes
    ]
    assert [(len(each), len(set(each))) for each in kinds] == [(3, 1)] * len(kinds)
    assert len({each[0] for each in kinds}) == len(kinds)


def test_a_regions_key_follows_its_inputs():
    def key(x, y):
        return Region([Node(Mul(), (x, y), (z := Value(x.width),))], [x, y], [z]).key

    pairs = [(Value(8), Value(8)), (Value(8), Value(1)), (Value(8, "logits"), Value(8, "logits"))]
    assert len({key(*pair) for pair in pairs}) == 3


def test_graphs_with_code_that_nothing_describes_never_share_a_key():
    def key(module):
        op, x, y = Opaque(OpaqueSpec(name="Glue", reason=""), module), Value(8), Value(8)
        return Graph([Node(op, (x,), (y,))], inputs={"x": x}, state={}, outputs={"y": y}).key

    assert key(torch.nn.Softplus(1)) != key(torch.nn.Softplus(2))
