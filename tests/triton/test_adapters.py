"""The LoRA kernels against the reference in float64, with rows of all slots shuffled."""

from dataclasses import replace

import pytest
import torch

from ferrule import backend as core
from ferrule.conformance.target import part_setup
from ferrule_cuda._gpu.matmuls import make_matmul

GATED = core.MLPSpec(activation="silu", gated=True)
PLAIN = core.MLPSpec(activation="gelu", gated=False)


def layer(widths, depth, rank, dtype, device, stored_as):
    generator = torch.Generator().manual_seed(0)

    def randn(*shape):
        values = torch.randn(shape, generator=generator) * shape[-1] ** -0.5
        return values.to(stored_as).to(device, dtype)

    sizes = {"in_features": depth, "out_features": sum(widths)}
    base = core.Linear(core.LinearSpec(**sizes), core.Weight(randn(sum(widths), depth)))
    spec = core.AdaptSpec(widths=widths, num_slots=5, rank=rank, **sizes)
    return base, core.Adapt(spec, randn(5, len(widths), rank, depth), randn(5, sum(widths), rank))


def reference(base, adapt, activation, x, slots):
    y = adapt(base(x), x, slots)
    return core.Activation(activation)(y) if activation else y


def inputs(num_rows, depth, setup):
    generator = torch.Generator().manual_seed(num_rows)
    slots = torch.randint(-1, 5, (num_rows,), generator=generator, dtype=torch.int32)
    slots[64:200], slots[200:300] = -1, 3
    x = torch.randn(num_rows, depth, generator=generator)
    return x.to(setup.device, setup.dtype), slots.to(setup.device)


@pytest.mark.parametrize(
    ("widths", "rank", "activation"),
    [((72, 8, 24), 8, None), ((40, 40), 40, GATED), ((24,), 16, PLAIN)],
)
def test_each_row_gets_its_own_adapter(target, backend, dtype, widths, rank, activation):
    is_gpu = target.device == "cuda"
    if not is_gpu and dtype != "float16":
        pytest.skip("the interpreter has time for one dtype; pass --device cuda")
    setup, depth = part_setup(backend, dtype=dtype), 4104 if is_gpu else 40
    widths = tuple(width * (25 if is_gpu else 1) for width in widths)
    exact, same, (base, adapt) = (
        layer(widths, depth, rank, each, setup.device, setup.dtype)
        for each in (torch.float64, setup.dtype, setup.dtype)
    )
    fused = make_matmul(
        base, setup, backend.launch, adapt=adapt, activation=activation, may_split=not activation
    )
    for num_rows in (1, 37, 130, 700) if is_gpu else (19,):
        x, slots = inputs(num_rows, depth, setup)
        truth = reference(*exact, activation, x.double(), slots)
        theirs = (reference(*same, activation, x, slots) - truth).abs().max()
        assert (fused.under(slots)(x).sum(0) - truth).abs().max() <= 2 * theirs + 5e-5
        if not activation:
            stream = torch.zeros_like(truth, dtype=x.dtype)
            partials = fused.under(slots).onto(stream, x, None)
            got = stream if partials is None else partials.sum(0)
            assert (got - truth).abs().max() <= 2 * theirs + 5e-5


@pytest.mark.gpu
def test_in_deterministic_mode_neither_the_batch_nor_the_slot_changes_a_bit(target, backend):
    if target.device != "cuda":
        pytest.skip("pass --device cuda")
    setup = replace(part_setup(backend, dtype="bfloat16"), options=core.Options(deterministic=True))
    base, adapt = layer((512, 512), 1024, 24, setup.dtype, setup.device, setup.dtype)
    adapt.down[4], adapt.up[4] = adapt.down[3], adapt.up[3]
    fused = make_matmul(base, setup, backend.launch, adapt=adapt, activation=GATED)
    x, slots = inputs(700, 1024, setup)
    whole = fused.under(slots)(x)[0]
    slots[slots == 3] = 4
    for rows in (slice(0, 1), slice(7, 50), slice(190, 330)):
        assert torch.equal(fused.under(slots[rows])(x[rows].clone())[0], whole[rows])
