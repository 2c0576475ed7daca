"""Reads reports from Redis for the leader, and sets malformed ones aside so they stop nothing."""

import asyncio
import time
from collections.abc import AsyncIterator

from google.protobuf.message import DecodeError

from roost.core.decide.malformed import check_report
from roost.core.model.errors import InvalidInput
from roost.core.state.cluster import State
from roost.internal.reports_pb2 import Report
from roost.store.cluster_store import REPORTS_PAGE_ENTRIES, ClusterStore, parse_report
from roost.store.connection import StreamEntry
from roost.store.log import Log
from roost.store.malformed_reports import set_aside

# Each read and each turn has a fixed cost, so a large cluster's reads are spaced out to take more
# heartbeats at once.
_PAUSE_S_PER_NODE = 5e-6
_SHORTEST_PAUSE_S = 0.001


class ReportIntake:
    """The reader of the `reports` stream for one term of leadership. It never changes the state."""

    def __init__(self, store: ClusterStore, state: State) -> None:
        self._store, self._state = store, state
        self._has_heard_known_node = False
        # True while Redis has more reports than the last read could take.
        self.is_behind = False

    async def reports(self) -> AsyncIterator[list[Report]]:
        """Yield the valid reports of each read, for ever."""
        async for entries in self._store.report_entries():
            read_s, self.is_behind = time.monotonic(), len(entries) == REPORTS_PAGE_ENTRIES
            reports, malformed = self._split_malformed(entries)
            if reports:
                yield reports
            # A leader that was replaced while frozen does not know the newer nodes, and must not
            # delete their reports. So it first checks that the log has not gone past it.
            if malformed and await Log(self._store).end() <= self._state.sequence:
                await set_aside(self._store, malformed)
            next_s = read_s + len(self._state.nodes.live) * _PAUSE_S_PER_NODE
            if (pause_s := next_s - time.monotonic()) > _SHORTEST_PAUSE_S:
                await asyncio.sleep(pause_s)

    def _split_malformed(
        self, entries: list[StreamEntry]
    ) -> tuple[list[Report], list[tuple[StreamEntry, str]]]:
        """Return the valid reports, and the other entries with what is wrong with each."""
        parsed, valid, malformed = [], [], []
        for entry in entries:
            try:
                report = parse_report(entry.value)
                check_report(self._state, report)
            except DecodeError:
                malformed.append((entry, "it does not parse"))
            except InvalidInput as error:
                malformed.append((entry, str(error)))
            else:
                parsed.append((entry, report))
                if not self._has_heard_known_node:
                    self._has_heard_known_node = report.node.info.id in self._state.nodes.live
        for entry, report in parsed:
            if self._is_unknown_node_ahead_of_log(report):
                problem = f"node {report.node.info.id} never joined, yet is ahead of the log"
                malformed.append((entry, problem))
            else:
                valid.append(report)
        return valid, malformed

    def _is_unknown_node_ahead_of_log(self, report: Report) -> bool:
        """True if a node that never joined claims to be ahead of the log, and is not believed.

        A node that is ahead of the log shows that Redis has lost data, which ends the term.
        After Redis comes back empty every real node is unknown, so unknown nodes are believed until
        a node that the log knows has been heard.
        """
        state, node = self._state, report.node
        ahead = node.applied_sequence > state.sequence
        return ahead and self._has_heard_known_node and state.nodes.get(node.info.id) is None
