"""Turns node pins into label selectors.

A node pin is one of Ray's resources `node:<address>` and `node:__internal_head__`, which programs
ask for in order to run on one node. Roost's nodes have no such resources, so the process that
submits the work looks the node up, and selects it by its id.
"""

import functools
import ipaddress
import time
from collections.abc import Iterable

from roost.core.model.labels import NODE_ID_LABEL, Requirement
from roost.core.model.shapes import Shape
from roost.core.model.states import NodeState
from roost.internal.calls_pb2 import Call
from roost.sdk.client import runtime
from roost.sdk.client.session import Session
from roost.v1.status_pb2 import Node

_PREFIX = "node:"
_HEAD = "node:__internal_head__"
_MAX_LISTED = 8


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def names_of(node: Node) -> list[str]:
    """Return the pins that select this node."""
    by_address = _PREFIX + host_and_port(node.address)[0]
    return [by_address, _HEAD] if node.head else [by_address]


def resolved(shape: Shape) -> Shape:
    """Return the shape with a selector on node ids in place of each pin."""
    for name in [name for name, _ in shape.amounts if name.startswith(_PREFIX)]:
        if node_ids := _selected_by(name):
            others = tuple(amount for amount in shape.amounts if amount[0] != name)
            pin = Requirement(NODE_ID_LABEL, node_ids, negated=False)
            shape = narrowed(Shape(others, shape.selector), [pin])
    return shape


def narrowed(shape: Shape, requirements: Iterable[Requirement]) -> Shape:
    """Return a shape that has no choices with these requirements too, one for each label."""
    by_key = {requirement.key: requirement for requirement in shape.requirements()}
    for added in requirements:
        by_key[added.key] = _both(by_key.get(added.key, added), added)
    return Shape(shape.amounts, tuple(sorted(by_key.values())))


def _both(first: Requirement, second: Requirement) -> Requirement:
    """Return one requirement that means both of these. Raises ValueError if nothing can match."""
    # A requirement that the label exists, or is missing, lists no values and so comes first.
    plainer, other = sorted((first, second))
    if plainer == other or (plainer.negated and other.negated and not plainer.values):
        return plainer
    if other.negated and other.values and not plainer.values:
        raise ValueError(f"{first} and {second} cannot be combined: list the values to accept")
    values = sorted({*first.values, *second.values})
    if first.negated and second.negated:
        return Requirement(first.key, tuple(values), negated=True)
    values = [v for v in values if first.matches({first.key: v}) and second.matches({first.key: v})]
    if not values:
        raise ValueError(f"no node can match both {first} and {second}")
    return Requirement(first.key, tuple(values), negated=False)


def _selected_by(name: str) -> tuple[str, ...]:
    """Return the ids of the nodes that a pin selects. Raises ValueError if it selects none.

    The result is empty for a name such as `node:big`, which is a resource like any other.
    """
    session, second = runtime.session(), int(time.monotonic())
    nodes = _recent_nodes(session, second)
    is_pin = name == _HEAD or _is_ip_address(name.removeprefix(_PREFIX))
    if is_pin and not any(
        name in names_of(node) for node in nodes if node.state == NodeState.ALIVE
    ):
        _recent_nodes.cache_clear()
        nodes = _recent_nodes(session, second)
    matching = [node for node in nodes if name in names_of(node)]
    if is_pin and not matching:
        known = sorted(
            {name for node in nodes if node.state != NodeState.DEAD for name in names_of(node)}
        )
        listed = ", ".join(known[:_MAX_LISTED])
        if len(known) > _MAX_LISTED:
            listed += ", ..."
        raise ValueError(f"the resource {name} names no node of this cluster, which has {listed}")
    # With only dead nodes to choose from, the GCS refuses the work and says how they died.
    living = [node for node in matching if node.state != NodeState.DEAD]
    return tuple(sorted(node.id for node in living or matching))


@functools.lru_cache(maxsize=1)
def _recent_nodes(session: Session, second: int) -> list[Node]:
    """Return the nodes, cached so that a loop of pinned calls asks the GCS once a second."""
    return list(session.call(Call(list_nodes=True)).status.nodes)


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
