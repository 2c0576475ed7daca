"""Reports on their way to the leader. A malformed one is set aside, and stops nothing."""

import asyncio
import time
from collections.abc import AsyncIterator

from google.protobuf.message import DecodeError

from roost.core.decide.malformed import check_report
from roost.core.model.errors import InvalidInput
from roost.core.state.cluster import State
from roost.internal.reports_pb2 import Report
from roost.store.connection import StreamEntry
from roost.store.log import Log
from roost.store.malformed_reports import set_aside
from roost.store.streams import REPORTS_PAGE, ClusterStore, parse_report

# Each read and each turn has a fixed cost, so in a large cluster heartbeats are left to gather.
_PAUSE_S_PER_NODE = 5e-6
_SHORTEST_PAUSE_S = 0.001


class ReportIntake:
    """For one term of leadership. It only reads the state."""

    def __init__(self, store: ClusterStore, state: State) -> None:
        self._store, self._state = store, state
        self._heard_a_member = False
        # Redis has more reports than the last read could take.
        self.is_behind = False

    async def reports(self) -> AsyncIterator[list[Report]]:
        async for entries in self._store.report_entries():
            read_s, self.is_behind = time.monotonic(), len(entries) == REPORTS_PAGE
            reports, malformed = self._sort(entries)
            if reports:
                yield reports
            # A leader that was replaced while it was paused takes the newer nodes for strangers.
            if malformed and await Log(self._store).end() <= self._state.sequence:
                await set_aside(self._store, malformed)
            next_s = read_s + len(self._state.nodes.live) * _PAUSE_S_PER_NODE
            if (pause_s := next_s - time.monotonic()) > _SHORTEST_PAUSE_S:
                await asyncio.sleep(pause_s)

    def _sort(
        self, entries: list[StreamEntry]
    ) -> tuple[list[Report], list[tuple[StreamEntry, str]]]:
        parsed, sound, malformed = [], [], []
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
                if not self._heard_a_member:
                    self._heard_a_member = report.node.info.id in self._state.nodes.live
        for entry, report in parsed:
            if self._is_stranger_from_the_future(report):
                problem = f"node {report.node.info.id} never joined, yet is ahead of the log"
                malformed.append((entry, problem))
            else:
                sound.append(report)
        return sound, malformed

    def _is_stranger_from_the_future(self, report: Report) -> bool:
        """A node that is ahead of the log shows that Redis has lost data, if it is believed.

        After Redis comes back empty every real node is a stranger, so strangers are believed
        until one of the log's own nodes is heard.
        """
        state, node = self._state, report.node
        ahead = node.applied_sequence > state.sequence
        return ahead and self._heard_a_member and state.nodes.get(node.info.id) is None
