"""A driver's or worker's link to its home raylet, and the objects that the process refers to."""

import contextlib
import itertools
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from roost import protocol as p
from roost.core.model.escapes import escaped
from roost.exceptions import RaySystemError
from roost.internal import calls_pb2
from roost.protocol import Message, ObjectId, Value
from roost.protocol.wire import Unpacker, pack
from roost.sdk.client.group_calls import GroupCalls
from roost.sdk.client.refs import ObjectRef
from roost.sdk.client.transport import Transport

GCS_PATIENCE_S = 120.0
_RELEASE_EVERY_S = 0.01
# In one message, so that a million do not stall the raylet.
_MAX_IDS = 5000
_FORKED = (
    "a forked process cannot use its parent's connection to Roost: call init() in it to start a "
    "job of its own"
)


class Slot:
    """What this process knows of one object."""

    __slots__ = ("count", "fetching", "value", "waiters", "watching")

    def __init__(self) -> None:
        self.count = 1
        self.value: Value | None = None
        self.watching = False
        self.fetching = False
        self.waiters: list[Waiter] = []


class Need(NamedTuple):
    values: int
    # A blob counts only once the home stores it.
    fetch: bool
    # One failure is enough.
    or_failure: bool = False


class Waiter:
    """Calls `wake` once its need is met, or when the session ends."""

    __slots__ = ("missing", "need", "slots", "wake")

    def __init__(self, need: Need, wake: Callable[[], object]) -> None:
        self.need = need
        self.missing = need.values
        self.wake = wake
        self.slots: list[Slot] = []

    def count(self, value: Value) -> None:
        if self.missing:
            self.missing = 0 if value.failure and self.need.or_failure else self.missing - 1
            if not self.missing:
                _call_back(self.wake)


