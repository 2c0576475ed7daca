"""A process's session with its home raylet, and the references that the session counts.

Every message of a driver or worker passes through its one `Session`. The session matches answers to
questions, keeps the values of the objects that the process refers to, and wakes whoever waits for
them. It never unpickles.
"""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import TypeVar, cast

from roost import protocol as p
from roost.core.model.escapes import escaped
from roost.exceptions import DriverConnectionError, RaySystemError
from roost.internal import calls_pb2
from roost.protocol import Message, ObjectId, Value
from roost.protocol.wire import Unpacker, pack
from roost.sdk.client.group_calls import GroupCalls
from roost.sdk.client.transport import RemoteTransport, Transport
from roost.sdk.client.waiters import KnownObject, Waiter, call_back

A = TypeVar("A", bound=p.Answer)

GCS_TIMEOUT_S = 120.0
_REMOVE_REFS_EVERY_S = 0.01
# A million ids in one message would stall the raylet.
MAX_IDS_PER_MESSAGE = 5000
# The messages that wait while a remote link's queue is full, and that `shutdown` does not drop. The
# number of all others is bounded by the references and the threads that the process has.
_CALLS = (p.Submit, p.CreateActor, p.Put, p.Cancel)
_CHECK_QUIET_EVERY_S = 0.05
_FORKED = (
    "a forked process cannot use its parent's connection to Roost: call init() in it to start a "
    "job of its own"
)


class CountedRef:
    """A reference that keeps an object alive in the cluster for as long as it exists.

    Programs see its subclass `ObjectRef`, which adds futures and pickling.
    """

    # Python swallows a KeyboardInterrupt that lands in a `__del__` written in Python, which would
    # lose a Ctrl-C or a `cancel`. So each reference has a finaliser that runs no bytecode.
    __slots__ = ("__del__", "__weakref__", "_id", "_session")

    def __init__(self, object_id: ObjectId, session: "Session", is_new: bool = False) -> None:
        """Internal: count a reference. With `is_new`, the next message creates the object."""
        object_id = session.add_first_ref(object_id) if is_new else session.add_ref(object_id)
        self._id = object_id
        self._session = session
        self.__del__ = MethodType(session.dropped.put, object_id)


