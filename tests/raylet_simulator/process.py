"""What a simulated driver and worker share: the session with their home, and their references.

It follows the SDK's `Session` message for message, with coroutines in place of threads. A value is
not a pickle but a `Content`, which names its object, so any reader can tell whether it is right.
"""

import asyncio
import itertools
from enum import Enum

from msgspec import Struct, msgpack

from roost import protocol as p
from roost.protocol import blob_files
from roost.protocol.wire import Unpacker, pack
from roost_raylet.objects.store import COUNTED_FROM_BYTES
from tests.raylet_simulator.world import Loop

TOKEN = "token"
BLOB_BYTES = 2000
# A resource that every node has plenty of, for the bundles of groups.
SLOT = "slot"
_LEND_AFTER_S = 0.002
_MAX_READS_OF_A_BLOB = 4


class BeingRemade(Exception):
    """An object has been lost, and its reader would rather not wait until it is made again."""

    def __init__(self, object_id):
        self.object_id = object_id


class Size(Enum):
    """How a value is kept. Each member's value is the bytes of padding that make it so."""

    TINY = 0
    # Counted against the store's cap, and spilled past it.
    SMALL = COUNTED_FROM_BYTES
    BLOB = BLOB_BYTES


class Content(Struct, array_like=True):
    """What a value holds."""

    id: p.ObjectId
    refs: tuple[p.ObjectId, ...]
    # Which try of its call made it, from 1. A put has 0.
    attempt: int
    padding: bytes


_decode = msgpack.Decoder(Content).decode


def id_in_blob(data):
    """Return the id of the object that a blob's file is for, or None if it is not yet written."""
    return _decode(data).id if data.strip(b"\0") else None


class Socket:
    """The raylet's end of a unix socket. The process at the other end sets `on_data`."""

    def __init__(self, raylet_loop):
        self.on_data = None
        self._loop = raylet_loop
        self._descriptor = -next(raylet_loop.world.numbers)
        self._unread = b""
        self._is_ended = False

    def write(self, data):
        """Take bytes from the process, or with none its exit."""
        if not self._unread:
            self._loop.call_later(self._loop.world.pick(5e-5, 5e-5, 1e-3), self._notify)
        self._unread += data
        self._is_ended = self._is_ended or not data

    def recv(self, most):
        if not (self._unread or self._is_ended):
            raise BlockingIOError
        data, self._unread = self._unread, b""
        if data and self._is_ended:
            self._loop.call_soon(self._notify)
        return data

    def send(self, data):
        if data:
            self.on_data(bytes(data))
        return len(data)

    def close(self):
        self.on_data(b"")

    def fileno(self):
        return self._descriptor

    def setblocking(self, blocks):
        pass

    def _notify(self):
        self._loop.on_readable(self._descriptor)


class _Known:
    """An object that the process refers to."""

    __slots__ = ("count", "is_fetching", "is_lost", "is_watching", "value", "values")

    def __init__(self):
        self.count = 1
        self.value = None
        # How many values it has been sent.
        self.values = 0
        self.is_watching = self.is_fetching = self.is_lost = False


