"""Reads one page of a selection's logs, from a cursor or from its last lines, as a reply."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from roost.core.model.names import is_called
from roost.internal.output_pb2 import WorkerOutput
from roost.store.cluster_store import ClusterStore
from roost.store.output import logs
from roost.store.output.logs import LogEntry
from roost.store.output.scripts import PAGE_BYTES
from roost.v1.logs_pb2 import LogChunk, ReadLogsRequest, ReadLogsResponse
from roost_gcs.logs.selection import LogSelection

# Ends the cursor of a reader that has been given the driver's traceback, which has no position.
_AFTER_TRACEBACK = "t"
# A secret may be split between chunks or replies. A shorter part of one than this is left as it is,
# as ordinary text would often match it.
_MIN_SECRET_PART = 3

_is_called = functools.lru_cache(is_called)


class _Page(NamedTuple):
    """Some chunks, the position up to which they were read, and the cuts that have no chunk."""

    chunks: list[LogChunk]
    position: int
    other_cut_bytes: int = 0


async def read_logs(
    store: ClusterStore, selection: LogSelection, request: ReadLogsRequest, secrets: Sequence[str]
) -> ReadLogsResponse:
    """Return the reply to a request, with none of the `secrets` in it."""
    cursor = request.after_cursor.removesuffix(_AFTER_TRACEBACK)
    had_traceback, position = cursor != request.after_cursor, logs.position_of(cursor)
    ending = []
    if selection.traceback and not had_traceback:
        ending = [LogChunk(data=f"{selection.traceback.rstrip()}\n".encode(), stderr=True)]
    if request.HasField("tail_lines") and not cursor:
        pages, more = await _last_pages(store, selection, request.tail_lines, ending)
    else:
        entries, more = await logs.read_after(store, selection.subjects, position)
        pages = [await _page_of(store, selection, entries), _Page([] if more else ending, position)]
    chunks = [chunk for page in pages for chunk in page.chunks]
    for chunk, secret in itertools.product(chunks, secrets):
        chunk.data = _without(secret.encode(), chunk.data)
    cursor = logs.cursor_at(max(page.position for page in pages))
    return ReadLogsResponse(
        chunks=chunks,
        cursor=cursor + (_AFTER_TRACEBACK if had_traceback or (ending and not more) else ""),
        more=more,
        ended=selection.ended,
        kind=selection.kind,
        id=selection.id,
        job=selection.job,
        actor_id=selection.actor_id,
        other_cut_bytes=sum(page.other_cut_bytes for page in pages),
    )


async def _last_pages(
    store: ClusterStore, selection: LogSelection, lines: int, ending: list[LogChunk]
) -> tuple[list[_Page], bool]:
    """Read back until that many lines are found. Return the first pages, and if more follow."""
    pages: list[_Page] = []
    before, more, has_earlier = logs.LAST_POSITION, False, True
    # The lines start after this many newlines from the end.
    newlines: int | None = None
    while has_earlier and newlines != 0:
        entries, has_earlier = await logs.read_before(store, selection.subjects, before)
        page = await _page_of(store, selection, entries)
        chunks, before = (
            page.chunks + ([] if pages else ending),
            entries[0].position if entries else 0,
        )
        if chunks:
            if newlines is None:
                newlines = lines + chunks[-1].data.endswith(b"\n")
            chunks, newlines = _after_newlines(chunks, newlines)
        pages.insert(0, page._replace(chunks=chunks))
        while sum(len(chunk.data) for each in pages[:-1] for chunk in each.chunks) > PAGE_BYTES / 2:
            pages.pop()
            more = True
    return pages, more


def _after_newlines(chunks: list[LogChunk], count: int) -> tuple[list[LogChunk], int]:
    """Return what follows the `count`th newline from the end, and how many too few there are."""
    kept: list[LogChunk] = []
    for chunk in reversed(chunks):
        if not count:
            break
        if (found := chunk.data.count(b"\n")) >= count:
            chunk.data = chunk.data[len(chunk.data.rsplit(b"\n", count)[0]) + 1 :]
        count = max(count - found, 0)
        kept += [chunk] if chunk.data else []
    return kept[::-1], count


async def _page_of(store: ClusterStore, selection: LogSelection, entries: list[LogEntry]) -> _Page:
    """Return the chunks of some entries that the selection means."""
    chunks: list[LogChunk] = []
    task, other_cut_bytes = selection.task, 0
    for entry in entries:
        if not entry.cut_bytes:
            found = list(_chunks_of(entry, task, skips_others=True))
            chunks += (chunk for chunk, is_meant in found if is_meant)
            others = (chunk for chunk, is_meant in found if not (is_meant or chunk.task_id))
            other_cut_bytes += sum(chunk.cut_bytes for chunk in others)
            continue
        # What is beside a cut shows whose it is.
        earlier, later = await logs.entries_beside(store, entry)
        beside = [*_chunks_of(earlier, task)][-1:] if earlier else []
        beside += itertools.islice(_chunks_of(later, task), 1) if later else []
        chunk = next((chunk for chunk, is_meant in beside if is_meant), None)
        if task and chunk is None:
            # A cut in the middle of another task's output had none of this one's.
            ids = [each.task_id for each, _ in beside]
            if not (len(ids) == 2 and ids[0] and ids[0] == ids[1]):
                other_cut_bytes += entry.cut_bytes
            continue
        chunk = chunk or LogChunk()
        chunk.stderr, chunk.cut_bytes, chunk.time_ms = True, entry.cut_bytes, entry.position // 1000
        chunks.append(chunk)
    return _Page(list(_joined(chunks)), entries[-1].position if entries else 0, other_cut_bytes)


def _chunks_of(
    entry: LogEntry, task: str, skips_others: bool = False
) -> Iterator[tuple[LogChunk, bool]]:
    """Yield an entry's chunks, each with whether it is of the task, if one is asked for.

    With `skips_others`, the only chunks of other tasks are their cuts.
    """
    time_ms = entry.position // 1000
    if not entry.is_packed:
        _, data, stderr = logs.command_chunk(entry)
        yield LogChunk(data=data, stderr=stderr, time_ms=time_ms), True
        return
    output = WorkerOutput.FromString(entry.data)
    for piece in output.pieces:
        name = piece.call_name or piece.source
        is_meant = task in ("", piece.task_id) or _is_called(name, task)
        if skips_others and not (is_meant or piece.cut_bytes):
            continue
        chunk = LogChunk(
            data=piece.data,
            stderr=piece.stderr,
            cut_bytes=piece.cut_bytes,
            time_ms=time_ms,
            source=piece.source,
            pid=output.pid,
            node_id=output.node_id,
            actor_id=output.actor_id,
            task_id=piece.task_id,
        )
        yield chunk, is_meant


def _joined(chunks: list[LogChunk]) -> Iterator[LogChunk]:
    """Join the neighbours that come from one place, and give each cut its words."""

    def place(chunk: LogChunk) -> tuple[object, ...]:
        stream = None if chunk.cut_bytes else (chunk.stderr, chunk.task_id, chunk.source)
        return chunk.node_id, chunk.pid, stream

    for _, group in itertools.groupby(chunks, place):
        first, *rest = run = list(group)
        if first.cut_bytes:
            first.cut_bytes += sum(chunk.cut_bytes for chunk in rest)
            first.data, first.task_id = logs.cut_mark(first.cut_bytes), ""
        else:
            first.data = b"".join(chunk.data for chunk in run)
        yield first


def _without(secret: bytes, data: bytes) -> bytes:
    """Replace a secret with asterisks, and also a part of it with which the data starts or ends."""
    if len(data) >= _MIN_SECRET_PART and data in secret:
        return b"*" * len(data)
    data = data.replace(secret, b"*" * len(secret))
    for size in range(len(secret) - 1, _MIN_SECRET_PART - 1, -1):
        if data.startswith(secret[-size:]):
            data = b"*" * size + data[size:]
        if data.endswith(secret[:size]):
            data = data[:-size] + b"*" * size
    return data
