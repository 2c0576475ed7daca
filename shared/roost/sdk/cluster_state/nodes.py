"""Asks the GCS which nodes the cluster may launch, and which are about to leave."""

from roost.internal.calls_pb2 import Call, NodeTypes
from roost.sdk.client import runtime


def node_types() -> NodeTypes:
    """Return the cluster file's node types. A cluster that was started without a file has none."""
    return runtime.session().call(Call(list_node_types=True)).node_types


def drain_deadlines() -> dict[str, int]:
    """Return each draining node's deadline by its id: in ms since 1970, or 0 if it has none."""
    return dict(runtime.session().call(Call(list_drains=True)).drains.deadlines_ms)


def node_drains() -> dict[str, bool]:
    """Return, by each draining node's id, whether its drain is called off if work cannot move."""
    drains = runtime.session().call(Call(list_drains=True)).drains
    return {id: id in drains.optional_ids for id in drains.deadlines_ms}
