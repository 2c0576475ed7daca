"""Reports on their way to the leader. A malformed one is set aside, and stops nothing."""

from collections.abc import AsyncIterator

from google.protobuf.message import DecodeError

from roost.bus.connection import Entry
from roost.bus.log import Log
from roost.bus.malformed_reports import set_aside
from roost.bus.streams import Bus
from roost.core.decide.malformed import check_report
from roost.core.errors import InvalidInput
from roost.core.state import State
from roost.internal.reports_pb2 import Report


async def sound_reports(bus: Bus, state: State) -> AsyncIterator[list[Report]]:
    """For one term of leadership. It only reads the state."""
    screen = _Screen(state)
    async for entries in bus.report_entries():
        reports, malformed = screen.sort(entries)
        if reports:
            yield reports
        # A leader that was replaced while it was paused takes the newer nodes for strangers.
        if malformed and await Log(bus).end() <= state.sequence:
            await set_aside(bus, malformed)


class _Screen:
    def __init__(self, state: State) -> None:
        self._state = state
        self._heard_a_member = False

    def sort(self, entries: list[Entry]) -> tuple[list[Report], list[tuple[Entry, str]]]:
        parsed, sound, malformed = [], [], []
        for entry in entries:
            try:
                report = Report.FromString(entry.value)
                check_report(self._state, report)
            except DecodeError:
                malformed.append((entry, "it does not parse"))
            except InvalidInput as error:
                malformed.append((entry, str(error)))
            else:
                parsed.append((entry, report))
                self._heard_a_member |= report.node.info.id in self._state.nodes.live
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
        stranger = state.nodes.get(node.info.id) is None
        return self._heard_a_member and stranger and node.applied_sequence > state.sequence
