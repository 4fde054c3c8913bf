"""What only real ranks show: their sockets, their collectives' errors, and their downloads."""

import os
import tempfile
from pathlib import Path

import psutil
import pytest

from ferrule import LLM
from ferrule.cluster.supervisor import Supervisor
from tests.cluster.helpers import (
    generate,
    in_time,
    listening_addresses,
    open_stream,
    params,
    wait_until_gone,
)
from tests.cluster.simulated import SITE
from tests.support.hub import PYTHIA_14M
from tests.support.server import serve, wait_for
from tests.support.text import write_tiny_model

TINY = {"device": "cpu", "load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": 2}


def test_a_killed_rank_is_blamed_and_not_the_peer_that_lost_it(tmp_path, record_property):
    flags = [write_tiny_model(tmp_path), "--load-format", "dummy", "--skip-tokenizer-init"]
    flags += ["--hf-overrides", '{"max_position_embeddings": 16384}', "--max-num-seqs", 2]
    (scratch := tmp_path / "scratch").mkdir()
    env = {"TMPDIR": str(scratch), "GLOO_SOCKET_IFNAME": "absent0"}
    with serve(*flags, "--tensor-parallel-size", 2, env=env) as server:
        engine, *ranks = children = server.children()
        assert listening_addresses(children) == {"127.0.0.1"}
        assert not any("libtorch" in each.path for each in engine.memory_maps())
        mapped = [each.path for child in children for each in child.memory_maps()]
        victim = max(ranks, key=lambda rank: (rank.create_time(), rank.pid))
        with (
            open_stream(server, [5], 16000) as stream,
            in_time(record_property, "A rank killed while streaming"),
        ):
            victim.kill()
            ending = stream.read().decode()[-600:]
            wait_for(lambda: server.get("/health").status == 503)
            wait_until_gone(children)
        assert f"rank 1 (process {victim.pid}) was killed" in ending
        assert "rank 0" not in ending
    assert [path for path in mapped if path.startswith("/dev/shm") and Path(path).exists()] == []
    assert [path for path in scratch.rglob("*") if path.is_file()] == []


@pytest.mark.slow
def test_too_many_ranks_for_the_heads_is_the_models_own_error(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(ValueError, match=r"^tensor_parallel_size=3 .* 2 .*heads"):
        LLM(write_tiny_model(tmp_path), tensor_parallel_size=3, **TINY)
    assert psutil.Process().children() == before


def test_a_collective_that_waits_for_a_stopped_rank_times_out(tmp_path):
    before = set(psutil.Process().children())
    options = {"tensor_parallel_size": 2, "distributed_timeout_seconds": 3}
    with LLM(write_tiny_model(tmp_path), **options, **TINY) as llm:
        victim = max(set(psutil.Process().children()) - before, key=lambda rank: rank.pid)
        victim.suspend()
        with pytest.raises(RuntimeError, match=rf"\(process {victim.pid}\) stopped responding"):
            generate(llm, [[5]], params())
        assert set(psutil.Process().children()) == before


def test_a_collective_that_sticks_in_warm_up_times_out(tmp_path, monkeypatch):
    def hurried(self, listen=Supervisor._listen):
        listen(self)
        self._seconds_stalled += 300 * (self._seconds_stalled > 2)

    monkeypatch.syspath_prepend(SITE)
    monkeypatch.setattr(Supervisor, "_listen", hurried)
    before = psutil.Process().children()
    options = {"tensor_parallel_size": 2, "backend_options": {"deserter": 1}}
    places = r"rank 0 \S+ \S+ in \w+ \(distributed_c10d.*, rank 1 \S+ \S+ in desert .* raise that"
    with pytest.raises(RuntimeError, match=rf"^warm-up stood still .*=300, with {places}"):
        LLM(write_tiny_model(tmp_path), **options, **TINY)
    assert psutil.Process().children() == before


@pytest.mark.slow
@pytest.mark.skipif("FERRULE_TEST_MODELS" in os.environ, reason="it needs the hub")
def test_ranks_download_one_copy_of_a_model_together():
    options = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "max_num_seqs": 2}
    prompts, greedy = [[510, 5347, 273, 6181, 310]], params(temperature=0)
    with tempfile.TemporaryDirectory() as folder:
        with LLM(PYTHIA_14M, download_dir=folder, tensor_parallel_size=2, **options) as llm:
            split = generate(llm, prompts, greedy)
        blobs = list(Path(folder).glob("*/blobs/*"))
        others = {path.resolve() for path in Path(folder).glob("*/snapshots/*/*.json")}
        assert len({blob.resolve() for blob in blobs} - others) == 1
    with LLM(PYTHIA_14M, **options) as llm:
        assert split == generate(llm, prompts, greedy)
