"""Lowered graphs against their references, for the zoo's blocks and for blocks unlike them."""

import random
from dataclasses import replace

import pytest
import torch

from ferrule import backend as core
from ferrule.conformance.target import part_setup
from ferrule_cuda._gpu import tiles
from ferrule_cuda._gpu.kernels.matmul import MatmulTile
from tests.triton.small_graphs import CACHE, HIDDEN, MODELS, Builder, step


@pytest.fixture(params=["vendor", "split"])
def matmuls(request, monkeypatch):
    """Small matmuls go as large ones do: to the vendor's library, or in two partial sums."""

    def tile(*_, may_split, **__):
        return MatmulTile(16, 64, 64, 2, 1 + may_split) if request.param == "split" else None

    monkeypatch.setattr(tiles, "for_matmul", tile)
    return request.param


def assert_as_close_as_the_reference(backend, dtype, build):
    """Gives the lowered graph."""
    setup = part_setup(backend, dtype=dtype, cache_groups=(CACHE,))
    exact, same, ours = (
        build(Builder(setup.device, each, setup.dtype))
        for each in (torch.float32, setup.dtype, setup.dtype)
    )
    ours = backend.lower(ours, setup)
    truth = step(exact, core.Attention(replace(setup, dtype=torch.float32)))
    results = step(ours, backend.attention(setup)), step(same, core.Attention(setup))
    error, allowed = ((result - truth).abs().max() for result in results)
    assert error <= 2 * allowed + 2e-5, str(ours)
    return ours


@pytest.mark.parametrize("name", MODELS)
def test_each_model_gets_its_kernels_and_is_right(target, backend, dtype, matmuls, name):
    if target.device != "cuda" and (dtype == "float32") != (matmuls == "vendor"):
        pytest.skip("the interpreter has time for one dtype; pass --device cuda")
    build, kernels = MODELS[name]
    graph = assert_as_close_as_the_reference(backend, dtype, build)
    assert [node.kernel or "?" for node in graph.nodes] == kernels


def tangle(m, seed):
    """Ops on any earlier values, so that rules meet values read twice, late and out of order."""
    choice, values = random.Random(seed).choice, [m.input("embeddings", HIDDEN)]
    ops = [
        *[lambda x, y: x + y] * 6,
        *[lambda x, y: m.linear(x, HIDDEN)] * 3,
        *[lambda x, y: m.norm(x)] * 2,
        lambda x, y: x * 0.5,
        lambda x, y: x * y.activate("sigmoid"),
        lambda x, y: x * y.split(1, HIDDEN - 1)[0].soft_cap(1),
        lambda x, y: x.split(32, 64)[1].concat(y.split(32, 64)[0]),
        lambda x, y: m.opaque(x),
        lambda x, y: m.experts(m.norm(x)),
    ]
    for _ in range(12):
        likely = values + values[-2:] * 2
        values.append(choice(ops)(choice(likely), choice(likely)))
    return m.graph(m.norm(values[-1].concat(choice(values), choice(values))), "hidden")


@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 200), marks=pytest.mark.slow)], ids=str
)
def test_random_graphs_are_right(backend, matmuls, seeds):
    for seed in seeds:
        assert_as_close_as_the_reference(backend, "float32", lambda m, s=seed: tangle(m, s))


@pytest.mark.gpu
def test_a_profile_times_each_node(target, backend):
    if target.device != "cuda":
        pytest.skip("pass --device cuda")
    setup, seconds = part_setup(backend, cache_groups=(CACHE,)), []
    build, _ = MODELS["scaled_branches"]
    graph = backend.lower(build(Builder(setup.device, setup.dtype, setup.dtype)), setup)
    graph.register_forward_hook(lambda _, inputs, __: seconds.extend(graph.profile(*inputs)))
    step(graph, backend.attention(setup))
    assert len(seconds) == len(graph.nodes)
    assert all(each > 0 for each in seconds)


def test_an_op_that_is_left_to_pytorch_is_refused_in_deterministic_mode(backend):
    setup = replace(part_setup(backend), options=core.Options(deterministic=True))
    m = Builder(setup.device, setup.dtype, setup.dtype)
    with pytest.raises(ValueError, match=r"deterministic=True needs .* Opaque .*it is strange"):
        backend.lower(m.head(m.opaque(m.embed())), setup)
