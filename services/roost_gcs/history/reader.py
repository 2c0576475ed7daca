"""The main module of a child process that answers a GCS's questions about the past, one at a time.

A fold can take a minute of CPU, which in a thread would slow the leader's loop. So this process
reads Redis by itself, at a lower priority, and never writes. It takes questions on stdin and
replies on stdout, and ends when its stdin closes or its GCS has gone.
"""

import asyncio
import contextlib
import os
import select
import signal
import sys
from collections.abc import Generator, Iterator
from functools import partial
from typing import BinaryIO

import structlog
from google.protobuf.message import Message

from roost.core.model.errors import InvalidInput, RefusalCode, Refused
from roost.core.views.shorten import shorten
from roost.history import log_source
from roost.history.cost import CostReader
from roost.history.export_file import export
from roost.history.state_cache import StateCache
from roost.history.story import history
from roost.history.timeline import Timeline
from roost.internal.calls_pb2 import Refusal
from roost.store.log_errors import Trimmed
from roost.store.positions import Position
from roost.system.errors import ClusterError
from roost.system.log_setup import configure_logging
from roost.v1.control_plane_pb2 import (
    ExportLogResponse,
    GetHistoryRequest,
    GetStatusRequest,
    GetTimelineRequest,
    WhyRequest,
)
from roost.v1.cost_pb2 import GetCostRequest
from roost_gcs.history.frames import FRAME_HEADER, FrameKind, frame
from roost_gcs.history.live_log import LiveLog, open_log
from roost_gcs.history.pool import MAX_STATUS_BYTES

_NICENESS = 5
# One past status may be for a command. This many suggest the dashboard's slider, so the history is
# then folded ahead of need.
_STATUSES_BEFORE_PREPARING = 2

log = structlog.get_logger()


class HistoryReader:
    """The answerer of questions, which keeps what it has folded for the next one."""

    def __init__(self, runner: asyncio.Runner, gcs_pid: int) -> None:
        self._open_log = partial(open_log, runner, gcs_pid)
        self._states, self._timeline, self._cost = StateCache(), Timeline(), CostReader()
        # Where the log ended at the last question, which is as far as those three have folded.
        self._position = Position()
        self._statuses_answered = 0
        self._preparing = self._prepare()

    def answer(self, kind: FrameKind, body: bytes) -> Iterator[bytes]:
        """Yield the frames that answer one question: its replies, and then an end."""
        refusal = Refusal()
        try:
            with self._open_log() as live:
                self._drop_what_is_superseded(live)
                for reply in self._replies(live, kind, body):
                    yield frame(FrameKind.REPLY, reply.SerializeToString())
        except Exception as error:
            refusal = _refusal_for(error)
        yield frame(FrameKind.END, refusal.SerializeToString())

    def prepare_until_asked(self, questions: BinaryIO) -> None:
        """Fold the history ahead of need, if that looks useful, until the next question comes."""
        if self._statuses_answered >= _STATUSES_BEFORE_PREPARING:
            for _ in self._preparing:
                if select.select([questions], [], [], 0)[0]:
                    return

    def close(self) -> None:
        self._preparing.close()

    def _drop_what_is_superseded(self, live: LiveLog) -> None:
        """Start afresh if Redis has lost batches that were folded for earlier questions."""
        if not live.has_reached(self._position):
            self._preparing.close()
            self._states, self._timeline, self._cost = StateCache(), Timeline(), CostReader()
            self._preparing = self._prepare()
        self._position = live.position

    def _replies(self, live: LiveLog, kind: FrameKind, body: bytes) -> Iterator[Message]:
        """Yield the replies to one question. Only an export has more than one."""
        state_at = partial(self._states.state_at, live)
        match kind:
            case FrameKind.STATUS:
                status = log_source.status(live, GetStatusRequest.FromString(body), state_at)
                shorten(status, MAX_STATUS_BYTES)
                self._statuses_answered += 1
                yield status
            case FrameKind.WHY:
                yield log_source.why(live, WhyRequest.FromString(body), state_at)
            case FrameKind.HISTORY:
                yield history(live, GetHistoryRequest.FromString(body))
            case FrameKind.TIMELINE:
                yield self._timeline.answer(live, GetTimelineRequest.FromString(body))
            case FrameKind.COST:
                yield self._cost.answer(live, GetCostRequest.FromString(body), live.starts())
            case FrameKind.EXPORT:
                yield from (ExportLogResponse(data=data) for data in export(live))

    def _prepare(self) -> Generator[None, None, None]:
        try:
            with self._open_log() as live:
                yield from self._states.prepare(live)
        except Exception as error:  # This only saves time. A question will report the fault.
            log.debug("cannot read the history ahead of need", cause=str(error))


def _refusal_for(error: Exception) -> Refusal:
    """Return the refusal that tells a client of an error, and log one that is unexpected."""
    match error:
        case Refused():
            return Refusal(code=error.code, message=str(error))
        case InvalidInput():
            return Refusal(code=RefusalCode.INVALID_ARGUMENT, message=str(error))
        case Trimmed():
            return Refusal(
                code=RefusalCode.UNAVAILABLE, message="the GCS trimmed the log as it was read"
            )
        case ClusterError():
            return Refusal(code=RefusalCode.UNAVAILABLE, message=str(error))
    log.error("cannot read the history", exc_info=error)
    return Refusal(
        code=RefusalCode.DATA_LOSS, message="the history cannot be read: see the GCS's own log"
    )


def _read_frames(stream: BinaryIO) -> Iterator[tuple[FrameKind, bytes]]:
    while len(header := stream.read(FRAME_HEADER.size)) == FRAME_HEADER.size:
        kind, length = FRAME_HEADER.unpack(header)
        yield FrameKind(kind), stream.read(length)


def main() -> None:
    """Answer each question from stdin on stdout, at low priority, until the GCS closes them."""
    gcs_pid = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.nice(_NICENESS)
    configure_logging("gcs")
    with (
        asyncio.Runner() as runner,
        contextlib.closing(HistoryReader(runner, gcs_pid)) as reader,
        contextlib.suppress(BrokenPipeError),
    ):
        for kind, body in _read_frames(sys.stdin.buffer):
            sys.stdout.buffer.writelines(reader.answer(kind, body))
            sys.stdout.buffer.flush()
            reader.prepare_until_asked(sys.stdin.buffer)


if __name__ == "__main__":
    main()
