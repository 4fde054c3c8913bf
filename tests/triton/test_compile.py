"""With no GPU: every kernel compiles for the real chips, and warm-up meets every variant."""

import itertools
import json
import re
import subprocess

import numpy as np
import pytest
import torch
import triton
from triton.runtime import _async_compile

from ferrule.backend import Memory, Options, cgroups
from ferrule.cli.bench.shapes import ALL_SHAPES, SHAPES
from ferrule.conformance.target import part_setup
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.worker import Worker
from ferrule_cuda._gpu.chip import Chip, Launcher
from ferrule_cuda._gpu.kernels.sampling import _resolve, resolve
from ferrule_cuda._gpu.packing import CODINGS
from ferrule_cuda.backend import GLUON_RELEASES
from tests.support.tiny_models import NEMOTRON_3_NANO
from tests.triton import small_graphs
from tests.triton.small_graphs import CACHE, Builder
from tests.triton.stand_ins import Driver, Recorded, Recorder, installed

# For sm_80 the bound is that of sm_86 and sm_89, which get the same tiles.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
# Ada and the two kinds of Blackwell have sm_80's tiles too, and multiply FP8.
LATER = {89: 99 * 1024, 100: 227 * 1024, 120: 99 * 1024}
MODELS = SHAPES | {
    "windowed-heads-of-256": SHAPES["qwen2-7b"]
    | {"head_dim": 256, "use_sliding_window": True, "max_window_layers": 1, "vocab_size": 50_277}
}
# Between them, these take each branch of the norm, rotary and routing kernels.
ZOO = {
    name: SHAPES["llama-3.2-1b"] | {"rope_parameters": None, "model_type": kind} | fields
    for name, (kind, fields) in {
        "gemma2": ("gemma2", {"head_dim": 256}),
        "gemma3": ("gemma3_text", {"head_dim": 256, "sliding_window_pattern": 2}),
        "opt-350m": (
            "opt",
            {"ffn_dim": 4096, "do_layer_norm_before": False, "word_embed_proj_dim": 512},
        ),
        "phimoe": (
            "phimoe",
            {"num_local_experts": 16, "intermediate_size": 6400, "lm_head_bias": True},
        ),
        "gpt-oss": ("gpt_oss", ALL_SHAPES["gpt-oss-20b"]),
        "llama4": (
            "llama4_text",
            {"num_local_experts": 16, "no_rope_layer_interval": 2, "head_dim": 128},
        ),
    }.items()
}

# With their published sizes, in a few layers.
HYBRIDS = {
    "qwen3.5-9b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "vocab_size": 248_320,
        "full_attention_interval": 2,
    },
    "nemotron-h-8b": {
        "model_type": "nemotron_h",
        "hidden_size": 4096,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "vocab_size": 131_072,
        "hybrid_override_pattern": "M*-",
    },
    "lfm2-1.2b": {
        "model_type": "lfm2",
        "hidden_size": 2048,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "vocab_size": 65_536,
        "full_attn_idxs": [1],
    },
}

MIXED = {"nemotron-3-nano": NEMOTRON_3_NANO | {"hybrid_override_pattern": "M*E"}}

