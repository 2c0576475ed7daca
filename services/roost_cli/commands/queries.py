"""`roost status`, `why`, `tasks`, `history` and `cost` read a running cluster, or an export."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from roost.core.model.errors import InvalidInput
from roost.core.model.phrases import counted, listed
from roost.rpc.as_json import to_json
from roost.system.errors import ClusterError
from roost.v1.control_plane_pb2 import GetHistoryRequest, GetStatusResponse
from roost.v1.cost_pb2 import GetCostRequest
from roost.v1.history_pb2 import Time
from roost.v1.logs_pb2 import ReadLogsRequest
from roost.v1.tasks_pb2 import FailureLink, ListTasksRequest
from roost_cli.control.client import ControlClient, NotFound
from roost_cli.inputs.times import parse_time
from roost_cli.output.display import MAX_ROWS, show, show_beside, spinner, text
from roost_cli.output.messages import print_json
from roost_cli.pages import cost_page, status_page
from roost_cli.pages.history_page import story_json, story_lines
from roost_cli.pages.stack_page import stack_lines

if TYPE_CHECKING:
    from roost_cli.control.exported_log import ExportedLog

# A limit on tasks, or on the lines of history, that the cluster lowers to its own maximum.
_NO_LIMIT = 2**32 - 1
_LAST_LINES = 10


def status(*, at: str | None, log: Path | None, everything: bool, watch: bool, json: bool) -> None:
    """Show the cluster's status: now, at a past time, from an export, or as it changes."""
    if watch:
        if at is not None or log is not None:
            flag = "--log" if at is None else "--at"
            raise InvalidInput(f"--watch follows a running cluster, so it cannot go with {flag}")
        from roost_cli.commands.status_watch import watch_status

        watch_status(everything=everything, as_json=json)
        return
    source, (time,) = _source_and_times(log, {"--at": at})
    current = source.status(time)
    if json:
        print_json(status_page.as_json(current, source.address, past=bool(time or log)))
    else:
        show(*status_page.page(current, source.address, everything, past=bool(time or log)))
        if not (time or log):
            _point_to_serve(current)


def why(id: str, *, at: str | None, log: Path | None, json: bool) -> None:
    source, (time,) = _source_and_times(log, {"--at": at})
    answer = source.why(id, time)
    waiting = answer.waiting
    if json:
        print_json(to_json(answer) if id else {"waiting": list(map(to_json, waiting))})
        return
    failure, past = answer.failure, bool(time or log)
    # A name may stand for several actors, of which others still run.
    may_run = not failure or (failure[0].kind == "actor" and not failure[0].id.startswith(id))
    if answer.node:
        show(*status_page.node_reasons(id, answer.node))
    elif waiting or not id:
        show(status_page.waiting_list(waiting, past))
    elif may_run:
        show(text(f"{id} was not waiting then." if past else f"{id} is not waiting."))
    if failure:
        # This page loads msgspec, which would slow down every `roost status`.
        from roost_cli.pages import tasks_page

        show(*([""] if waiting or may_run else []), *tasks_page.failure_chain(failure))
    if time or not isinstance(source, ControlClient):
        return
    if id and not waiting:
        _point_to_more(source, id, failure)
    current = source.status(None)
    _name_away_drivers(current)
    if not waiting:
        _point_to_serve(current)
    if not id and (line := status_page.failures_line(current)):
        show("", line)


def tasks(id: str, *, states: list[str], limit: int | None, everything: bool, json: bool) -> None:
    request = ListTasksRequest(id=id, states=[state.upper() for state in states])
    request.limit = min(limit or (_NO_LIMIT if everything else 0), _NO_LIMIT)
    found = ControlClient.find().tasks(request)
    if json:
        print_json(to_json(found))
    else:
        from roost_cli.pages import tasks_page

        show(*tasks_page.page(found, is_whole=everything or limit is not None))


