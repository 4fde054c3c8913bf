"""Every family is one native program, whose logits depend on nothing but the sequence."""

from dataclasses import replace

import pytest
import torch

from ferrule.conformance import Target
from ferrule.conformance.lowering_checks import _odd_graph
from ferrule.conformance.small_families import ATTENTION as ATTENTION_SPEC
from ferrule.conformance.small_families import KV_WIDTH, VOCAB_SIZE, norm_groups
from tests.support.logprobs import greedy_completions, random_prompts, rows_of, small_worker
from tests.support.tiny_models import TINY, TINY_MODELS, save_tiny


def programs(worker):
    return [call.op.native for call in worker._runner.model.graph._calls.nodes]


@pytest.mark.parametrize("name", TINY_MODELS)
def test_a_family_is_native_and_ignores_the_batch(tmp_path, monkeypatch, name):
    folder = save_tiny(tmp_path, name)
    prompts = random_prompts(TINY["vocab_size"], 60, 46, 5)  # the second crosses the rope switch

    def rows(batches, num_threads, **settings):
        monkeypatch.setenv("FERRULE_CPU_THREADS", str(num_threads))
        with small_worker(folder, "cpu", dtype="bfloat16", **settings) as worker:
            assert len(programs(worker)) == 1
            return torch.cat([rows_of(greedy_completions(worker, each, 5)) for each in batches])

    alone = rows([[prompt] for prompt in prompts], 1)
    assert alone.isfinite().all()
    assert torch.equal(rows([prompts], 3, max_num_batched_tokens=37), alone)


ATTENTION = [
    ("matmul", "Norm Linear"),
    ("attention", "Split Rotary Rotary Attend"),
    ("matmul", "Linear Add"),
]
MLPS = {
    "llama": [("matmul", "Norm Linear Activation"), ("matmul", "Linear Add")],
    "mixtral": [
        ("norm", "Norm"),
        ("matmul", "Linear"),
        ("experts", "Route ExpertMLP"),
        ("add", "Add"),
    ],
}


@pytest.mark.parametrize("name", MLPS)
def test_a_layer_is_a_few_operations_with_no_copies(tmp_path, name):
    with small_worker(save_tiny(tmp_path, name), "cpu") as worker:
        nodes, (program,) = worker._runner.model.graph.nodes, programs(worker)
    kernels = [(node.kernel, " ".join(work.kind for work in node.work)) for node in nodes]
    last_layer = [*ATTENTION[:2], *[("select", "SelectRows")] * 2, ATTENTION[2], *MLPS[name]]
    head = ("matmul", "Norm Linear")
    assert kernels == [("embed", "Embedding"), *ATTENTION, *MLPS[name], *last_layer, head]
    assert program.num_ops == len(nodes)


def test_mambas_gate_and_its_norms_are_one_operation(tmp_path):
    with small_worker(save_tiny(tmp_path, "nemotron_h"), "cpu") as worker:
        nodes = worker._runner.model.graph.nodes
    kinds = [" ".join(work.kind for work in node.work) for node in nodes if node.layer == 0]
    assert kinds[-3:] == ["SSMScan", "Activation Mul Norm", "Linear Add"]


def test_attention_leaves_norms_whose_heads_have_their_own_gains():
    def forward(load, token_ids):
        x = load.embed(token_ids, load.matrix("embedding", VOCAB_SIZE, KV_WIDTH))
        for layer in load.layers("layers", 1):
            q, k, v = (layer.linear(x, name, KV_WIDTH) for name in "qkv")
            q, k = norm_groups(layer, "q_norm", q), norm_groups(layer, "k_norm", k)
            x = layer.attend(q, k, v, replace(ATTENTION_SPEC, num_heads=2))
        return x

    with Target("cpu") as target:
        _odd_graph(target, forward)
