"""Keeps, loads and sends small values for the object table, which does no I/O itself.

A small value is in memory, or spilled to disk once the object store is past its cap.
"""

from collections.abc import Callable

from roost import protocol as p
from roost.protocol import NodeRef, ObjectId, Value, blob_files
from roost_raylet.background import Background
from roost_raylet.links.client_links import Link
from roost_raylet.links.peers import Peers
from roost_raylet.links.send_queue import Deferred
from roost_raylet.objects.spill import Spilled, load, size_of
from roost_raylet.objects.store import ObjectStore


class SmallValues:
    """The ValueStore of a real node."""

    def __init__(self, object_store: ObjectStore, peers: Peers, background: Background) -> None:
        self._object_store = object_store
        self._peers = peers
        self._background = background
        # These are on the per-task path, so they are passed on with no call between.
        self.count = object_store.count
        self.uncount = object_store.uncount
        self.free = object_store.free_small
        self.size_of = size_of

    def keep(self, value: Value) -> Value:
        try:
            return self._object_store.keep_small(value)
        except OSError as error:
            return blob_files.not_stored(error, p.id_of(self._peers.me), self._object_store.folder)

    def load(self, value: Value, then: Callable[[Value], None]) -> None:
        async def load_spilled() -> None:
            then(*await load([value]))

        if type(value) is Spilled:
            self._background.spawn(load_spilled())
        else:
            then(value)

    def send(self, node: NodeRef, object_id: ObjectId, value: Value) -> bool:
        outbound = self._peers.connect(node)
        if outbound:
            send_ready(outbound.link, object_id, value)
        return outbound is not None


def send_ready(link: Link, object_id: ObjectId, value: Value) -> None:
    """Send an object's value. A spilled one is read only when the link can take it."""
    if type(value) is not Spilled:
        link.send(p.Ready(object_id, value))
    elif not link.unsent and (whole := value.peek()):
        link.send(p.Ready(object_id, whole))
    else:
        link.send(Deferred(lambda: p.Ready(object_id, value.read())))
