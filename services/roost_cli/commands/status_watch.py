"""`roost status --watch` shows the status every second, even while the cluster is away.

It fills the screen on a terminal, writes one page after another into a pipe, and with --json writes
a line for each poll.
"""

import contextlib
import json
import time
from collections.abc import Generator, Iterator
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.console import Group as Stack
from rich.live import Live
from rich.segment import Segment

from roost.core.model.phrases import counted
from roost.history.clock import iso_time, local_time
from roost.system.errors import ClusterError
from roost.v1.control_plane_pb2 import GetStatusResponse
from roost_cli.control.client import ControlClient
from roost_cli.output.display import console, show, text
from roost_cli.pages import status_page

INTERVAL_S = 1.0
# This is longer than a failover takes, so one passes unseen.
TIMEOUT_S = 5.0
# Into a pipe, a page is repeated this often though nothing has changed.
REPEAT_S = 10.0


class StatusPoll(NamedTuple):
    """The result of asking once. With a problem, `status` is the last one that came, if any."""

    time_ms: int
    address: str
    status: GetStatusResponse | None
    problem: str = ""


def watch_status(*, everything: bool, as_json: bool) -> None:
    """Show the status until a signal comes or the reader of stdout has gone."""
    with contextlib.closing(_polls()) as polls:
        if as_json:
            _write_lines(polls)
        elif console().is_terminal and not console().is_dumb_terminal:
            _fill_screen(polls, everything)
        else:
            _write_pages(polls, everything)


def _polls() -> Generator[StatusPoll, None, None]:
    """Yield a poll every second without end, and find the cluster anew after each failure."""
    client, address, status = None, "", None
    try:
        while True:
            problem = ""
            try:
                client = client or ControlClient.find()
                status, address = client.status_at_once(TIMEOUT_S), client.address
            except ClusterError as error:
                # A cluster that is started afresh has a new address and a new token.
                if client:
                    client.close()
                client, problem = None, str(error)
            yield StatusPoll(time.time_ns() // 1_000_000, address, status, problem)
            time.sleep(INTERVAL_S)
    finally:
        if client:
            client.close()


def _write_lines(polls: Iterator[StatusPoll]) -> None:
    for poll in polls:
        content = {"error": poll.problem, "time_ms": poll.time_ms}
        if poll.status and not poll.problem:
            content = status_page.as_json(poll.status, poll.address)
        print(json.dumps(content), flush=True)


def _write_pages(polls: Iterator[StatusPoll], everything: bool) -> None:
    written, written_s = None, 0.0
    for poll in polls:
        version = poll.problem, poll.status.sequence if poll.status else None
        if version == written and time.monotonic() - written_s < REPEAT_S:
            continue
        written, written_s = version, time.monotonic()
        print(f"--- {iso_time(poll.time_ms)}")
        if poll.status and not poll.problem:
            show(*status_page.page(poll.status, poll.address, everything), "")
        else:
            show(text(f"error: {poll.problem}"), "")


def _fill_screen(polls: Iterator[StatusPoll], everything: bool) -> None:
    # Live's own thread draws again between polls, so a new size shows even while a call hangs.
    first = _Screen(text("Asking the cluster...", "dim"), "")
    with Live(first, console=console(), screen=True, refresh_per_second=3) as live:
        for poll in polls:
            clock = f"{local_time(poll.time_ms):%H:%M:%S}"
            live.update(_Screen(Stack(*_page(poll, everything)), clock), refresh=True)


def _page(poll: StatusPoll, everything: bool) -> Iterator[RenderableType]:
    if poll.problem:
        yield text(f"No answer: {poll.problem}", "bold red")
        yield text("Trying again every second.", "red")
    if poll.status:
        if poll.problem:
            yield from ("", text(f"Last seen at {iso_time(poll.status.time_ms)}:", "yellow"))
        yield from status_page.page(poll.status, poll.address, everything, waiting_first=True)


class _Screen:
    """A page cut to the terminal's height, over a line that says what was cut."""

    def __init__(self, page: RenderableType, clock: str) -> None:
        self._page, self._clock = page, clock
        # The lines at the last width are kept, since laying tables out is slow.
        self._lines: dict[int, list[list[Segment]]] = {}

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width, height = options.size.width, max(options.size.height - 1, 0)
        if width not in self._lines:
            self._lines = {width: console.render_lines(self._page, options.reset_height())}
        lines = self._lines[width]
        for line in (lines + [[]] * height)[:height]:
            yield from (*line, Segment.line())
        cut = f"{counted(len(lines) - height, 'more line')} below" if len(lines) > height else ""
        footer = text(" | ".join(filter(None, [self._clock, cut, "Ctrl-C ends"])), "dim")
        footer.truncate(width, overflow="crop")
        yield footer
