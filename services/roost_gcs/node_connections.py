"""Which nodes' streams have closed. A crash closes one at once, where silence takes seconds."""

from collections.abc import Collection

from roost_gcs.waiting_calls import Caller


class NodeConnections:
    def __init__(self) -> None:
        self._node_of: dict[Caller, str] = {}
        self._caller_of: dict[str, Caller] = {}
        self._closed: set[str] = set()

    def arrived(self, caller: Caller, node_id: str) -> None:
        self._caller_of.pop(self._node_of.get(caller, ""), None)
        self._node_of[caller], self._caller_of[node_id] = node_id, caller
        self._closed.discard(node_id)

    def left(self, caller: Caller) -> None:
        """A node's new stream may have arrived before its old one is seen to close."""
        node_id = self._node_of.pop(caller, "")
        if self._caller_of.get(node_id) is caller:
            del self._caller_of[node_id]
            self._closed.add(node_id)

    def closed(self, live: Collection[str]) -> frozenset[str]:
        self._closed = {id for id in self._closed if id in live}
        return frozenset(self._closed)
