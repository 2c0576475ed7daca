"""A simulated driver on a machine of its own, whose link to its home breaks and is resumed.

The SDK's `LinkState` decides what it sends and when it gives up. This module stands for the threads
of `GrpcTransport` around that.
"""

import asyncio

import grpc

from roost.internal.raylet_pb2 import BlobChunk, StreamStart
from roost.internal.raylet_pb2_grpc import RayletStub
from roost.sdk.client.link_state import LinkState
from roost.system.concurrency import backoff_delays
from tests.raylet_simulator.driver import Driver
from tests.raylet_simulator.network import Channel

_TICK_S = 0.125


class RemoteDriver(Driver):
    """A driver that reaches its home by gRPC. Its name is that of its host."""

    def connect(self):
        self.grace_s = self.world.pick(1.5, 3.0)
        self._network = self.machine.cluster.network
        self._raylet = RayletStub(Channel(self._network, self.name, self.machine.address))
        self._state = LinkState(StreamStart(session_key=self.name, grace_s=self.grace_s))
        self._stream = None
        self.loop.start(self._keep_connected())
        self.loop.call_later(_TICK_S, self._tick)

    def write(self, data):
        self._state.send(data)
        self.loop.call_soon(self._write_frames)

    def disconnect(self):
        """Tell the raylet that the link is over, or be killed and leave it to the grace period."""
        if self.world.chance(0.85):
            self._state.close()
            self._write_frames()
        for call in self._network.calls_of(self.name):
            if self._state.end is None or call is not self._stream:
                call.reset()

    async def read_blob(self, blob):
        async def download():
            return b"".join(
                [each.data async for each in self._raylet.ReadBlob(BlobChunk(blob=blob))]
            )

        return await self._transfer(download)

    async def write_blob(self, blob, data):
        is_begun = False

        async def send(**fields):
            call = self._raylet.WriteBlob()
            await call.write(BlobChunk(blob=blob, size_bytes=len(data), **fields))
            await call.done_writing()
            return (await call).offset

        async def upload():
            nonlocal is_begun
            was_begun, is_begun = is_begun, True
            if was_begun:
                self.world.note("states", "upload_resumed", blob)
            stored_bytes = await send() if was_begun else 0
            if stored_bytes < len(data):
                stored_bytes = await send(data=data[stored_bytes:], offset=stored_bytes)
            return stored_bytes

        if await self._transfer(upload) != len(data):
            self.on_dismissed(f"the blob {blob} was not stored")
            await self.loop.create_future()

    async def _transfer(self, attempt):
        """Return what `attempt` does once it gets through, or None if the raylet refuses it."""
        while True:
            try:
                if not self._state.is_quiet:
                    return await attempt()
            except grpc.aio.AioRpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    return None
            await asyncio.sleep(_TICK_S)

    async def _keep_connected(self):
        state, retry = self._state, backoff_delays()
        while True:
            stream = self._stream = self._raylet.Attach()
            stream.send(state.connect())
            self._write_frames()
            try:
                async for frame in stream:
                    self._on_frame(frame)
            except asyncio.CancelledError:
                self.world.note("states", "silent_link_given_up", self.name)
            except grpc.aio.AioRpcError as error:
                is_refused = error.code() != grpc.StatusCode.UNAVAILABLE
                if is_refused or (self.machine.loop.is_killed and not state.was_answered):
                    self.on_dismissed(error.details())
            if state.is_connected:
                retry = backoff_delays()
            self._stream = None
            state.on_disconnected()
            await asyncio.sleep(next(retry))

    def _on_frame(self, frame):
        state = self._state
        if state.was_answered and not state.is_connected:
            self.world.note("states", "driver_reconnected", self.name)
            if any(not sent.done for sent in self.groups.unanswered):
                self.world.note("states", "reconnected_with_group_calls_ahead", self.name)
        state.on_frame(frame)
        while data := state.read():
            self.receive(self.decode(data))
        self._write_frames()
        self._check_end()

    def _write_frames(self):
        while self._stream and (frame := self._state.next_frame()):
            self._stream.send(frame)
            if frame.HasField("end"):
                return

    def _tick(self):
        self.loop.call_later(_TICK_S, self._tick)
        self._state.tick(_TICK_S)
        if self._stream and self._state.must_reconnect(is_downloading=False):
            self._stream.cancel()
        self._write_frames()
        self._check_end()

    def _check_end(self):
        if (end := self._state.end) is not None and not self.loop.is_killed:
            if end.timed_out:
                self.world.note("states", "grace_period_passed", self.name)
            self.on_dismissed(f"its link ended: {end}")
