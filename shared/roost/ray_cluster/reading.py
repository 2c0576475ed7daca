"""Takes one reading of a Ray cluster: its status, and its nodes, groups, actors, tasks and workers.

The calls are made one after another, so their replies may disagree. What could not be read is noted
in `RayReading.unseen`.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from google.protobuf.message import Message

from roost.core.model.phrases import counted
from roost.core.model.quantities import DEVICE_RESOURCES
from roost.internal.ray import wire_pb2 as ray
from roost.net.addresses import join_address
from roost.ray_cluster import connection as calls
from roost.ray_cluster.connection import CallFailed, RayConnection, RayMethod

# Ray's numbers for the states of nodes, actors and groups, and the kinds of task.
NODE_DEAD, NODE_DRAINING = 2, 4
ACTOR_PENDING, ACTOR_ALIVE, ACTOR_RESTARTING = 1, 2, 3
GROUP_WAITS = (0, 4)
PLAIN_TASK = 0

MAX_ROWS = 10_000
MAX_RAYLETS = 512
RAYLETS_AT_ONCE = 32
# The time allowed for asking all the raylets.
RAYLETS_TIMEOUT_S = 3.0

M = TypeVar("M", bound=Message)


@dataclass
class RayReading:
    """Ray's replies, as of about `time_ms`."""

    time_ms: int
    status: ray.Status
    raylets: dict[bytes, ray.Raylet] = field(default_factory=dict)
    groups: dict[str, ray.Group] = field(default_factory=dict)
    actors: dict[bytes, ray.Actor] = field(default_factory=dict)
    waiting_tasks: list[ray.Task] = field(default_factory=list)
    running_tasks: list[ray.Task] = field(default_factory=list)
    # The workers of each raylet that answered, by node id.
    workers: dict[bytes, list[ray.Worker]] = field(default_factory=dict)
    unseen: list[str] = field(default_factory=list)

    @property
    def live_nodes(self) -> list[ray.Node]:
        return [node for node in self.status.usage.nodes if node.condition != NODE_DEAD]

    @cached_property
    def launching(self) -> list[str]:
        """The types of the nodes that Ray has asked for, or that are starting."""
        scaling = self.status.scaling
        names = [each.node_type for each in scaling.launches]
        return sorted({*names, *(each.node_type for each in scaling.starting)})


def read_status(connection: RayConnection) -> ray.Status:
    try:
        return connection.call(calls.STATUS)
    except CallFailed as failure:
        raise connection.explained(failure) from None


def read(connection: RayConnection) -> RayReading:
    """Read the cluster. Only the status is needed: any other failed call costs names or detail."""
    reading = RayReading(time.time_ns() // 10**6, read_status(connection))

    def ask(method: RayMethod[M], request: Message | None, what: str) -> M:
        try:
            return connection.call(method, request)
        except CallFailed as failure:
            reading.unseen.append(f"{what}: the call failed ({failure.details}).")
            return method.reply()

    def note_if_cut(rows: int, what: str) -> None:
        if rows >= MAX_ROWS:
            reading.unseen.append(f"{what}, past the first {MAX_ROWS:,}.")

    def actors(state: int, what: str) -> None:
        query = ray.ActorsQuery(limit=MAX_ROWS, filter=ray.ActorsQuery.Filter(state=state))
        found = ask(calls.ACTORS, query, what).actors
        reading.actors |= {actor.id: actor for actor in found}
        note_if_cut(len(found), what)

    def tasks(state: str, what: str) -> list[ray.Task]:
        query = ray.TasksQuery(limit=MAX_ROWS)
        query.filter.without_drivers = True
        query.filter.states.add(name=state)
        found = ask(calls.TASKS, query, what).tasks
        note_if_cut(len(found), what)
        return list(found)

    raylets = ask(calls.RAYLETS, None, "The raylets' addresses").raylets
    reading.raylets = {raylet.node_id: raylet for raylet in raylets}
    groups = ask(calls.GROUPS, ray.GroupsQuery(limit=MAX_ROWS), "The names of groups").groups
    reading.groups = {group.id.hex(): group for group in groups}
    note_if_cut(len(groups), "The names of groups")
    actors(ACTOR_PENDING, "Which actors wait")
    actors(ACTOR_RESTARTING, "Which actors restart")
    reading.waiting_tasks = tasks("PENDING_NODE_ASSIGNMENT", "The names of waiting tasks")
    usage = reading.status.usage
    if usage.requests or usage.gangs or reading.actors or reading.waiting_tasks:
        _read_workers(connection, reading)
        actors(ACTOR_ALIVE, "The names of running actors")
        reading.running_tasks = tasks("RUNNING", "The names of running tasks")
    return reading


def _read_workers(connection: RayConnection, reading: RayReading) -> None:
    """Ask the raylets of the nodes in use for their workers, first where devices are in use."""
    nodes = [node for node in reading.live_nodes if _in_use(node) and node.id in reading.raylets]
    nodes.sort(key=lambda node: DEVICE_RESOURCES.isdisjoint(_in_use(node)))
    deadline = time.monotonic() + RAYLETS_TIMEOUT_S

    def ask(node: ray.Node) -> None:
        raylet, left_s = reading.raylets[node.id], deadline - time.monotonic()
        if left_s > 0:
            try:
                reply = connection.call(
                    calls.WORKERS, None, join_address(raylet.host, raylet.port), left_s
                )
            except CallFailed:
                return
            reading.workers[node.id] = list(reply.workers)

    with ThreadPoolExecutor(RAYLETS_AT_ONCE) as pool:
        list(pool.map(ask, nodes[:MAX_RAYLETS]))
    if silent := len(nodes) - len(reading.workers):
        reading.unseen.append(
            f"Who holds what on {counted(silent, 'node')} of the {len(nodes):,} in use. It asks "
            f"at most {MAX_RAYLETS} raylets, for {RAYLETS_TIMEOUT_S:g} s, at their own addresses, "
            "which are often reachable only from inside the cluster."
        )


def _in_use(node: ray.Node) -> set[str]:
    """Return the names of the resources of which the node has handed out some."""
    return {name for name, total in node.total.items() if node.available.get(name, 0) < total}
