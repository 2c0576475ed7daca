"""Cuts a status down to a size in bytes, and records in it how much was left out."""

from roost.v1.control_plane_pb2 import GetStatusResponse

# Each list is cut from its end, as it has what matters most at its start: live records
# before ended ones, and the worst outlook first.
_LISTS = (
    *("nodes", "node_types", "instances", "jobs", "actors", "groups", "queues"),
    *("waiting", "idle_gpus"),
)
_HOLDERS = "holders"


def shorten(status: GetStatusResponse, max_bytes: int) -> None:
    """Halve the largest list until the status fits, so that the other lists stay whole."""
    while status.ByteSize() > max_bytes:
        sizes = {name: sum(each.ByteSize() for each in getattr(status, name)) for name in _LISTS}
        sizes[_HOLDERS] = sum(each.ByteSize() for node in status.nodes for each in node.holders)
        sizes["nodes"] -= sizes[_HOLDERS]
        name = max(sizes, key=lambda each: sizes[each])
        if not sizes[name]:
            return
        lists = [n.holders for n in status.nodes] if name == _HOLDERS else [getattr(status, name)]
        for entries in lists:
            status.omitted[name] += len(entries) - len(entries) // 2
            del entries[len(entries) // 2 :]
