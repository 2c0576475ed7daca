"""Runs both real ends of a remote driver's link on virtual time, under seeded faults."""

import asyncio

import pytest

from roost import protocol as p
from roost.internal.raylet_pb2 import StreamStart
from roost.protocol import resumable
from roost.protocol.resumable import StreamReceiver, StreamSender
from roost.protocol.wire import Unpacker, pack
from roost.sdk.client.link_state import LinkState
from roost_raylet.links.remote_links import RemoteLinks
from tests.raylet_simulator.world import World

GRACE_S = 30
TICK_S = 0.1
CALLS = 60


class Stream:
    """One gRPC stream. Frames are delayed, but keep their order."""

    def __init__(self, run):
        self._run = run
        self._up = asyncio.Queue()
        self._due_s = {"up": 0.0, "down": 0.0}
        self.loses_frames = run.is_cut
        # Whether the driver knows that it is broken.
        self.is_over = False

    def send(self, frame):
        self._later("up", self._up.put_nowait, frame)

    def end_at_raylet(self):
        self._up.put_nowait(None)

    async def serve(self):
        run, frames = self._run, self._frames()
        if first := await anext(frames, None):
            if run.links.is_new(first.start):
                run.accept(run.links.open(first.start))
            assert await run.links.serve(first, frames, self._write)
            self._later("down", setattr, self, "is_over", True)

    async def _frames(self):
        while frame := await self._up.get():
            yield frame

    async def _write(self, frame):
        self._later("down", self._arrive, frame)
        await asyncio.sleep(0)

    def _arrive(self, frame):
        if not self.is_over:
            self._run.driver.on_frame(frame)

    def _later(self, direction, function, *arguments):
        world = self._run.world
        if not self.loses_frames:
            due_s = world.now_s + world.pick(0.001, 0.02, 0.3)
            self._due_s[direction] = due_s = max(due_s, self._due_s[direction] + 1e-6)
            world.loop.call_later(due_s - world.now_s, function, *arguments)


class Run:
    """A driver whose raylet echoes its messages, and the network between them."""

    def __init__(self, seed):
        self.world = World(seed, None)
        self.driver = LinkState(StreamStart(session_key="key", grace_s=GRACE_S))
        self.links, self.link, self.stream = RemoteLinks(), None, None
        self.handled, self.echoed, self._unpacker = [], [], Unpacker()
        self._cut_until_s = 0.0

    @property
    def is_cut(self):
        return self.world.now_s < self._cut_until_s

    def accept(self, link):
        def echo(messages):
            self.handled += messages
            for message in messages:
                link.send(message)

        assert self.link is None, "one driver began two links"
        self.link, link.on_messages = link, echo

    def cut(self, duration_s):
        """Break the stream, which each end notices soon, late or never."""
        world, stream = self.world, self.stream
        self._cut_until_s = world.now_s + duration_s
        stream.loses_frames = True
        stream.is_over = world.chance(0.6)
        world.loop.call_later(world.pick(0, 0.2, 3, 30), stream.end_at_raylet)

    async def step(self):
        """Do what the driver's transport does in one tick."""
        driver = self.driver
        if self.stream is None or self.stream.is_over or driver.must_reconnect(False):
            if self.stream:
                self.stream.is_over = True
            driver.on_disconnected()
            self.stream = Stream(self)
            self.stream.send(driver.connect())
            self.stream.task = asyncio.ensure_future(self.stream.serve())
        while frame := driver.next_frame():
            self.stream.send(frame)
            if frame.HasField("end"):
                break
        while self.world.chance(0.9) and (data := driver.read()):
            self.echoed += self._unpacker.feed(data)
        await asyncio.sleep(TICK_S)
        driver.tick(TICK_S)

    async def send_through_faults(self):
        world, sent = self.world, []
        while len(self.echoed) < CALLS:
            assert world.now_s < 400, "a message never arrived"
            await self.step()
            if len(sent) < CALLS:
                sent.append(p.Put(str(len(sent)), p.Value(bytes(world.pick(0, 100, 70_000)))))
                self.driver.send(pack(sent[-1:]))
                # An outage begins only when the last is over, so none reaches the grace period.
                if world.chance(0.2) and (not self.driver.is_quiet or len(sent) == 1):
                    self.cut(world.pick(0, 0, 0, 1, 15) if self.driver.was_answered else 0)
            assert self.driver.end is None
            assert self.handled == sent[: len(self.handled)], "a message was lost or doubled"
            assert self.echoed == sent[: len(self.echoed)], "an answer was lost or doubled"

    async def stay_away(self):
        """Cut the network for good. Return after how long each end gave up."""
        while not self.driver.was_answered:
            await self.step()
        began_s, gave_up_s = self.world.now_s, {}
        self.cut(10**6)
        while len(gave_up_s) < 2 and self.world.now_s < began_s + 100:
            await self.step()
            if self.link.timed_out:
                gave_up_s.setdefault("raylet", self.world.now_s - began_s)
            if self.driver.end and self.driver.end.timed_out:
                gave_up_s.setdefault("driver", self.world.now_s - began_s)
        return gave_up_s


@pytest.fixture(autouse=True)
def _small_window(monkeypatch):
    monkeypatch.setattr(resumable, "WINDOW_BYTES", 200_000)


def run_seeds(count):
    for seed in range(count):
        run = Run(seed)
        run.world.run(run.send_through_faults())


def test_each_message_arrives_once_and_in_order():
    run_seeds(10)


@pytest.mark.parametrize("seed", range(8))
def test_both_ends_give_up_after_the_grace_period_and_no_sooner(seed):
    run = Run(seed)
    gave_up_s = run.world.run(run.stay_away())
    assert len(gave_up_s) == 2
    assert all(GRACE_S - 1 < each < GRACE_S + 7 for each in gave_up_s.values())


def accept_twice(receiver, offset, data):
    receiver.offset = max(receiver.offset, offset + len(data))
    return data


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [(StreamSender, "to_resend", lambda sender: []), (StreamReceiver, "accept", accept_twice)],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises((AssertionError, ValueError)):
        run_seeds(20)
