"""Copies what a script that was started by hand prints to its job's log.

Only the `write` of the process's own two text streams is wrapped. They stay the same objects on the
same files, so a terminal stays a terminal, and what C code or a child process writes is not copied.
"""

import contextlib
import itertools
import operator
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, TextIO

from roost import protocol as p
from roost.exceptions import RaySystemError
from roost.protocol.output_pieces import OutputPiece, start_and_end
from roost.sdk.client.session import Session

# Past this much unsent output, only a quarter of it is kept at each end.
_MAX_UNSENT_BYTES = 8 * 2**20
# Only one such message is under way at a time. So a raylet that has stopped reading never has its
# socket filled with output, which would block the script's own calls.
_MESSAGE_BYTES = 64 * 1024
_PAUSE_S = 0.02
_FINISH_TIMEOUT_S = 1.0


class _ThisThread(threading.local):
    """Says whether what this thread writes goes to the job's log."""

    is_copied = True


_thread = _ThisThread()


@contextlib.contextmanager
def not_copied() -> Iterator[None]:
    """Leave out what this thread prints in the block, which is not the script's own."""
    _thread.is_copied = False
    try:
        yield
    finally:
        _thread.is_copied = True


class OutputCopier:
    """Sends the home a copy of stdout and stderr from now on, and never makes a writer wait."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # Each write and whether it was to stderr, until `_collect` makes pieces of them.
        self._written: deque[tuple[str, bool]] = deque()
        self._written_characters = 0
        self._unsent: deque[OutputPiece] = deque()
        self._unsent_bytes = 0
        # A signal handler or a finaliser may print while this thread holds it.
        self._lock = threading.RLock()
        self._answers: queue.SimpleQueue[p.Answer | None] = queue.SimpleQueue()
        # Set once what is left may be sent without waiting for the home.
        self._is_last = threading.Event()
        # Gets True when there is something to send again, and False at the end.
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._earlier_error = getattr(sys, "last_value", None)
        streams = {False: sys.__stdout__, True: sys.__stderr__}
        self._writes = [
            _CopyingWrite(stream, stderr, self)
            for stderr, stream in streams.items()
            if stream and hasattr(stream, "__dict__")
        ]
        self._sender = threading.Thread(target=self._keep_sending, name="roost-output", daemon=True)
        self._sender.start()

    def add(self, text: str, stderr: bool) -> None:
        """Take the text of one write. `print` makes one for each word, so this does little."""
        if stderr and self._is_dying():
            return
        self._written.append((text, stderr))
        self._written_characters += len(text)
        if self._written_characters > _MESSAGE_BYTES:
            self._collect()
        if self._wakeups.empty():
            self._wakeups.put(True)

    def detach(self) -> None:
        """Stop copying. It takes no lock, so a forked child may call it."""
        for write in self._writes:
            write.detach()

    def finish(self) -> None:
        """Stop copying, and send the rest, or its start and end if the home is slow to take it."""
        self.detach()
        self._collect()
        self._wakeups.put(False)
        deadline_s = time.monotonic() + _FINISH_TIMEOUT_S
        while self._unsent_bytes > _MESSAGE_BYTES and time.monotonic() < deadline_s:
            time.sleep(_PAUSE_S)
        with self._lock:
            if self._unsent_bytes > _MESSAGE_BYTES:
                self._shorten(_MESSAGE_BYTES // 4)
        self._is_last.set()
        self._answers.put(None)
        self._sender.join(_FINISH_TIMEOUT_S)

    def _is_dying(self) -> bool:
        """True once Python prints an uncaught traceback, which the job itself keeps."""
        return getattr(sys, "last_value", None) is not self._earlier_error and not hasattr(
            sys, "ps1"
        )

    def _collect(self) -> None:
        """Join the writes into pieces, and cut those if there is too much."""
        with self._lock:
            written, self._written_characters = [], 0
            # A signal handler that prints may take some first.
            with contextlib.suppress(IndexError):
                for _ in range(len(self._written)):
                    written.append(self._written.popleft())
            for stderr, run in itertools.groupby(written, operator.itemgetter(1)):
                data = "".join([text for text, _ in run]).encode(errors="backslashreplace")
                self._unsent.append(piece := OutputPiece(data, stderr))
                self._unsent_bytes += piece.weight_bytes
            if self._unsent_bytes > _MAX_UNSENT_BYTES:
                self._shorten(_MAX_UNSENT_BYTES // 4)

    def _shorten(self, each_end_bytes: int) -> None:
        kept = start_and_end(list(self._unsent), each_end_bytes)
        self._unsent, self._unsent_bytes = deque(kept), sum(each.weight_bytes for each in kept)

    def _keep_sending(self) -> None:
        with contextlib.suppress(RaySystemError, OSError):
            while self._wakeups.get():
                while taken := self._take():
                    pieces = [(each.data, each.stderr, each.cut_bytes) for each in taken]
                    self._session.send(p.DriverOutput(pieces))
                    if not self._is_last.is_set():
                        with self._session.asking(p.Ping(), self._answers.put):
                            self._answers.get()
                    if self._unsent_bytes < _MESSAGE_BYTES:
                        self._is_last.wait(_PAUSE_S)

    def _take(self) -> list[OutputPiece]:
        """Remove and return the output for one message."""
        taken, room_bytes = [], _MESSAGE_BYTES
        with self._lock:
            self._collect()
            while self._unsent and self._unsent[0].weight_bytes <= room_bytes:
                taken.append(self._unsent.popleft())
                room_bytes -= taken[-1].weight_bytes
            self._unsent_bytes -= _MESSAGE_BYTES - room_bytes
            if self._unsent and not taken:
                start, self._unsent[0] = self._unsent[0].split_start(_MESSAGE_BYTES // 2)
                self._unsent_bytes -= len(start.data)
                taken.append(start)
            if not self._unsent:
                # Ctrl-C may have come between a piece and its count.
                self._unsent_bytes = 0
        return taken


class _CopyingWrite:
    """Stands in for one stream's `write`, until it is detached."""

    def __init__(self, stream: TextIO, stderr: bool, copier: OutputCopier) -> None:
        self._stream, self._stderr, self._write = stream, stderr, stream.write
        self._copier: OutputCopier | None = copier
        self._was_replaced = "write" in vars(stream)
        vars(stream)["write"] = self

    def __call__(self, text: str, /) -> int:
        written = self._write(text)
        if (copier := self._copier) and text and _thread.is_copied:
            copier.add(text, self._stderr)
        return written

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the stream's own method does, for a task that has `sys.stdout.write`."""
        return getattr, (self._stream, "write")

    def detach(self) -> None:
        """Give the stream its `write` back, unless something has wrapped this one since."""
        self._copier, attributes = None, vars(self._stream)
        if attributes.get("write") is self:
            attributes["write"] = self._write
            if not self._was_replaced:
                del attributes["write"]