class Session:
    """The link of one driver or worker to its home raylet. Any thread may call it.

    It has two threads of its own. The reader takes in the home's messages, and the other tells the
    home which references have been dropped.

    An AddRef is queued under the lock that counts the reference. So it reaches the home before the
    RemoveRefs of the object that the reference came in, which was keeping it alive.
    """

    def __init__(self, transport: Transport, welcome: p.Welcome) -> None:
        self.transport = transport
        # The transport again, if it is one that can be lost for a time.
        self._remote = transport if isinstance(transport, RemoteTransport) else None
        transport.folder = welcome.folder
        self.job = welcome.job
        self.home = welcome.home
        self.labels = welcome.labels
        self.prefix = welcome.prefix
        # In an actor that was built from its backup: the id of the copy that stands in for each
        # object that its pickles name.
        self.copies: dict[ObjectId, ObjectId] = {}
        # The actors that this process watches, each with the last news of it, once there is any.
        self.actor_states: dict[ObjectId, p.ActorChanged | None] = {}
        # Why the session is over, once it is.
        self.ended: str | None = None
        self._error_type = RaySystemError
        # True in a forked child, as the session is its parent's.
        self.is_inherited = False
        self._last_error = b""
        # The ids of dropped references, and the events of `flush_removed_refs`. A finaliser writes
        # here, and it may run anywhere, so it must take no lock.
        self.dropped: queue.SimpleQueue[ObjectId | threading.Event] = queue.SimpleQueue()
        self.group_calls = GroupCalls(self)
        self._flush_requested = threading.Event()
        self._numbers = itertools.count(1)
        self._objects: dict[ObjectId, KnownObject] = {}
        # The objects whose values say that the home had no space, which may have changed since.
        self._unstored: set[ObjectId] = set()
        self._kept: set[CountedRef] = set()
        self._questions: dict[int, Callable[[p.Answer | None], object]] = {}
        # Messages that go out with the next send.
        self._outbox: list[Message] = []
        # `_lock` guards the tables, and `_writing` the order of writes. The reader takes only
        # `_lock`, so it never waits for a write to finish.
        self._lock = threading.RLock()
        self._writing = threading.RLock()

    def start(self, messages: Iterable[Message], on_message: Callable[[Message], None]) -> None:
        """Start the session's threads.

        The reader calls `on_message` with each message that is neither a value nor an answer, and
        last of all with a Goodbye.
        """
        reader = threading.Thread(
            target=self._read, args=(messages, on_message), name="roost-reader", daemon=True
        )
        reader.start()
        threading.Thread(
            target=self._remove_dropped_refs, name="roost-releaser", daemon=True
        ).start()

    def close(self, why: str) -> None:
        """End the session. Whoever waits on it or uses it later gets `why` in a RaySystemError."""
        self._end(why)
        self.ended = why
        self.transport.close()

    def disown(self) -> None:
        """End a forked child's copy of the session, and leave the parent's link alone.

        The locks are replaced, as the threads that may have had them do not exist in the child.
        """
        self.ended, self.is_inherited = _FORKED, True
        self._lock, self._writing = threading.RLock(), threading.RLock()
        self.group_calls = GroupCalls(self)
        self.transport.disown()

    def check_open(self) -> None:
        if self.ended is not None:
            raise self._error_type(self.ended)

    @property
    def is_quiet(self) -> bool:
        """True if the link is lost or may be, so a call with a timeout must not count on it."""
        return self._remote is not None and self._remote.is_quiet

    def send(self, *messages: Message) -> None:
        """Send the queued messages and then these. Raises RaySystemError if the session is over."""
        self.group_calls.before_sending(messages)
        self.check_open()
        if self._remote is None or not any(type(message) in _CALLS for message in messages):
            self._write(messages)
        else:
            self._remote.wait_for_space()
            self.check_open()
            self._write(messages)
            self._remote.mark_call()

    def deliver_calls(self) -> None:
        """Wait until the home has every call that was sent, even if the link is lost at present."""
        if self._remote and self._remote.has_undelivered_calls:
            self.ask(p.Ping())

    def catch_up(self) -> None:
        """Wait for all that the home has to send at this moment, unless the link is quiet."""
        if self._remote is None:
            self.ask(p.Ping())
        elif not self.is_quiet:
            answers: queue.SimpleQueue[p.Answer | None] = queue.SimpleQueue()
            with self.asking(p.Ping(), answers.put):
                deadline_s = time.monotonic() + GCS_TIMEOUT_S
                while not self.is_quiet and time.monotonic() < deadline_s:
                    with contextlib.suppress(queue.Empty):
                        self.accepted(answers.get(timeout=_CHECK_QUIET_EVERY_S))
                        return

    def _write(self, messages: tuple[Message, ...]) -> None:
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
        """Return the id for a new object, which this process's home will own."""
        return f"{self.home}/{self.prefix}{next(self._numbers):012x}"

    def add_first_ref(self, object_id: ObjectId) -> ObjectId:
        """Count the reference to an object that the next message creates. Return its id."""
        self._objects[object_id] = KnownObject()
        return object_id

    def add_ref(self, object_id: ObjectId) -> ObjectId:
        """Count a reference to an object that something else keeps alive at this moment.

        Returns the id to refer to, which is that of the object's copy if it has one in `copies`.
        """
        object_id = self.copies.get(object_id, object_id)
        with self._lock:
            if known := self._objects.get(object_id):
                known.ref_count += 1
            else:
                self._objects[object_id] = KnownObject()
                self._outbox.append(p.AddRef(object_id))
        return object_id

    def flush_removed_refs(self) -> None:
        """Return once the home has been sent the removal of every reference dropped so far."""
        self.dropped.put(sent := threading.Event())
        self._flush_requested.set()
        while not sent.wait(_REMOVE_REFS_EVERY_S):
            self.check_open()

    def keep(self, ref: CountedRef) -> None:
        """Keep a reference, and so its object, for as long as this session lasts."""
        self._kept.add(ref)

    def id_of(self, ref: CountedRef) -> ObjectId:
        """Return a reference's id. Raises ValueError if it belongs to another session."""
        if ref._session is not self:
            if ref._session.is_inherited:
                raise ValueError(f"{ref} belongs to the job of the process that forked this one")
            raise ValueError(f"{ref} was made before the last shutdown(), and ended with its job")
        return ref._id

    def value_of(self, object_id: ObjectId, fetch: bool) -> Value | None:
        """Return the value of an object that this process refers to, or None if it is not ready.

        With `fetch`, a blob is not ready until the home stores it.
        """
        value = self._objects[object_id].value
        if value is not None and fetch and value.blob and value.node != self.home:
            return None
        return value

    def small_values_bytes(self) -> int:
        """Return the size of the values that this process keeps in its own memory."""
        return sum(
            len(value.data) for each in list(self._objects.values()) if (value := each.value)
        )

    def watch(self, ids: Iterable[ObjectId], waiter: Waiter) -> bool:
        """Register a waiter for these objects.

        Return True if the home had to be asked about any.
        """
        new, fetch = [], waiter.condition.fetch
        with self._lock:
            self.check_open()
            for object_id in ids:
                if (value := self.value_of(object_id, fetch)) is not None:
                    waiter.on_ready(value)
                    continue
                known = self._objects[object_id]
                known.waiters.append(waiter)
                waiter.objects.append(known)
                if known.is_lost:
                    waiter.on_lost()
                if not (known.fetching if fetch else known.watching):
                    new.append(object_id)
        for start in range(0, len(new), MAX_IDS_PER_MESSAGE):
            self.send(p.Watch(new[start : start + MAX_IDS_PER_MESSAGE], fetch))
        # Ids are marked only once the message is sent, so that a wait that Ctrl-C cut short asks
        # again. Asking twice does no harm.
        for object_id in new:
            known = self._objects[object_id]
            known.watching = True
            known.fetching = known.fetching or fetch
        return bool(new)

    def retry_unstored(self, ids: Iterable[ObjectId]) -> None:
        """Have the next wait ask again for any of these that the home had no space for."""
        if self._unstored:
            with self._lock:
                for object_id in self._unstored.intersection(ids):
                    self._unstored.remove(object_id)
                    known = self._objects[object_id]
                    known.value, known.watching, known.fetching = None, False, False

    def is_lost(self, object_id: ObjectId) -> bool:
        """True while an object that this process has waited for is being made again."""
        return self._objects[object_id].is_lost

    def report_unreadable(self, object_id: ObjectId, value: Value) -> None:
        """Tell the home that a blob's file cannot be read, and have the next wait ask again."""
        with self._lock:
            known = self._objects[object_id]
            if known.value is value:
                known.value, known.watching, known.fetching = None, False, False
            self._outbox.append(p.BlobUnreadable(value.blob))

    def unwatch(self, waiter: Waiter) -> None:
        with self._lock:
            for known in waiter.objects:
                if waiter in known.waiters:
                    known.waiters.remove(waiter)

    @contextlib.contextmanager
    def asking(
        self, question: p.Question[p.Answer], on_answer: Callable[[p.Answer | None], object]
    ) -> Iterator[None]:
        """Send a question, and listen for its answer within the block.

        The reader calls `on_answer` with the answer, or with None if the session ends.
        """
        # The answers remembered about groups may be older than this one, or the question may change
        # a group.
        self.group_calls.forget_answers()
        number = self.ask_ahead(question, on_answer)
        try:
            yield
        finally:
            self._questions.pop(number, None)

    def ask_ahead(
        self, question: p.Question[p.Answer], on_answer: Callable[[p.Answer | None], object]
    ) -> int:
        """Send a question and return its number at once. `on_answer` is as for `asking`."""
        number = next(self._numbers)
        self._questions[number] = on_answer
        self.send(p.AskQuestion(number, question))
        return number

    def ask(self, question: p.Question[A], timeout_s: float | None = GCS_TIMEOUT_S) -> A:
        """Send a question and wait for its answer. Raises ValueError if it is refused."""
        answers: queue.SimpleQueue[p.Answer | None] = queue.SimpleQueue()
        with self.asking(question, answers.put):
            for wait_s in self._timeouts(timeout_s) if timeout_s is not None else [None]:
                try:
                    answer = answers.get(timeout=wait_s)
                except queue.Empty:
                    continue
                return cast(A, self.accepted(answer))
        raise self._no_answer_error(timeout_s or 0)

    def await_answer(self, is_answered_within: Callable[[float], bool]) -> None:
        """Wait with `is_answered_within`, and raise RaySystemError if the GCS takes too long."""
        if not any(map(is_answered_within, self._timeouts(GCS_TIMEOUT_S))):
            raise self._no_answer_error(GCS_TIMEOUT_S)

    def _timeouts(self, timeout_s: float) -> Iterator[float]:
        """Yield the timeouts of waits for one answer. Time with the link lost is waited again."""
        while timeout_s > 0:
            away_s = self._remote.away_s if self._remote else 0.0
            yield timeout_s
            timeout_s = self._remote.away_s - away_s if self._remote else 0.0
            if self.is_quiet:
                timeout_s = max(timeout_s, 1.0)

    def accepted(self, answer: p.Answer | None) -> p.Answer:
        """Return the answer. Raises ValueError for a refusal, and RaySystemError if none came."""
        if answer is None:
            raise self._error_type(self.ended)
        if isinstance(answer, p.Refusal | p.Fault):
            raise ValueError(escaped(answer.detail, keep="\n"))
        return answer

    def call(self, call: calls_pb2.Call) -> calls_pb2.Answer:
        """Make a call to the GCS, which the home relays, and wait for its answer."""
        answer = self.ask(p.CallGcs(call.SerializeToString()))
        return calls_pb2.Answer.FromString(answer.data)

    def _no_answer_error(self, waited_s: float) -> RaySystemError:
        return RaySystemError(
            f"the cluster at {p.address_of(self.home)} gave no answer in {waited_s:.0f} s: "
            "its GCS or Redis may be down"
        )

    def _read(self, messages: Iterable[Message], on_message: Callable[[Message], None]) -> None:
        """Handle the home's messages until the link ends. This is the reader thread."""
        goodbye = p.Goodbye(f"the cluster at {p.address_of(self.home)} has gone away")
        try:
            for message in messages:
                if type(message) is p.Ready:
                    self._on_ready(message.id, message.value)
                elif type(message) is p.Reply:
                    if on_answer := self._questions.pop(message.number, None):
                        call_back(on_answer, message.answer)
                elif type(message) is p.ValuesLost:
                    self._on_lost(message.ids)
                elif type(message) is p.ActorChanged:
                    self._on_actor_changed(message)
                elif type(message) is p.Goodbye:
                    goodbye = message
                    break
                else:
                    on_message(message)
            else:
                if self._remote and (loss := self._remote.loss):
                    goodbye = p.Goodbye(loss.detail)
                    if loss.timed_out and self.ended is None:
                        self._error_type = DriverConnectionError
        except Exception as error:
            # A message has been lost. Closing the link lets the home fail what waits for it.
            goodbye = p.Goodbye(f"Roost could not handle a message from the cluster: {error!r}")
            self.close(goodbye.detail)
            raise
        finally:
            self._end(goodbye.detail)
            on_message(goodbye)

    def _on_ready(self, object_id: ObjectId, value: Value) -> None:
        """Record an object's value, and pass it to the waiters that it satisfies."""
        with self._lock:
            known = self._objects.get(object_id)
            if known is None or self.value_of(object_id, fetch=True) is not None:
                return
            if value.failure:
                # One error may be the value of a million objects, which then share its bytes.
                if value.data != self._last_error:
                    self._last_error = value.data
                value.data = self._last_error
            known.value, known.is_lost = value, False
            if value.failure is p.Failure.OUT_OF_DISK:
                self._unstored.add(object_id)
            usable = not value.blob or value.node == self.home
            waiters, known.waiters = known.waiters, []
            for waiter in waiters:
                if usable or not waiter.condition.fetch:
                    waiter.on_ready(value)
                else:
                    known.waiters.append(waiter)

    def _on_lost(self, ids: list[ObjectId]) -> None:
        """Forget values that are being made again. The home sends the new ones unasked."""
        with self._lock:
            for object_id in ids:
                if known := self._objects.get(object_id):
                    known.value, known.is_lost = None, True
                    for waiter in known.waiters:
                        waiter.on_lost()

    def _on_actor_changed(self, change: p.ActorChanged) -> None:
        with self._lock:
            if change.actor in self.actor_states:
                self.actor_states[change.actor] = change

    def _end(self, why: str) -> None:
        """Mark the session as over, and wake everything that waits on it."""
        with self._lock:
            if self.ended is not None:
                return
            self.ended = why
            waiters = {waiter for known in list(self._objects.values()) for waiter in known.waiters}
            for waiter in waiters:
                call_back(waiter.wake)
        for on_answer in list(self._questions.values()):
            call_back(on_answer, None)
        # This wakes the thread that removes references, so that it ends.
        self.dropped.put("")

    def _remove_dropped_refs(self) -> None:
        """Send the home the dropped references in batches, until the session ends."""
        while self.ended is None:
            dropped = [self.dropped.get()]
            if self.dropped.qsize() < MAX_IDS_PER_MESSAGE:
                self._flush_requested.wait(_REMOVE_REFS_EVERY_S)
            self._flush_requested.clear()
            dropped += [
                self.dropped.get() for _ in range(min(self.dropped.qsize(), MAX_IDS_PER_MESSAGE))
            ]
            with self._lock:
                if self.ended is not None:
                    return
                removed = [key for key in dropped if type(key) is str and self._remove_ref(key)]
                if removed:
                    self._outbox.append(p.RemoveRefs(removed))
            try:
                self.send()
            except RaySystemError:
                return
            for each in dropped:
                if isinstance(each, threading.Event):
                    each.set()

    def _remove_ref(self, object_id: ObjectId) -> bool:
        """Count one reference fewer. Return True if it was this process's last to the object."""
        known = self._objects[object_id]
        known.ref_count -= 1
        if not known.ref_count:
            del self._objects[object_id]
            self._unstored.discard(object_id)
            if self.actor_states:
                self.actor_states.pop(object_id, None)
        return not known.ref_count


def incoming(transport: Transport) -> Iterator[Message]:
    """Yield the messages that arrive on a link, until it ends."""
    unpacker = Unpacker()
    while data := transport.receive():
        yield from unpacker.feed(data)
