"""What crosses between processes, and who may connect."""

import itertools
import signal
import socket
import sys
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.typing import NDArray

from ferrule.cluster.broadcast import Broadcaster
from ferrule.cluster.engine_messages import Add
from ferrule.cluster.interrupts import whole
from ferrule.cluster.ray_host import accept_known, connect
from ferrule.cluster.replica import Replica
from ferrule.cluster.worker_group import ParallelSizes
from ferrule.cluster.worker_messages import Execute, Result
from ferrule.ipc.channel import Channel, encode
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.grammar.grammar import Grammar
from ferrule.scheduling.request import Request
from ferrule.worker.protocol import Image
from tests.support.simulator import Simulator, expected_tokens, make_info


def test_arrays_keep_their_shape_and_dtype_and_can_be_written_to():
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = [
        grid.astype(np.int32)[:, ::2, 1:],
        grid.astype(np.float32).T,
        np.array([-np.inf, 1e-40], np.float32),
        np.empty((0, 5), np.uint8),
        np.array(True),
    ]
    near, far = (Channel(end, list[NDArray[np.generic]]) for end in socket.socketpair())
    with closing(near), closing(far):
        near.send(arrays)
        (received,) = far.receive(wait=True)
    for got, sent in zip(received, arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
        assert (got.flags.writeable, got.flags.aligned) == (True, True)
    with pytest.raises(TypeError, match="not plain data"):
        encode(np.array([object()]))


def test_steps_with_images_biases_and_logprobs_mean_the_same_on_the_other_side():
    near, far = (Channel(end, Execute | Result) for end in socket.socketpair())

    def carried(message):
        near.send(message)
        return far.receive(wait=True)[0]

    class Remote(Simulator):
        def execute(self, step):
            result = super().execute(carried(Execute(0, step)).step)()
            return lambda: carried(Result(0, result, 0)).result

    request = Request(
        request_id="",
        prompt_ids=np.arange(40, dtype=np.int32) % 12,
        images=(Image(b"digest", np.arange(28, 36, dtype=np.int32), (1,), b"\x05"),),
        seed=3,
        allowed_token_ids=frozenset({1, 4, 7}),
        logprobs=1,
        prompt_logprobs=1,
    )
    engine, token_ids = Engine(Remote(make_info(windows=(None, 8), rope_switch=44))), []
    engine.add(request)
    with closing(near), closing(far):
        while engine.has_unfinished:
            token_ids += [each for update in engine.step() for each in update.token_ids]
    assert token_ids == expected_tokens(request, 0, 56, 44)


def test_each_replica_gets_the_vocabulary_with_its_first_grammar():
    near, far = (Channel(end, Add) for end in socket.socketpair())
    replica = Replica(0, SimpleNamespace(channel=near), make_info())
    with closing(near), closing(far):
        for grammar in (None, Grammar("regex", "a"), Grammar("regex", "b")):
            prompt_ids = np.ones(1, np.int32)
            replica.add(Request(request_id="", prompt_ids=prompt_ids, grammar=grammar))
            replica.flush([b"a"])
        _, *constrained = (add.requests[0] for add in far.receive())
    assert [request.vocabulary for request in constrained] == [[b"a"], None]


def test_ctrl_c_waits_for_a_message_and_any_other_exception_tears_it():
    events = []

    def send(disturb):
        with whole(events.append):
            disturb()
            events.append("sent")

    with pytest.raises(KeyboardInterrupt):
        send(lambda: signal.raise_signal(signal.SIGINT))
    assert events == ["sent"]
    with pytest.raises(ZeroDivisionError):
        send(lambda: 1 / 0)
    assert "ZeroDivisionError broke off a message" in events[1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@contextmanager
def interrupted_at(moment):
    """Ctrl-C comes before that instruction of Ferrule's. It gives a list of whether it came."""
    count, came = itertools.count(), []

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(count) == moment:
            came.append(True)
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_globals["__name__"].startswith("ferrule.") else None

    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            yield came
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("size", [10, 20_000], ids=["at once", "in parts"])
def test_wherever_ctrl_c_comes_all_ranks_get_a_message_or_none_does(size):
    pairs = [socket.socketpair() for _ in range(2)]
    pairs[1][0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    near, far = ([Channel(end, bytes) for end in ends] for ends in zip(*pairs, strict=True))
    ranks, message = Broadcaster(near, pytest.fail), bytes(size)
    for moment in itertools.count():
        frame = encode(message)
        with interrupted_at(moment) as came:
            ranks.send(frame)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ranks.send(encode(b"next"))
        first, second = (list(iter(lambda end=end: end.receive_one(10), b"next")) for end in far)
        assert first == second in ([], [message])
        near[1].flush(10)
        if not came:
            break
    assert (moment > 20, first) == (True, [message])
    for channel in (*near, *far):
        channel.close()


def test_wherever_ctrl_c_comes_only_the_awaited_answer_can_be_lost():
    near, far = (Channel(end, int) for end in socket.socketpair())
    with closing(near), closing(far):
        for moment in itertools.count():
            for number in (1, 2, 3):
                far.send(number)
            with interrupted_at(moment) as came:
                near.receive_one(10)
            assert list(iter(lambda: near.receive_one(0), None)) in ([1, 2, 3], [2, 3])
            if not came:
                break
    assert moment > 20


def test_a_small_message_touches_no_signal_handler(monkeypatch):
    near, far = (Channel(end, int) for end in socket.socketpair())
    with closing(near), closing(far), monkeypatch.context() as patch:
        patch.delattr(signal, "signal")
        Broadcaster([near], pytest.fail).send(encode(1))
        assert far.receive_one(10) == 1


def test_only_a_connection_with_an_unused_secret_reaches_a_worker():
    secrets = [b"a" * 32, b"b" * 32]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        offers = [b"c" * 32, secrets[1], secrets[1], secrets[0]]
        wrong, second, again, first = (connect(*listener.getsockname(), each) for each in offers)
        first.sendall(b"1")
        second.sendall(b"2")
        accepted = accept_known(listener, secrets)
    assert [end.recv(8) for end in (*accepted, wrong, again)] == [b"1", b"2", b"", b""]
    for end in (*accepted, wrong, second, again, first):
        end.close()


@pytest.mark.parametrize(
    ("sizes", "nodes", "width"),
    [
        ((8, 2, 1), [8, 8], 8),
        ((16, 1, 1), [0, 8, 8], 8),
        ((4, 1, 2), [8], 4),
        ((4, 1, 3), [6, 6], 2),
        ((3, 1, 1), [2, 2], 1),
    ],
)
def test_a_stage_stays_on_one_node_if_the_nodes_allow(sizes, nodes, width):
    parallel = ParallelSizes(tensor_size=sizes[0], num_stages=sizes[1], num_replicas=sizes[2])
    assert parallel.bundle_width(nodes, "GPU") == width


def test_a_cluster_that_is_too_small_is_refused_with_the_sizes():
    with pytest.raises(ValueError, match=r"need 16 of .* 'GPU', .* has 12 \(by node: 8, 4\)"):
        ParallelSizes(tensor_size=8, num_replicas=2).bundle_width([8, 4], "GPU")
