"""`python -m roost_gcs.historian`: answers one GCS's questions about the past, one at a time.

A fold can take a minute of CPU, which in a thread would slow the leader's loop. So this process
reads Redis by itself, at a lower priority. It ends when its stdin closes, or its GCS has gone.
"""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import BinaryIO

import structlog
from google.protobuf.message import Message

from roost.bus.errors import ClusterError, Trimmed, Unavailable
from roost.bus.home import Home
from roost.bus.log import Log
from roost.bus.service import configure_logging, now_ms
from roost.bus.streams import Bus
from roost.core.errors import InvalidInput, Refused
from roost.core.state import State
from roost.history import record
from roost.history.file import export
from roost.history.story import history
from roost.internal.calls_pb2 import Refusal
from roost.internal.events_pb2 import Batch
from roost.v1.control_plane_pb2 import (
    ExportLogResponse,
    GetHistoryRequest,
    GetStatusRequest,
    WhyRequest,
)
from roost_gcs.historians import FRAME, Kind, frame

_NICENESS = 5
_EMPTY = "the log is empty"

log = structlog.get_logger()


class LiveLog:
    """A `Record` of the log in Redis, up to where it ended when this was made."""

    def __init__(self, stored: Log, runner: asyncio.Runner, gcs_pid: int) -> None:
        self._log, self._run, self._gcs_pid = stored, runner.run, gcs_pid
        self._end = self._run(stored.end())
        if not self._end:
            raise Unavailable(_EMPTY)
        self.last_ms = now_ms()
        # The log's times do not go back when the clock does.
        for last in self._run(stored.read(self._end - 1))[:1]:
            self.last_ms = max(self.last_ms, last.time_ms)

    @property
    def first_ms(self) -> int:
        if (first := self._run(self._log.first())) is None:
            raise Unavailable(_EMPTY)
        return first.time_ms

    def start(self, by_ms: int) -> State:
        return self._run(self._log.start(by_ms))

    def batches(self, after: int) -> Iterator[Batch]:
        while after < self._end:
            if os.getppid() != self._gcs_pid:
                sys.exit()
            page = self._run(self._log.read(after))
            if not page:
                raise Unavailable("Redis has lost the end of the log")
            yield from page[: self._end - after]
            after = page[-1].sequence


def _replies(live: LiveLog, kind: Kind, body: bytes) -> Iterator[Message]:
    match kind:
        case Kind.STATUS:
            yield record.status(live, GetStatusRequest.FromString(body))
        case Kind.WHY:
            yield record.why(live, WhyRequest.FromString(body))
        case Kind.HISTORY:
            yield history(live, GetHistoryRequest.FromString(body))
        case Kind.EXPORT:
            yield from (ExportLogResponse(data=data) for data in export(live))


def _refusal(error: Exception) -> Refusal:
    match error:
        case Refused():
            return Refusal(code=error.code, message=str(error))
        case InvalidInput():
            return Refusal(code="INVALID_ARGUMENT", message=str(error))
        case Trimmed():
            return Refusal(code="UNAVAILABLE", message="the GCS trimmed the log as it was read")
        case ClusterError():
            return Refusal(code="UNAVAILABLE", message=str(error))
    log.error("cannot read the history", exc_info=error)
    return Refusal(code="DATA_LOSS", message="the history cannot be read: see the GCS's own log")


def _frames(stream: BinaryIO) -> Iterator[tuple[Kind, bytes]]:
    while len(header := stream.read(FRAME.size)) == FRAME.size:
        kind, length = FRAME.unpack(header)
        yield Kind(kind), stream.read(length)


def _answer(runner: asyncio.Runner, gcs_pid: int, kind: Kind, body: bytes) -> Iterator[bytes]:
    refusal = Refusal()
    try:
        # It has the environment of its GCS, and so finds the same Redis.
        bus = runner.run(Bus.of_home(Home.current()))
        try:
            for reply in _replies(LiveLog(Log(bus), runner, gcs_pid), kind, body):
                yield frame(Kind.REPLY, reply.SerializeToString())
        finally:
            runner.run(bus.close())
    except Exception as error:
        refusal = _refusal(error)
    yield frame(Kind.END, refusal.SerializeToString())


def main() -> None:
    gcs_pid = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.nice(_NICENESS)
    configure_logging("gcs")
    with asyncio.Runner() as runner, contextlib.suppress(BrokenPipeError):
        for kind, body in _frames(sys.stdin.buffer):
            sys.stdout.buffer.writelines(_answer(runner, gcs_pid, kind, body))
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
