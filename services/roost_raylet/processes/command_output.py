"""Reads what a job's command prints, ahead of the job's lease, which stores it."""

import asyncio
import os
from collections.abc import AsyncIterator

from roost.protocol.wire import READ_BYTES

# Past this much unstored output the pipes fill, and the command blocks at its next write.
_MAX_UNREAD_BYTES = 2 * 2**20


class CommandOutput:
    """A command's two pipes. What it wrote to stdout comes before what it then wrote to stderr.

    A traceback must end the log, however much of stdout had yet to be stored when it was printed.
    """

    def __init__(self, stdout: int, stderr: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._stderr = stderr
        self._unread = {stdout: bytearray(), stderr: bytearray()}
        # The pipes that have not ended. Stderr is read first, so no earlier stdout is left behind.
        self._open = [stderr, stdout]
        self._has_read = asyncio.Event()
        for pipe in self._open:
            os.set_blocking(pipe, False)

    async def chunks(self, max_bytes: int) -> AsyncIterator[tuple[bytes, bool]]:
        """Yield each chunk and whether it is from stderr, until both pipes have ended."""
        while self._open or self._has_read.is_set():
            self._watch()
            await self._has_read.wait()
            self._has_read.clear()
            taken, self._unread = self._unread, {pipe: bytearray() for pipe in self._unread}
            for pipe, data in taken.items():
                for at in range(0, len(data), max_bytes):
                    yield bytes(data[at : at + max_bytes]), pipe == self._stderr

    def close(self) -> None:
        for pipe in self._unread:
            self._loop.remove_reader(pipe)
            os.close(pipe)

    def _watch(self) -> None:
        for pipe in self._open:
            self._loop.add_reader(pipe, self._read)

    def _read(self) -> None:
        for pipe in list(self._open):
            try:
                data = os.read(pipe, READ_BYTES)
            except BlockingIOError:
                continue
            self._unread[pipe] += data
            if not data:
                self._open.remove(pipe)
                self._loop.remove_reader(pipe)
        self._has_read.set()
        if sum(map(len, self._unread.values())) > _MAX_UNREAD_BYTES:
            for pipe in self._open:
                self._loop.remove_reader(pipe)
