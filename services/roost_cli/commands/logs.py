"""`roost logs` shows the output of a job, task, actor, Serve replica or node."""

import codecs
import contextlib
import re
import sys
import time
from collections.abc import Iterator

from roost.core.model.escapes import escaped
from roost.core.model.states import JobState
from roost.rpc.as_json import to_json
from roost.v1.logs_pb2 import LogChunk, ReadLogsRequest, ReadLogsResponse
from roost_cli.commands.jobs import wait_until_started
from roost_cli.control.client import ControlClient
from roost_cli.output.display import note
from roost_cli.output.messages import print_json
from roost_cli.output.streams import unguarded

_POLL_S = 0.2
# A worker's last lines may be stored this long after its work is seen to end.
_LAST_OUTPUT_S = 0.6
_COLOURS = re.compile(r"(\x1b\[[0-9;]*m)")
# A carriage return would let a worker's line overwrite the name in front of it.
_LINE_ENDS = re.compile(r"\r+\n?")


def logs(id: str, *, follow: bool, tail: int | None, workers: bool, json: bool) -> None:
    client = ControlClient.find()
    request = ReadLogsRequest(id=id, tail_lines=tail, workers=workers)
    with client.following() if follow else contextlib.nullcontext():
        replies = _replies(client, request, follow)
        if json:
            print_json(_as_json(replies))
        else:
            _show(replies, workers)


def _replies(
    client: ControlClient, request: ReadLogsRequest, follow: bool
) -> Iterator[ReadLogsResponse]:
    """Yield replies until all is read or, with `follow`, until the subject has ended too."""
    has_lingered, announced_tries = False, 0
    while True:
        yield (reply := client.read_logs(request))
        request.after_cursor = reply.cursor
        # A job's name could come to mean a newer one. A deployment's should find new replicas.
        if reply.HasField("job"):
            request.id = reply.id
        if reply.more:
            continue
        if not follow or (reply.ended and has_lingered):
            return
        if reply.job.state == JobState.PENDING and reply.job.tries > announced_tries:
            announced_tries = reply.job.tries
            wait_until_started(client, reply.id, again=True)
        has_lingered = reply.ended
        time.sleep(_LAST_OUTPUT_S if reply.ended else _POLL_S)


def _as_json(replies: Iterator[ReadLogsResponse]) -> dict[str, object]:
    streams, cut_bytes = {False: bytearray(), True: bytearray()}, 0
    for reply in replies:
        for chunk in reply.chunks:
            streams[chunk.stderr] += chunk.data
            cut_bytes += chunk.cut_bytes
    stdout, stderr = (streams[key].decode(errors="replace") for key in (False, True))
    found = {"id": reply.id, "kind": reply.kind, "stdout": stdout, "stderr": stderr}
    return (to_json(reply.job) if reply.HasField("job") else {}) | found | {"cut_bytes": cut_bytes}


def _show(replies: Iterator[ReadLogsResponse], workers: bool) -> None:
    """Print the output, and then say why there is none, if that is known."""
    printer, is_empty, other_cut_bytes = _ChunkPrinter(), True, 0
    for reply in replies:
        is_one_process = reply.kind in ("task", "actor") and reply.id
        for chunk in reply.chunks:
            printer.show(chunk, names_source=not is_one_process)
        is_empty &= not reply.chunks
        other_cut_bytes += reply.other_cut_bytes
    printer.finish()
    if reply.job.state == JobState.PENDING:
        waits = "waits for its next try" if reply.job.tries else "has not started"
        note(f"job {reply.id} {waits}: see `roost why {reply.id}`")
    elif other_cut_bytes and (is_empty or not reply.id):
        note(f"{other_cut_bytes:,} bytes were cut from these workers' logs, and may have had more")
    elif is_empty and reply.actor_id:
        note(f"the lines of calls that overlap are only in `roost logs {reply.actor_id}`")
    elif reply.kind == "node" and not workers:
        note(f"for its workers' output, run `roost logs {reply.id} --workers`")


class _ChunkPrinter:
    """Copies chunks to this process's stdout and stderr, as text that no terminal acts on.

    Only a command's own bytes stay as they are, and only on their way to a file or a pipe.
    """

    def __init__(self) -> None:
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        self._worker: tuple[str, int] | None = None
        # The worker and stream of the line that has not ended, if there is one.
        self._open_line: tuple[int, bool] | None = None

    def show(self, chunk: LogChunk, names_source: bool) -> None:
        """Print a chunk. Without `names_source`, a line on stderr marks a change of worker."""
        stream = unguarded(sys.stderr if chunk.stderr else sys.stdout)
        is_continued = self._open_line == (chunk.pid, chunk.stderr) and not chunk.cut_bytes
        if self._open_line and not is_continued:
            self._end_line(*self._open_line, before=chunk)
        if chunk.pid:
            stream.write(self._workers_text(chunk, names_source, is_continued))
        elif stream.isatty():
            stream.write(_with_colours(self._decoders[chunk.stderr].decode(chunk.data)))
        else:
            stream.buffer.write(chunk.data)
        stream.flush()
        ends = (b"\n", b"\r") if chunk.pid else b"\n"
        self._open_line = None if chunk.data.endswith(ends) else (chunk.pid, chunk.stderr)

    def finish(self) -> None:
        for stream, decoder in zip((sys.stdout, sys.stderr), self._decoders, strict=True):
            stream.write(decoder.decode(b"", final=True))

    def _end_line(self, pid: int, stderr: bool, before: LogChunk) -> None:
        """End a line that another's text would run on from. A command's own two streams may."""
        if pid or before.pid or before.cut_bytes:
            print(file=sys.stderr if stderr else sys.stdout, flush=True)

    def _workers_text(self, chunk: LogChunk, names_source: bool, is_continued: bool) -> str:
        text = _as_text(chunk.data.decode(errors="replace"))
        earlier, self._worker = self._worker, (chunk.node_id, chunk.pid)
        prefix = ""
        if names_source:
            prefix = f"({escaped(chunk.source)} pid={chunk.pid}) "
        elif earlier not in (None, self._worker):
            where = f"pid={chunk.pid} on node {chunk.node_id}"
            print(f"--- roost: it runs again, as {where}", file=sys.stderr, flush=True)
        return ("" if is_continued else prefix) + text[:-1].replace("\n", f"\n{prefix}") + text[-1:]


def _as_text(output: str) -> str:
    """Return output without its colours, and with any other control character spelt out."""
    if output.replace("\n", "").isprintable():
        return output
    return escaped(_LINE_ENDS.sub("\n", _COLOURS.sub("", output)), keep="\n\t")


def _with_colours(output: str) -> str:
    """Return output in which only colours and carriage returns still act, as progress bars need."""
    parts = _COLOURS.split(output)
    parts[::2] = (escaped(text, keep="\n\t\r") for text in parts[::2])
    return "".join(parts) + ("\x1b[0m" if len(parts) > 1 else "")