def _point_to_more(client: ControlClient, id: str, failure: Sequence[FailureLink]) -> None:
    """Show what a chain lacks: the last output if it has no traceback, and any failed tasks."""
    processes = [link for link in failure if link.kind != "node"]
    # The subject may be a group, or be forgotten by now.
    with contextlib.suppress(NotFound, InvalidInput):
        if processes and not any(link.traceback for link in failure):
            request = ReadLogsRequest(id=processes[-1].id, tail_lines=_LAST_LINES)
            chunks = client.read_logs(request).chunks
            from roost_cli.pages import tasks_page

            show(*tasks_page.last_output(b"".join(chunk.data for chunk in chunks)))
        if not any(link.kind == "task" for link in failure):
            found = client.tasks(ListTasksRequest(id=id, limit=1, states=["FAILED"]))
            if found.tasks and found.tasks[0].id not in (link.id for link in failure):
                count = counted(sum(each.failed for each in found.summary), "failed task")
                show("", text(f"It has {count}; the first: `roost why {found.tasks[0].id}`"))
    if processes:
        show("", text(f"`roost logs {processes[0].id}` shows what it printed.", "dim"))


def _name_away_drivers(current: GetStatusResponse) -> None:
    """Mention the jobs that only seem idle, and may hold what other work waits for."""
    if away := [f"job {job.id} ({job.name})" for job in current.jobs if job.driver_away]:
        words = (
            f"The driver is away from {listed(away)}. A job keeps its resources while its driver "
            "may still reconnect, unless `roost cancel` ends it."
        )
        show("", text(words))


def _point_to_serve(current: GetStatusResponse) -> None:
    """Mention `roost serve status` if Serve runs.

    The GCS knows nothing of a deployment that pauses between its failing replicas.
    """
    if status_page.serve_runs(current):
        show("", text("`roost serve status` shows the applications, and why any has failed."))


def stack(id: str, *, everything: bool, json: bool) -> None:
    """Show the stacks that could be read. It fails if there are processes, and none could be."""
    client = ControlClient.find()
    with spinner("Reading the stacks"):
        stacks = client.stacks(id)
    is_empty = not (stacks.processes or stacks.unanswered)
    if json:
        print_json(to_json(stacks))
    elif is_empty:
        show(text(f"Nothing runs for {id}. `roost why` says if it waits or has failed."))
    else:
        show_beside(stack_lines(stacks, everything))
    if not (is_empty or any(process.threads for process in stacks.processes)):
        raise ClusterError(f"no stack of {id} could be read")


def history(
    id: str, *, since: str | None, until: str | None, log: Path | None, everything: bool, json: bool
) -> None:
    source, (start, end) = _source_and_times(log, {"--since": since, "--until": until})
    request = GetHistoryRequest(id=id, since=start, until=end, limit=_NO_LIMIT if everything else 0)
    with spinner("Reading the history"):
        story = source.history(request)
    if json:
        print_json(story_json(story))
    else:
        show_beside(story_lines(story, everything))


def cost(
    by: str, *, since: str | None, until: str | None, log: Path | None, everything: bool, json: bool
) -> None:
    source, (start, end) = _source_and_times(log, {"--since": since, "--until": until})
    limit = 0 if everything or json else MAX_ROWS
    with spinner("Reading the history"):
        spent = source.cost(GetCostRequest(by=by, since=start, until=end, limit=limit))
    if json:
        print_json(to_json(spent))
    else:
        show(*cost_page.page(spent))


def _source_and_times(
    log: Path | None, typed: dict[str, str | None]
) -> tuple["ControlClient | ExportedLog", list[Time | None]]:
    """Return the cluster or export to ask, and the time that each flag in `typed` gives.

    The times are parsed before the cluster is looked for, so a bad one is reported even without a
    cluster.
    """
    file = None
    if log is not None:
        from roost_cli.control.exported_log import ExportedLog

        file = ExportedLog(log)
    now = file.end if file else None
    times = [None if time is None else parse_time(time, flag, now) for flag, time in typed.items()]
    return file or ControlClient.find(), times
