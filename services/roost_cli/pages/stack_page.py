"""The page of `roost stack`. Processes that are at the same place are shown once."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from roost.core.model.phrases import counted
from roost.v1.stacks_pb2 import GetStacksResponse, ProcessStacks, Stack
from roost_cli.output.display import text

# How many of a deep stack's calls come before those that were left out.
_OUTER_FRAMES = 30


def stack_lines(stacks: GetStacksResponse, everything: bool) -> Iterator[tuple[str, Text]]:
    """Yield each line with its margin. Without `everything`, Roost's own calls are left out."""
    titles_by_body: dict[tuple[tuple[str, str, str], ...], list[Text]] = {}
    for process in stacks.processes:
        titles_by_body.setdefault(tuple(_body(process, everything)), []).append(_title(process))
    for number, (body, titles) in enumerate(titles_by_body.items()):
        if number:
            yield "", Text()
        yield from (("", title) for title in titles)
        yield from ((margin, text(line, style)) for margin, line, style in body)
    for node in stacks.unanswered:
        yield "", text(f"Node {node.node_id} is missing: {node.error}.", "red")
    if stacks.omitted:
        left_out = f"{stacks.omitted:,} more processes are left out"
        yield "", text(f"{left_out}: ask for one node, actor or task.", "yellow")


def _title(process: ProcessStacks) -> Text:
    of_parent = f" of pid={process.parent_pid}" if process.parent_pid else ""
    pid = f"pid={process.pid} " if process.pid else ""
    return Text.assemble(
        text(f"{process.kind} {process.name}", "bold"),
        text(f"{of_parent}, {pid}on {process.hostname}, node {process.node_id}", "dim"),
        text(", stopped by a signal" if process.stopped else "", "red"),
    )


def _body(process: ProcessStacks, everything: bool) -> Iterator[tuple[str, str, str]]:
    """Yield the margin, text and style of each line under a process's title."""
    if process.error:
        yield "  ", f"No stacks: {process.error}.", "yellow"
        return
    threads, coroutines = (
        _shown(process.threads, everything),
        _shown(process.coroutines, everything),
    )
    if not (threads or coroutines):
        yield "  ", "It runs none of the program's code now: add --all to see Roost's own.", "dim"
    for kind, stacks in (("thread", threads), ("coroutine", coroutines)):
        for stack in stacks:
            # A coroutine's name is as a rule only a number, which would keep equal processes apart.
            title = f"{kind} {stack.name}" if kind == "thread" else kind
            title = counted(stack.count, kind) if stack.count > 1 else title
            yield "  ", f"{title}, which has the GIL:" if stack.holds_gil else f"{title}:", "cyan"
            yield from _calls(stack, everything)


def _shown(stacks: Sequence[Stack], everything: bool) -> list[Stack]:
    return [each for each in stacks if everything or not all(x.internal for x in each.frames)]


def _calls(stack: Stack, everything: bool) -> Iterator[tuple[str, str, str]]:
    """Yield a stack's calls. Of Roost's, only one that the program made, such as `get`, shows."""
    is_from_program = False
    for index, frame in enumerate(stack.frames):
        if stack.omitted_frames and index == _OUTER_FRAMES:
            yield "    ", f"({counted(stack.omitted_frames, 'call')} left out)", "dim"
        if everything or is_from_program or not frame.internal:
            line = f"{frame.function} ({frame.file}:{frame.line})"
            yield "    ", line, "dim" if frame.internal else ""
        is_from_program = not frame.internal
