"""Takes back the values that have lost their last copy, so that their objects wait for new ones.

The owner tells its borrowers, and on each node the watchers tell the processes, tasks and actors
that count on such a value. `freeing` takes values back in the same way. This is a state machine,
whose state is the object table.
"""

from collections.abc import Callable

from roost import protocol as p
from roost.protocol import NodeRef, ObjectId
from roost_raylet.objects.copy_tracker import CopyTracker
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import Network

Watcher = Callable[[list[ObjectId]], None]


class Losses:
    """Marks objects as lost in the table, and tells whoever has had their values."""

    def __init__(self, peers: Network, objects: ObjectTable, blobs: CopyTracker) -> None:
        # Each is called with the objects whose values have been taken back.
        self.watchers: dict[Watcher, None] = {}
        # Each is called next with those of them that were small, as when a program frees them.
        self.small_watchers: dict[Watcher, None] = {}
        self._peers = peers
        self._objects = objects
        self._blobs = blobs

    def on_blobs_lost(self, blobs: list[ObjectId], cause: str) -> None:
        """Take back the values whose last copies are gone, as their owner, and ask for new ones."""
        object_of = self._objects.object_of_blob
        self.take_back_owned([object_of[blob] for blob in blobs if blob in object_of], cause)

    def take_back_owned(self, ids: list[ObjectId], cause: str) -> None:
        """Take back the values of objects that this node owns, everywhere, and ask for new ones."""
        for node, borrowed in self._objects.lent.items():
            if theirs := [object_id for object_id in ids if object_id in borrowed]:
                self._peers.send(node, p.ValuesLost(theirs))
        for object_id in ids:
            self._objects.on_missing(object_id)
        self._take_back(ids, cause)

    def on_values_lost(self, owner: NodeRef, lost: p.ValuesLost) -> None:
        """Forget borrowed values that their owner has taken back."""
        objects = self._objects
        ids = list(filter(objects.has_entry, lost.ids))
        self._take_back([key for key in ids if objects.owners.owner_of(key) == owner], "")
        # A node that lost a value while its offer of it was on its way here leaves that loss to
        # this one, which would otherwise look for the copy for ever.
        moved = [key for key in ids if objects.owns(key) and key in objects.lent.get(owner, ())]
        blobs = [value.blob for value in map(objects.value_of, moved) if value and value.blob]
        if gone := [blob for blob in blobs if not self._blobs.is_stored_here(blob)]:
            self.on_blobs_lost(gone, f"it was lost as node {p.id_of(owner)} handed it over")

    def _take_back(self, ids: list[ObjectId], cause: str) -> None:
        """Have objects wait for new values, and tell the watchers."""
        objects = self._objects
        ids = [object_id for object_id in ids if object_id not in objects.lost]
        # An object that only lineage keeps has a reference until its new value has come.
        kept = [object_id for object_id in ids if not objects.is_referenced(object_id)]
        objects.add_refs(kept)
        contents: list[ObjectId] = []
        small: list[ObjectId] = []
        for object_id in ids:
            if value := objects.lose_value(object_id, cause):
                contents += value.refs
                if not value.blob:
                    small.append(object_id)
            if not objects.owns(object_id):
                objects.when_ready(object_id, lambda *_: None)
        for object_id in kept:
            objects.when_ready(object_id, lambda key, _: objects.remove_refs([key]))
        for watcher in list(self.watchers) if ids else ():
            watcher(ids)
        for watcher in list(self.small_watchers) if small else ():
            watcher(small)
        objects.remove_refs(contents)
