"""Counts the references to the objects that this node owns or borrows, and keeps their values.

An entry counts this node's references: its processes, its unfinished tasks, the values that contain
the object, and pins. Another node that has any is a borrower, and counts as one more at the owner.
`owners` knows which node that is, and `lending` handles the messages between the two.

An object whose value `losses` has taken back waits for another. An entry with no reference is one
that `lineage` keeps, and has no references to its contents.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import structlog

from roost import protocol as p
from roost.protocol import Failure, Message, NodeRef, ObjectId, Value, failed
from roost_raylet.objects.copy_tracker import CopyTracker
from roost_raylet.objects.lineage import FinalResult, Lineage, NotRemade, TaskRecord
from roost_raylet.objects.owner_search import NO_OWNER
from roost_raylet.objects.owners import Owners
from roost_raylet.objects.pins import Pins
from roost_raylet.ports import COUNTED_FROM_BYTES, SLICE, Loop, Network, ValueStore

# A callback that takes the value as the object store keeps it, which may be a Spilled.
OnReady = Callable[[ObjectId, Value], None]

_MAX_UNSENT_BYTES = 8 * 2**20
_FREED = failed(
    Failure.OBJECT_LOST,
    "the object was freed: the last process that referred to it ended before this one took its "
    "reference",
)

log = structlog.get_logger()


class Producer(Protocol):
    """What will give an object its value: a task, an actor's creation, a group or a stream."""

    @property
    def outlasts_references(self) -> bool:
        """True if it goes on to make the value when nobody refers to the object."""

    def on_freed(self) -> None:
        """Called when the last reference to the object is gone."""


class ObjectEntry:
    """One object's reference count, and its value or those who wait for it."""

    __slots__ = ("count", "on_unread", "producer", "value", "waiters")

    def __init__(self, producer: Producer | None) -> None:
        self.count = 1
        self.producer = producer
        # The value as the object store keeps it, which may be a Spilled. None until it is ready.
        self.value: Value | None = None
        self.waiters: list[OnReady] | None = None
        # Called with the value if the object is freed before anyone has read it.
        self.on_unread: Callable[[Value], None] | None = None


