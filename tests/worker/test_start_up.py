"""Sizing, warm-up and refusals, on the portable backend with one part changed at a time."""

import json
import logging
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ferrule.backend import (
    Attention,
    Backend,
    Buckets,
    Graphs,
    Memory,
    Options,
    Rotary,
    SamplingStages,
    Shape,
    cgroups,
)
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from ferrule.weights.source import ModelSource
from ferrule.worker import worker
from ferrule.worker.protocol import SamplerSettings, WorkerConfig

CONFIG = {
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}
BLOCK_BYTES = 2 * 16 * 2 * 32 * 4


class Portable(Backend):
    device = torch.device("cpu")
    max_num_batched_tokens = 32
    max_num_seqs = 4


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    monkeypatch.setattr(logging.getLogger("ferrule"), "propagate", True)

    def start(backend=Portable, **fields):
        monkeypatch.setattr(worker, "create_backend", lambda _, options: ("toy", backend(options)))
        fields = {"dtype": "float32", "load_format": "dummy"} | fields
        return Engine(worker.Worker(WorkerConfig(source=ModelSource(str(tmp_path)), **fields)))

    return start


def generate(engine, prompt_len=20, **fields):
    prompt_ids = np.arange(prompt_len, dtype=np.int32)
    engine.add(Request(request_id="a", prompt_ids=prompt_ids, seed=1, max_tokens=None, **fields))
    token_ids = []
    while engine.has_unfinished:
        token_ids += [token_id for update in engine.step() for token_id in update.token_ids]
    return token_ids


def with_buckets(shapes, fails=lambda bucket: False):
    class Compiler(Graphs):
        def buckets(self):
            return Buckets(Shape(*shape) for shape in shapes)

        def compile(self, step, bucket, example):
            if fails(bucket):
                raise RuntimeError("status 26")
            return step

    return type("Compiling", (Portable,), {"graphs": lambda self, setup: Compiler(setup)})


def with_memory(free, reserve=0):
    class Report(Memory):
        def free_bytes(self):
            return free

        def reserve_bytes(self):
            return reserve

        def peak_bytes(self, run):
            assert super().peak_bytes(run) > 32 * 50 * 4  # at least the logits
            return 3 * BLOCK_BYTES

    return type("Measured", (Portable,), {"memory": lambda self, setup: Report(setup)})


def test_the_cache_gets_what_the_peak_and_the_reserve_leave(start, caplog):
    with caplog.at_level(logging.INFO, "ferrule"):
        engine = start(with_memory(free=20 * BLOCK_BYTES, reserve=4 * BLOCK_BYTES))
    assert engine.info.num_blocks == 20 - 3 - 4 - 1
    assert "KV cache: 192 tokens in 12 blocks" in caplog.text


def test_too_little_memory_names_the_sizes_and_the_way_out(start):
    with pytest.raises(ValueError, match=r"16\.0 KiB is free.*24\.0 KiB.*gpu_memory_utilization"):
        start(with_memory(free=2 * BLOCK_BYTES))


def test_an_explicit_cache_size_includes_the_spare_block(start):
    assert start(kv_cache_bytes=10 * BLOCK_BYTES).info.num_blocks == 9


def test_an_explicit_cache_size_is_checked_against_the_memory_and_int32(start, caplog):
    start(with_memory(free=4 * BLOCK_BYTES), num_blocks=4)
    assert "may run out" not in caplog.text
    start(with_memory(free=4 * BLOCK_BYTES), num_blocks=5)
    assert "override asks for a KV cache of 40.0 KiB and 32.0 KiB is free" in caplog.text
    for size in ({"num_blocks": 2**27}, {"kv_cache_bytes": 2**62}):
        with pytest.raises(ValueError, match="blocks and the limit is 134,217,727"):
            start(**size)


