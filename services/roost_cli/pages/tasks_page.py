"""The page of `roost tasks`, and the chain of causes that `roost why` shows for a failure."""

from collections.abc import Iterator, Sequence

from rich.console import Group as Stack
from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from roost.core.model.phrases import counted, listed
from roost.history.clock import iso_time
from roost.task_records.rows import RecordedState
from roost.v1.tasks_pb2 import FailureLink, ListTasksResponse, Task, TaskSummary
from roost_cli.output.display import MAX_ROWS, Cell, duration, state, table, text

# How many tasks in each state the page shows, unless it is asked for more.
_SHOWN = {
    RecordedState.FAILED: MAX_ROWS,
    RecordedState.RUNNING: MAX_ROWS,
    RecordedState.WAITING: 5,
    RecordedState.FINISHED: 5,
    RecordedState.CANCELLED: 5,
}
# This much of a node's id is enough for any command, and leaves room for the function.
_NODE_ID_CHARACTERS = 8
_TRACEBACK_LINES = 15
_LAST_OUTPUT_BYTES = 2000
# Of a longer chain, the page shows the two ends.
_MAX_LINKS = 10


def page(found: ListTasksResponse, is_whole: bool) -> Iterator[RenderableType]:
    """Yield the summary and then the tasks. With `is_whole`, no list is cut short."""
    if not found.summary and not found.tasks:
        yield text("No task is recorded.")
    if found.summary:
        yield from _summary_tables(found.summary if is_whole else found.summary[:MAX_ROWS])
        if not is_whole and len(found.summary) > MAX_ROWS:
            yield text(f"and {len(found.summary) - MAX_ROWS:,} more: add --all to see them", "dim")
    shown: list[Task] = []
    left_out = []
    for name, most in _SHOWN.items():
        tasks = [task for task in found.tasks if task.state == name]
        shown += tasks if is_whole else tasks[:most]
        if count := found.omitted.get(name, 0) + (0 if is_whole else max(len(tasks) - most, 0)):
            left_out.append(f"{count:,} {name.lower()}")
    if shown:
        yield from ("", _tasks_table(shown))
    if left_out:
        hint = "" if is_whole else " Add --all to see those that are kept."
        yield text(f"Not shown: {listed(left_out)}.{hint}", "dim")
    if found.lost_node_ids:
        nodes = listed(list(found.lost_node_ids))
        yield text(f"The last records were lost with node {nodes}, so counts may be low.", "yellow")
    elif found.partial:
        yield text("Not every record is kept, so the counts may be low.", "yellow")


def failure_chain(links: Sequence[FailureLink]) -> Iterator[RenderableType]:
    """Yield a line for each link, and then the last traceback, which is nearest the first cause."""
    half = _MAX_LINKS // 2
    for index, link in enumerate(links):
        if half <= index < len(links) - half:
            if index == half:
                yield text(f"and so on, through {len(links) - _MAX_LINKS:,} more", "dim")
            continue
        yield from _title(link, is_first=not index)
        # An exception that was passed on is shown once, where it was raised.
        if index + 1 == len(links) or link.error != links[index + 1].error:
            yield _indented(link.error.splitlines(), "red" if index + 1 == len(links) else "")
    if traceback := next((link.traceback for link in reversed(links) if link.traceback), ""):
        yield from ("", _indented(traceback.splitlines()[-_TRACEBACK_LINES:], "dim"))


def last_output(data: bytes) -> Iterator[RenderableType]:
    """Yield the lines that a failed process wrote last, if there are any."""
    if lines := data[-_LAST_OUTPUT_BYTES:].decode(errors="replace").splitlines():
        yield from ("", text("Its last output:"), _indented(lines, "dim"))


def _title(link: FailureLink, is_first: bool) -> Iterator[RenderableType]:
    facts = [f"id {link.id}"]
    if link.node_id:
        facts.append(f"on node {link.node_id[:_NODE_ID_CHARACTERS]}")
    if link.attempts > 1:
        facts.append(f"after {counted(link.attempts, 'attempt')}")
    if is_first and link.HasField("time_ms"):
        facts.append(f"at {iso_time(link.time_ms)}")
    yield Text.assemble(
        "" if is_first else "because of ",
        text(f"{link.kind} {link.name}".strip(), "bold"),
        " failed: " if is_first else ": ",
        text(link.cause, "red"),
    )
    yield _indented([", ".join(facts)], "dim")


def _indented(lines: Sequence[str], style: str) -> RenderableType:
    return Padding(Text("\n").join(text(line, style) for line in lines), (0, 0, 0, 2), expand=False)


def _summary_tables(summaries: Sequence[TaskSummary]) -> Iterator[RenderableType]:
    """Yield a table for each job, under the job's id if there are several."""

    def row(each: TaskSummary) -> list[Cell]:
        counts = (f"{count:,}" for count in (each.waiting, each.running, each.finished))
        failed = f"{each.failed:,}" + (f" ({each.lost:,} lost)" if each.lost else "")
        times = [_duration(each.mean_s), _duration(each.max_s)] if each.finished else ["", ""]
        cells: list[Cell] = [
            *counts,
            text(failed, "red" if each.failed else ""),
            f"{each.cancelled:,}",
            *times,
        ]
        return [each.name, *cells]

    headings = ["FUNCTION", *RecordedState, "MEAN", "LONGEST"]
    job_ids = list(dict.fromkeys(summary.job_id for summary in summaries))
    for index, id in enumerate(job_ids):
        if len(job_ids) > 1:
            yield from ("", text(f"job {id}"))[0 if index else 1 :]
        yield table(headings, (row(each) for each in summaries if each.job_id == id), ["FUNCTION"])


def _tasks_table(tasks: Sequence[Task]) -> RenderableType:
    """Return a table of the tasks, and below it a line for each different error."""

    def row(task: Task) -> list[Cell]:
        condition = state(task.state)
        if task.attempts > 1:
            condition.append(f", try {task.attempts:,}")
        took = _duration(task.duration_s) if task.HasField("duration_s") else ""
        return [task.id, task.name, condition, took, task.node_id[:_NODE_ID_CHARACTERS]]

    grid = table(("TASK", "FUNCTION", "STATE", "TIME", "NODE"), map(row, tasks), ["FUNCTION"])
    by_error: dict[str, list[str]] = {}
    for task in filter(lambda task: task.error, tasks):
        by_error.setdefault(task.error.splitlines()[0], []).append(task.id)
    errors = (
        Text.assemble(ids[0], f" and {len(ids) - 1:,} more: " if ids[1:] else ": ", text(e, "red"))
        for e, ids in by_error.items()
    )
    return Stack(grid, *errors)


def _duration(seconds: float) -> str:
    return f"{round(seconds * 1000, 2):.3g} ms" if seconds < 0.999 else duration(seconds)
