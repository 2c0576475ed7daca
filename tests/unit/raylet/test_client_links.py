"""Tests a raylet's link to a process that is slow, or that sends or is sent something broken."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from roost import protocol as p
from roost.internal.raylet_pb2 import Frame
from roost.protocol.wire import Unpacker, pack
from roost_raylet import servicer
from roost_raylet.links.client_links import SocketLink
from roost_raylet.links.send_queue import Deferred

DATA = bytes(100_000)


@pytest.fixture
async def ends():
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    loop, link, unpacker = asyncio.get_running_loop(), SocketLink(ours), Unpacker()

    async def read(count):
        messages = []
        async with asyncio.timeout(30):
            while len(messages) < count:
                messages += unpacker.feed(await loop.sock_recv(theirs, 2**16))
        return messages

    with theirs:
        yield SimpleNamespace(link=link, read=read, write=lambda x: loop.sock_sendall(theirs, x))
        link.close()


async def test_values_are_packed_and_loaded_in_order_and_only_as_they_are_read(ends):
    def load():
        loaded.append(True)
        return p.Ready("from disk", p.Value(DATA))

    loaded, before = [], [p.Ready(str(n), p.Value(DATA)) for n in range(500)]
    for message in (*before, Deferred(load), p.RetireActor()):
        ends.link.send(message)
    await asyncio.sleep(0)
    assert len(ends.link.unsent) < 50 * len(DATA) and not loaded
    assert await ends.read(502) == [*before, p.Ready("from disk", p.Value(DATA)), p.RetireActor()]


async def test_output_that_waits_counts_as_unsent(ends):
    for _ in range(500):
        ends.link.send(p.Output("job", "task", "x" * 100_000, False))
    await asyncio.sleep(0)
    assert len(ends.link.unsent) > 490 * 100_000


async def test_an_answer_that_cannot_be_packed_becomes_a_fault(ends):
    for message in (p.LeaseStarted(), p.Reply(7, p.BlobSize(2**70)), p.RetireActor()):
        ends.link.send(message)
    first, reply, last = await ends.read(3)
    assert (first, reply.number, last) == (p.LeaseStarted(), 7, p.RetireActor())
    assert "could not send its answer" in reply.answer.detail


async def test_a_sender_is_slowed_while_its_values_must_wait(ends):
    handled, asked, is_behind = [], asyncio.Semaphore(0), True
    ends.link.on_messages = handled.extend
    ends.link.must_wait = lambda _: asked.release() or is_behind
    writing = asyncio.ensure_future(ends.write(pack([p.Put("id", p.Value(DATA))]) * 50))
    for _ in range(5):
        await asked.acquire()
    assert (len(handled), writing.done()) == (1, False)
    is_behind = False
    await writing
    ends.link.drain()
    assert len(handled) == 50


async def test_a_process_whose_message_cannot_be_read_is_told_and_cut_off(ends):
    await ends.write(pack([["NoSuchMessage"]]))
    (goodbye,) = await ends.read(1)
    assert "could not read" in goodbye.detail and ends.link.closed


async def test_a_stuck_disk_pauses_a_peer_for_a_time_however_slow_the_loop(monkeypatch):
    class StuckStore:
        seconds = 0

        @property
        def is_behind(self):
            """Always true. Each look also moves the fake clock on by a second."""
            self.seconds += 1
            return True

    async def frames():
        yield Frame(data=DATA)

    store = StuckStore()
    monkeypatch.setattr(servicer, "time", SimpleNamespace(monotonic=lambda: store.seconds))
    assert len([frame async for frame in servicer._paced(frames(), store)]) == 1
    assert store.seconds == 2
