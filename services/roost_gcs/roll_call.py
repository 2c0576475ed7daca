"""Finds out, before an election, whether any process knows of more than this replica does.

A replica holds a roll call if Redis may have lost data since it last saw a leader at work. The
other replicas and the raylets each show their position, and the greatest becomes the least that a
candidate must have. So a standby that lags cannot lead while the leader could still heal.

The autoscaler's position is not required, as it can start again from an older state. But it reads
every batch, so it shows when a replica that is paused is worth waiting for.
"""

import asyncio
import time
from collections.abc import Collection
from enum import Enum, auto

from google.protobuf.message import DecodeError

from roost.core.state.cluster import State
from roost.internal.reports_pb2 import NodeReport
from roost.store.cluster_store import REPORTS_PAGE_ENTRIES, ClusterStore, parse_report
from roost.store.healing import ANSWER_LIFETIME_MS, answer_roll_call, answered
from roost.store.positions import Position

# Every raylet reports within this time, including one that the replica's state lacks.
_SHORTEST_S = 0.6
# A replica with no state knows of nobody to wait for, so it gives them all longer.
_SHORTEST_WITHOUT_STATE_S = 1.2
_NODES_TIMEOUT_S = 2.5
_REPLICAS_TIMEOUT_S = 5.0
_CONNECT_TIMEOUT_S = 0.2
_PROBE_EVERY_S = 1.0
_ANSWER_EVERY_S = ANSWER_LIFETIME_MS / 4000


def position_of(report: NodeReport, known: Position) -> Position:
    """Return a raylet's position. A report that names no epoch is taken to mean `known`'s."""
    return Position(report.applied_epoch or known.epoch, report.applied_sequence)


class _Process(Enum):
    """What the port of a replica that has not answered shows about its process."""

    EXITED = auto()
    # It is paused, busy, or cut off from Redis.
    ALIVE = auto()
    UNREACHABLE = auto()


async def _probe(address: str) -> _Process:
    host, _, port = address.rpartition(":")
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            _, writer = await asyncio.open_connection(host.strip("[]"), int(port))
    except ConnectionRefusedError:
        return _Process.EXITED
    except (OSError, ValueError):
        return _Process.UNREACHABLE
    writer.close()
    return _Process.ALIVE


class RollCall:
    """One roll call, on one unbroken connection to Redis. `others` are the other replicas."""

    def __init__(self, store: ClusterStore, address: str, others: Collection[str]) -> None:
        self._store, self._address = store, address
        self._silent_replicas = set(others)
        self._live_replicas: set[str] = set()
        self._probed_s = float("-inf")
        self._autoscaler = Position()
        self._heard: dict[str, NodeReport] = {}
        self._cursor: str | None = None
        self._began_s = time.monotonic()
        self._answered_s = float("-inf")

    async def poll(self, position: Position) -> None:
        """Answer with this replica's position, and read the others' answers and reports."""
        redis, reports = self._store.redis, self._store.key("reports")
        if self._cursor is None:
            # An earlier report may have been replicated from the old master, and be out of date.
            last = await redis.command("XREVRANGE", reports, "+", "-", "COUNT", 1)
            self._cursor = last[0][0].decode() if last else "0"
            self._began_s = time.monotonic()
        if time.monotonic() >= self._answered_s + _ANSWER_EVERY_S:
            await answer_roll_call(self._store, self._address, position)
            self._answered_s = time.monotonic()
        self._silent_replicas -= await answered(self._store, self._silent_replicas)
        probe_s = max(self._began_s + _SHORTEST_S / 2, self._probed_s + _PROBE_EVERY_S)
        if time.monotonic() >= probe_s:
            await self._probe_silent_replicas()
        for entry in await redis.read(reports, self._cursor, REPORTS_PAGE_ENTRIES):
            self._cursor = entry.id
            try:
                report = parse_report(entry.value)
            except DecodeError:
                continue
            node, autoscaler = report.node, report.autoscaler
            if autoscaler.applied_sequence:
                self._autoscaler = Position(autoscaler.applied_epoch, autoscaler.applied_sequence)
            if node.info.id:
                self._heard[node.info.id] = NodeReport(
                    applied_sequence=node.applied_sequence, applied_epoch=node.applied_epoch
                )

    def furthest_raylet(self, state: State, known: Position) -> Position:
        """Return the greatest position among the raylets that are believed.

        As in `ReportIntake`, one that the state has never heard of counts only if no live node has
        reported. That is not known until every raylet has had time to.
        """
        believed = [report for id, report in self._heard.items() if state.nodes.get(id)]
        if self._heard.keys().isdisjoint(state.nodes.live) and self._has_lasted(state):
            believed = list(self._heard.values())
        positions = (position_of(report, known) for report in believed if report.applied_sequence)
        return max(positions, default=Position())

    def has_heard_every_node(self, state: State) -> bool:
        """True if all live nodes have reported, and no raylet is ahead of the state."""
        is_ahead = any(each.applied_sequence > state.sequence for each in self._heard.values())
        return not is_ahead and self._heard.keys() >= state.nodes.live.keys()

    def is_over(self, state: State, known: Position) -> bool:
        """True once everyone has answered, or has been given long enough.

        A replica that is alive has as long as it takes if the log is known to have gone further.
        """
        if self._autoscaler > known and self._silent_replicas & self._live_replicas:
            return False
        lasted_s = time.monotonic() - self._began_s
        if self._silent_replicas and lasted_s < _REPLICAS_TIMEOUT_S:
            return False
        if not self._heard.keys() >= state.nodes.live.keys() and lasted_s < _NODES_TIMEOUT_S:
            return False
        return self._has_lasted(state)

    async def _probe_silent_replicas(self) -> None:
        self._live_replicas.clear()
        for address in sorted(self._silent_replicas):
            match await _probe(address):
                case _Process.EXITED:
                    self._silent_replicas.remove(address)
                case _Process.ALIVE:
                    self._live_replicas.add(address)
        self._probed_s = time.monotonic()

    def _has_lasted(self, state: State) -> bool:
        shortest_s = _SHORTEST_S if state.sequence else _SHORTEST_WITHOUT_STATE_S
        return time.monotonic() - self._began_s >= shortest_s
