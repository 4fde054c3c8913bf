"""Weights that a trainer broadcasts, announced over HTTP."""

import ctypes
import pickle
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from ferrule.worker.transfer import nccl, receiver
from ferrule.worker.transfer.messages import Manifest, Meeting
from ferrule.worker.transfer.packing import broadcasts
from tests.support.server import serve
from tests.support.tiny_models import TINY_HYBRIDS, TINY_MODELS, save_tiny
from tests.training.policies import Policy, answers
from tests.training.test_routes import KEY, SIZES, best, logprobs
from tests.training.trainer import LOOPBACK, Trainer, buffers, gloo_group, listing, open_store

slow = pytest.mark.slow
NORM = "model.norm.weight"


def serve_for_trainers(policy, *flags):
    flags += ("--enable-training-routes", f"--api-key={KEY}")
    return serve(policy.folder, *SIZES, "--weight-transfer-config.backend=gloo", *flags, key=KEY)


@pytest.fixture(scope="module")
def started(old):
    with serve_for_trainers(old) as server:
        yield server


@pytest.fixture
def server(started, old):
    assert started.post("/update_weights_from_disk", {"model_path": str(old.folder)}).status == 200
    return started


def halves(tensors):
    pairs = list(tensors.items())
    return dict(pairs[: len(pairs) // 2]), dict(pairs[len(pairs) // 2 :])


@pytest.mark.parametrize("packing", ["none", "whole", "split"])
def test_broadcasts_hold_the_bytes_where_the_sender_puts_them(packing):
    generator = random.Random(0)
    for _ in range(200):
        sizes = [generator.randint(1, 70) for _ in range(generator.randint(1, 8))]
        tensors = {i: torch.arange(i, i + size, dtype=torch.uint8) for i, size in enumerate(sizes)}
        size, got = generator.randint(16, 100), [[] for _ in sizes]
        sent = buffers(tensors, packing, size)
        for spans, buffer in zip(broadcasts(sizes, packing, size), sent, strict=True):
            assert spans[-1].end == len(buffer)
            for span in spans:
                assert span.start == len(got[span.tensor])
                got[span.tensor] += buffer[span.offset : span.end].tolist()
        assert got == [x.tolist() for x in tensors.values()]


@pytest.mark.parametrize("packed_size", [None, 5000])
def test_an_update_of_several_calls_is_one_version(server, old, new, expected, packed_size):
    trainer = Trainer(server, packed_size)
    version = server.get("/weight_version").json()["weight_version"]
    assert logprobs(server) == best(expected[old])
    assert trainer.update(*halves(new.tensors)) == version + 1
    assert logprobs(server) == best(expected[new])
    (choice,) = server.post("/v1/completions", {"prompt": [1]}).json()["choices"]
    assert choice["first_weight_version"] == choice["weight_version"] == version + 1


def test_senders_of_other_releases(server, old, new, expected):
    trainer = Trainer(server)
    packed = listing(new.tensors) | {"packed": True, "packed_buffer_size_bytes": 5000}
    trainer.update(new.tensors, info=packed, packing=("whole", 5000))
    assert logprobs(server) == best(expected[new])
    trainer.update(old.tensors, info={"names": []}, packing=("whole", 5000))
    assert logprobs(server) == best(expected[old])


def test_a_round_as_trls_async_trainers_make_it(server, new, expected):
    trainer = Trainer(server, 5000)
    assert server.post("/start_weight_update", {"is_checkpoint_format": False}).status == 400
    assert server.request("POST", "/pause?mode=keep&clear_cache=false").status == 200
    assert server.post("/start_weight_update", {"is_checkpoint_format": True}).status == 200
    assert trainer.send(new.tensors).status == 200
    for path in ("/finish_weight_update", "/resume"):
        assert server.request("POST", path).status == 200
    assert logprobs(server) == best(expected[new])


def test_a_broadcast_that_is_shorter_than_announced(server, old, new, expected):
    """Gloo takes it without a word, and leaves the rest of the buffer as it was."""
    trainer, norm = Trainer(server), new.tensors[NORM]
    server.post("/start_weight_update", {})
    reply = trainer.send({NORM: norm.bfloat16()}, listing({NORM: norm}))
    assert (reply.status, "fewer than the" in reply.text) == (400, True)
    assert logprobs(server) == best(expected[old])


def test_a_refused_update_writes_nothing_and_its_trainer_hears_of_it(server, old, new, expected):
    trainer = Trainer(server)
    assert "/start_weight_update" in trainer.send(new.tensors).text
    server.post("/start_weight_update", {})
    reply = trainer.send(new.tensors | {NORM: new.tensors[NORM][1:]})
    assert (reply.status, f"{NORM} has shape" in reply.text) == (400, True)
    assert server.post("/finish_weight_update", {}).status == 400
    assert logprobs(server) == best(expected[old])
    trainer.update(new.tensors)
    assert logprobs(server) == best(expected[new])


@pytest.mark.parametrize("is_in_a_call", [False, True])
def test_a_trainer_that_dies_leaves_no_half_update(server, new, expected, is_in_a_call):
    trainer, (first, second) = Trainer(server), halves(new.tensors)
    server.post("/start_weight_update", {})
    assert trainer.send(first).status == 200
    if is_in_a_call:
        reply = trainer.begin("/update_weights", {"update_info": listing(second)})
        trainer.group.broadcast(buffers(second)[0], 0).wait()
    trainer.die()
    if is_in_a_call:
        assert "did not get its weights through" in reply.result().text
        assert server.post("/finish_weight_update", {}).status == 400  # TRL calls it regardless
    assert logprobs(server) == 503
    trainer = Trainer(server)
    trainer.update(second)
    assert logprobs(server) == 503
    trainer.update(first)
    assert logprobs(server) == best(expected[new])


def test_bad_announcements(server, old, expected):
    good = {"master_address": LOOPBACK, "master_port": 1, "world_size": 2}
    for change, problem in [
        ({"world_size": 3}, "which is 2"),
        ({"master_port": 0}, "master_port"),
        ({"master_address": "a b"}, "master_address"),
        ({"packed_buffer_size_bytes": 15}, "packed_buffer_size_bytes"),
    ]:
        reply = server.post("/init_weight_transfer_engine", {"init_info": good | change})
        assert (reply.status, problem in reply.text) == (400, True), reply.text
    trainer, good = Trainer(server), listing({NORM: old.tensors[NORM]})
    for change, problem in [
        ({"dtype_names": ["load"]}, "dtype_names"),
        ({"shapes": []}, "0 shapes"),
        ({"shapes": [[-1]]}, "shapes"),
        ({"shapes": [[2**40, 2**40]]}, "of at most"),
        ({"src": 1}, "src"),
        ({"ipc_handles_pickled": "gASV"}, "unknown field"),
    ]:
        reply = trainer.server.post("/update_weights", {"update_info": good | change})
        assert (reply.status, problem in reply.text) == (400, True), reply.text
    assert logprobs(server) == best(expected[old])


@slow
def test_a_trainer_that_never_comes(old, expected):
    with serve_for_trainers(old, "--weight-transfer-config.timeout=0.5") as server:
        absent, mute, idle = socket.socket(), socket.create_server((LOOPBACK, 0)), open_store(2)
        with absent, mute:
            absent.bind((LOOPBACK, 0))
            for port, problem in [
                (absent.getsockname()[1], "no trainer listened"),
                (mute.getsockname()[1], "within 0.5|did not join"),
                (idle.port, "within 0.5|did not join"),
            ]:
                info = {"master_address": LOOPBACK, "master_port": port, "world_size": 2}
                reply = server.post("/init_weight_transfer_engine", {"init_info": info})
                assert reply.status == 400
                assert any(words in reply.text for words in problem.split("|")), reply.text
                assert logprobs(server) == best(expected[old])


@slow
@pytest.mark.parametrize("flags", [("-tp=2",), ("-dp=2",), ("-pp=2",)], ids=str)
def test_several_workers(old, new, expected, flags):
    with serve_for_trainers(old, *flags) as server:
        assert Trainer(server, 5000).update(*halves(new.tensors)) == 1
        assert [logprobs(server), logprobs(server)] == [best(expected[new])] * 2


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[] if x == "qwen3_moe" else slow) for x in TINY_MODELS | TINY_HYBRIDS],
)
def test_a_batch_may_end_after_any_tensor(tmp_path, monkeypatch, name):
    monkeypatch.setattr(receiver, "_BATCH_BYTES", 0)
    old = Policy(save_tiny(tmp_path / "old", name))
    new, store = old.trained(tmp_path / "new"), open_store(2)
    tensors = new.parameters()

    def send():
        group = gloo_group(store, 0, 2)
        for buffer in buffers(tensors):
            group.broadcast(buffer, 0).wait()

    with old.start(device="cpu") as llm, ThreadPoolExecutor(1) as threads:
        sending = threads.submit(send)
        llm.collective_rpc("join_trainer", args=Meeting("gloo", LOOPBACK, store.port, 1, 2, 120))
        llm.collective_rpc("start_transfer")
        llm.collective_rpc("receive_transfer", args=[*listing(tensors).values(), 0, "none", 16])
        llm.collective_rpc("finish_transfer")
        sending.result()
        assert (llm.weight_version, answers(llm)) == (1, new.answers(device="cpu"))


