"""The page and the JSON of `roost history`."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from roost.history.clock import iso_time, local_time
from roost.rpc.as_json import to_json
from roost.v1.control_plane_pb2 import GetHistoryResponse
from roost.v1.history_pb2 import HistoryEvent
from roost_cli.output.display import state, text

_MAX_DETAIL_LINES = 12


def story_json(story: GetHistoryResponse) -> dict[str, Any]:
    content = to_json(story)
    for event in content["events"]:
        event["time"] = iso_time(event["time_ms"])
    return content


def story_lines(story: GetHistoryResponse, everything: bool) -> Iterator[tuple[str, Text]]:
    """Yield each line's margin and text. A time can be given back to --at as it is shown."""
    if story.omitted:
        remedy = "use --since or --until" if everything else "add --all to see them"
        yield "", text(f"{story.omitted:,} earlier lines are left out: {remedy}", "dim")
    if not story.events:
        yield "", text("Nothing happened in that time.")
    day = ""
    for event in story.events:
        moment = local_time(event.time_ms)
        event_day = f"{moment:%Y-%m-%d} ({moment:%A}, {moment:%Z})"
        if event_day != day:
            day = event_day
            yield "", text(day, "bold")
        clock = moment.time().isoformat(timespec="milliseconds")
        yield f"{clock}  ", _headline(event)
        for label, lines in (("why", _detail(event, everything)), ("fix", event.fix.splitlines())):
            for index, line in enumerate(lines):
                yield ("" if index else f"{label}: ").rjust(len(clock) + 9), text(line)


def _headline(event: HistoryEvent) -> Text:
    if event.reason:
        before, _, after = event.description.rpartition(event.reason)
        return Text.assemble(text(before), state(event.reason, event.outlook), text(after))
    return text(event.description, "dim" if event.kind == "tasks_ran" else "")


def _detail(event: HistoryEvent, everything: bool) -> list[str]:
    """Return the lines of the event's detail, with the middle of a long one cut out.

    A traceback or an installer's log says most at its end.
    """
    lines = event.detail.splitlines()
    if everything or len(lines) <= _MAX_DETAIL_LINES:
        return lines
    return [lines[0], "...", *lines[2 - _MAX_DETAIL_LINES :]]
