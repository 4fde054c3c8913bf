"""Whatever a `forward` computes, every pass and the CPU's kernels leave its logits as they were."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ferrule_cpu.backend import CpuBackend
from tests.cpu.parts import token_ids
from tests.graph.blocks import BLOCKS, Stack, attention, mlp, norm, random_block
from tests.graph.eager import EagerLoader, Seeded, noise
from tests.graph.ranks import Portable, run_ranks

STEPS = [(5, 19, 2), (1, 1, 3)]
RANK, NUM_SLOTS = 4, 2
WAYS = {
    "alone": {},
    "lora": {"num_adapter_slots": NUM_SLOTS},
    "2 ranks": {"tensor_size": 2},
    "3 stages": {"num_stages": 3},
    "3 ranks, 2 stages, lora": {"tensor_size": 3, "num_stages": 2, "num_adapter_slots": NUM_SLOTS},
}


@pytest.fixture(autouse=True)
def _on_one_thread(monkeypatch):
    monkeypatch.setenv("FERRULE_CPU_THREADS", "1")


def factors(slot, name, shape):
    num_rows, width = shape
    return noise(f"{slot} {name} down", RANK, width) / width**0.5, noise(name, num_rows, RANK) / 9


def expected_logits(family, targets):
    """`Contexts` gives the sequences the slots 0, 1 and none."""
    ends, rows = np.cumsum(STEPS, axis=0), []
    for seq, length in enumerate(ends[-1]):
        changes = {}
        for name, shape in targets.items() if seq < NUM_SLOTS else ():
            down, up = factors(seq, name, shape)
            changes[name] = (up @ down).T if name == "embed" else up @ down
        logits = family.forward(EagerLoader(Seeded(changes)), token_ids(seq, torch.arange(length)))
        rows.append(logits[ends[:, seq] - 1].as_subclass(torch.Tensor))
    return torch.stack(rows, dim=1)


def assert_right(block, backend, way, stack=Stack):
    family, targets, left = stack(block), {}, set()

    def prepare(model):
        left.update(
            work.kind for node in model.graph.nodes if not node.kernel for work in node.work
        )
        for slot in range(NUM_SLOTS if model.adapters else 0):
            targets.update(model.adapters.targets)
            piece = [
                (name, RANK, *(bytearray(x.numpy()) for x in factors(slot, name, shape)))
                for name, shape in model.adapters.targets.items()
            ]
            model.adapters.write(slot, True, piece)

    logits = torch.stack(run_ranks(family, backend, STEPS, prepare, **WAYS[way]))
    assert_close(logits.double(), expected_logits(family, targets), atol=1e-4, rtol=0)
    assert backend is Portable or left <= {"Opaque"}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_is_right_and_native_on_the_cpu(block, way):
    assert_right(block, CpuBackend, way)


@pytest.mark.parametrize("way", ["alone", "3 ranks, 2 stages, lora"])
def test_layers_may_share_an_mlp(way):
    class Sharing(Stack):
        def forward(self, load, token_ids):
            self.block = lambda layer, x, _: (
                x + attention(layer, x) + mlp(load, norm(layer, "n", x))
            )
            return super().forward(load, token_ids)

    assert_right(None, CpuBackend, way, Sharing)


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_is_right_on_the_references(block):
    assert_right(block, Portable, "3 ranks, 2 stages, lora")


@pytest.mark.parametrize(
    "seed", [*range(15), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(15, 400))]
)
def test_random_blocks(seed):
    assert_right(random_block(seed), CpuBackend, list(WAYS)[seed % len(WAYS)])
