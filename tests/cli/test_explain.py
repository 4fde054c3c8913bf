"""`ferrule explain` against arithmetic done by hand, and against what a real start runs."""

import json
import re
from importlib.metadata import entry_points

import pytest
from gguf import GGMLQuantizationType as Type

from ferrule.backend import Backend
from ferrule.cli import main
from ferrule.cli.bench.shapes import SHAPES
from ferrule.worker import profile
from ferrule.worker.units import format_bytes
from tests.gguf import files
from tests.support.logprobs import small_worker
from tests.support.odd_model import save_odd_model
from tests.support.tiny_models import save_quick_llama

SEVENTY = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28_672}
SEVENTY = SHAPES["llama-3.1-8b"] | SEVENTY | {"num_attention_heads": 64}
SHORT = "--max-model-len=1024"


@pytest.fixture
def explain(capsys):
    def run(*words, status=0):
        assert main(["explain", "--device=cpu", *map(str, words)]) == status
        return capsys.readouterr()[bool(status)]

    return run


@pytest.fixture
def quick_trials(monkeypatch):
    monkeypatch.setattr(profile, "_SWEEP_BYTES", 2**22)
    monkeypatch.setattr(profile, "_MATRIX_SIZE", 256)


def config_only(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def row(out, name):
    """The columns that follow the first `name` at the start of a line."""
    return re.split(r"  +", re.search(rf"^ *{re.escape(name)} +(.*)", out, re.M)[1])


def titles(out):
    return re.findall(r"^(?:Input|Output|Layers? .*)$", out, re.M)


def test_a_70b_is_a_page_and_needs_only_its_config(explain, tmp_path):
    out = explain(config_only(tmp_path, SEVENTY), SHORT)
    assert titles(out) == ["Input", "Layers 0-78, each", "Layer 79", "Output"]
    assert len(out.splitlines()) < 35
    up = ["Norm Linear Activation", "mlp.gate_proj+up_proj 57344x8192", "896.0 MiB"]
    assert row(out, "e = matmul(d)") == up
    assert "Every op has a kernel." in out
    held, table, token = 2 * 70_553_706_496, 2 * 128_256 * 8192, 80 * 2 * 8 * 128 * 2
    assert row(out, "Weights") == [format_bytes(held - table)]
    assert row(out, "KV cache") == [format_bytes(511 * token), "320.0 KiB for each token"]


@pytest.mark.parametrize("device", sorted(entry_points(group="ferrule.backends").names))
def test_every_backend_explains_with_no_chip(explain, device):
    out = explain("--shape=llama-3.2-1b", f"--device={device}", SHORT)
    dtype, itemsize = ("float32", 4) if device == "onnx" else ("bfloat16", 2)
    assert f"on {device} in {dtype}" in out
    assert ("no planner" in out) == (device == "onnx")  # whose runtime chooses the kernels
    assert row(out, "Weights") == [format_bytes(itemsize * 1_235_814_400)]
    assert len(titles(out)) <= 5


@pytest.mark.parametrize(("batch", "num_read"), [(1, 8), (2, 15.5), (256, 128)])
def test_a_mixture_reads_only_the_experts_that_are_picked(explain, batch, num_read):
    four = '--hf-overrides={"num_hidden_layers": 4}'
    out = explain("--shape=qwen3-30b-a3b", four, f"--batch-size={batch}", SHORT)
    expert = 4 * 3 * 2048 * 768 * 2
    assert row(out, "Active experts") == [format_bytes(int(num_read * expert)), "of 4.5 GiB"]


def test_windows_bound_the_cache_and_part_the_layers(explain, tmp_path):
    gemma = {"model_type": "gemma3_text", "hidden_size": 64, "intermediate_size": 64}
    gemma |= {"num_hidden_layers": 36, "sliding_window": 100}
    out = explain(config_only(tmp_path, gemma), "--batch-size=3", SHORT)
    assert titles(out)[1:3] == [
        "Layers 0-4, 6-10, ..., 30-34, each",
        "Layers 5, 11, ..., 29, each",
    ]
    assert row(out, "KV cache")[0] == format_bytes(3 * (30 * 99 + 6 * 511) * 2 * 4 * 256 * 2)


def test_the_engines_flags_change_the_graph(explain):
    flags = "--quantization=fp8", "--tensor-parallel-size=2", "--pipeline-parallel-size=2"
    out = explain(
        "--shape=llama-3.2-1b",
        "--device=cuda",
        *flags,
        "--enable-lora",
        "--kv-cache-dtype=fp8",
        SHORT,
    )
    assert re.findall(r"stage (\d) of 2, the first of 2 ranks", out) == ["1", "2"]
    assert re.search(r"Linear Adapt +self_attn.o_proj 2048x1024 fp8", out)
    assert "AllReduce" in out
    assert row(out, "KV cache")[1] == f"{format_bytes(8 * 2 * 4 * (64 + 4))} for each token"


def test_transformers_code_gets_the_zoos_kernels(explain, tmp_path):
    folder = config_only(tmp_path, SHAPES["llama-3.2-1b"] | {"num_hidden_layers": 3})
    ours, theirs = (
        explain(folder, SHORT, f"--model-impl={x}") for x in ("ferrule", "transformers")
    )
    assert re.findall(r"\S+ = \w+\(.*\)", theirs) == re.findall(r"\S+ = \w+\(.*\)", ours)
    assert row(theirs, "In all") == row(ours, "In all")


def test_a_gguf_file_shows_its_own_formats(explain, tmp_path):
    metadata, tensors = files.tiny_llama(width=256)
    stored = files.stored_as(tensors, Type.Q4_0)
    stored |= files.stored_as(
        {name: x for name, x in tensors.items() if "attn_v" in name}, Type.Q8_0
    )
    out = explain(files.write(tmp_path / "a.gguf", metadata, stored))
    assert re.search(r"Norm JoinedLinear +self_attn.q_proj\+k_proj\+v_proj \S+ q4_0\+q8_0", out)


def test_what_falls_back_is_what_the_engine_logs(explain, tmp_path, monkeypatch, caplog):
    out = explain(save_odd_model(tmp_path, monkeypatch))
    assert re.findall(r"^  (\d+ \w+): (.*)", out, re.M) == [
        ("1 Sine", "the backend has no kernel for it"),
        ("1 Opaque", "it is a test"),
    ]
    with small_worker(tmp_path, "cpu", max_model_len=16) as worker:
        kernels = [node.kernel or "torch" for node in worker._runner.model.graph.nodes]
    assert re.findall(r"= (\w+)\(", out) == kernels
    assert "(see `ferrule explain`): 1 Sine, 1 Opaque\n" in caplog.text


def test_a_backend_with_no_planner_is_given_no_tensor_without_data(explain, monkeypatch):
    from ferrule_static.backend import StaticBackend

    assert StaticBackend.lower is Backend.lower
    monkeypatch.setattr(StaticBackend, "lower", lambda *_: pytest.fail("it would read them"))
    out = explain("--shape=llama-3.2-1b", "--device=static", SHORT)
    assert "has no planner, so its kernels show only with --profile" in out


@pytest.mark.usefixtures("quick_trials")
@pytest.mark.parametrize(
    ("has_weights", "flags"),
    [
        (True, ["--dtype=float32", "--batch-size=3"]),
        (False, ["--quantization=q4_0", "--enable-lora", "--tensor-parallel-size=2"]),
    ],
)
def test_a_profile_times_every_kernel_of_both_steps(explain, tmp_path, has_weights, flags):
    folder = save_quick_llama(tmp_path)
    if not has_weights:
        (folder / "model.safetensors").unlink()
    out = explain(folder, "--profile", "--context-len=40", *flags)
    graph, decode, prefill = re.split(r"A (?:decode step .*|prefill) of 40 tokens takes", out)
    assert ("The weights are random." in graph) != has_weights
    assert ("Gop/s in q4_0" in graph) != has_weights
    for table in (decode, prefill):
        rows = re.findall(r"^  (\w+) .*?([\d.]+)% +[\d.]+ [mu]?s", table, re.M)
        assert [kernel for kernel, _ in rows] == re.findall(r"= (\w+)\(", graph)
        assert sum(float(share) for _, share in rows) == pytest.approx(100, abs=0.05 * len(rows))


@pytest.mark.usefixtures("quick_trials")
def test_times_meet_their_limits_and_the_caches_are_swept_first(explain, tmp_path, monkeypatch):
    """On a device whose every kernel takes a millisecond."""
    events = []

    class Ballast:
        def sum(self):
            events.append("sweep")
            return profile.torch.ones(())

    def load(self, *sizes):
        runner, self._ballast = real_load(self, *sizes), Ballast()
        nodes = runner.model.graph.nodes
        runner.model.graph.profile = lambda _: events.append("run") or [1e-3] * len(nodes)
        return runner

    real_load = profile.Profiler.load
    monkeypatch.setattr(profile.Profiler, "load", load)
    monkeypatch.setattr(profile.Profiler, "limits", lambda *_: profile.Limits(1e9, {"dense": 1e10}))
    out = explain(save_quick_llama(tmp_path), "--profile", "--context-len=40", "--dtype=float32")
    assert events == ["run", *["sweep", "run"] * 3] * 2
    _, decode, prefill = re.split(r"tokens takes", out)
    size = 128 * 320
    for table, seconds, bound in [
        (decode, 4 * size / 1e9, "memory"),
        (prefill, 2 * 40 * size / 1e10, "arithmetic"),
    ]:
        limit = f"{seconds * 1e6:.1f} us", f"{seconds / 1e-3:.0%}", bound
        assert row(table, "matmul     mlp.down_proj")[1:] == ["1.00 ms", *limit]


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ([], "name one model: `ferrule explain MODEL"),
        (["--shape=qwen2-7b", "--batch-size=0"], "--batch-size"),
        (["--shape=qwen2-7b", "--context-len=-1"], "--context-len"),
        (["--shape=qwen2-7b", "--batch-size=9", "--max-num-seqs=8"], "9 exceeds max_num_seqs=8"),
        (["--shape=qwen2-7b", "--context-len=2K"], "2048 exceeds max_model_len=1024"),
        (["--shape=qwen2-7b", "--quantization=fp8", "--device=onnx"], "does not support FP8"),
        (["--shape=llama-3.2-1b", "--device=hpu", "--profile"], "device='hpu' cannot be used"),
        (["--shape=llama-3.2-1b", "--gpu-memory-utilization=0.001", "--profile"], "a few layers"),
    ],
)
def test_mistakes(explain, words, error):
    assert error in explain(*words, SHORT, status=1)