def test_buckets_above_the_budget_or_that_fail_are_named_and_left_out(start, caplog):
    shapes = [(1, 1, 1, 4, 4), (8, 1, 8, 4, 4), (16, 1, 16, 4, 4), (200, 1, 200, 4, 4)]
    engine = start(with_buckets(shapes, fails=lambda bucket: bucket.num_tokens == 16))
    assert engine.info.buckets.shapes == tuple(shapes[:2])
    assert "max_num_batched_tokens is 32: 200 tokens" in caplog.text
    assert "failed to compile: 16 tokens" in caplog.text
    assert "status 26" in caplog.text
    assert generate(engine) == generate(start())


def test_a_bucket_is_added_when_none_reaches_the_full_context(start, caplog):
    engine = start(with_buckets([(8, 1, 8, 2, 2)]))
    assert "one is added" in caplog.text
    assert generate(engine) == generate(start())


def test_the_context_is_lowered_when_no_longer_bucket_compiles(start, caplog):
    engine = start(with_buckets([(8, 1, 8, 2, 2)], fails=lambda bucket: bucket.max_seq_blocks > 2))
    assert "max_model_len is lowered from 64 to 32" in caplog.text
    assert generate(engine) == generate(start())[:12]


def test_with_no_bucket_left_the_error_says_what_to_change(start):
    with pytest.raises(RuntimeError, match=r"no bucket compiled.*lower max_model_len"):
        start(with_buckets([(8, 1, 8, 4, 4)], fails=lambda bucket: True))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"options": Options(deterministic=True)}, "toy backend does not support deterministic"),
        ({"options": Options(backend_options={"tiles": 2})}, "no option 'tiles'; did you .*'tile'"),
        (
            {"options": Options(backend_options={"x": 2})},
            "toy backend has no option 'x'; it has tile",
        ),
        ({"dtype": "float16"}, "dtype='float16' is not supported by toy; use one of float32"),
        ({"block_size": 24}, "block_size=24 is not supported by toy; use one of 8, 16"),
        ({"max_model_len": 65}, "max_model_len=65 exceeds the model's context of 64"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 8}, "8 is below .*=64"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weight_is_read(start, fields, message):
    backend = type("Narrow", (Portable,), {"dtypes": (torch.float32,), "option_names": {"tile"}})
    with pytest.raises(ValueError, match=message):
        start(backend, load_format="safetensors", **fields)  # the folder has no weights


@pytest.mark.parametrize(
    ("saved", "chosen"), [("float32", "bfloat16"), ("float16", "float16"), (None, "bfloat16")]
)
def test_auto_dtype_keeps_a_16_bit_checkpoint_and_narrows_others(start, saved, chosen):
    assert start(dtype="auto", hf_overrides={"torch_dtype": saved}).info.dtype == chosen


def test_lowering_goes_top_down_and_stops_at_a_replacement(start, caplog):
    offered = []

    class Kernel(torch.nn.Module):
        def __init__(self, region):
            super().__init__()
            self.forward = region.forward

    class Lowering(Portable):
        def lower(self, module, setup):
            offered.append(type(module).__name__)
            return Kernel(module) if offered.count("Region") == 1 else module

    with caplog.at_level(logging.INFO, "ferrule"):
        engine = start(Lowering)
    attention = ["Norm", "Linear", "Split", "Rotary", "Rotary", "Attend", "Linear", "Add"]
    layer = ["Region", *attention, "Norm", "Linear", "Activation", "Linear", "Add"]
    assert offered == ["Graph", "Embedding", "Region", *layer, "SelectRows", "Norm", "Linear"]
    assert re.search(r"ops fall back .*: 5 Linear, 3 Norm, .* 1 SelectRows\n", caplog.text)
    assert generate(engine) == generate(start())


def test_weights_loaded_on_the_host_all_move_and_stay_tied(start):
    class Elsewhere(Portable):
        device = torch.device("meta")
        loads_on_host = True

        def lower(self, graph, setup):
            embedding, norm, qkv, *_, head = ops = [node.op for node in graph.nodes]
            (table,) = {op.cos_sin for op in ops if isinstance(op, Rotary)}
            assert head.weight is embedding.weight
            tensors = head.weight.data, norm.weight, table, qkv.bias, *graph.weights.values()
            raise LookupError({tensor.device.type for tensor in tensors})

    with pytest.raises(LookupError, match=r"^{'meta'}$"):
        start(Elsewhere, hf_overrides={"tie_word_embeddings": True, "attention_bias": True})


