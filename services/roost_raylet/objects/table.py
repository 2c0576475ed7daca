"""Counts the references to the objects that this node owns or borrows, and keeps their values.

An entry counts this node's references: its processes, its unfinished tasks, the values that contain
the object, and pins. Another node that has any is a borrower, and counts as one more at the owner.
When an owner dies, its borrowers borrow again from the receiver of its ownership transfer, which
has the objects that were handed over.

A large value that loses its last copy is taken back everywhere, and its object waits for another.
An entry with no reference is one that `lineage` keeps, and has no references to its contents.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import structlog

from roost import protocol as p
from roost.protocol import Failure, Message, NodeRef, ObjectId, Value, failed
from roost_raylet.objects.lineage import Lineage
from roost_raylet.ports import (
    COUNTED_FROM_BYTES,
    SLICE,
    BlobKeeper,
    Loop,
    Network,
    Reports,
    ValueStore,
)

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

    def on_freed(self) -> None:
        """Called when the last reference to the object is gone."""


class LendingWatcher(Protocol):
    """Follows which objects other nodes need, while this node is leaving."""

    def on_lent(self, ids: Iterable[ObjectId]) -> None:
        """Called when another node has references to these objects, or is about to."""

    def on_freed(self, object_id: ObjectId) -> None:
        """Called when the last reference to an object is gone."""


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
    """The objects that this node has references to. It handles peers' messages about them."""

    def __init__(
        self,
        peers: Network,
        blobs: BlobKeeper,
        values: ValueStore,
        reporter: Reports,
        loop: Loop,
        lineage: Lineage | None = None,
    ) -> None:
        self.lineage = lineage or Lineage()
        # The objects that wait for a value in place of a lost one. At the owner each has the cause
        # in words, which is empty for one that was freed and is needed again.
        self.lost: dict[ObjectId, str] = {}
        # Called with each object of this node's that needs a new value.
        self.on_missing: Callable[[ObjectId], None] = lambda object_id: None
        # Each is called with the objects whose values have been taken back.
        self.loss_watchers: dict[Callable[[list[ObjectId]], None], None] = {}
        # The object of each blob that this node has had from the start.
        self._object_of_blob: dict[ObjectId, ObjectId] = {}
        self.lending_watcher: LendingWatcher | None = None
        self._peers = peers
        self._blobs = blobs
        self.values = values
        self._reporter = reporter
        self._loop = loop
        self._own_prefix = f"{peers.me}/"
        self._entries: dict[ObjectId, ObjectEntry] = {}
        # The entries whose ids name another node, by that node.
        self._foreign_by_creator: defaultdict[NodeRef, dict[ObjectId, None]] = defaultdict(dict)
        # The objects that each other node borrows from this one.
        self._borrowed_by: defaultdict[NodeRef, dict[ObjectId, None]] = defaultdict(dict)
        # By number: the node that was sent these references, until it answers with Unpin.
        self._pins: dict[int, tuple[NodeRef, tuple[ObjectId, ...]]] = {}
        self._numbers = itertools.count(1)
        self._to_notify: deque[tuple[Iterator[OnReady], ObjectId, Value]] = deque()

    @property
    def needed_elsewhere(self) -> bool:
        """True if another node borrows from this one, or a reference is on its way there."""
        return bool(self._pins) or any(self._borrowed_by.values())

    @property
    def has_pins(self) -> bool:
        return bool(self._pins)

    def lent_out(self) -> Iterable[ObjectId]:
        """Return the objects that other nodes borrow, or that are pinned. One may come up twice."""
        pinned = (refs for _, refs in self._pins.values())
        return itertools.chain(*self._borrowed_by.values(), *pinned)

    def owns(self, object_id: ObjectId) -> bool:
        """True if this node created the object, or took it over from a node that has died."""
        return (
            object_id.startswith(self._own_prefix)
            or self._peers.owner_of(object_id) == self._peers.me
        )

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

    def take_ownership(self, values: dict[ObjectId, Value]) -> None:
        """Become the owner of transferred objects, with one reference to each.

        The caller has counted the values in the store and added references to their contents. Both
        pass to the entries.
        """
        for object_id, value in values.items():
            if object_id in self._entries:
                self.add_refs([object_id])
            else:
                self.create(object_id)
                self._foreign_by_creator[p.owner_of(object_id)][object_id] = None
            if value.blob:
                self._blobs.take_ownership(value)
        # Only with every entry in place may a reference be removed, or a waiter run.
        for object_id, value in values.items():
            if (entry := self._entries[object_id]).value is None:
                entry.value, waiters, entry.waiters = value, entry.waiters, None
                self.lost.pop(object_id, None)
                if waiters:
                    self._notify(waiters, object_id, value)
            else:
                # What it had as a borrower may be the failure to store that value.
                earlier, entry.value = entry.value, value
                self.values.free(earlier)
                self.remove_refs(earlier.refs)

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
        if not object_id.startswith(self._own_prefix):
            self._foreign_by_creator[p.owner_of(object_id)][object_id] = None
            self._borrow(object_id)
        elif self.lineage.origin_of(object_id):
            self.lost[object_id] = ""
            self.on_missing(object_id)
        else:
            entry.value = _FREED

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
            if self.lending_watcher:
                self.lending_watcher.on_freed(object_id)
            if entry.producer:
                entry.producer.on_freed()
            if (on_unread := entry.on_unread) and entry.value:
                entry.on_unread = None
                on_unread(entry.value)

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
        is_kept = self.lineage.on_unreferenced(object_id, value, size_bytes)
        self.free_released()
        return is_kept

    def _free(self, object_id: ObjectId, entry: ObjectEntry) -> None:
        """Remove an entry, and give back its space or its borrow. Its contents are left alone."""
        del self._entries[object_id]
        if self.lost:
            self.lost.pop(object_id, None)
        created_here = object_id.startswith(self._own_prefix)
        if not created_here:
            self._forget_foreign(object_id)
        if not (created_here or self.owns(object_id)):
            self._peers.send_to_owner(object_id, p.Unborrow(object_id))
        elif entry.value and entry.value.blob:
            self._object_of_blob.pop(entry.value.blob, None)
            self._blobs.free(entry.value)
        if entry.value:
            self.values.free(entry.value)

    def on_blobs_lost(self, blobs: list[ObjectId], cause: str) -> None:
        """Take back the values whose last copies are gone, as their owner, and ask for new ones."""
        ids = [self._object_of_blob.pop(blob) for blob in blobs if blob in self._object_of_blob]
        for node, borrowed in self._borrowed_by.items():
            if theirs := [object_id for object_id in ids if object_id in borrowed]:
                self._peers.send(node, p.ValuesLost(theirs))
        for object_id in ids:
            if value := self._entries[object_id].value:
                self._blobs.free(value)
            self.on_missing(object_id)
        self._take_back(ids, cause)

    def on_values_lost(self, owner: NodeRef, lost: p.ValuesLost) -> None:
        """Forget borrowed values that their owner has taken back."""
        self._take_back([key for key in lost.ids if key in self._entries], "")

    def _take_back(self, ids: list[ObjectId], cause: str) -> None:
        """Have objects wait for new values, and tell the processes that have the old ones."""
        ids = [object_id for object_id in ids if object_id not in self.lost]
        # An object that only lineage keeps has a reference until its new value has come.
        kept = [object_id for object_id in ids if not self._entries[object_id].count]
        self.add_refs(kept)
        contents: list[ObjectId] = []
        for object_id in ids:
            entry = self._entries[object_id]
            self.lost[object_id] = cause
            if entry.value:
                contents += entry.value.refs
                self.values.free(entry.value)
                entry.value = None
            if not self.owns(object_id):
                self.when_ready(object_id, lambda *_: None)
        for object_id in kept:
            self.when_ready(object_id, lambda key, _: self.remove_refs([key]))
        for watcher in list(self.loss_watchers) if ids else ():
            watcher(ids)
        self.remove_refs(contents)

    def fulfil(self, object_id: ObjectId, value: Value, keep_producer: bool = False) -> None:
        """Give an object its value and notify the waiters, unless it has a value or was freed."""
        entry = self._entries.get(object_id)
        wanted = entry is not None and entry.value is None
        if value.blob and self.owns(object_id):
            if wanted:
                self._blobs.own(value)
                self._object_of_blob[value.blob] = object_id
            else:
                self._blobs.free(value)
        if entry is None or not wanted:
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
                self._peers.send_to_owner(object_id, p.RequestValue(object_id))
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
        """Send a message that carries references, and pin them until the receiver has borrowed.

        Otherwise this node's Unborrow could reach an owner before the receiver's Borrow does, and
        the object would be freed between the two.
        """
        self._peers.send(node, message)
        if refs:
            self._pin(node, refs)

    def is_dead(self, node: NodeRef) -> bool:
        return self._peers.death_of(node) is not None

    def is_congested(self, node: NodeRef) -> bool:
        """True if values for that node are piling up here."""
        return self._peers.unsent_bytes(node) > _MAX_UNSENT_BYTES

    def sync_refs(self, refs: Iterable[ObjectId], then: Callable[[], None]) -> None:
        """Call `then` once these objects' owners have handled all that this node has sent them."""
        by_owner = {self._peers.owner_of(ref): ref for ref in refs}
        by_owner.pop(self._peers.me, None)
        unanswered = len(by_owner)

        def on_answer(_: p.Ack | None) -> None:
            nonlocal unanswered
            unanswered -= 1
            if not unanswered:
                then()

        if not by_owner:
            then()
        for ref in by_owner.values():
            self._peers.request_owner(ref, p.Ping(), on_answer)

    def _pin(self, node: NodeRef, refs: tuple[ObjectId, ...]) -> None:
        if not self._peers.death_of(node):
            self.add_refs(refs)
            number = next(self._numbers)
            self._pins[number] = node, refs
            self._peers.send(node, p.Pinned(number, refs))
            if self.lending_watcher and node != self._peers.me:
                self.lending_watcher.on_lent(refs)

    def _borrow(self, object_id: ObjectId) -> None:
        """Borrow an object whose id names another node. Fail it if no live node owns it.

        If this node took over from the dead owner, a transferred object has its value by now. So
        one that has none was not transferred, and fails too.
        """
        peers = self._peers
        owner = peers.owner_of(object_id)
        if owner == peers.me or peers.death_of(owner):
            death = peers.death_of(owner) or peers.death_of(p.owner_of(object_id))
            self.fulfil(object_id, owner_died(death or ""))
            return
        peers.send_to_owner(object_id, p.Borrow(object_id))
        if self._entries[object_id].waiters:
            peers.send_to_owner(object_id, p.RequestValue(object_id))

    def _forget_foreign(self, object_id: ObjectId) -> None:
        node = p.owner_of(object_id)
        ids = self._foreign_by_creator[node]
        ids.pop(object_id, None)
        if not ids:
            del self._foreign_by_creator[node]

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

    def on_borrow(self, node: NodeRef, borrow: p.Borrow) -> None:
        self.add_refs([borrow.id])
        self._borrowed_by[node][borrow.id] = None
        if self.lending_watcher:
            self.lending_watcher.on_lent([borrow.id])
        self._reporter.changed()

    def on_unborrow(self, node: NodeRef, unborrow: p.Unborrow) -> None:
        # A node that is sorting out an owner's death may send Unborrow before it has sent Borrow
        # here.
        if unborrow.id in self._borrowed_by[node]:
            del self._borrowed_by[node][unborrow.id]
            self.remove_refs([unborrow.id])
            self._reporter.changed()

    def on_value_requested(self, node: NodeRef, request: p.RequestValue) -> None:
        """Send a borrower an object's value once there is one, and pin what it refers to."""

        def send(object_id: ObjectId, value: Value) -> None:
            if self.values.send(node, object_id, value) and value.refs:
                self._pin(node, value.refs)

        if request.id in self.lost:
            self._peers.send(node, p.ValuesLost([request.id]))
        self.when_ready(request.id, send)

    def on_pinned(self, node: NodeRef, pinned: p.Pinned) -> None:
        """Send Unpin once the owners have handled the Borrows that the pinned message caused."""
        # A Borrow for the sender itself is ahead of the Unpin on the same link.
        owner_of = self._peers.owner_of
        others = [ref for ref in pinned.refs if owner_of(ref) not in (node, self._peers.me)]
        unpin = p.Unpin(pinned.number)
        if others and node != self._peers.me:
            self.sync_refs(others, lambda: self._peers.send(node, unpin))
        else:
            self._peers.send(node, unpin)

    def unpin(self, number: int) -> None:
        self.remove_refs(self._pins.pop(number)[1])

    def on_death(self, node: NodeRef, detail: str) -> None:
        """Borrow again what a dead node owned, and remove the references that it had here."""
        # A Borrow or Unborrow may have been lost with the owner, so no count is carried over. Each
        # node states again what it refers to.
        borrowed: list[ObjectId] = []
        for creator in sorted(self._peers.creators_owned_by(node)):
            borrowed += self._foreign_by_creator.get(creator, ())
        for object_id in borrowed:
            if object_id in self._entries:
                self._borrow(object_id)
        self._loop.in_slices(list(self._borrowed_by.pop(node, ())), self.remove_refs)
        for number in [n for n, (receiver, _) in self._pins.items() if receiver == node]:
            self.unpin(number)
        self._reporter.changed()


def owner_died(detail: str) -> Value:
    """Return the failure for an object whose owner died without transferring it."""
    return failed(Failure.OWNER_DIED, f"the object's owner is gone: {detail}")
