"""What conformance leaves out: the other settings, and one sequence's NaN among sound ones."""

import math

import pytest

from ferrule.backend import AttentionSpec, CacheSpec, Options
from ferrule.cli.bench.shapes import SHAPES
from ferrule.conformance import CHECKS, Target
from ferrule.conformance.attention_rig import AttentionRig
from ferrule.models.config import ModelConfig
from ferrule.weights.source import ModelSource
from ferrule.worker.memory_plan import memory_plan
from ferrule.worker.protocol import WorkerConfig
from ferrule_hpu.backend import HpuBackend

SPEC = AttentionSpec(num_heads=4, scale=0.2, cache=CacheSpec(num_kv_heads=2, head_dim=16))


@pytest.mark.parametrize("option", ["prompt_use_fusedsdpa", "fp32_softmax"])
@pytest.mark.parametrize("name", ["mixed-steps/bfloat16", "sinks-unfused"])
def test_the_other_kernels_conform(gaudi, option, name):
    (check,) = [check for check in CHECKS if check.name == f"attention/{name}"]
    with Target("hpu", {option: False}) as target:
        check.run(target)
    gaudi.card.launch()
    assert ("hpu::sdpa_fwd" in gaudi.card.ops) == (option != "prompt_use_fusedsdpa")


def test_the_mask_of_a_long_prompt_is_never_held_in_float32():
    sizes = {"decode_bs": 1, "decode_block": 1, "prompt_query": 2048, "prompt_ctx": 1024}
    options = {f"{name}_bucket_{end}": n for name, n in sizes.items() for end in ("min", "max")}
    config = WorkerConfig(
        source=ModelSource("8b"), device="hpu", options=Options(backend_options=options)
    )
    plan = memory_plan(config, ModelConfig("8b", SHAPES["llama-3.1-8b"]), 96 * 2**30)
    assert plan.steps[-1].largest.nbytes == 2048 * (16 + 1024) * 128 * 2


@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize("channel", [0, 70, -1], ids=["query", "key", "value"])
def test_a_nan_reaches_all_later_tokens_of_its_sequence_and_no_other(gaudi, fault, channel):
    rig = AttentionRig(HpuBackend(Options()), [SPEC], rotary_dim=16, num_blocks=8)
    before, spoilt, after = (rig.context(10) for _ in range(3))
    spoilt.qkv[0][2, channel] = fault
    is_nan, verify = [], rig._verify

    def verify_the_sound(layer, context, got, layout):
        if context is spoilt:
            is_nan.extend(got.isnan().all(1).tolist())
        else:
            verify(layer, context, got, layout)

    rig._verify = verify_the_sound
    for count in (4, 4, 1, 1):
        rig.step([(context, count) for context in (before, spoilt, after)])
    assert is_nan == [False] * 2 + [True] * 8
