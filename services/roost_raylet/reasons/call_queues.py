"""Works out which of an actor's calls have not begun, and which calls they are behind.

The actor's host calls this when a home asks for a grant's progress. It goes by the order of the
calls and the limits of their concurrency groups, and does not ask the worker.
"""

from collections.abc import Iterable
from itertools import islice

from roost import protocol as p
from roost.core.model.phrases import listed
from roost.core.model.reasons import ReasonCode

# A concurrency group whose calls all come after this many is taken to have none waiting.
_MAX_QUEUED_CALLS_READ = 10_000


def host_reason(code: ReasonCode, detail: str, fix: str = "") -> p.Reason:
    """Return a reason with its code's usual outlook."""
    return p.Reason(code.value, code.outlook.value, detail, fix)


def queued_calls(
    title: str, calls: Iterable[p.Task], limits: dict[str, int], is_paused: bool
) -> p.Progress:
    """Return the progress of an actor's unfinished calls, which are given oldest first.

    Each concurrency group runs its oldest calls, up to its limit. `is_paused` says that the one
    call which runs is a generator whose items are not being read.
    """
    running: dict[str, list[p.Task]] = {group: [] for group in limits}
    progress = p.Progress()
    for call in islice(calls, sum(limits.values()) + _MAX_QUEUED_CALLS_READ):
        group = call.concurrency_group
        if len(running[group]) < limits[group]:
            running[group].append(call)
        elif group not in progress.reasons:
            progress.reasons[group] = _behind(title, running[group], group, is_paused)
            progress.begun.update(each.id for each in running[group])
            if len(progress.reasons) == len(limits):
                break
    return progress


def _behind(title: str, running: list[p.Task], group: str, is_paused: bool) -> p.Reason:
    """Return the reason of a call that waits for these running calls of its group."""
    names = listed(list(dict.fromkeys(f"{call.name}()" for call in running)))
    at_once = "one call" if len(running) == 1 else f"{len(running):,} calls"
    limit = f"the limit of its group {group}" if group else "its max_concurrency"
    detail = f"It is behind {names}, as {title} runs {at_once} at a time."
    fix = f"Wait for the calls ahead of it, or raise {limit}."
    if is_paused:
        detail += " That is a generator, which is paused until its caller reads its items."
        fix = f"Read the generator's items or drop it, or raise {limit}."
    return host_reason(ReasonCode.BEHIND_CALL, detail, fix)
