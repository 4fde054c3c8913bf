"""What crosses between processes, and who may connect."""

import signal
import socket
from contextlib import closing

import numpy as np
import pytest
from numpy.typing import NDArray

from ferrule.cluster.crew import Team
from ferrule.cluster.interrupts import whole
from ferrule.cluster.ray_host import accept_known, connect
from ferrule.engine.channel import Channel, encode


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
    team = Team(tensor_size=sizes[0], num_stages=sizes[1], num_replicas=sizes[2])
    assert team.bundle_width(nodes, "GPU") == width


def test_a_cluster_that_is_too_small_is_refused_with_the_sizes():
    with pytest.raises(ValueError, match=r"need 16 of .* 'GPU', .* has 12 \(by node: 8, 4\)"):
        Team(tensor_size=8, num_replicas=2).bundle_width([8, 4], "GPU")