# Heads of 512, as latents and as they are.
WIDE = {
    name: ALL_SHAPES[name] | {"layer_types": None} for name in ("glm-4.7-flash", "gemma-4-26b-a4b")
}
WIDE["deepseek-v3"] = WIDE["glm-4.7-flash"] | {
    "num_attention_heads": 128,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
WIDE["deepseek-v3 on four ranks"] = WIDE["deepseek-v3"] | {"num_attention_heads": 32}

MODES = {
    "plain": Options(),
    "deterministic": Options(deterministic=True),
    "fp8": Options(quantization="fp8", fp8_cache=True),
    "lora": Options(num_adapter_slots=8, max_adapter_rank=16),
}
# With no data to round, a model can be said to have any format.
QUANTISED = {format: Options(quantization=format) for format in CODINGS} | {
    "deterministic q4_k": Options(quantization="q4_k", deterministic=True)
}
FP8_WEIGHTS = {"fp8 weights": Options(quantization="fp8")}  # only a Hopper has the FP8 cache


@pytest.fixture
def recording(monkeypatch):
    def recording(capability):
        monkeypatch.setattr(triton.runtime.driver, "_active", Driver(capability))
        is_hopper = capability == 90
        has_gluon = is_hopper and triton.__version__.startswith(GLUON_RELEASES)
        has_fp8 = capability >= 89
        chip = Chip(num_cores=132, is_hopper=is_hopper, has_gluon=has_gluon, has_fp8=has_fp8)
        recorder = Recorder(chip)
        monkeypatch.setattr(Recorded, "recorder", recorder, raising=False)
        return recorder

    return recording


@pytest.fixture
def start(tmp_path, recording):
    def start(capability, model, dtype="auto", mode="plain", **limits):
        recorder = recording(capability)
        (tmp_path / "config.json").write_text(
            json.dumps((MODELS | ZOO | HYBRIDS | MIXED | WIDE)[model] | {"num_hidden_layers": 2})
        )
        with installed("Recorded") as device:
            config = WorkerConfig(
                source=ModelSource(str(tmp_path)),
                device=device,
                options=(MODES | QUANTISED | FP8_WEIGHTS)[mode],
                dtype=dtype,
                load_format="dummy",
                max_model_len=2048,
                **{"num_blocks": 4096} | limits,
            )
            return Worker(config), recorder

    return start


def compile_cases():
    quick = [(90, "llama-3.2-1b", "bfloat16", "plain"), (80, "pythia-2.8b", "float16", "plain")]
    dtypes = ("bfloat16", "float16", "float32")
    for case in itertools.product(SHARED_BYTES, MODELS, dtypes, MODES):
        if case[-1] != "fp8" or (case[0] == 90 and "float32" not in case):
            yield pytest.param(*case, marks=[] if case in quick else [pytest.mark.slow])
    for capability, model in itertools.product(SHARED_BYTES, ZOO):
        yield pytest.param(capability, model, "bfloat16", "plain", marks=pytest.mark.slow)


@pytest.mark.parametrize(("capability", "model", "dtype", "mode"), list(compile_cases()))
def test_every_variant_compiles_and_fits(start, capability, model, dtype, mode):
    _, recorder = start(capability, model, dtype, mode)
    assert len(recorder.launches) > 8
    assert_compile(recorder, capability)


@pytest.mark.parametrize(
    ("capability", "dtype", "names"),
    [
        (
            90,
            "bfloat16",
            (
                "_add_and_normalise",
                "_normalise_groups",
                "_pick",
                "_pointwise",
                "_rotate",
                "_rotate_and_store",
            ),
        ),
        pytest.param(90, "bfloat16", None, marks=pytest.mark.slow),
        pytest.param(90, "float32", None, marks=pytest.mark.slow),
        pytest.param(80, "float16", None, marks=pytest.mark.slow),
    ],
)
def test_the_kernels_of_every_rule_compile(recording, capability, dtype, names):
    recorder, backend = recording(capability), Recorded(Options())
    setup = part_setup(backend, dtype=dtype, cache_groups=(CACHE,))
    for build, _ in small_graphs.MODELS.values():
        graph = backend.lower(build(Builder(setup.device, setup.dtype, setup.dtype)), setup)
        small_graphs.step(graph, backend.attention(setup))
    if names:
        recorder.keep(*names)
        assert {kernel.__name__ for kernel, *_ in recorder.launches} == set(names)
    assert_compile(recorder, capability)


@pytest.mark.parametrize(
    ("capability", "model", "dtype"),
    [
        pytest.param(
            *case, marks=[] if case == (90, "qwen3.5-9b", "bfloat16") else pytest.mark.slow
        )
        for case in itertools.product(SHARED_BYTES, HYBRIDS, ("bfloat16", "float32"))
    ],
)
def test_a_recurrent_state_stays_in_registers(start, tmp_path, capability, model, dtype):
    _, recorder = start(capability, model, dtype)
    recorder.keep("_convolve", "scan_tokens", "_prepare_chunks", "_scan_chunks")
    assert len(recorder.launches) == (
        3 if "lfm2" in model else 4 if dtype == "float32" else 6
    )  # for decodes, for drafts, and for prompts
    assert_compile(recorder, capability)
    for kernel in recorder.build() if dtype != "float32" else ():
        (cubin := tmp_path / "cubin").write_bytes(kernel.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin], text=True)
        assert " STACK:0 " in usage


@pytest.mark.slow
@pytest.mark.parametrize("model", WIDE)
@pytest.mark.parametrize(
    ("capability", "dtype", "mode"),
    [
        (90, "bfloat16", "plain"),
        (90, "bfloat16", "deterministic"),
        (90, "float32", "plain"),
        (80, "bfloat16", "plain"),
    ],
)
def test_wide_heads_fit(start, capability, model, dtype, mode):
    _, recorder = start(capability, model, dtype, mode)
    own = "_multiply_heads", "_store_latent", "_expand_latents", "_rotate_and_store"
    recorder.keep("_attend", "_attend_wide", "_merge", "_add_and_normalise", *own)
    assert_compile(recorder, capability)


def assert_compile(recorder, capability):
    for kernel in recorder.build():
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= (SHARED_BYTES | LATER)[capability], kernel.name
        assert "tf32" not in kernel.asm["ptx"], kernel.name
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == (capability == 90), kernel.name


