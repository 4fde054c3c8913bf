"""`ferrule plan` against arithmetic done by hand, and against real start-ups."""

import json
import re
import tracemalloc
from importlib.metadata import entry_points

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ferrule.api.engine_args import EngineArgs, worker_config
from ferrule.backend import Attention, Backend, Buckets, Graphs, Memory, attention
from ferrule.backend.buffers import NO_DATA
from ferrule.backend.formats.weight import empty_weight
from ferrule.backend.memory import Tally
from ferrule.cli.bench.shapes import ALL_SHAPES, SHAPES
from ferrule.conformance.tiny_models import LLAMA
from ferrule.worker.memory_plan import _QuickTally
from ferrule.worker.planning import _SizedAttention
from ferrule.worker.worker import Worker
from tests.support.hub import SMOL, model_folder
from tests.support.tiny_models import save_quick_llama
from tests.vision.tiny import save_idefics3

GIB = 2**30
SMALL = ["--max-model-len=256", "--max-num-batched-tokens=64", "--max-num-seqs=4"]

PLUGIN = """
from ferrule.backend import BackendRecord, Unavailable, hookimpl

def probe():
    raise Unavailable("no such chip here")

@hookimpl
def ferrule_backends():
    return [BackendRecord(name="toy", api_version=2, priority=1, probe=probe, factory="{}")]
"""


def blocks(out):
    return int(re.search(r"in ([\d,]+) blocks, enough", out)[1].replace(",", ""))


