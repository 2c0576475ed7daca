"""The network between machines, and as much of gRPC on top of it as raylets use.

A call reaches the real `Servicer` of the machine at its address. Each direction of each call is in
order, and nothing else is: every message has a delay of its own.
"""

import asyncio

import grpc

from roost.protocol import AskQuestion, Reply
from roost.protocol.wire import Unpacker
from tests.raylet_simulator.world import Mailbox

_EOF = grpc.aio.EOF


class Network:
    """The delays and partitions between hosts, which are named by their addresses."""

    def __init__(self, world):
        self.world = world
        # The machine that listens at each address.
        self.machines = {}
        self.calls = {}
        # The chance that a message is much later than is usual on its link.
        self.late_rate = 0.0
        # Called with the kind of each message between raylets, or the offset of a frame on a remote
        # driver's link, and with the two hosts.
        self.on_message = None
        self._latencies_s = {}
        # Each partition is a pair of hosts, or one host with None for all the others.
        self._partitions = []
        self._blocked = []

    def delay_s(self, ends):
        world = self.world
        if (latency_s := self._latencies_s.get(ends)) is None:
            latency_s = self._latencies_s[ends] = world.pick(2e-4, 2e-4, 1e-3, 4e-3, 0.015)
        draw = world.random.random()
        if draw < self.late_rate:
            world.reached["faults", "late_message"] += 1
            return world.pick(0.01, 0.03, 0.12)
        return latency_s * (0.5 + draw)

    def is_cut(self, ends):
        return any(a in ends and (b is None or b in ends) for a, b in self._partitions)

    def partition(self, host, other, duration_s):
        """Let nothing pass between two hosts for a time. Like TCP, it all arrives afterwards."""
        self._partitions.append((host, other))
        self.world.loop.call_later(duration_s, self._heal, (host, other))

    def calls_of(self, host):
        return [call for call in self.calls if host in call.ends]

    def _heal(self, partition):
        self.world.say(f"the partition of {partition} heals")
        self._partitions.remove(partition)
        blocked, self._blocked = self._blocked, []
        for wire in blocked:
            self.world.loop.call_later(self.delay_s(wire.ends), wire.unblock)


class Wire:
    """One direction of one connection. What is sent is a call to make at the other end."""

    def __init__(self, network, source, destination):
        self.ends = source, destination
        self._network = network
        self._last_due_s = 0.0
        self._held = []
        self._is_broken = False

    def send(self, function, *arguments):
        world = self._network.world
        due_s = max(world.now_s + self._network.delay_s(self.ends), self._last_due_s)
        self._last_due_s = due_s
        world.loop.call_at(due_s, self._arrive, function, arguments)

    def break_off(self, then=lambda: None):
        """Lose all that is on its way, and all that is sent later."""
        self._is_broken = True
        then()

    def unblock(self):
        held, self._held = self._held, []
        for function, arguments in held:
            self._arrive(function, arguments)

    def _arrive(self, function, arguments):
        network = self._network
        if self._is_broken:
            return
        if self._held or (network._partitions and network.is_cut(self.ends)):
            if not self._held:
                network._blocked.append(self)
            self._held.append((function, arguments))
        else:
            function(*arguments)


class Channel:
    """Stands for a `grpc.aio.Channel`."""

    def __init__(self, network, source, address):
        self._network = network
        self._ends = source, address

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        for call in list(self._network.calls):
            if call.channel is self:
                call.cancel()

    def stream_stream(self, path, **options):
        def start(request=None, metadata=()):
            return Call(self._network, self, self._ends, path.rpartition("/")[2], request, metadata)

        return start

    unary_unary = unary_stream = stream_unary = stream_stream


class Call:
    """One gRPC call, from the client's handle on it to the task that serves it."""

    def __init__(self, network, channel, ends, method, request, metadata):
        self.channel = channel
        self.ends = ends
        self.method = method
        self._network = network
        self._metadata = metadata
        self._up, self._down = Wire(network, *ends), Wire(network, *reversed(ends))
        self._requests, self._replies = Mailbox(), Mailbox()
        self._serving = None
        network.calls[self] = None
        self._up.send(self._accept, request)

    async def write(self, request):
        self.send(request)

    def send(self, request):
        self._observe(request, self._up)
        self._up.send(self._requests.put, request)

    async def done_writing(self):
        self._up.send(self._requests.put, _EOF)

    def read(self):
        return self._replies.get()

    def __aiter__(self):
        return _until_eof(self._replies)

    def __await__(self):
        return self.read().__await__()

    def cancel(self):
        self._replies.put(asyncio.CancelledError())
        self._up.send(self._stop_serving)

    def reset(self, noticed_by=None):
        """Break the connection. What is on its way may be lost, and each end hears separately.

        The host `noticed_by` hears at once, even if nothing can reach it.
        """
        world = self._network.world
        self._network.calls.pop(self, None)
        for wire, tell in ((self._up, self._stop_serving), (self._down, self._fail)):
            if wire.ends[1] == noticed_by:
                wire.break_off()
                tell()
            elif world.chance(0.5):
                wire.break_off()
                Wire(self._network, *wire.ends).send(tell)
            else:
                wire.send(wire.break_off, tell)

    def _accept(self, request):
        machine = self._network.machines.get(self.ends[1])
        if machine is None:
            self._network.calls.pop(self, None)
            self._down.send(self._fail)
        else:
            self._serving = machine.loop.start(self._serve(machine.servicer, request))

    async def _serve(self, servicer, request):
        argument = _until_eof(self._requests) if request is None else request
        replies = getattr(servicer, self.method)(argument, _Context(self._metadata, self._reply))
        try:
            if asyncio.iscoroutine(replies):
                if (reply := await replies) is not None:
                    self._reply(reply)
            else:
                async for reply in replies:
                    self._reply(reply)
            self._down.send(self._replies.put, _EOF)
        except grpc.aio.AioRpcError as error:
            self._down.send(self._replies.put, error.with_traceback(None))
        finally:
            self._network.calls.pop(self, None)

    def _reply(self, reply):
        self._observe(reply, self._down)
        self._down.send(self._replies.put, reply)

    def _stop_serving(self):
        self._network.calls.pop(self, None)
        if self._serving:
            self._serving.cancel()

    def _fail(self):
        self._replies.put(_error(grpc.StatusCode.UNAVAILABLE, "the connection broke"))

    def _observe(self, frame, wire):
        """Count and trace the messages between raylets. Frames are small, so each is whole."""
        if self.method == "Attach" and frame.data and self._network.on_message:
            self._network.on_message(frame.offset, wire.ends)
        if self.method != "Deliver" or not frame.data:
            return
        world = self._network.world
        for message in Unpacker().feed(frame.data):
            if type(message) is not Reply:
                kind = type(message.question if type(message) is AskQuestion else message)
                world.reached["messages between raylets", kind.__name__] += 1
                if self._network.on_message:
                    self._network.on_message(kind, wire.ends)
            if world.trace:
                world.say(f"    {wire.ends[0]} > {wire.ends[1]} {message}")


class _Context:
    """What the servicer gets of a call."""

    def __init__(self, metadata, reply):
        self._metadata = metadata
        self._reply = reply

    def invocation_metadata(self):
        return self._metadata

    async def write(self, reply):
        self._reply(reply)

    async def abort(self, code, details=""):
        raise _error(code, details)


async def _until_eof(mailbox):
    while (item := await mailbox.get()) is not _EOF:
        yield item


def _error(code, details):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)