class ObjectTable:
    """The objects that this node has references to."""

    def __init__(
        self,
        peers: Network,
        blobs: CopyTracker,
        values: ValueStore,
        loop: Loop,
        lineage: Lineage | None = None,
        owners: Owners | None = None,
    ) -> None:
        self.owners = owners or Owners(peers, loop)
        self.owns = self.owners.owns
        self.lineage = lineage or Lineage()
        # The objects that wait for a value in place of a lost one. At the owner each has the cause
        # in words, which is empty for one that was freed and is needed again.
        self.lost: dict[ObjectId, str] = {}
        # Called with each object of this node's that needs a new value.
        self.on_missing: Callable[[ObjectId], None] = lambda object_id: None
        # By object: what to call once it has no reference left, or `freeing` has freed its value.
        self.free_watchers: dict[ObjectId, list[Callable[[], None]]] = {}
        # The object of each blob that this node owns.
        self.object_of_blob: dict[ObjectId, ObjectId] = {}
        self._peers = peers
        self._blobs = blobs
        self.values = values
        self._loop = loop
        self._own_prefix = f"{peers.me}/"
        self._entries: dict[ObjectId, ObjectEntry] = {}
        # The objects that each other node borrows from this one.
        self.lent: defaultdict[NodeRef, dict[ObjectId, None]] = defaultdict(dict)
        self.pins = Pins(peers, self.owners, self.add_refs, self.remove_refs)
        self._to_notify: deque[tuple[Iterator[OnReady], ObjectId, Value]] = deque()

    @property
    def needed_elsewhere(self) -> bool:
        """True if another node borrows from this one, or a reference is on its way there."""
        return bool(self.pins) or any(self.lent.values())

    def has_entry(self, object_id: ObjectId) -> bool:
        """True if an object has a reference here, or lineage keeps it."""
        return object_id in self._entries

    def is_referenced(self, object_id: ObjectId) -> bool:
        return (entry := self._entries.get(object_id)) is not None and entry.count > 0

    def has_value(self, object_id: ObjectId) -> bool:
        return (entry := self._entries.get(object_id)) is not None and entry.value is not None

    def is_awaited(self, object_id: ObjectId) -> bool:
        """True if a process, a task or another node waits for the object's value."""
        return (entry := self._entries.get(object_id)) is not None and bool(entry.waiters)

    def value_of(self, object_id: ObjectId) -> Value | None:
        """Return an object's value as the object store keeps it, which may be a Spilled."""
        return entry.value if (entry := self._entries.get(object_id)) else None

    def producer_of(self, object_id: ObjectId) -> Producer | None:
        return entry.producer if (entry := self._entries.get(object_id)) else None

    def create(self, object_id: ObjectId, producer: Producer | None = None) -> None:
        """Add an object that has no value yet, with one reference, which is the caller's."""
        self._entries[object_id] = ObjectEntry(producer)

    def take_ownership(self, values: dict[ObjectId, Value], giver: NodeRef) -> None:
        """Become the owner of objects that a leaving node has moved here, and lend them to it.

        The caller has counted the values in the store, which passes to the entries.
        """
        for object_id in values:
            if object_id in self.lent[giver]:
                former = self.owners.owner_of(object_id)
            elif object_id in self._entries or object_id in self.lineage.tracked:
                self.add_refs([object_id])
                former = self.owners.owner_of(object_id)
            else:
                self.create(object_id)
                former = NO_OWNER
            self.lent[giver][object_id] = None
            if former not in (NO_OWNER, self._peers.me):
                self._peers.send(former, p.Unborrow(object_id))
            self.become_owner(object_id, values[object_id])
        # Only with every entry in place may a reference be added or removed, or a waiter run.
        replaced: list[ObjectId] = []
        for object_id, value in values.items():
            self.add_refs(value.refs)
            entry = self._entries[object_id]
            # What it had as a borrower may be the failure to store that value.
            earlier, entry.value = entry.value, value
            self.lost.pop(object_id, None)
            if earlier:
                self.values.free(earlier)
                replaced += earlier.refs
            if waiters := entry.waiters:
                entry.waiters = None
                self._notify(waiters, object_id, value)
        self.remove_refs(replaced)

    def become_owner(self, object_id: ObjectId, value: Value) -> None:
        """Record that this node owns a moved object that it has an entry for."""
        self.owners.set_owner(object_id, self._peers.me)
        if value.blob:
            self.object_of_blob[value.blob] = object_id
            if self._entries[object_id].count:
                self.lineage.add_final(object_id, FinalResult(NotRemade.HANDED_OVER))

    def let_go(self, values: dict[ObjectId, Value], receiver: NodeRef) -> None:
        """Become a borrower of objects that another node has taken over, and has lent to this."""
        self.owners.hand_over(list(values), receiver)
        for object_id, value in values.items():
            entry = self._entries[object_id]
            entry.producer = entry.on_unread = None
            self.object_of_blob.pop(value.blob, None)
            self.lineage.disown(object_id)
            if self.lost.pop(object_id, None) is not None and entry.waiters is not None:
                # Its last copy was lost while the offer was on its way.
                self._peers.send(receiver, p.RequestValue(object_id))
        self.free_released()

    def set_producer(self, object_id: ObjectId, producer: Producer) -> None:
        if entry := self._entries.get(object_id):
            entry.producer = producer

    def add_refs(self, ids: Iterable[ObjectId]) -> None:
        """Add one reference to each object. The first to another node's object borrows it."""
        for object_id in ids:
            if (entry := self._entries.get(object_id)) and entry.count:
                entry.count += 1
            elif object_id in self.lineage.tracked:
                self._revive(object_id)
            else:
                self._add_entry(object_id)

    def _add_entry(self, object_id: ObjectId) -> None:
        """Add the first reference to an object that another node owns, or that has been freed."""
        entry = self._entries[object_id] = ObjectEntry(None)
        origin = self.lineage.origin_of(object_id)
        is_own = object_id.startswith(self._own_prefix)
        if is_own and self.owners.has_handed_over:
            # Only an object that was never moved still has a record here.
            is_own = isinstance(origin, TaskRecord)
        if is_own and origin:
            self.lost[object_id] = ""
            self.on_missing(object_id)
        elif is_own:
            entry.value = _FREED
        elif owner := self.owners.add(object_id):
            self._peers.send(owner, p.Borrow(object_id))

    def _revive(self, first: ObjectId) -> None:
        """Add the first reference to an object that lineage needs, and to a kept one's contents."""
        left, revived = [first], []
        while left:
            object_id = left.pop()
            entry = self._entries.get(object_id)
            if entry is None:
                self._add_entry(object_id)
            else:
                entry.count += 1
                if entry.count > 1:
                    continue
                left += entry.value.refs if entry.value else ()
            revived.append(object_id)
        self.lineage.on_referenced(revived)

    def remove_refs(self, ids: Iterable[ObjectId]) -> None:
        """Remove one reference from each object. Free those that have none left."""
        left = list(ids)
        while left:
            object_id = left.pop()
            entry = self._entries[object_id]
            entry.count -= 1
            if entry.count:
                continue
            if not (object_id in self.lineage.tracked and self._is_kept(object_id, entry)):
                self._free(object_id, entry)
            if entry.value:
                left += entry.value.refs
            if entry.producer:
                entry.producer.on_freed()
            if self.free_watchers:
                self.announce_freed(object_id)
            if (on_unread := entry.on_unread) and entry.value:
                entry.on_unread = None
                on_unread(entry.value)

    def announce_freed(self, object_id: ObjectId) -> None:
        for watcher in self.free_watchers.pop(object_id, ()):
            watcher()

    def free_released(self) -> None:
        """Free the objects that lineage has ceased to keep. Call this after each change to it."""
        released = self.lineage.released
        while released:
            object_id = released.pop()
            self._free(object_id, self._entries[object_id])

    def _is_kept(self, object_id: ObjectId, entry: ObjectEntry) -> bool:
        """Tell lineage that an object has no reference left. True if its entry is to stay."""
        value = entry.value
        size_bytes = self.values.size_of(value) if value else 0
        is_unfetched = value is None and not self.owns(object_id)
        is_made = entry.producer is not None and entry.producer.outlasts_references
        is_kept = self.lineage.on_unreferenced(
            object_id, value, size_bytes, is_coming=is_made or is_unfetched
        )
        if is_kept and is_unfetched:
            # Only its value shows its size, its contents, and whether it is an actor's handle.
            self.when_ready(object_id, lambda *_: None)
        self.free_released()
        return is_kept

    def _free(self, object_id: ObjectId, entry: ObjectEntry) -> None:
        """Remove an entry, and give back its space or its borrow. Its contents are left alone."""
        del self._entries[object_id]
        if self.lost:
            self.lost.pop(object_id, None)
        if object_id.startswith(self._own_prefix) and object_id not in self.owners.moved:
            owner = self._peers.me
        else:
            owner = self.owners.remove(object_id)
        if owner and owner != self._peers.me:
            self._peers.send(owner, p.Unborrow(object_id))
        if entry.value:
            self._free_value(entry.value, is_owned=owner == self._peers.me)

    def _free_value(self, value: Value, is_owned: bool) -> None:
        if is_owned and value.blob:
            self.object_of_blob.pop(value.blob, None)
            self._blobs.free(value)
        self.values.free(value)

    def lose_value(self, object_id: ObjectId, cause: str) -> Value | None:
        """Have an object wait for a new value. Return the old one, if it had any.

        The caller removes the references to that value's contents.
        """
        entry = self._entries[object_id]
        value, entry.value = entry.value, None
        self.lost[object_id] = cause
        if value:
            self._free_value(value, self.owns(object_id))
        return value

    def wants_blob(self, object_id: ObjectId) -> bool:
        """True if `fulfil` would give this object a large value.

        A task that runs again may make a result that has moved to another node since.
        """
        entry = self._entries.get(object_id)
        return entry is not None and entry.value is None and self.owns(object_id)

    def fulfil(self, object_id: ObjectId, value: Value, keep_producer: bool = False) -> None:
        """Give an object its value and notify the waiters, unless it has a value or was freed."""
        if value.blob:
            if not self.wants_blob(object_id):
                self._blobs.free(value)
                return
            self._blobs.own(value)
            self.object_of_blob[value.blob] = object_id
        if (entry := self._entries.get(object_id)) and entry.value is None:
            self._set_value(object_id, entry, value, keep_producer)

    def on_ready(self, node: NodeRef, ready: p.Ready) -> None:
        """Take the value of a borrowed object. It may come from two nodes, if its owner changed."""
        entry = self._entries.get(ready.id)
        if entry is not None and entry.value is None and not self.owns(ready.id):
            self._set_value(ready.id, entry, ready.value, False)

    def _set_value(
        self, object_id: ObjectId, entry: ObjectEntry, value: Value, keep_producer: bool
    ) -> None:
        if not entry.count:
            # Only lineage needs the object, and decides afresh whether to keep it with this value.
            self.add_refs([object_id])
            self._set_value(object_id, entry, value, keep_producer)
            self.remove_refs([object_id])
            return
        if self.lost:
            self.lost.pop(object_id, None)
        if len(value.data) >= COUNTED_FROM_BYTES:
            value = self.values.keep(value)
        if value.refs:
            self.add_refs(value.refs)
        entry.value = value
        if not keep_producer:
            entry.producer = None
        if waiters := entry.waiters:
            entry.waiters = None
            self._notify(waiters, object_id, value)

    def if_never_read(
        self, object_id: ObjectId, value: Value, then: Callable[[Value], None]
    ) -> None:
        """Have `then` called if an object that is about to get this value is freed unread."""
        if (entry := self._entries.get(object_id)) is None:
            then(value)
        elif not entry.waiters:
            entry.on_unread = then

    def discard(self, values: Iterable[Value]) -> None:
        """Free the blobs of results that came too late to count."""
        for value in values:
            if value.blob:
                self._blobs.free(value)

    def when_ready(self, object_id: ObjectId, on_ready: OnReady) -> None:
        """Call `on_ready` when an object has its value, or at once. The caller has a reference."""
        entry = self._entries[object_id]
        if (value := entry.value) is not None:
            entry.on_unread = None
            on_ready(object_id, value)
            return
        if entry.waiters is None:
            entry.waiters = []
            if not self.owns(object_id):
                self.owners.send(object_id, p.RequestValue(object_id))
        entry.waiters.append(on_ready)

    def when_loaded(self, object_id: ObjectId, then: Callable[[Value], None]) -> None:
        """Call `then` with an object's whole value, once it has one.

        This adds a reference while it waits, so something else must have one at the start.
        """

        def on_ready(_: ObjectId, value: Value) -> None:
            try:
                self.values.load(value, then)
            finally:
                self.remove_refs([object_id])

        self.add_refs([object_id])
        self.when_ready(object_id, on_ready)

    def send(self, node: NodeRef, message: Message, refs: tuple[ObjectId, ...]) -> None:
        """Send a message that carries references, and pin them until the receiver borrows."""
        self._peers.send(node, message)
        if refs:
            self.pins.pin(node, refs)

    def is_dead(self, node: NodeRef) -> bool:
        return self._peers.death_of(node) is not None

    def is_congested(self, node: NodeRef) -> bool:
        """True if values for that node are piling up here."""
        return self._peers.unsent_bytes(node) > _MAX_UNSENT_BYTES

    def sync_refs(self, refs: Iterable[ObjectId], then: Callable[[], None]) -> None:
        """Call `then` once these objects' owners have handled all that this node has sent them."""
        self.owners.sync(list(refs), then)

    def on_owner_changed(self, ids: Sequence[ObjectId]) -> None:
        """Borrow objects from their new owner, and ask again for the values that are awaited."""
        for object_id in ids:
            if entry := self._entries.get(object_id):
                self.owners.send(object_id, p.Borrow(object_id))
                if entry.waiters is not None:
                    self.owners.send(object_id, p.RequestValue(object_id))

    def on_owner_lost(self, ids: Sequence[ObjectId], death: str) -> None:
        """Fail the objects that no live node owns, unless their values are here already."""
        failure = owner_died(death) if death else _FREED
        for object_id in ids:
            self.fulfil(object_id, failure)

    def _notify(self, waiters: list[OnReady], object_id: ObjectId, value: Value) -> None:
        """Call an object's waiters, through a queue.

        A failure runs down a whole chain of tasks, which may be too long for recursion, and one
        input may have too many waiters for one turn of the loop.
        """
        self._to_notify.append((iter(waiters), object_id, value))
        if len(self._to_notify) == 1:
            self._notify_slice()

    def _notify_slice(self) -> None:
        """Call up to SLICE waiters, and leave the rest to a later turn of the loop."""
        notified = 0
        while self._to_notify:
            waiters, object_id, value = self._to_notify[0]
            for on_ready in waiters:
                try:
                    on_ready(object_id, value)
                except Exception:
                    log.exception("a waiter for an object failed")
                notified += 1
                if notified == SLICE:
                    self._loop.soon(self._notify_slice)
                    return
            self._to_notify.popleft()


def owner_died(detail: str) -> Value:
    """Return the failure for an object whose owner died without handing it over."""
    return failed(Failure.OWNER_DIED, f"the object's owner is gone: {detail}")
