"""Discovery and settings, on machines made of a folder of PCI ids. These need no torch_xla."""

import subprocess
import sys
from importlib.metadata import PackageNotFoundError

import pytest

from ferrule.backend import Buckets, Options, Shape, StepLimits
from ferrule.worker.discovery import _choose, discover
from ferrule_xla import planning, plugin

INSTALLED = {"torch-xla": "2.9.0", "torch": "2.9.1+cpu"}
TPU = {"TPU_ACCELERATOR_TYPE": "v6e-1", "TPU_LIBRARY_PATH": "libtpu.so"}


@pytest.fixture
def probe(tmp_path, monkeypatch):
    def probe(*, has_tpu=False, versions=INSTALLED, **environment):
        def version(name):
            if name not in versions:
                raise PackageNotFoundError(name)
            return versions[name]

        for slot, device in enumerate(["0x0042", *["0x006f"] * has_tpu]):  # first, a network card
            (folder := tmp_path / str(slot)).mkdir()
            (folder / "vendor").write_text("0x1ae0\n")
            (folder / "device").write_text(f"{device}\n")
        monkeypatch.setattr(plugin, "_PCI_DEVICES", tmp_path)
        monkeypatch.setattr(plugin, "version", version)
        for name in ("PJRT_DEVICE", *TPU):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return next(candidate for candidate in discover() if candidate.name == "xla")

    return probe


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"versions": {"torch": "2.13.0"}}, "torch_xla is not installed"),
        ({"versions": INSTALLED | {"torch": "2.13.0"}}, "torch 2.13.0; install 2.9 of both"),
        ({}, "no TPU is attached"),
        ({"PJRT_DEVICE": "TPU"}, "no TPU is attached"),
        ({"PJRT_DEVICE": "NEURON"}, "PJRT_DEVICE is 'NEURON'"),
        ({"has_tpu": True}, "set TPU_ACCELERATOR_TYPE"),
        ({"has_tpu": True, "TPU_ACCELERATOR_TYPE": "v6e"}, "such as v6e-1, and not 'v6e'"),
        ({"has_tpu": True, "TPU_ACCELERATOR_TYPE": "v5litepod-4"}, "libtpu is missing"),
        ({"has_tpu": True, "TPU_ACCELERATOR_TYPE": "v6e-1"}, "libtpu is missing"),
    ],
)
def test_why_it_is_unusable(probe, machine, reason):
    candidate = probe(**machine)
    assert (candidate.record, candidate.is_broken) == (None, False)
    assert reason in candidate.reason


@pytest.mark.parametrize("has_tpu", [False, True])
def test_on_the_processor_it_is_used_only_by_name(probe, has_tpu):
    candidates = [probe(has_tpu=has_tpu, PJRT_DEVICE="CPU", **TPU)]
    assert _choose("xla", candidates).name == "xla"
    with pytest.raises(RuntimeError, match="xla: only used when named"):
        _choose("auto", candidates)


def test_on_a_tpu_it_beats_the_processor(probe):
    candidate = probe(has_tpu=True, **TPU)
    assert candidate.reason == "TPU v6e-1, through torch_xla 2.9.0"
    assert candidate.record.priority > 0


def test_only_the_runtime_imports_torch_xla_and_it_first_turns_the_metadata_query_off():
    program = """
import os, sys

class Guard:
    def find_spec(self, name, *_):
        if name == "torch_xla":
            print("skips the query:", os.environ.get("TPU_SKIP_MDS_QUERY"))
            sys.stdout.flush()
            os._exit(0)

os.environ.pop("TPU_SKIP_MDS_QUERY", None)
os.environ["PJRT_DEVICE"] = "CPU"
sys.meta_path.insert(0, Guard())
from ferrule_xla import plugin
plugin.version = lambda name: "2.9.0"
print(plugin.ferrule_backends()[0].probe())
import ferrule_xla.runtime
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "the processor, through torch_xla 2.9.0\nskips the query: 1\n"


def test_the_buckets_reach_every_limit():
    limits = StepLimits(max_num_tokens=512, max_num_seqs=64, max_seq_blocks=512)
    listed = Buckets(planning.shapes(limits, 16, {}))
    assert len(listed.shapes) == 15
    assert listed.bucket(Shape(64, 64, 1, 512, 64 * 512))
    assert listed.bucket(Shape(512, 1, 512, 512, 512))

    options = {"decode_buckets": [999], "token_buckets": [999], "context_buckets": [100]}
    assert {shape[:4] for shape in planning.shapes(limits, 16, options)} == {
        (*sizes, blocks) for sizes in ((64, 64, 1), (512, 32, 512)) for blocks in (7, 512)
    }


@pytest.mark.parametrize("sizes", [8, "8", [], [0], [True], [1.5], None])
def test_bad_sizes_are_refused_by_name(sizes):
    with pytest.raises(ValueError, match="token_buckets must be a list of positive integers"):
        planning.PlannedBackend(Options(backend_options={"token_buckets": sizes}))


def test_dequantize_is_a_flag():
    def formats(value):
        options = Options(backend_options={"dequantize": value})
        return planning.PlannedBackend(options).weight_formats

    assert {"dense"} == formats(True) < formats(False)
    with pytest.raises(ValueError, match="dequantize must be true or false, not 'no'"):
        formats("no")