@pytest.mark.slow
@pytest.mark.parametrize("capability", LATER)
@pytest.mark.parametrize(
    ("model", "format"),
    [("llama-3.2-1b", "plain"), *(("qwen3-30b-a3b", x) for x in ("fp8 weights", *CODINGS))],
)
def test_ada_and_blackwell_have_every_format(start, capability, model, format):
    _, recorder = start(capability, model, "bfloat16", format)
    if format in CODINGS:
        recorder.keep("_multiply_blocks", "_multiply_grouped", "_dequantize")
        recorder.keep_one_of_each()
        assert len(recorder.launches) == 3
    assert_compile(recorder, capability)


def test_a_tile_is_freed_only_once_all_its_warps_have_read_it(start):
    """One thread signals for its group of warps, and it is Triton that makes it wait for them."""
    _, recorder = start(90, "llama-3.2-1b", "bfloat16")
    if not recorder.chip.has_gluon:
        pytest.skip(f"Triton {triton.__version__} is not in GLUON_RELEASES")
    recorder.keep("_attend_wide")
    (kernel,) = recorder.build()
    events = re.findall(r"\s(bar\.sync|mbarrier\.arrive|wgmma|\$L__BB)", kernel.asm["ptx"])
    before = {first for first, then in itertools.pairwise(events) if then == "mbarrier.arrive"}
    assert before == {"bar.sync"}