class SendersId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class StandInNccl:
    """The C functions that are called, with their types checked by ctypes."""

    def __init__(self, sent):
        self.calls, self._sent = [], sent
        for name, types in nccl._SIGNATURES.items():
            setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_int, *types)(getattr(self, f"_{name}")))

    def _ncclCommInitRank(self, communicator, size, unique_id, rank):
        communicator[0] = 77
        self.calls.append(("init", size, bytes(unique_id), rank))
        return 0

    def _ncclAllReduce(self, source, target, *rest):
        self.calls.append(("sum", *rest))
        return 0

    def _ncclBroadcast(self, source, target, count, *rest):
        if self._sent:
            ctypes.memmove(target, self._sent.pop(0).data_ptr(), count)
        self.calls.append(("broadcast", count, *rest))
        return 0

    def _ncclCommAbort(self, communicator):
        self.calls.append(("abort", communicator))
        return 0


@pytest.mark.parametrize("fate", ["dies", "falls silent"])
def test_nccl_against_a_stand_in(monkeypatch, fate):
    tensors = {"a.0.b": torch.arange(9.0), "c": torch.ones(3, dtype=torch.bfloat16)}
    library, stream = StandInNccl(buffers(tensors, "split", 32)), SimpleNamespace(cuda_stream=5)
    stream.query = lambda: True
    monkeypatch.setattr(nccl, "library", lambda: library)
    monkeypatch.setattr(torch.cpu, "Stream", lambda _: stream)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda _: None)
    monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
    store, unique_id = open_store(4), bytes(range(100, 228))
    store.set("broadcast_from/0/0", pickle.dumps(SendersId.from_buffer_copy(unique_id)))

    rank = receiver.Receiver(
        Meeting("nccl", LOOPBACK, store.port, 1, 4, 120), 2, torch.device("cpu", 0)
    )
    manifest, loaded = Manifest(*listing(tensors).values(), 0, "split", 32), {}
    rank.receive(manifest, lambda _: None, loaded.update)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert library.calls == [
        ("init", 4, unique_id, 3),
        ("sum", 1, 7, 0, 77, 5),  # of one float32
        ("broadcast", 32, 1, 0, 77, 5),
        ("broadcast", 22, 1, 0, 77, 5),
    ]

    stream.query = lambda: False
    if fate == "dies":
        del store
    else:
        clock = SimpleNamespace(monotonic=iter([0, 121]).__next__)
        monkeypatch.setattr(nccl, "time", clock)
    with pytest.raises(ConnectionError, match="did not get its weights through"):
        rank.receive(manifest, lambda _: None, loaded.update)
    assert library.calls[-1] == ("abort", 77)


def test_the_senders_pickle_is_never_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(ValueError, match="no NCCL id"):
        nccl.unique_id_in(pickle.dumps(Touch()))
    assert not (tmp_path / "ran").exists()
