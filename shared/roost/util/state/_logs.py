"""Reads stored output as Ray's state API reads files.

Roost keeps output by process, and not in files that a user can name. So `list_logs` makes up a name
for each stream, which `get_log` takes.
"""

import codecs
import fnmatch
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from roost._pickled import public
from roost.internal.calls_pb2 import Call
from roost.sdk.api import node_pins
from roost.util.state._cluster import ClusterReader
from roost.util.state.exception import RayStateApiException
from roost.v1.logs_pb2 import LogChunk, ReadLogsRequest, ReadLogsResponse

_RAYLET_FILE = "raylet.out"
_WORKER_FILE = re.compile(r"worker-([0-9]+)\.(out|err)")
_ANSI_CODE = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
_FOLLOW_PAUSE_S = 0.5


@public("roost.util.state.api")
def get_log(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    filename: str | None = None,
    actor_id: str | None = None,
    task_id: str | None = None,
    pid: int | None = None,
    follow: bool = False,
    tail: int = -1,
    timeout: float = 30,
    suffix: str = "out",
    encoding: str | None = "utf-8",
    errors: str | None = "strict",
    submission_id: str | None = None,
    attempt_number: int = 0,
    _interval: float | None = None,
    filter_ansi_code: bool = False,
) -> Iterator[Any]:
    """Yield the output of an actor, a task, a submitted job, or a worker or raylet of a node.

    `suffix` picks a worker's stdout or stderr. A task's covers all its attempts. With `follow` it
    goes on until the subject ends.
    """
    if worker := _WORKER_FILE.fullmatch(filename or ""):
        pid, suffix = int(worker[1]), worker[2]
    elif filename not in (None, _RAYLET_FILE):
        raise RayStateApiException(f"there is no log {filename!r}: list_logs gives their names")
    if suffix not in ("out", "err"):
        raise ValueError(f"suffix must be 'out' or 'err', not {suffix!r}")
    cluster, id = ClusterReader(address, timeout), actor_id or task_id or submission_id
    if not (id or pid or filename):
        raise ValueError("give one of actor_id, task_id, submission_id, pid and filename")
    request = ReadLogsRequest(
        id=id or _node(cluster, node_id, node_ip), workers=bool(pid and not id)
    )

    def is_wanted(chunk: LogChunk) -> bool:
        """True for a chunk of the right process and stream. A command's two streams are one."""
        if pid and chunk.pid != int(pid):
            return False
        is_one_stream = submission_id or filename == _RAYLET_FILE
        return bool(is_one_stream or chunk.cut_bytes) or chunk.stderr == (suffix == "err")

    decoder = codecs.getincrementaldecoder(encoding)(errors or "strict") if encoding else None
    for data in _output(cluster, request, is_wanted, tail, follow):
        data = _ANSI_CODE.sub(b"", data) if filter_ansi_code else data
        yield decoder.decode(data) if decoder else data


@public("roost.util.state.api")
def list_logs(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    glob_filter: str | None = None,
    timeout: float = 30,
) -> dict[str, list[str]]:
    """Return, by kind, the names of a node's logs. A worker has one once it has printed."""
    cluster = ClusterReader(address, timeout)
    request = ReadLogsRequest(id=_node(cluster, node_id, node_ip), workers=True)
    kinds = {_RAYLET_FILE: "raylet"}
    for chunk in (chunk for page in _pages(cluster, request) for chunk in page.chunks if chunk.pid):
        suffix = "err" if chunk.stderr else "out"
        kinds[f"worker-{chunk.pid}.{suffix}"] = f"worker_{suffix}"
    names: dict[str, list[str]] = {}
    for name in fnmatch.filter(kinds, glob_filter or "*"):
        names.setdefault(kinds[name], []).append(name)
    return names


def _output(
    cluster: ClusterReader,
    request: ReadLogsRequest,
    is_wanted: Callable[[LogChunk], bool],
    tail: int,
    follow: bool,
) -> Iterator[bytes]:
    """Yield what is stored, or its last lines, and with `follow` what comes after."""
    has_ended = False

    def stored() -> Iterator[bytes]:
        nonlocal has_ended
        for page in _pages(cluster, request):
            has_ended = page.ended
            if data := b"".join(chunk.data for chunk in page.chunks if is_wanted(chunk)):
                yield data

    if tail < 0:
        yield from stored()
    elif lines := deque(b"".join(stored()).splitlines(keepends=True), maxlen=tail):
        yield b"".join(lines)
    while follow:
        # The last output is stored a moment after the end, so there is one more reading.
        follow = not has_ended
        time.sleep(_FOLLOW_PAUSE_S if follow else 2 * _FOLLOW_PAUSE_S)
        yield from stored()


def _pages(cluster: ClusterReader, request: ReadLogsRequest) -> Iterator[ReadLogsResponse]:
    """Yield the pages that are stored, and move the request's cursor past them."""
    while True:
        page = cluster.ask("ReadLogs", request, ReadLogsResponse)
        request.after_cursor = page.cursor
        yield page
        if not page.more:
            return


def _node(cluster: ClusterReader, node_id: str | None, node_ip: str | None) -> str:
    """Return the id of the node that a caller names. Of several at one address, it is the first."""
    if bool(node_id) == bool(node_ip):
        raise ValueError("give either node_id or node_ip")
    if node_id:
        return node_id
    for node in cluster.call(Call(list_nodes=True)).status.nodes:
        if node_pins.host_and_port(node.address)[0] == node_ip:
            return node.id
    raise RayStateApiException(f"no node is at {node_ip!r}")
