"""Reads what a child process prints, and passes it on in whole lines. It runs in the raylet."""

import asyncio
import codecs
import os
from collections.abc import Callable

from roost.protocol.wire import READ_BYTES

# Past this much unsent output for a driver, more is dropped, since a worker must not wait.
MAX_UNSENT_BYTES = 64 * 2**20
_MAX_LINE_CHARACTERS = 2**20


class LineReader:
    """Reads one pipe, and calls `on_lines` with one or more lines at a time."""

    def __init__(self, pipe: int, on_lines: Callable[[str], None]) -> None:
        self._pipe = pipe
        self._on_lines = on_lines
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # The line that has been begun and not ended.
        self.partial = ""
        self._loop = asyncio.get_running_loop()

    def follow(self, on_readable: Callable[[], None] | None = None) -> None:
        """Begin to pass on lines as they are written, or else to call `on_readable` then."""
        self._loop.add_reader(self._pipe, on_readable or self.read)

    def drain(self) -> None:
        """Pass on all that has been written, an unfinished line too. One read empties a pipe."""
        self.read()
        self.end_line()

    def end_line(self) -> None:
        """Pass on the unfinished line, if there is one."""
        if self.partial:
            self._on_lines(self.partial)
            self.partial = ""

    def close(self) -> None:
        self.drain()
        self._loop.remove_reader(self._pipe)
        os.close(self._pipe)

    def read(self) -> None:
        """Read once, and pass on the whole lines. A line that grows too long is passed on in
        pieces.
        """
        try:
            data = os.read(self._pipe, READ_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(self._pipe)
            return
        text = self.partial + self._decoder.decode(data)
        lines, newline, self.partial = text.rpartition("\n")
        if newline:
            self._on_lines(lines)
        if len(self.partial) > _MAX_LINE_CHARACTERS:
            self.end_line()
