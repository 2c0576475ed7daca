"""Tracks which nodes' streams of calls to the leader have closed.

A crashed raylet's stream closes at once, so the leader learns of it seconds before its heartbeats
are missed.
"""

from collections.abc import Collection

from roost_gcs.waiting_calls import Caller


class NodeConnections:
    """The node behind each stream, and the nodes whose latest stream has closed."""

    def __init__(self) -> None:
        self._node_of: dict[Caller, str] = {}
        self._caller_of: dict[str, Caller] = {}
        self._closed: set[str] = set()

    def stream_opened(self, caller: Caller, node_id: str) -> None:
        self._caller_of.pop(self._node_of.get(caller, ""), None)
        self._node_of[caller], self._caller_of[node_id] = node_id, caller
        self._closed.discard(node_id)

    def stream_closed(self, caller: Caller) -> None:
        """Mark a stream's node as disconnected, unless it has opened a newer stream.

        A node's new stream may arrive before its old one is seen to close.
        """
        node_id = self._node_of.pop(caller, "")
        if self._caller_of.get(node_id) is caller:
            del self._caller_of[node_id]
            self._closed.add(node_id)

    def disconnected_nodes(self, live: Collection[str]) -> frozenset[str]:
        """Return the live nodes whose streams have closed, and forget the dead ones."""
        self._closed = {id for id in self._closed if id in live}
        return frozenset(self._closed)
