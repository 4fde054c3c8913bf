"""The other tests prove something only if the stand-in refuses what a card would."""

import pytest
import torch

from ferrule_hpu.bridge import Bridge


def experts(bridge, x, count, activation="silu"):
    weights = [x] * count, [x[:, :2]] * count
    return bridge.experts(x, x.long(), x, *weights, activation=activation, first=0)


REFUSED = {
    "float64": (lambda x, _: x.double(), "uses float64"),
    "int64 arithmetic": (lambda x, _: x.long() + 1, "computes in int64"),
    "int64 data": (lambda x, _: x.long().gather(0, x.long()), "computes in int64"),
    "int64 equality": (lambda x, _: x.long() == 1, "computes in int64"),
    "float16 SiLU": (lambda x, _: torch.nn.functional.silu(x.half()), "no float16 kernel"),
    "e4m3": (lambda x, _: x.to(torch.float8_e4m3fn), "ends at 240"),
    "a sum of bytes": (lambda x, _: x.byte() + 1, "no kernel for bytes"),
    "an int16 shift": (lambda x, _: x.short() << 1, "no int16 kernel"),
    "a boolean mask": (lambda x, _: x[x > 0], "no static shape"),
    "six axes": (lambda x, _: x.view(2, 2, 2, 2, 1, 1) + 1, "more than 5 axes"),
    "a bit cast": (lambda x, _: x.view(torch.int32), "as another dtype"),
    "a read in a graph": (lambda x, b: b.graphed(lambda y: y.sum().item())(x), "read a value"),
    "a mask of 2-D": (lambda x, b: b.sdpa(*[x[None, None]] * 3, x, 1.0, "None"), "is 4-D"),
    "a bfloat16 softmax": (lambda x, b: b.sdpa(*[x[None, None]] * 4, 1.0, "fast"), "is not for"),
    "65 experts": (lambda x, b: experts(b, x, 65), "up to 64 experts"),
    "a sigmoid in experts": (lambda x, b: experts(b, x, 1, "sigmoid"), "is unknown"),
    "half the angles": (lambda x, b: b.rotate(x[:, None], *[x[:, None, :2]] * 2), "as wide as"),
}


@pytest.fixture
def bridge(gaudi):
    bridge = Bridge()
    bridge.start()
    return bridge


@pytest.mark.parametrize("case", REFUSED)
def test_it_refuses(gaudi, bridge, case):
    attempt, message = REFUSED[case]
    with pytest.raises((RuntimeError, ValueError), match=message):
        attempt(torch.ones(4, 4, device=gaudi.DEVICE), bridge)


@pytest.mark.parametrize(
    ("reduce", "include_self", "is_native"),
    [("amax", True, True), ("amax", False, False), ("amin", True, False)],
)
def test_one_kind_of_index_reduce_stays_on_the_card(gaudi, bridge, reduce, include_self, is_native):
    x, index = torch.ones(4, device=gaudi.DEVICE), torch.zeros(4, dtype=torch.int32)
    x.index_reduce_(0, index, x.clone(), reduce, include_self=include_self)
    assert bridge.host_fallbacks() == (set() if is_native else {"index_reduce_"})


def test_each_new_shape_or_constant_compiles_once(gaudi, bridge):
    counts = []
    for size, factor in [(4, 2), (4, 2), (5, 2), (5, 3), (4, 2)]:
        torch.ones(size, device=gaudi.DEVICE).mul(factor)
        bridge.mark_step()
        counts.append(bridge.num_compilations())
    assert counts == [1, 1, 2, 3, 3]


def test_a_replay_runs_no_python_and_fills_the_same_outputs(gaudi, bridge):
    factors = [2, 3]
    graph = bridge.graphed(lambda x: [x * factors.pop(0)])
    (first,) = graph(torch.ones(1, device=gaudi.DEVICE))
    (second,) = graph(torch.full((1,), 5.0, device=gaudi.DEVICE))
    assert second is first
    assert (second.item(), factors) == (10, [3])


@pytest.mark.parametrize("other", [torch.bfloat16, torch.float32])
def test_a_float32_operand_widens_a_kernels_result_and_the_bridge_narrows_it(gaudi, bridge, other):
    from habana_frameworks.torch.hpex import kernels, normalization

    x = torch.ones(4, 1, 4, dtype=torch.bfloat16, device=gaudi.DEVICE)
    angles, mode = x.to(other), kernels.RotaryPosEmbeddingMode.BLOCKWISE
    gain = angles[0, 0]
    assert normalization.FusedRMSNorm.apply(x, gain, 1e-6).dtype == other
    assert kernels.apply_rotary_pos_emb(x, angles, angles, None, 0, mode).dtype == other
    assert bridge.rms_norm(x[:, 0], gain, 1e-6).dtype == torch.bfloat16
    assert bridge.rotate(x, angles, angles).dtype == torch.bfloat16
