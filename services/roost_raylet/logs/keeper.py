"""Takes the output of a raylet and its workers, and writes it to Redis and to files, in batches.

Nothing here makes a worker wait, and nothing runs while nobody prints. The keeper outlasts a node
id, so that the lines about a node's end are stored too.
"""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from roost.internal.output_pb2 import WorkerOutput
from roost.protocol.output_pieces import OutputPiece
from roost.store.output.logs import OUTPUT_CHUNK_BYTES, LogWrite
from roost.store.output.subjects import workers_with_task
from roost.system.concurrency import backoff_delays, first_to_end, wait_for_event
from roost.system.errors import ClusterError
from roost_raylet.logs.buffer import OutputBuffer, ProcessLog
from roost_raylet.logs.files import MAX_FILE_BYTES, LogFiles

MAX_WORKER_LOG_BYTES = 8 * 2**20
_MAX_RAYLET_LOG_BYTES = 2**20
# The pause after each batch, and so about the most that a crash of the node loses.
_PAUSE_S = 0.2
# Redis is sent this much of one job's output at once, and after that this much in a second.
_BURST_BYTES, _BYTES_PER_S = 8 * 2**20, 2**20
# One call to Redis takes about this many entries, so that it holds up nobody else.
_CALL_ENTRIES = 64
_FLUSH_TIMEOUT_S = 1.0


class LogKeeper:
    """Stores a raylet's logs while `run` is awaited. `write` appends to the logs in Redis."""

    def __init__(
        self, write: Callable[[Sequence[LogWrite]], Awaitable[None]], folder: Path
    ) -> None:
        # Set while the node drains. Its machine may then be ended at any moment.
        self.is_draining = False
        self._write = write
        self._files = LogFiles(folder / "logs")
        self._unstored, self._unfiled = OutputBuffer(), OutputBuffer()
        self._has_unstored, self._has_unfiled = asyncio.Event(), asyncio.Event()
        self._is_urgent = asyncio.Event()
        # The calls that Redis has yet to confirm. One that failed is repeated as it was.
        self._calls: deque[list[LogWrite]] = deque()
        self._storing = asyncio.Lock()
        # By owner: when it will have its whole burst again.
        self._rested_at_s: dict[str, float] = {}
        self._own_log: ProcessLog | None = None
        self._loop = asyncio.get_running_loop()

    def add(self, log: ProcessLog, piece: OutputPiece) -> None:
        """Take some of a worker's or a driver's output. Only a worker has a file."""
        self._unstored.add(log, piece)
        self._has_unstored.set()
        if log.pid:
            self._unfiled.add(log, piece)
            self._has_unfiled.set()

    def begin_node(self, node_id: str) -> None:
        """Keep the raylet's lines as this node's log from now on."""
        self._own_log = ProcessLog(node_id, f"raylet:{node_id}", (node_id,), _MAX_RAYLET_LOG_BYTES)
        self.is_draining = False

    def add_own_line(self, line: str) -> None:
        """Take a line of the raylet's own log. Any thread may call this."""
        if self._own_log:
            piece = OutputPiece(f"{line}\n".encode(errors="backslashreplace"))
            self._loop.call_soon_threadsafe(self._unstored.add, self._own_log, piece)
            self._loop.call_soon_threadsafe(self._has_unstored.set)

    def hurry(self) -> None:
        """Store what has been taken without the usual pause, as when its worker has ended."""
        if self._has_unstored.is_set():
            self._is_urgent.set()

    async def run(self) -> None:
        await first_to_end(self._keep_storing(), self._keep_filing())

    async def flush(self) -> None:
        """Store all that has been taken, unless Redis is away or slow."""
        with contextlib.suppress(TimeoutError, ClusterError):
            async with asyncio.timeout(_FLUSH_TIMEOUT_S):
                await self._store()

    async def _keep_storing(self) -> NoReturn:
        while True:
            await self._has_unstored.wait()
            for pause_s in backoff_delays():
                with contextlib.suppress(ClusterError):
                    await self._store()
                    break
                await asyncio.sleep(pause_s)
            await wait_for_event(self._is_urgent, _PAUSE_S / 20 if self.is_draining else _PAUSE_S)

    async def _keep_filing(self) -> NoReturn:
        while True:
            await self._has_unfiled.wait()
            self._has_unfiled.clear()
            self._unfiled.shorten(self._unfiled, MAX_FILE_BYTES // 2)
            await asyncio.to_thread(self._files.write, self._unfiled.take())
            await asyncio.sleep(_PAUSE_S)

    async def _store(self) -> None:
        """Finish the last batch, and then send the next. Raises ClusterError if Redis fails."""
        async with self._storing:
            await self._make_calls()
            self._has_unstored.clear()
            self._is_urgent.clear()
            self._limit_rates()
            self._calls += _calls_for(self._unstored.take())
            await self._make_calls()

    async def _make_calls(self) -> None:
        while self._calls:
            await self._write(self._calls[0])
            self._calls.popleft()

    def _limit_rates(self) -> None:
        """Cut each job's output to what it may send now. Its end is thus never held back."""
        now_s, by_owner = time.monotonic(), defaultdict(list)
        for log in self._unstored:
            by_owner[log.owner].append(log)
        self._rested_at_s = {key: at_s for key, at_s in self._rested_at_s.items() if at_s > now_s}
        for owner, logs in by_owner.items():
            used_bytes = round((self._rested_at_s.get(owner, now_s) - now_s) * _BYTES_PER_S)
            used_bytes += self._unstored.shorten(logs, _BURST_BYTES - used_bytes)
            self._rested_at_s[owner] = now_s + min(used_bytes, _BURST_BYTES) / _BYTES_PER_S


def _calls_for(output: dict[ProcessLog, list[OutputPiece]]) -> Iterator[list[LogWrite]]:
    """Yield the writes of each call that stores this output."""
    entries = ((log, entry) for log, pieces in output.items() for entry in _entries(pieces))
    while call := list(itertools.islice(entries, _CALL_ENTRIES)):
        by_log = itertools.groupby(call, key=lambda each: each[0])
        yield [_write_of(log, [entry for _, entry in group]) for log, group in by_log]


def _entries(pieces: list[OutputPiece]) -> Iterator[list[OutputPiece]]:
    """Yield the pieces in groups of about one entry's size at most."""
    entry: list[OutputPiece] = []
    size = 0
    for piece in pieces:
        if entry and size + piece.weight_bytes > OUTPUT_CHUNK_BYTES:
            yield entry
            entry, size = [], 0
        while len(piece.data) > OUTPUT_CHUNK_BYTES:
            start, piece = piece.split_start(OUTPUT_CHUNK_BYTES)
            yield [start]
        entry.append(piece)
        size += piece.weight_bytes
    yield entry


def _write_of(log: ProcessLog, entries: list[list[OutputPiece]]) -> LogWrite:
    subjects, packed = dict.fromkeys(log.subjects), []
    for pieces in entries:
        entry = WorkerOutput(pid=log.pid, node_id=log.node_id, actor_id=log.actor_id)
        for piece in pieces:
            entry.pieces.add(**piece._asdict())
            if piece.task_id:
                subjects[workers_with_task(piece.task_id)] = None
        packed.append((entry.SerializeToString(), sum(piece.written_bytes for piece in pieces)))
    number = next(log.write_numbers)
    return LogWrite(log.id, log.owner, list(subjects), log.max_bytes, packed, number)
