import json
import random
from types import SimpleNamespace

import numpy as np
import pytest

from ferrule.backend import Buckets, Shape, StepLimits
from ferrule.cli import main
from ferrule.cli.bench.workloads import WORKLOADS
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from ferrule.worker.protocol import StepResult
from ferrule_hpu.backend import HpuBackend
from ferrule_hpu.buckets import Bucketing, exponential, linear
from ferrule_hpu.settings import DIMENSIONS, read_settings
from tests.support.simulator import make_info

BUDGET, MAX_NUM_SEQS = HpuBackend.max_num_batched_tokens, HpuBackend.max_num_seqs


def buckets(
    options=None, *, max_model_len=131_072, num_kv_heads=8, budget=BUDGET, seqs=MAX_NUM_SEQS
):
    """By default for Llama 3.1 8B."""
    blocks = -(-max_model_len // 128)
    limits = StepLimits(max_num_tokens=budget, max_num_seqs=seqs, max_seq_blocks=blocks)
    block_bytes = 128 * 2 * num_kv_heads * 128 * 2
    return Buckets(Bucketing(read_settings(options or {}, {}), limits, 128, block_bytes).shapes())


@pytest.mark.parametrize(
    ("ladder", "bounds", "sizes"),
    [
        (linear, (2, 32, 64), [2, 4, 8, 16, 32, 64]),
        (linear, (128, 128, 512), [128, 256, 384, 512]),
        (linear, (0, 2, 5), [0, 2, 4, 5]),
        (linear, (100, 100, 100), [100]),
        (exponential, (128, 128, 1500), [128, 256, 512, 1024, 1500]),
        (exponential, (3, 8, 40), [3, 6, 16, 24, 40]),
        (exponential, (0, 4, 16), [0, 4, 8, 16]),
    ],
)
def test_ladders(ladder, bounds, sizes):
    assert ladder(*bounds) == sizes


@pytest.mark.parametrize("max_model_len", [4096, 8192, 32_768, 131_072])
@pytest.mark.parametrize("num_kv_heads", [4, 8, 32])
def test_an_8b_model_has_at_most_48_shapes(max_model_len, num_kv_heads):
    assert len(buckets(max_model_len=max_model_len, num_kv_heads=num_kv_heads).shapes) <= 48


def test_any_settings_stay_within_the_limits_and_take_a_prompt_to_full_length():
    draw = random.Random(0)
    for _ in range(300):
        options = {"bucketing_strategy": draw.choice(["exp", "lin"])} if draw.random() < 0.5 else {}
        for name in draw.sample(DIMENSIONS, draw.randint(0, 5)):
            low, high = sorted(draw.choice([1, 3, 100, 2048, 10**12]) for _ in range(2))
            given = {"min": low, "step": draw.choice([24, 128, 10**12]), "max": high}
            options |= {f"{name}_bucket_{k}": v for k, v in given.items() if draw.random() < 0.7}
        budget, blocks = draw.choice([5, 128, 1000]), draw.choice([1, 3, 40])
        seqs = min(budget, draw.choice([32, 70]))
        listed = buckets(options, max_model_len=128 * blocks, budget=budget, seqs=seqs)

        largest = Shape(budget, seqs, budget, blocks, seqs * blocks)
        assert all(largest.covers(shape) and min(shape) >= 1 for shape in listed.shapes), options
        assert listed.bucket(Shape(1, 1, 1, blocks, blocks)), options


def test_the_padding_on_mixed(record_property):
    """The real scheduler, with the cache that a card of 96 GiB leaves, and no model."""
    listed, steps = buckets(), []

    def execute(step):
        layout, blocks = step.layout, int((-(-step.layout.seq_lens // 128)).sum())
        steps.append(
            (len(step.token_ids), layout.bucket.num_tokens, blocks, layout.bucket.num_blocks)
        )
        return lambda: StepResult(np.zeros(len(step.sample_rows), np.int32), None)

    sizes = {"max_model_len": 131_072, "max_num_seqs": MAX_NUM_SEQS, "budget": BUDGET}
    info = make_info(block_size=128, num_blocks=3812, buckets=listed, overlap=0, **sizes)
    engine = Engine(SimpleNamespace(info=info, execute=execute))
    for index, (prompt_ids, max_tokens) in enumerate(WORKLOADS["mixed"].jobs(0)):
        prompt_ids = np.array(prompt_ids, np.int32)
        engine.add(Request(request_id=str(index), prompt_ids=prompt_ids, max_tokens=max_tokens))
    while engine.has_unfinished:
        engine.step()

    tokens, padded_tokens, blocks, padded_blocks = np.sum(steps, axis=0)
    wastes = 1 - tokens / padded_tokens, 1 - blocks / padded_blocks
    record_property(
        "measured",
        f"hpu, 8B on mixed: {len(listed.shapes)} shapes, {len(steps)} steps, padding is "
        "{:.1%} of tokens and {:.1%} of blocks".format(*wastes),
    )
    assert max(wastes) < 0.25  # what sizes that double would average


def test_flags_set_the_buckets_and_a_plan_needs_no_bridge(llama, capsys):
    options = {
        "bucketing_strategy": "lin",
        "decode_bs_bucket_min": 16,
        "prompt_query_bucket_step": 192,
    }
    words = f"plan {llama} --device hpu --device-memory 96GiB --max-model-len 128".split()
    words += ["--max-num-batched-tokens", "512", "--max-num-seqs", "32"]
    assert main([*words, "--backend-options", json.dumps(options)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    tokens = [int(row[1]) for row in rows if row and row[0].isdigit()]
    assert tokens == [16, 32, 128, 192, 384, 512]