def test_a_bucket_that_fails_in_the_profile_is_dropped_and_its_peak_forgotten(start, caplog):
    attempts = []

    class Hungry(Attention):
        def attend(self, query, *others):
            if len(query) == 16:
                attempts.append(torch.empty(100 * BLOCK_BYTES, dtype=torch.int8).shape)
                raise MemoryError
            return super().attend(query, *others)

    class Profiled(with_buckets([(8, 1, 8, 4, 4), (16, 1, 16, 4, 4)])):
        def attention(self, setup):
            return Hungry(setup)

        def memory(self, setup):
            return type("Small", (Memory,), {"free_bytes": lambda _: 50 * BLOCK_BYTES})(setup)

    assert generate(start(Profiled)) == generate(start())
    assert len(attempts) == caplog.text.count("failed to compile: 16 tokens") == 1


def with_counted_programs(runs, **attributes):
    """`runs` gets a count for each program, in the order of compilation."""

    class Counting(Graphs):
        def buckets(self):
            return Buckets([Shape(1, 1, 1, 4, 4), Shape(8, 1, 8, 4, 4)])

        def compile(self, step, bucket, example):
            index = len(runs)
            runs.append(0)

            def program(packed):
                runs[index] += 1
                return step(packed)

            return program

    graphs = type("Custom", (Counting,), attributes)
    return type("Compiling", (Portable,), {"graphs": lambda self, setup: graphs(setup)})


@pytest.mark.parametrize(("top_k", "expected"), [(0, [1, 1, 1, 64]), (3, [1, 1, 64, 1])])
def test_a_step_takes_the_lightest_program_that_has_its_stages(start, top_k, expected):
    runs, settings = [], SamplerSettings(top_k=top_k)
    engine = start(with_counted_programs(runs, light_sampling=lambda *_: [SamplingStages.NOISE]))
    assert generate(engine, 1, settings=settings) == generate(start(), 1, settings=settings)
    assert runs == expected


def test_only_many_decodes_that_cannot_branch_get_a_light_program():
    graphs = Graphs(None)
    few, many, prompts = Shape(8, 8, 1, 4, 32), Shape(9, 9, 1, 4, 36), Shape(32, 9, 8, 4, 36)
    assert graphs.light_sampling(many) == []
    graphs.can_branch = False
    assert graphs.light_sampling(many) == [SamplingStages.NOISE]
    assert graphs.light_sampling(few) == graphs.light_sampling(prompts) == []


def test_without_warm_up_a_bucket_compiles_once_on_first_use(start):
    runs = []
    engine = start(with_counted_programs(runs, skips_warm_up=True))
    assert runs == []
    assert generate(engine, 1) == generate(start(), 1)
    assert runs == [64]


@pytest.mark.parametrize(
    ("is_terminal", "show_progress", "is_shown"),
    [(True, True, True), (True, False, False), (False, True, False)],
)
def test_warm_up_shows_a_bar_on_a_terminal(start, capsys, is_terminal, show_progress, is_shown):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stderr.isatty", lambda: is_terminal)
        start(with_buckets([(1, 1, 1, 4, 4), (8, 1, 8, 4, 4)]), show_progress=show_progress)
    shown = capsys.readouterr().err
    assert ("Warming up: 100%" in shown and "2/2" in shown) == is_shown


@pytest.mark.parametrize(("chosen", "expected"), [("", 1), ("3", 3)])
def test_pytorchs_threads_keep_to_a_containers_quota(start, monkeypatch, request, chosen, expected):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 1.5)
    start()
    assert torch.get_num_threads() == expected


def test_the_portable_memory_keeps_to_a_containers_limit(monkeypatch):
    monkeypatch.setattr(cgroups, "free_bytes", lambda: 1000)
    setup = SimpleNamespace(options=Options(memory_utilization=0.5))
    assert Memory(setup).free_bytes() == 500
