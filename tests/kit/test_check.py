"""Backends with planted faults, installed as plugins and checked through the command."""

import re
from dataclasses import replace

import psutil
import pytest
import torch

from ferrule.backend import Attention, Backend, Buckets, Buffers, Graphs, Memory
from ferrule.conformance import CHECKS, Target

PLUGIN = """
from ferrule.backend import BackendRecord, hookimpl

@hookimpl
def ferrule_backends():
    return [BackendRecord(name="toy", api_version={version}, priority=-1, probe=str,
                          factory="{module}:Toy")]
"""


class Padded(Graphs):
    def buckets(self):
        return Buckets(map(self.setup.limits.shape, (4, 32)), eager=True)


class Toy(Backend):
    device = torch.device("cpu")
    dtypes = (torch.float32,)
    overlap = 1
    option_names = frozenset({"speed"})

    def graphs(self, setup):
        return Padded(setup)


class SeesOneAhead(Attention):
    def attend(self, query, key, value, cache, spec, batch):
        batch = replace(batch, positions=batch.positions + 1)
        return super().attend(query, key, value, cache, spec, batch)


class PadsIntoBlockOne(Attention):
    def plan(self, layout):
        plan = super().plan(layout)
        plan["slots"][:, len(layout.positions) :] = layout.block_size
        return plan


class IgnoresTheWindow(Attention):
    def attend(self, query, key, value, cache, spec, batch):
        spec = replace(spec, cache=replace(spec.cache, window=None))
        return super().attend(query, key, value, cache, spec, batch)


class ForgetsTheValues(Attention):
    def bytes_per_block(self, spec):
        return super().bytes_per_block(spec) // 2


class Crashes(Attention):
    def attend(self, *_):
        raise SystemExit("the vendor's library gave up")


class KeepsItsExample(Padded):
    def compile(self, step, bucket, example):
        def replay(packed):
            packed[: bucket.num_tokens] = example[: bucket.num_tokens]
            return step(packed)

        return replay


class NeverCopiesItsInputs(Padded):
    def compile(self, step, bucket, example):
        return lambda packed: step(example)


class RetainsStaleLogits(Graphs):
    """Its programs give the logits of their first run."""

    retains_logits = True

    def buckets(self):
        return Buckets([self.setup.limits.shape(4, 4, 1)], eager=True)

    def compile(self, step, bucket, example):
        first = step(example)["logits"]
        return lambda packed: step(packed) | {"logits": first}


class IgnoresItsShare(Memory):
    def free_bytes(self):
        return psutil.virtual_memory().available


class MistakesTheUnit(Memory):
    def free_bytes(self):
        return 1024 * super().free_bytes()


class MeasuresTooLate(Memory):
    def peak_bytes(self, run):
        run()
        return 4096


# The part, its faulty class, what to check, and what the report must say.
FAULTS = [
    ("attention", SeesOneAhead, "attention", r"attention/ragged.* at position 0 \(block 0"),
    ("attention", PadsIntoBlockOne, "attention/padding", "only to the spare block"),
    ("attention", IgnoresTheWindow, "attention/window", "as if the window is ignored"),
    ("attention", ForgetsTheValues, "attention/bytes-per-block", "says 8192, but a block takes"),
    ("attention", Crashes, "attention", "test_check.py.* in attend.*library gave up"),
    ("graphs", KeepsItsExample, "model", "first at position 0.*stale inputs"),
    ("graphs", NeverCopiesItsInputs, "model", "stale inputs"),
    ("graphs", RetainsStaleLogits, "model/llama/float32/masks", "`retains_logits`"),
    ("memory", IgnoresItsShare, "memory", "with a share of 0.05, and .* with 0.2"),
    ("memory", MistakesTheUnit, "memory", "free_bytes says .* but the host has"),
    ("memory", MeasuresTooLate, "memory", "peak_bytes says 4.0 KiB for a run that held 64.0 MiB"),
]


@pytest.fixture
def check(ferrule, install):
    install("toy", PLUGIN.format(version=2, module=__name__))
    return lambda *words: ferrule("backend", "check", "toy", *words)


@pytest.mark.parametrize(
    ("part", "faulty", "only", "message"), FAULTS, ids=[fault[1].__name__ for fault in FAULTS]
)
def test_a_fault_fails_its_capability(check, monkeypatch, part, faulty, only, message):
    monkeypatch.setattr(Toy, part, lambda _, setup: faulty(setup))
    status, out, _ = check("--only", only, "--fail-fast")
    assert status == 1
    assert re.search(rf"(?ms)^FAIL .*{message}.*^{only.partition('/')[0]} +fail ", out), out


def test_without_the_faults_each_capability_passes_or_says_why_not(check):
    paths = ["attention/ragged", "attention/padding", "attention/window", "memory", "deterministic"]
    status, out, _ = check(*(f"--only={path}" for path in [*paths, "model/llama/float32/alone"]))
    rows = {name: rest for name, *rest in map(str.split, out.splitlines()[1:5])}
    assert status == 0
    assert {name: row[:4] for name, row in rows.items()} == {
        "attention": ["pass", "3", "0", "4"],
        "memory": ["pass", "3", "0", "0"],
        "model": ["pass", "1", "0", "0"],
        "deterministic": ["skip", "0", "0", "27"],
    }
    assert "toy does not declare the feature deterministic" in out
    assert "toy does not declare the dtype bfloat16, float16" in out
    assert f"7 passed, 0 failed, 31 were skipped and {len(CHECKS) - 38} were not run" in out


