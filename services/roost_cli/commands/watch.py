"""`roost status --watch`: the status, again and again, whatever becomes of the cluster."""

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
from roost_cli.output import status_page
from roost_cli.output.display import console, show, text

INTERVAL_S = 1.0
# Longer than a failover, which then passes unseen.
TIMEOUT_S = 5.0
# Into a pipe, a page is repeated this often though nothing has changed.
REPEAT_S = 10.0


class Look(NamedTuple):
    """One try. With a problem, the status is the last one that came, if any did."""

    time_ms: int
    address: str
    status: GetStatusResponse | None
    problem: str = ""


def watch_status(*, everything: bool, as_json: bool) -> None:
    """It ends only by a signal, or when its reader has gone."""
    with contextlib.closing(_looks()) as looks:
        if as_json:
            _write_lines(looks)
        elif console().is_terminal and not console().is_dumb_terminal:
            _fill_screen(looks, everything)
        else:
            _write_pages(looks, everything)


def _looks() -> Generator[Look, None, None]:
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
            yield Look(time.time_ns() // 1_000_000, address, status, problem)
            time.sleep(INTERVAL_S)
    finally:
        if client:
            client.close()


def _write_lines(looks: Iterator[Look]) -> None:
    for look in looks:
        content = {"error": look.problem, "time_ms": look.time_ms}
        if look.status and not look.problem:
            content = status_page.as_json(look.status, look.address)
        print(json.dumps(content), flush=True)


def _write_pages(looks: Iterator[Look], everything: bool) -> None:
    written, written_s = None, 0.0
    for look in looks:
        news = look.problem, look.status and look.status.sequence
        if news == written and time.monotonic() - written_s < REPEAT_S:
            continue
        written, written_s = news, time.monotonic()
        print(f"--- {iso_time(look.time_ms)}")
        if look.status and not look.problem:
            show(*status_page.page(look.status, look.address, everything), "")
        else:
            show(text(f"error: {look.problem}"), "")


def _fill_screen(looks: Iterator[Look], everything: bool) -> None:
    # Live's own thread draws again between looks, so a new size shows even while a call hangs.
    first = _Screen(text("Asking the cluster...", "dim"), "")
    with Live(first, console=console(), screen=True, refresh_per_second=3) as live:
        for look in looks:
            clock = f"{local_time(look.time_ms):%H:%M:%S}"
            live.update(_Screen(Stack(*_page(look, everything)), clock), refresh=True)


def _page(look: Look, everything: bool) -> Iterator[RenderableType]:
    if look.problem:
        yield text(f"No answer: {look.problem}", "bold red")
        yield text("Trying again every second.", "red")
    if look.status:
        if look.problem:
            yield from ("", text(f"Last seen at {iso_time(look.status.time_ms)}:", "yellow"))
        yield from status_page.page(look.status, look.address, everything, waiting_first=True)


class _Screen:
    """A page cut to the terminal's height, over a line that says what was cut."""

    def __init__(self, page: RenderableType, clock: str) -> None:
        self._page, self._clock = page, clock
        # By width, since laying tables out is slow.
        self._lines: dict[int, list[list[Segment]]] = {}

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width, room = options.size.width, max(options.size.height - 1, 0)
        if width not in self._lines:
            self._lines = {width: console.render_lines(self._page, options.reset_height())}
        lines = self._lines[width]
        for line in (lines + [[]] * room)[:room]:
            yield from (*line, Segment.line())
        cut = f"{counted(len(lines) - room, 'more line')} below" if len(lines) > room else ""
        footer = text(" | ".join(filter(None, [self._clock, cut, "Ctrl-C ends"])), "dim")
        footer.truncate(width, overflow="crop")
        yield footer