def unpacking_cases():
    cases = [(c, "llama-3.1-8b", "bfloat16", f) for c in SHARED_BYTES for f in QUANTISED]
    cases += [(c, "pythia-2.8b", t, "q6_k") for c in SHARED_BYTES for t in ("float16", "float32")]
    cases += [
        (c, "qwen3-30b-a3b", "bfloat16", f) for c in SHARED_BYTES for f in ("plain", "q8_0", "q6_k")
    ]
    cases += [(90, "qwen3-30b-a3b", "bfloat16", "fp8")]
    cases += [(90, model, "bfloat16", "plain") for model in ("gpt-oss", "llama4")]
    cases += [
        (c, "nemotron-3-nano", "bfloat16", f) for c in SHARED_BYTES for f in ("plain", "q8_0")
    ]
    cases += [(90, "nemotron-3-nano", "bfloat16", "fp8")]
    cases += [(90, "gpt-oss", "bfloat16", "mxfp4"), (90, "llama4", "float16", "q4_0")]
    yield from (pytest.param(*case, 512, marks=pytest.mark.slow) for case in cases)
    yield 90, "qwen3-30b-a3b", "bfloat16", "q4_k", 16
    yield pytest.param(90, "llama-3.2-1b", "float16", "q8_0", 16, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("capability", "model", "dtype", "mode", "num_rows"), list(unpacking_cases())
)
def test_experts_and_blocks_stream_through_registers(
    start, tmp_path, capability, model, dtype, mode, num_rows
):
    limits = {} if num_rows > 16 else {"max_num_batched_tokens": 16, "max_num_seqs": 16}
    _, recorder = start(capability, model, dtype, mode, **limits)
    by_hand = "_multiply_row", "multiply_picked", "multiply_rows", "multiply_groups"
    by_hand += "multiply_vector", "multiply_experts"
    recorder.keep("_multiply_blocks", "_multiply_grouped", "_dequantize", *by_hand)
    assert recorder.launches
    for kernel in recorder.build():
        what = f"{kernel.name} {kernel.src.constants}"
        assert kernel.metadata.shared <= SHARED_BYTES[capability], what
        assert "tf32" not in kernel.asm["ptx"], what
        if dtype == "float32" or kernel.name == "_dequantize":
            continue
        (cubin := tmp_path / "cubin").write_bytes(kernel.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        assert " STACK:0 " in subprocess.check_output([tool, "-res-usage", cubin], text=True), what
        if kernel.name in by_hand:  # Triton does not arrange their loads
            continue
        loop = re.search(r"scf\.for .*?scf\.yield", kernel.asm["ttgir"], re.S)[0]
        assert "async_copy_global_to_local" in loop, what
        assert not re.search(r"local_alloc|tt\.load", loop), what
        assert "convert_layout" not in loop or mode == "fp8", (
            what
        )  # there it only renames registers
        assert "cvt.rn.f32.s32" not in kernel.asm["ptx"], what


@pytest.mark.parametrize(
    ("model", "mode", "limits"),
    [
        ("qwen3-30b-a3b", "plain", {"max_num_seqs": 150}),
        ("qwen3-30b-a3b", "q4_k", {}),
        ("qwen2-7b", "q8_0", {"max_num_seqs": 600}),
        ("gemma3", "plain", {"max_num_seqs": 20}),
        ("llama-3.1-8b", "plain", {"max_num_seqs": 600}),
        ("qwen2-7b", "fp8", {}),
        ("llama-3.2-1b", "lora", {"max_num_seqs": 600}),
        ("pythia-2.8b", "deterministic", {"max_num_seqs": 3, "max_num_batched_tokens": 100}),
        ("windowed-heads-of-256", "plain", {"max_num_seqs": 150}),
        ("qwen3.5-9b", "plain", {"max_num_seqs": 150}),
        pytest.param("glm-4.7-flash", "plain", {"max_num_seqs": 600}, marks=pytest.mark.slow),
        pytest.param("gemma-4-26b-a4b", "fp8", {"max_num_seqs": 150}, marks=pytest.mark.slow),
        pytest.param("nemotron-h-8b", "lora", {}, marks=pytest.mark.slow),
        pytest.param("nemotron-3-nano", "plain", {"max_num_seqs": 150}, marks=pytest.mark.slow),
        pytest.param("deepseek-v3 on four ranks", "plain", {}, marks=pytest.mark.slow),
        pytest.param("gpt-oss", "plain", {"max_num_seqs": 150}, marks=pytest.mark.slow),
        pytest.param("llama4", "plain", {"max_num_seqs": 150}, marks=pytest.mark.slow),
        pytest.param("lfm2-1.2b", "deterministic", {}, marks=pytest.mark.slow),
    ],
)
def test_no_step_needs_a_variant_that_warm_up_missed(start, model, mode, limits):
    """Graphs are left out, as with `enforce_eager`, so steps come in every size and alignment."""
    worker, _ = start(90, model, mode=mode, **limits)
    engine, random = Engine(worker), np.random.default_rng(0)
    for index, (length, n) in enumerate([(1, 1), (16, 1), (300, 40), (1500, 1), (33, 270), (2, 9)]):
        prompt = random.integers(1000, size=length, dtype=np.int32)
        n = min(n, 4 * worker.info.max_num_seqs)
        engine.add(Request(request_id=str(index), prompt_ids=prompt, n=n, max_tokens=1 + index))
        engine.step()
    while engine.has_unfinished:
        engine.step()
    for length in (1, 2, 17, 33, 70, 130, 250, 300, 384, 500, 600):  # a step each
        prompt = random.integers(1000, size=length, dtype=np.int32)
        engine.add(Request(request_id="lone", prompt_ids=prompt, max_tokens=1))
        while engine.has_unfinished:
            engine.step()
    assert engine.stats().num_steps > 19
    assert engine.stats().num_late_compilations == 0


def test_warm_up_and_the_memory_profile_cover_dequantised_experts(start, monkeypatch):
    """They have 1,024 tokens each in the largest step, and stay packed in any shorter one."""
    peaks = []

    def peak_bytes(self, run, measure=Memory.peak_bytes):
        peaks.append(measure(self, run))
        return peaks[-1]

    monkeypatch.setattr(Memory, "peak_bytes", peak_bytes)
    monkeypatch.setattr(Memory, "free_bytes", lambda self: 2**36)
    for num_tokens in (16383, 16384):
        limits = {"max_num_batched_tokens": num_tokens, "max_num_seqs": 16, "num_blocks": None}
        worker, _ = start(90, "qwen3-30b-a3b", mode="q4_k", **limits)
    assert peaks[1] - peaks[0] > 128 * (2 * 768) * 2048 * 2  # the gates and ups, in bfloat16
    for num_tokens in (600, 1024, 16383, 16384):
        worker._runner.dummy_run(worker._runner.setup.limits.shape(num_tokens))
    assert worker.num_late_compilations() == 0


def test_building_ahead_compiles_and_launches_nothing(start):
    """The stand-in driver can neither load a kernel nor launch one."""
    start(90, "llama-3.2-1b")
    launch, token_ids = Launcher(Chip(num_cores=132)), torch.zeros(4, dtype=torch.int32)
    launch.build(lambda: resolve(launch, token_ids, token_ids))
    assert launch.num_variants == 0
    compiled, *_ = _resolve.device_caches[90]
    assert any("griddepcontrol" not in kernel.asm["ptx"] for kernel in compiled.values())


def test_an_interrupted_build_leaves_later_launches_alone(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(triton.AsyncCompileMode, "__exit__", interrupt)  # where it waits
    with pytest.raises(KeyboardInterrupt):
        Launcher(Chip(num_cores=1)).build(lambda: None)
    assert _async_compile.active_mode.get() is None


def test_the_build_keeps_to_a_containers_quota(monkeypatch):
    sizes = []
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 1.5)
    Launcher(Chip(num_cores=1)).build(
        lambda: sizes.append(_async_compile.active_mode.get().executor._max_workers)
    )
    assert sizes == [1]
