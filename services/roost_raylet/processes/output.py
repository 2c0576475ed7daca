"""Reading what a worker writes, in whole lines."""

import asyncio
import codecs
import os
from collections.abc import Callable

from roost.protocol.wire import READ_BYTES

# Output for a driver that reads none of it is dropped past this, since a worker must not wait.
MAX_UNSENT_BYTES = 64 * 2**20
_LONGEST_LINE = 2**20


class Lines:
    def __init__(self, pipe: int, on_lines: Callable[[str], None]) -> None:
        self._pipe = pipe
        self._on_lines = on_lines
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._partial = ""
        self._loop = asyncio.get_running_loop()

    def follow(self) -> None:
        self._loop.add_reader(self._pipe, self._read)

    def drain(self) -> None:
        """Pass on all that has been written, an unfinished line too. A pipe holds one read."""
        self._read()
        if self._partial:
            self._on_lines(self._partial)
            self._partial = ""

    def close(self) -> None:
        self.drain()
        self._loop.remove_reader(self._pipe)
        os.close(self._pipe)

    def _read(self) -> None:
        try:
            data = os.read(self._pipe, READ_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(self._pipe)
            return
        text = self._partial + self._decoder.decode(data)
        lines, newline, self._partial = text.rpartition("\n")
        if newline:
            self._on_lines(lines)
        if len(self._partial) > _LONGEST_LINE:
            self._on_lines(self._partial)
            self._partial = ""
