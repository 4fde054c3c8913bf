import asyncio
import socket
import time

import uvloop

from ferrule.ipc.channel import Channel


def test_a_burst_arrives_whole_although_uvloop_makes_the_socket_non_blocking():
    ours, theirs = (Channel(end, bytes) for end in socket.socketpair())
    sent = [bytes([number]) * 20_000 for number in range(200)]

    async def send_all():
        asyncio.get_running_loop().add_reader(ours.fileno(), ours.receive)
        for message in sent:
            ours.send(message)
        await asyncio.sleep(0.05)  # the engine is in the middle of a step
        asyncio.get_running_loop().remove_reader(ours.fileno())

    uvloop.run(send_all())
    received, deadline = [], time.monotonic() + 5
    while len(received) < len(sent) and time.monotonic() < deadline:
        received += theirs.receive()
    ours.close()
    theirs.close()
    assert len(received) == len(sent)
    assert received == sent
