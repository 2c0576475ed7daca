"""Writes and reads the logs in Redis. Raylets write, and the GCS reads for clients.

A log that outgrows its limit, its owner's share or the budget loses its middle. Whole logs go
only once the starts and ends fill half of the budget: first those in the middle of a large job, and
then the oldest. A reader is told of each cut, and of its size.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from roost.core.model.errors import InvalidInput
from roost.store.cluster_store import ClusterStore
from roost.store.output import scripts
from roost.store.output.subjects import unechoed_workers_of, workers_of
from roost.store.redis_client import Word

# Write output in entries of about this size at most, as a cut takes whole entries.
OUTPUT_CHUNK_BYTES = 16 * 1024
ALL_OUTPUT_BYTES = 512 * 2**20
# Lua counts exactly up to about here.
LAST_POSITION = 9 * 10**15
_WORKER_FIELD = "w"


class LogWrite(NamedTuple):
    """Entries to append to one log."""

    log: str
    # The job or raylet whose share of the budget it uses.
    owner: str
    subjects: Sequence[str]
    max_bytes: int
    # Each entry's data, and how many bytes of output it holds or marks as cut.
    entries: Sequence[tuple[bytes, int]]
    # Counts the log's writes from 1, so that a repeated one has no effect. 0 is never skipped.
    number: int
    field: str = _WORKER_FIELD


class LogEntry(NamedTuple):
    """One entry of a log, or a cut. `log` is empty for a cut that took whole logs."""

    position: int
    log: str
    field: str
    data: bytes

    @property
    def cut_bytes(self) -> int:
        return int(self.data) if self.field == scripts.CUT_FIELD else 0

    @property
    def is_packed(self) -> bool:
        """True if `data` is a `WorkerOutput`, and not the bytes that a command wrote."""
        return self.field == _WORKER_FIELD


class LogPage(NamedTuple):
    """Entries in the order of their positions, and whether the range has more."""

    entries: list[LogEntry]
    more: bool


class OutputChunk(NamedTuple):
    """A piece of a command's output. Pass its `cursor` to `read_output` to get what follows."""

    cursor: str
    data: bytes
    stderr: bool


def cut_mark(cut_bytes: int) -> bytes:
    return f"roost: {cut_bytes:,} bytes of output were cut here, to save space\n".encode()


def cursor_at(position: int) -> str:
    return "{}-{}".format(*divmod(position, 1000))


def position_of(cursor: str) -> int:
    """Return the position that a client's cursor stands for, which is 0 for an empty one."""
    ms, _, number = (cursor or "0-0").partition("-")
    if not all(each.isascii() and each.isdecimal() and len(each) <= 18 for each in (ms, number)):
        raise InvalidInput(f"{cursor[:100]!r} is not a cursor that an earlier reply gave")
    return min(int(ms) * 1000 + min(int(number), 999), LAST_POSITION - 1)


async def write_logs(
    store: ClusterStore, writes: Sequence[LogWrite], budget_bytes: int = ALL_OUTPUT_BYTES
) -> None:
    """Append to logs, even if Redis is full. Other output makes room."""
    described = [
        write._asdict() | {"entries": None, "sizes": [size for _, size in write.entries]}
        for write in writes
    ]
    entries = (data for write in writes for data, _ in write.entries)
    arguments: tuple[Word, ...] = budget_bytes, json.dumps(described), *entries
    await store.redis.command("EVAL", scripts.WRITE, *_keys(store), *arguments)


async def write_output(
    store: ClusterStore,
    job_id: str,
    data: bytes,
    stderr: bool,
    budget_bytes: int = ALL_OUTPUT_BYTES,
    try_number: int = 1,
) -> None:
    """Append to the log of a job's command."""
    field = "e" if stderr else "o"
    if try_number > 1:
        field += str(try_number)
    write = LogWrite(job_id, job_id, [job_id], budget_bytes, [(data, len(data))], 0, field)
    await write_logs(store, [write], budget_bytes)


async def read_after(store: ClusterStore, subjects: Sequence[str], position: int) -> LogPage:
    """Return the first page of what the subjects' logs have after a position."""
    return await _read(store, subjects, position + 1, LAST_POSITION, 1)


async def read_before(store: ClusterStore, subjects: Sequence[str], position: int) -> LogPage:
    """Return the last page of what the subjects' logs have before a position."""
    return await _read(store, subjects, 0, position - 1, -1)


async def entries_beside(store: ClusterStore, cut: LogEntry) -> list[LogEntry | None]:
    """Return the entry just before a cut and the one just after it, with None for a missing one."""
    stream, at = store.key(f"output:{cut.log}"), cursor_at(cut.position)
    beside: list[LogEntry | None] = [None, None]
    for side, (command, end) in enumerate([("XREVRANGE", "-"), ("XRANGE", "+")]):
        for id, fields in await store.redis.command(command, stream, at, end, "COUNT", 1):
            beside[side] = LogEntry(
                position_of(id.decode()), cut.log, fields[0].decode(), fields[1]
            )
    return beside


async def lists_logs(store: ClusterStore, subject: str) -> bool:
    """True if some worker's log is listed under a subject."""
    return bool(await store.redis.command("EXISTS", store.key(f"output-of:{subject}")))


async def read_output(
    store: ClusterStore, job_id: str, after: str, block_ms: int = 0
) -> list[OutputChunk]:
    """Return the next chunks of a command's output, waiting up to `block_ms` for the first.

    An empty cursor reads from the start. A cut is a line on stderr.
    """
    position = position_of(after)
    if block_ms:
        await store.redis.read(store.key(f"output:{job_id}"), cursor_at(position), 1, block_ms)
    return list(map(command_chunk, (await read_after(store, [job_id], position)).entries))


def command_chunk(entry: LogEntry) -> OutputChunk:
    """Return an entry of a command's log, or a cut, as the output that it stands for."""
    data = cut_mark(entry.cut_bytes) if entry.cut_bytes else entry.data
    return OutputChunk(cursor_at(entry.position), data, stderr=not entry.field.startswith("o"))


async def delete_output(store: ClusterStore, job_id: str) -> None:
    """Delete the logs of a job's command and workers."""
    subjects = job_id, workers_of(job_id), unechoed_workers_of(job_id)
    while await store.redis.command("EVAL", scripts.DELETE, *_keys(store), *subjects):
        pass


async def output_bytes(store: ClusterStore) -> int:
    """Return an upper bound on the size of all logs."""
    return int(await store.redis.command("HGET", store.key("output-sizes"), "") or 0)


async def fit_output(store: ClusterStore, budget_bytes: int) -> None:
    """Cut logs until the rest is within a budget. A very large cut takes several calls."""
    await store.redis.command("EVAL", scripts.FIT, *_keys(store), budget_bytes)


async def _read(
    store: ClusterStore, subjects: Sequence[str], first: int, last: int, step: int
) -> LogPage:
    arguments: tuple[Word, ...] = first, last, step, *subjects
    more, found = await store.redis.command("EVAL", scripts.READ, *_keys(store), *arguments)
    entries = [LogEntry(at, log.decode(), field.decode(), data) for at, log, field, data in found]
    return LogPage(entries[::step], bool(more))


def _keys(store: ClusterStore) -> tuple[int | str, ...]:
    """Return the keys of the scripts, after their number."""
    return len(scripts.KEY_NAMES), *map(store.key, scripts.KEY_NAMES)