@pytest.mark.parametrize("retains_logits", [False, True])
def test_programs_may_end_at_the_logits_while_steps_overlap(check, monkeypatch, retains_logits):
    monkeypatch.setattr(Padded, "samples_on_host", True)
    monkeypatch.setattr(Padded, "retains_logits", retains_logits)
    paths = [f"--only=model/llama/float32/{name}" for name in ("preempted", "sampling", "masks")]
    status, out, _ = check(*paths)
    assert status == 0, out


def test_later_failures_are_counted_and_shown_on_request(check, monkeypatch):
    monkeypatch.setattr(Toy, "attention", lambda _, setup: Crashes(setup))
    words = "--only", "attention/ragged", "--only", "attention/window"
    assert "1 more failed, which --verbose shows: attention/window" in check(*words)[1]
    assert check(*words, "--verbose")[1].count("FAIL ") == 2


def test_backend_options_reach_the_backend(check, monkeypatch):
    seen = []
    monkeypatch.setattr(Toy, "close", lambda self: seen.append(self.options.backend_options))
    assert check("--only=model/llama/float32/greedy", '--backend-options={"speed": 3}')[0] == 0
    assert seen == [{"speed": 3}] * 2
    assert "did you mean 'speed'" in check("--only=memory", '--backend-options={"sped": 3}')[1]


def test_memory_that_a_device_cannot_give_is_a_failure(check, monkeypatch):
    def zeros(self, shape, dtype):
        if len(given) == 2:
            raise torch.OutOfMemoryError
        given.append(shape)

    given = []
    monkeypatch.setattr(Toy, "device", torch.device("meta"))
    monkeypatch.setattr(Buffers, "zeros", zeros)
    monkeypatch.setattr(Memory, "free_bytes", lambda _: 3 * 2**30)
    (free,) = [each for each in CHECKS if each.name == "memory/free"]
    with Target("toy") as target, pytest.raises(AssertionError, match=r"3\.0 GiB.* after 2\.0 GiB"):
        free.run(target)


def test_mistakes_are_one_line(check, ferrule):
    assert "is no check, nor in the capabilities buffers, " in check("--only", "atention")[2]
    status, out, error = ferrule("backend", "check", "abacus")
    assert (status, out) == (1, "")
    assert "not among the installed backends" in error


@pytest.mark.parametrize(
    "words",
    [
        ["backend", "check", "toy"],
        ["plan", "--shape=qwen2-7b", "--device=toy", "--device-memory=96GiB"],
    ],
)
@pytest.mark.parametrize(
    ("version", "way_out"),
    [
        (1, "upgrade its package, or port it by 'Backend API 2' in CHANGELOG.md"),
        (3, "upgrade Ferrule"),
    ],
)
def test_a_plugin_for_another_api_version_is_refused_with_the_way_out(
    ferrule, install, words, version, way_out
):
    install("toy", PLUGIN.format(version=version, module="what_imports_a_removed_name"))
    status, _, error = ferrule(*words)
    assert status == 1
    reason = f"it is written for backend API {version} and this Ferrule has 2; {way_out}"
    assert f"'toy' cannot be used: {reason}" in error


def test_the_report_counts_what_was_not_run_and_holds_no_secret(ferrule, tmp_path, monkeypatch):
    from ferrule_static.backend import StaticBackend

    monkeypatch.setenv("VENDOR_API_KEY", "sesame-1")
    monkeypatch.setattr(StaticBackend, "option_names", {"licence"})
    monkeypatch.setattr(StaticBackend, "dtypes", StaticBackend.dtypes[1:])
    monkeypatch.setattr(Memory, "free_bytes", lambda _: 0)
    flags = "--only=buffers", "--only=memory/share", '--backend-options={"licence": "sesame-1"}'
    status, _, _ = ferrule("backend", "check", "static", *flags, f"--report={tmp_path}/page.md")
    page, total = (tmp_path / "page.md").read_text(), len(CHECKS)
    assert status == 1
    assert f"Of {total} checks, 2 passed, 1 failed, 1 were skipped and {total - 4} were not" in page
    for row in (
        "Kernels are timed only when every check has run, and none has failed.",
        "| Device | fixed shapes on CPU tensors, for tests |",
        '| Backend options | {"licence": "(hidden)"} |',
        "| buffers | pass | 2 | 0 | 1 | static does not declare the dtype bfloat16 |",
        "| memory/share | fail |",
        "| ferrule-static | 0.1.0 |",
    ):
        assert row in page.splitlines()
    assert "must name a file" in ferrule("backend", "check", "static", f"--report={tmp_path}")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"), [("cpu", r"matmul +mlp.down_proj .* \d+% +memory"), ("onnx", "one program")]
)
def test_a_whole_report_has_the_shares_of_the_limit(ferrule, tmp_path, monkeypatch, name, words):
    monkeypatch.setattr("ferrule.conformance.CHECKS", CHECKS[:1])
    assert ferrule("backend", "check", name, f"--report={tmp_path}/page.md")[0] == 0
    page = (tmp_path / "page.md").read_text()
    assert re.search(words, page)
    assert len(re.findall(r"Its limit is [\d.]+ .?s, so it reaches \d+%", page)) == 2
