"""Handles the messages by which other nodes borrow this node's objects, and follow their moves.

When an object's owner changes, as its node leaves, a borrower borrows from the new owner, and only
then stops borrowing from the former one. This is a state machine, whose state is the object table.
"""

from roost import protocol as p
from roost.protocol import NodeRef, ObjectId, Value
from roost_raylet.objects.owner_search import NO_OWNER
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import Loop, Network, Reports


class Lending:
    """Keeps the table's record of what each other node borrows."""

    def __init__(self, peers: Network, objects: ObjectTable, reporter: Reports, loop: Loop) -> None:
        self._peers = peers
        self._objects = objects
        self._owners = objects.owners
        self._reporter = reporter
        self._loop = loop

    def on_borrow(self, node: NodeRef, borrow: p.Borrow) -> None:
        """Count a borrower. If the object has moved away, send the borrower on as well."""
        object_id = borrow.id
        if self._objects.has_entry(object_id) or p.owner_of(object_id) == self._peers.me:
            if object_id not in self._objects.lent[node]:
                self._objects.add_refs([object_id])
                self._objects.lent[node][object_id] = None
            if not self._objects.owns(object_id):
                self._peers.send(node, p.Moved([object_id], self._owners.owner_of(object_id)))
        else:
            self._peers.send(node, p.Moved([object_id], NO_OWNER))
        self._reporter.changed()

    def on_unborrow(self, node: NodeRef, unborrow: p.Unborrow) -> None:
        # A Borrow is not counted if this node has nothing of a moved object any more.
        if unborrow.id in self._objects.lent[node]:
            del self._objects.lent[node][unborrow.id]
            self._objects.remove_refs([unborrow.id])
            self._reporter.changed()

    def on_moved(self, node: NodeRef, moved: p.Moved) -> None:
        """Turn to the new owner of some ids, and stop borrowing from the sender once it counts."""
        has_entry = self._objects.has_entry
        ids = [key for key in self._owners.on_moved(node, moved) if has_entry(key)]

        def unborrow() -> None:
            for object_id in ids:
                # The object may have come back to that node, or this one borrowed it afresh.
                if not (has_entry(object_id) and self._owners.owner_of(object_id) == node):
                    self._peers.send(node, p.Unborrow(object_id))

        self._owners.sync(ids, unborrow)

    def on_value_requested(self, node: NodeRef, request: p.RequestValue) -> None:
        """Send a borrower an object's value once there is one, and pin what it refers to."""

        def send(object_id: ObjectId, value: Value) -> None:
            if self._objects.values.send(node, object_id, value) and value.refs:
                self._objects.pins.pin(node, value.refs)

        if request.id not in self._objects.lent[node]:
            # The borrower has been sent on, and asks again at the owner.
            return
        if request.id in self._objects.lost:
            self._peers.send(node, p.ValuesLost([request.id]))
        self._objects.when_ready(request.id, send)

    def on_death(self, node: NodeRef, detail: str) -> None:
        """Remove the references that a dead node had here, and those that were pinned for it."""
        objects = self._objects
        self._loop.in_slices(list(objects.lent.pop(node, ())), objects.remove_refs)
        objects.pins.on_death(node)
        self._reporter.changed()