class Process:
    """A driver or worker. It runs one thing at a time, so only one coroutine ever waits."""

    def __init__(self, machine, name):
        self.machine = machine
        self.world = machine.world
        self.ledger = machine.cluster.ledger
        self.name = name
        self.loop = Loop(self.world)
        # The raylet's first message, with the job and the home.
        self.welcome = None
        # The call that it is running, if it is a worker.
        self.call = None
        self.lends_cpu = False
        self._numbers = itertools.count(1)
        self._known = {}
        self._dropped = []
        self._outbox = []
        self._answers = {}
        self._unpacker = Unpacker()
        self._woken = None

    @property
    def home(self):
        return self.welcome.home

    @property
    def refs(self):
        return self._known.keys()

    def write(self, data):
        """Send bytes to the home."""
        raise NotImplementedError

    def on_message(self, message):
        """Handle a message that is neither a value nor an answer."""
        raise NotImplementedError

    async def before_sending(self, message):
        """Wait for the unanswered calls about groups that a message must not overtake."""

    def on_value(self, object_id):
        """Note that an object which the process refers to has got a value."""

    def decode(self, data):
        messages = self._unpacker.feed(data)
        for message in messages if self.world.trace else ():
            self.world.say(f"      to {self.name} {message}")
        return messages

    def receive(self, messages):
        for message in messages:
            if self.loop.is_killed:
                return
            if type(message) is p.Ready:
                self._on_ready(message.id, message.value)
            elif type(message) is p.ValuesLost:
                self._on_lost(message.ids)
            elif type(message) is p.Reply:
                on_answer = self._answers.pop(message.number, None)
                assert on_answer, f"{self.name} got a second answer to a question: {message}"
                assert type(message.answer) is not p.Fault, f"{self.name} got {message}"
                on_answer(message.answer)
            else:
                self.on_message(message)

    def send(self, *messages):
        messages, self._outbox = [*self._outbox, *messages], []
        for message in messages if self.world.trace else ():
            self.world.say(f"      from {self.name} {message}")
        if messages:
            self.write(pack(messages))

    def ask_ahead(self, question, on_answer):
        number = next(self._numbers)
        self._answers[number] = on_answer
        self.send(p.AskQuestion(number, question))

    def ask(self, question):
        """Send a question, and return the future of its answer."""
        future = self.loop.create_future()
        self.ask_ahead(question, lambda answer: future.done() or future.set_result(answer))
        return future

    def new_id(self):
        return f"{self.home}/{self.welcome.prefix}{next(self._numbers):012x}"

    def add_first_ref(self, object_id):
        """Count the reference to an object that the next message creates."""
        self._known[object_id] = _Known()

    def add_ref(self, object_id):
        if known := self._known.get(object_id):
            known.count += 1
        else:
            self._known[object_id] = _Known()
            self._outbox.append(p.AddRef(object_id))

    def drop(self, ids):
        """Give up references. As in the SDK, the home hears of it a moment later."""
        if ids and not self._dropped:
            self.loop.call_later(self.world.pick(0, 0.001, 0.01), self._remove_dropped)
        self._dropped += ids

    def value_of(self, object_id, fetch):
        value = self._known[object_id].value
        if value is not None and fetch and value.blob and value.node != self.home:
            return None
        return value

    async def wait(self, object_id, fetch, lend_cpu=True, or_loss_of=()):
        """Return an object's value once it has one. With `fetch`, its blob is then at the home.

        Raises BeingRemade if one of `or_loss_of` is lost first.
        """
        if (value := self.value_of(object_id, fetch)) is not None:
            return value
        self.watch(object_id, fetch)
        timers, sent = [], []

        def tell(message, undo):
            self.send(message)
            sent.append(undo)

        if lend_cpu and self.call:
            stalled = p.Stalled([object_id], self.call.task.name)
            timers.append(self.loop.call_later(p.STALLED_AFTER_S, tell, stalled, p.Stalled([])))
            if self.lends_cpu:
                blocked = p.Blocked(True), p.Blocked(False)
                timers.append(self.loop.call_later(_LEND_AFTER_S, tell, *blocked))
        self.ledger.waits[self] = object_id
        try:
            while (value := self.value_of(object_id, fetch)) is None:
                for key in or_loss_of:
                    if self._known[key].is_lost:
                        raise BeingRemade(key)
                self._woken = self.loop.create_future()
                await self._woken
            return value
        finally:
            self.ledger.waits.pop(self, None)
            for timer in timers:
                timer.cancel()
            self.send(*reversed(sent))

    def watch(self, object_id, fetch):
        known = self._known[object_id]
        if not (known.is_fetching if fetch else known.is_watching):
            self.send(p.Watch([object_id], fetch))
            known.is_watching = True
            known.is_fetching = known.is_fetching or fetch

    async def get(self, object_id, lend_cpu=True, or_loss_of=()):
        """Return an object's content, or None if it has failed. The ledger judges either."""
        for _ in range(_MAX_READS_OF_A_BLOB):
            value = await self.wait(object_id, True, lend_cpu, or_loss_of)
            if value.failure:
                return None
            if content := await self.load(object_id, value):
                return content
            if (known := self._known[object_id]).value is value:
                known.value, known.is_watching, known.is_fetching = None, False, False
        assert not self.ledger.counts(self), f"{self.name} never finds the file of {object_id}"
        return None

    async def load(self, object_id, value):
        """Return a value's content. If its file is gone, tell the home and return None."""
        data = await self.read_blob(value.blob) if value.blob else value.data
        if data is None:
            self.world.note("states", "blob_unreadable", object_id)
            self.send(p.BlobUnreadable(value.blob))
            return None
        content = _decode(data)
        self.ledger.on_content(self, object_id, content)
        return content

    async def store(self, object_id, size, refs=(), attempt=0):
        """Return the value that stands for an object's content, having written any blob."""
        data = msgpack.encode(Content(object_id, refs, attempt, bytes(size.value)))
        self.ledger.on_stored(self, object_id, refs, size is Size.BLOB)
        if size is not Size.BLOB:
            return p.Value(data, refs)
        blob = f"{p.owner_of(object_id)}/{self.welcome.prefix}{self.world.new_id()}"
        try:
            await self.ask(p.AllocateBlob(blob, len(data)))
            await self.write_blob(blob, data)
        except asyncio.CancelledError:
            self.send(p.AbandonBlob(blob))
            raise
        return p.Value(refs=refs, blob=blob, node=self.home, blob_bytes=len(data))

    async def read_blob(self, blob):
        """Return a blob that the home stores, or None if it is gone."""
        try:
            with blob_files.open_blob(self.machine.folder, blob) as file:
                return file.read()
        except FileNotFoundError:
            return None

    async def write_blob(self, blob, data):
        with open(f"{self.machine.folder}/{blob_files.DISK}/{p.hex_of(blob)}", "xb", 0) as file:
            file.write(data)

    def _on_ready(self, object_id, value):
        known = self._known.get(object_id)
        if known is None:
            return
        if value.failure:
            self.ledger.on_failure(self, object_id, value)
        if self.value_of(object_id, fetch=True) is None:
            known.value, known.is_lost = value, False
            known.values += 1
            self._wake()
            self.on_value(object_id)

    def _on_lost(self, ids):
        for object_id in ids:
            if known := self._known.get(object_id):
                self.world.note("states", "value_taken_back", object_id)
                known.value, known.is_lost = None, True
                if known.is_watching and self.world.chance(0.5):
                    self._ask_why_lost(object_id, known)
        self._wake()

    def _ask_why_lost(self, object_id, known):
        values = known.values

        def on_answer(answer):
            if self._known.get(object_id) is known and known.values == values:
                self.ledger.on_why_lost(self, object_id, answer.reason)

        self.ask_ahead(p.WhyObject(object_id), on_answer)

    def _wake(self):
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    def _remove_dropped(self):
        dropped, self._dropped, removed = self._dropped, [], []
        for object_id in dropped:
            known = self._known[object_id]
            known.count -= 1
            if not known.count:
                del self._known[object_id]
                removed.append(object_id)
        if removed:
            self._outbox.append(p.RemoveRefs(removed))
        self.send()