def config_only(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


@pytest.mark.parametrize("word", ["-1", "auto"])
def test_the_longest_context_that_fits_is_planned(ferrule, tmp_path, word):
    sizes = ["--max-model-len", word, "--num-gpu-blocks-override=5", "--block-size=16"]
    sizes += ["--device-memory=8GiB"]
    status, out, error = ferrule("plan", save_quick_llama(tmp_path), "--device=cpu", *sizes)
    assert status == 0, error
    assert "enough for 1.0 contexts of 80 tokens" in out


@pytest.mark.parametrize("device", sorted(entry_points(group="ferrule.backends").names))
def test_every_backend_plans_with_no_chip_and_no_weights(ferrule, tmp_path, device):
    model = config_only(tmp_path, SHAPES["llama-3.1-8b"])
    status, out, error = ferrule("plan", model, "--device", device, "--device-memory=96GiB", *SMALL)
    assert status == 0, error
    gib = "29.9" if device == "onnx" else "15.0"  # 8.03e9 parameters, of 4 bytes or of 2
    assert re.search(rf"Weights +{gib} GiB", out)
    assert re.search(r"^(1|eager) .*B +\w+\[\d+", out, re.M)
    assert "It fits" in out


def test_a_plan_for_the_processor_does_not_depend_on_this_one(ferrule, monkeypatch):
    words = "plan", "--shape=llama-3.2-1b", "--device=cpu", "--device-memory=4GiB", *SMALL
    before = ferrule(*words)[:2]
    monkeypatch.setattr("ferrule.backend.memory.available_host_bytes", lambda: 2**40)
    assert ferrule(*words)[:2] == before


def test_the_capacity_is_what_the_parts_leave(ferrule):
    words = "--shape=llama-3.1-8b", "--device=cuda", "--device-memory=80GiB", "--enforce-eager"
    status, out, _ = ferrule("plan", *words)
    weights, sampler = 2 * 8_030_261_248, 2 * 4 * 1025 * 128_256
    step = 2 * 16384 * (28672 + 14336 + 2 * 4096)  # gate and up, their product, stream and norm
    block = 16 * 32 * 2 * 8 * 128 * 2
    assert status == 0
    assert blocks(out) == pytest.approx((0.92 * 80 * GIB - weights - sampler - step) / block, 0.01)
    assert "896.0 MiB  bfloat16[16384, 28672]" in out


def test_the_weights_include_what_repacking_adds(ferrule):
    """On a GPU a matrix gains 128 rows, and is padded to whole spans of 256 columns."""
    words = model_folder(SMOL), "--device=cuda", "--device-memory=8GiB", "--quantization=q8_0"
    _, out, _ = ferrule("plan", *words, "--enforce-eager", *SMALL)
    matrices = [(49_152, 576)] + 30 * [(960, 576), (576, 576), (3072, 576), (576, 1536)]
    planes = sum((rows + 128) * -(-width // 256) * (256 + 16) for rows, width in matrices)
    assert float(re.search(r"Weights +(\S+) MiB", out)[1]) == pytest.approx(planes / 2**20, abs=0.2)


class Toy(Backend):
    """Its own sizes, on a device of 200 MiB that it accounts for exactly."""

    device = torch.device("cpu")
    dtypes = (torch.float32,)

    def attention(self, setup):
        return Roomy(setup)

    def graphs(self, setup):
        return Two(setup)

    def memory(self, setup):
        return Small(setup)


class Roomy(Attention):
    def bytes_per_block(self, spec):
        return 2 * super().bytes_per_block(spec)


class Two(Graphs):
    def buckets(self):
        limits = self.setup.limits
        return Buckets(
            [limits.shape(1), limits.shape(64), limits.shape(64)._replace(num_tokens=65)]
        )


class Small(Memory):
    def free_bytes(self):
        weights = sum(tensor.nbytes for tensor in LLAMA.weights.values()) + 256 * 64 * 4
        sampler = 33 * (2 * 259 + 1) * 4
        return int(200 * 2**20 * self.setup.options.memory_utilization) - weights - sampler

    def reserve_bytes(self):
        return 2**20


def test_a_plan_matches_a_real_start(ferrule, install, tmp_path, monkeypatch, caplog):
    model = save_quick_llama(tmp_path / "model")
    install("toy", PLUGIN.format(f"{__name__}:Toy"))
    status, out, _ = ferrule("plan", model, "--device=toy", "--device-memory=200MiB", *SMALL)
    assert status == 0
    assert re.findall(r"^(\d|eager) +(\d+) ", out, re.M) == [("1", "1"), ("2", "64")]
    assert "Bucket cut" in caplog.text

    monkeypatch.setattr("plugin_toy.probe", str)
    sizes = {"max_model_len": 256, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    worker = Worker(worker_config(EngineArgs(str(model), device="toy", **sizes)))
    worker.close()
    assert 100 < blocks(out) == pytest.approx(worker.info.num_blocks, rel=0.01)


@pytest.mark.parametrize(
    ("words", "status", "verdict"),
    [
        (["--device-memory=2GB"], 1, "the weights alone are larger"),
        (["--device-memory=2.6GB"], 1, "no room is left for a KV cache"),
        (["--device-memory=8GB", "--kv-cache-memory-bytes=9000000000"], 1, "GiB over"),
        (["--device-memory=8GB", "--num-gpu-blocks-override=2"], 0, "requests will be refused"),
    ],
)
def test_verdicts(ferrule, words, status, verdict):
    result = ferrule(
        "plan", "--shape=llama-3.2-1b", "--device=cuda", "--enforce-eager", *SMALL, *words
    )
    assert result[0] == status
    assert verdict in result[1].splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["--shape=qwen2-7b"], "required: --device-memory"),
        (["--shape=qwen2-7b", "--device-memory=96"], "write it like 96GiB"),
        (["--shape=qwen2-7b", "--device-memory=96GiG"], "write it like 96GiB"),
        (["--device-memory=1GB"], "name one model"),
        (
            [
                "--shape=qwen2-7b",
                "--device-memory=1TB",
                "--device=cuda",
                "--enforce-eager",
                "--kv-cache-memory-bytes=9",
            ],
            "raise kv_cache_memory_bytes",
        ),
        (["a/b", "--shape=qwen2-7b", "--device-memory=1GB"], "name one model"),
        (["--shape=qwen2-7b", "--device-memory=1GB", "--device=abacus"], "not among the installed"),
        (["--shape=qwen2-7b", "--device-memory=1GB", "--device=toy"], "'chipkit'; ask its makers"),
    ],
)
def test_mistakes(ferrule, install, words, error):
    install("toy", PLUGIN.format("chipkit:create"))
    status, out, message = ferrule("plan", *words)
    assert (bool(status), out) == (True, "")
    assert error in message


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.parametrize("shape", ["llama-3.1-8b", "llama-3.2-1b"])
def test_on_cuda_the_plan_is_within_five_percent(ferrule, tmp_path, record_property, shape):
    """It needs the GPU to itself. Warm-up changes no capacity, so it is left out."""
    model = config_only(tmp_path, SHAPES[shape])
    total = torch.cuda.mem_get_info()[1]
    _, out, _ = ferrule("plan", model, "--device=cuda", f"--device-memory={total}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ferrule.worker.start_up.compile_buckets", lambda _, buckets, **__: buckets)
        worker = Worker(worker_config(EngineArgs(str(model), device="cuda", load_format="dummy")))
    worker.close()
    planned, real = (n * worker.info.block_size for n in (blocks(out), worker.info.num_blocks))
    record_property(
        "measured",
        f"{shape} on {torch.cuda.get_device_name()}: planned {planned:,} tokens, "
        f"real {real:,}, off by {planned / real - 1:+.2%}",
    )
    assert planned == pytest.approx(real, rel=0.05)


def test_a_backend_without_images_is_planned_for_the_language_model(ferrule, tmp_path):
    """That is what a start on it serves."""
    words = save_idefics3(tmp_path), "--device=xla", "--device-memory=16GiB", *SMALL
    for command in ("plan", "explain"):
        status, out, error = ferrule(command, *words)
        assert status == 0, error
        assert out == ferrule(command, *words, "--language-model-only")[1]


def windowed(folder):
    """Gemma 4, with a layer of each kind."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    return config_only(folder, ALL_SHAPES["gemma-4-26b-a4b"] | layers | {"num_experts": 8})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_host_holds_no_block_tables(ferrule, tmp_path, device):
    """Those of the largest step would take 128 MiB."""
    words = "plan", windowed(tmp_path), f"--device={device}", "--device-memory=80GiB"
    words += "--enforce-eager", "--max-num-seqs=1024"
    assert ferrule(*words, "--max-model-len=64")[0] == 0  # so that imports do not count
    tracemalloc.start()
    try:
        status, out, _ = ferrule(*words)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (status, "contexts of 262,144 tokens" in out) == (0, True)
    assert peak_bytes < 16 * 2**20


def test_the_processors_attention_copies_no_context(ferrule, tmp_path):
    words = windowed(tmp_path), "--device=cpu", "--device-memory=8GiB", *SMALL[1:]
    assert re.search(r"Largest step +\d+\.\d MiB", ferrule("plan", *words)[1])


def test_most_runs_of_the_default_attention_are_skipped_for_the_same_plan(
    ferrule, tmp_path, monkeypatch
):
    def plan():
        calls.clear()
        buckets = {"decode_buckets": [1], "token_buckets": [512], "context_buckets": [262_144]}
        words = "--device=xla", "--device-memory=80GiB", f"--backend-options={json.dumps(buckets)}"
        return ferrule("plan", windowed(tmp_path), *words)[1], len(calls)

    calls, real = [], attention._attend_tiles
    monkeypatch.setattr(attention, "_attend_tiles", lambda *args: calls.append(1) or real(*args))
    quick, num_quick = plan()
    monkeypatch.delattr(_SizedAttention, "_for_each")
    whole, num_whole = plan()
    assert quick == whole
    assert num_quick == 2 * (1 + 3) < num_whole / 10


def test_shapes_that_repeat_are_worked_out_once_and_counted_alike():
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op is torch.ops.aten.where.self
            return op(*args, **kwargs or {})

    def decode(tally):
        with Counter() as counter, tally:
            for dtype in (torch.float32, torch.bfloat16):
                for num_rows in (8, 24):
                    empty_weight("fp8_g32", num_rows, 64, dtype, NO_DATA).decoded(dtype)
        return counter.count, (tally.peak_bytes, tally.largest().shape, tally.largest().dtype)

    results = {}
    counts, tallies = zip(
        *map(decode, (Tally(NO_DATA), _QuickTally(results), _QuickTally(results))), strict=True
    )
    assert counts[0] > counts[1] > counts[2] == 0
    assert len(set(tallies)) == 1