class Session:
    """Any thread may call it. One thread of its own reads, and one releases references.

    A Hold is queued under the lock that counts it, and so reaches the home before the release of
    whatever the reference came in.
    """

    def __init__(self, transport: Transport, welcome: p.Welcome) -> None:
        self.transport = transport
        transport.folder = welcome.folder
        self.job = welcome.job
        self.home = welcome.home
        self.labels = welcome.labels
        self.prefix = welcome.prefix
        # As in Construct.
        self.copies: dict[ObjectId, ObjectId] = {}
        # Why the session is over, once it is.
        self.ended: str | None = None
        # It belongs to the process that this one was forked from.
        self.is_inherited = False
        self._last_error = b""
        # Written by ObjectRef.__del__, which may run anywhere, and so must take no lock.
        self.dropped: queue.SimpleQueue[ObjectId | threading.Event] = queue.SimpleQueue()
        self.group_calls = GroupCalls(self)
        self._hurry = threading.Event()
        self._numbers = itertools.count(1)
        self._slots: dict[ObjectId, Slot] = {}
        # Their values say that the home had no room, which may have changed since.
        self._unstored: set[ObjectId] = set()
        self._kept: set[ObjectRef[Any]] = set()
        self._questions: dict[int, Callable[[p.Answer | None], object]] = {}
        self._outbox: list[Message] = []
        # The reader takes only the first, so it never waits for a write to finish.
        self._lock = threading.RLock()
        self._writing = threading.RLock()

    def start(self, messages: Iterable[Message], on_message: Callable[[Message], None]) -> None:
        """`on_message` gets what is not about objects or questions, and last a Goodbye."""
        reader = threading.Thread(
            target=self._read, args=(messages, on_message), name="roost-reader", daemon=True
        )
        reader.start()
        threading.Thread(target=self._release, name="roost-releaser", daemon=True).start()

    def close(self, why: str) -> None:
        self._end(why)
        self.ended = why
        self.transport.close()

    def disown(self) -> None:
        """In a forked child, where the threads that may hold its locks do not exist."""
        self.ended, self.is_inherited = _FORKED, True
        self._lock, self._writing = threading.RLock(), threading.RLock()
        self.group_calls = GroupCalls(self)
        self.transport.disown()

    def check_open(self) -> None:
        if self.ended is not None:
            raise RaySystemError(self.ended)

    def send(self, *messages: Message) -> None:
        self.group_calls.before(messages)
        self.check_open()
        with self._writing:
            with self._lock:
                # A message that cannot be packed must not take the queued ones with it.
                data = pack([*self._outbox, *messages]) if messages or self._outbox else b""
                self._outbox = []
            try:
                if data:
                    self.transport.send(data)
            except OSError:
                # Another thread may have closed the link since the check above.
                self.check_open()
                raise

    def new_id(self) -> ObjectId:
        return f"{self.home}/{self.prefix}{next(self._numbers):012x}"

    def new_ref(self, object_id: ObjectId) -> ObjectRef[Any]:
        """For an object that the next message makes."""
        self._slots[object_id] = Slot()
        return ObjectRef(object_id, self)

    def hold(self, object_id: ObjectId) -> ObjectRef[Any]:
        """For an object that something else keeps alive at this moment."""
        object_id = self.copies.get(object_id, object_id)
        with self._lock:
            if slot := self._slots.get(object_id):
                slot.count += 1
            else:
                self._slots[object_id] = Slot()
                self._outbox.append(p.AddRefs(object_id))
        return ObjectRef(object_id, self)

    def release_now(self) -> None:
        """Returns once the home has been sent the release of every reference dropped so far."""
        self.dropped.put(sent := threading.Event())
        self._hurry.set()
        while not sent.wait(_RELEASE_EVERY_S):
            self.check_open()

    def keep(self, ref: ObjectRef[Any]) -> None:
        self._kept.add(ref)

    def id_of(self, ref: ObjectRef[Any]) -> ObjectId:
        if ref._session is not self:
            if ref._session.is_inherited:
                raise ValueError(f"{ref} belongs to the job of the process that forked this one")
            raise ValueError(f"{ref} was made before the last shutdown(), and ended with its job")
        return ref._id

    def value_of(self, object_id: ObjectId, fetch: bool) -> Value | None:
        value = self._slots[object_id].value
        if value is not None and fetch and value.blob and value.node != self.home:
            return None
        return value

    def watch(self, ids: Iterable[ObjectId], waiter: Waiter) -> bool:
        """Register a waiter, and say whether the home had to be asked about any of the objects."""
        new, fetch = [], waiter.need.fetch
        with self._lock:
            self.check_open()
            for object_id in ids:
                if (value := self.value_of(object_id, fetch)) is not None:
                    waiter.count(value)
                    continue
                slot = self._slots[object_id]
                slot.waiters.append(waiter)
                waiter.slots.append(slot)
                if not (slot.fetching if fetch else slot.watching):
                    new.append(object_id)
        for start in range(0, len(new), _MAX_IDS):
            self.send(p.Watch(new[start : start + _MAX_IDS], fetch))
        # Only now, so that a wait that Ctrl-C cut short asks again. Asking twice does no harm.
        for object_id in new:
            slot = self._slots[object_id]
            slot.watching = True
            slot.fetching = slot.fetching or fetch
        return bool(new)

    def retry_unstored(self, ids: Iterable[ObjectId]) -> None:
        """Have the next wait ask again for those that the home had no room for."""
        if self._unstored:
            with self._lock:
                for object_id in self._unstored.intersection(ids):
                    self._unstored.remove(object_id)
                    slot = self._slots[object_id]
                    slot.value, slot.watching, slot.fetching = None, False, False

    def unwatch(self, waiter: Waiter) -> None:
        with self._lock:
            for slot in waiter.slots:
                if waiter in slot.waiters:
                    slot.waiters.remove(waiter)

    @contextlib.contextmanager
    def asking(
        self, question: p.Question, on_answer: Callable[[p.Answer | None], object]
    ) -> Iterator[None]:
        """Within it, the thread that reads passes on the answer, or None if the session ends."""
        # The answer may be newer than theirs, or the question change a group.
        self.group_calls.forget_answers()
        number = self.ask_ahead(question, on_answer)
        try:
            yield
        finally:
            self._questions.pop(number, None)

    def ask_ahead(
        self, question: p.Question, on_answer: Callable[[p.Answer | None], object]
    ) -> int:
        """Returns the question's number at once. `on_answer` is as for `asking`."""
        number = next(self._numbers)
        self._questions[number] = on_answer
        self.send(p.Ask(number, question))
        return number

    def ask(self, question: p.Question, timeout_s: float | None = GCS_PATIENCE_S) -> p.Answer:
        """Raises ValueError if it is refused."""
        answers: queue.SimpleQueue[p.Answer | None] = queue.SimpleQueue()
        try:
            with self.asking(question, answers.put):
                answer = answers.get(timeout=timeout_s)
        except queue.Empty:
            raise self._silence(timeout_s or 0) from None
        return self.accepted(answer)

    def await_answer(self, is_answered_within: Callable[[float], bool]) -> None:
        if not is_answered_within(GCS_PATIENCE_S):
            raise self._silence(GCS_PATIENCE_S)

    def accepted(self, answer: p.Answer | None) -> p.Answer:
        """Raises if it is a refusal, or none came."""
        if answer is None:
            raise RaySystemError(self.ended)
        if answer.refusal:
            raise ValueError(escaped(answer.refusal, keep="\n"))
        return answer

    def call(self, call: calls_pb2.Call, timeout_s: float = GCS_PATIENCE_S) -> calls_pb2.Answer:
        answer = self.ask(p.CallGcs(call.SerializeToString()), timeout_s)
        return calls_pb2.Answer.FromString(answer.data)

    def _silence(self, waited_s: float) -> RaySystemError:
        return RaySystemError(
            f"the cluster at {p.address_of(self.home)} gave no answer in {waited_s:.0f} s: "
            "its GCS or Redis may be down"
        )

    def _read(self, messages: Iterable[Message], on_message: Callable[[Message], None]) -> None:
        goodbye = p.Goodbye(f"the cluster at {p.address_of(self.home)} has gone away")
        try:
            for message in messages:
                if type(message) is p.Ready:
                    self._fill(message.id, message.value)
                elif type(message) is p.Reply:
                    if on_answer := self._questions.pop(message.number, None):
                        _call_back(on_answer, message.answer)
                elif type(message) is p.Goodbye:
                    goodbye = message
                    break
                else:
                    on_message(message)
        except Exception as error:
            # A message has been lost. Closing the link lets the home fail what waits for it.
            goodbye = p.Goodbye(f"Roost could not handle a message from the cluster: {error!r}")
            self.close(goodbye.detail)
            raise
        finally:
            self._end(goodbye.detail)
            on_message(goodbye)

    def _fill(self, object_id: ObjectId, value: Value) -> None:
        with self._lock:
            slot = self._slots.get(object_id)
            if slot is None or self.value_of(object_id, fetch=True) is not None:
                return
            if value.failure:
                # One error may be the value of a million objects, which then share its bytes.
                if value.data != self._last_error:
                    self._last_error = value.data
                value.data = self._last_error
            slot.value = value
            if value.failure is p.Failure.OUT_OF_DISK:
                self._unstored.add(object_id)
            usable = not value.blob or value.node == self.home
            waiters, slot.waiters = slot.waiters, []
            for waiter in waiters:
                if usable or not waiter.need.fetch:
                    waiter.count(value)
                else:
                    slot.waiters.append(waiter)

    def _end(self, why: str) -> None:
        with self._lock:
            if self.ended is not None:
                return
            self.ended = why
            waiters = {waiter for slot in list(self._slots.values()) for waiter in slot.waiters}
            for waiter in waiters:
                _call_back(waiter.wake)
        for on_answer in list(self._questions.values()):
            _call_back(on_answer, None)
        self.dropped.put("")

    def _release(self) -> None:
        while self.ended is None:
            dropped = [self.dropped.get()]
            if self.dropped.qsize() < _MAX_IDS:
                self._hurry.wait(_RELEASE_EVERY_S)
            self._hurry.clear()
            dropped += [self.dropped.get() for _ in range(min(self.dropped.qsize(), _MAX_IDS))]
            with self._lock:
                if self.ended is not None:
                    return
                if released := [key for key in dropped if type(key) is str and self._uncount(key)]:
                    self._outbox.append(p.RemoveRefs(released))
            try:
                self.send()
            except RaySystemError:
                return
            for each in dropped:
                if isinstance(each, threading.Event):
                    each.set()

    def _uncount(self, object_id: ObjectId) -> bool:
        slot = self._slots[object_id]
        slot.count -= 1
        if not slot.count:
            del self._slots[object_id]
            self._unstored.discard(object_id)
        return not slot.count


def _call_back(callback: Callable[..., object], *arguments: object) -> None:
    """A fault in one waiter's callback must not keep the others waiting."""
    try:
        callback(*arguments)
    except Exception:
        with contextlib.suppress(Exception):
            sys.excepthook(*sys.exc_info())


def incoming(transport: Transport) -> Iterator[Message]:
    unpacker = Unpacker()
    while data := transport.receive():
        yield from unpacker.feed(data)
