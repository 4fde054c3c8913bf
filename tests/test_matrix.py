"""The matrix of benchmarks: its cells, going on after a stop, and each way of timing Ferrule."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from benchmarks.matrix import offline, report, served
from benchmarks.matrix.__main__ import measure, origin
from benchmarks.matrix.cells import SAMPLING, VISION_MODEL, Cell, Setup, for_gpu, streams
from benchmarks.matrix.ledger import Ledger
from benchmarks.matrix.models import Model
from ferrule.cli.bench.shapes import ALL_SHAPES

CELLS = [Cell(Setup("m"), streams(count, 8, 8)) for count in (1, 2, 3)]
MODEL = SimpleNamespace(limits={cell.name: 100 for cell in CELLS})


def engines(log, faults=()):
    """Ferrule makes 12 tokens a second, and its peer 4 for each stream."""

    def starter(name):
        def time(cell):
            log.append((name, count := cell.workload.num_prompts))
            if (name, count) in faults:
                raise faults[name, count]
            return {"tokens/s": 12 if name == "ferrule" else 4 * count}

        @contextmanager
        def start(_):
            log.append(name)
            yield time

        return start

    return {name: starter(name) for name in ("ferrule", "peer")}


def test_cells_fit_their_models_and_some_follow_the_seed():
    first, again, other = (list(for_gpu(list(ALL_SHAPES), seed)) for seed in (1, 1, 2))
    assert first == again
    assert len(ALL_SHAPES) <= len(set(other) - set(first)) <= 3 * len(ALL_SHAPES)
    assert len({cell.name for cell in first}) == len(set(first))
    for cell in first:
        if shape := ALL_SHAPES.get(cell.setup.model):
            assert cell.context_len <= shape["max_position_embeddings"]
    assert max(cell.context_len for cell in first) > 100_000


def test_a_failure_costs_one_cell_and_the_worst_comes_first(tmp_path):
    ledger, log = Ledger(tmp_path / "a.json"), []
    measure(CELLS, engines(log, {("peer", 2): MemoryError("full")}), MODEL, ledger)
    assert log[4:] == ["peer", ("peer", 1), ("peer", 2), "peer", ("peer", 3)]
    rows, missing = report.sort_out(CELLS, Ledger(tmp_path / "a.json"), "peer")
    assert [(row.cell, row.ratio) for row in rows] == [(CELLS[2].name, 1), (CELLS[0].name, 3)]
    why = "peer: MemoryError('full'); ferrule: 12.0 tokens/s, 12% of the limit"
    assert missing == {CELLS[1].name: why}
    assert report.table(rows, "peer").splitlines()[-1].split()[-2:] == ["3.00", "12%"]
    assert "bar [1.0, 3.0]" in report.chart(rows, "peer")


@pytest.mark.parametrize("is_same_host", [True, False])
def test_a_stopped_run_goes_on_and_no_ratio_spans_two_hosts(tmp_path, monkeypatch, is_same_host):
    monkeypatch.setattr("psutil.boot_time", lambda: 0)
    first = Ledger(path := tmp_path / "a.json")
    with pytest.raises(KeyboardInterrupt):
        measure(CELLS, engines([], {("peer", 2): KeyboardInterrupt()}), MODEL, first)
    if not is_same_host:
        monkeypatch.setattr("platform.node", lambda: "another")
    measure(CELLS, engines(log := []), MODEL, second := Ledger(path))
    repeated = [] if is_same_host else ["ferrule", ("ferrule", 2), ("ferrule", 3)]
    assert log == [*repeated, "peer", ("peer", 2), ("peer", 3)]
    assert second.seed == first.seed
    assert not report.sort_out(CELLS, second, "peer")[1]


def test_a_run_does_not_go_on_with_other_code_or_options(tmp_path):
    args = SimpleNamespace(llama_cpp=None, options={}, peer_options={})
    (first := Ledger(path := tmp_path / "a.json")).keep_to(origin(args))
    first.note(CELLS[0], limit=1)
    Ledger(path).keep_to(origin(args))
    with pytest.raises(ValueError, match="with other code; name a new file"):
        Ledger(path).keep_to(origin(args) | {"code": "0"})
    args.options = {"deterministic": True}
    with pytest.raises(ValueError, match="with other options"):
        Ledger(path).keep_to(origin(args))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "features"),
    [
        (Setup("tiny"), ["", *SAMPLING]),
        (Setup("tiny", has_adapters=True), ["LoRA"]),
        (Setup("tiny", is_served=True), ["", "penalties", "logprobs", "grammar"]),
        (Setup(VISION_MODEL), ["an image each"]),
    ],
    ids=["offline", "adapters", "served", "images"],
)
def test_ferrule_is_timed(tmp_path, monkeypatch, setup, features):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    tiny = ALL_SHAPES["llama-3.2-1b"] | sizes | {"vocab_size": 32_000}
    monkeypatch.setitem(ALL_SHAPES, "tiny", tiny)
    monkeypatch.setattr("benchmarks.matrix.models.user_cache_path", lambda _: tmp_path)
    cells = [Cell(setup, streams(1, 8, 8), feature) for feature in features]
    cells += [Cell(setup, streams(3, 8, 8), load=0.5)] * setup.is_served
    model = Model(setup, cells, "cpu")
    assert all(0 < limit < math.inf for limit in model.limits.values())
    with (served if setup.is_served else offline).library("ferrule", model, device="cpu") as time:
        figures = list(map(time, cells))
    if setup.is_served:
        assert list(figures.pop()) == ["first token, ms", "p99 gap, ms"]
    assert all(each["tokens/s"] > 0 for each in figures)
