"""The lines that the narrator makes of events, before `story` picks and folds them."""

from typing import NamedTuple

from roost.core.model.reasons import Outlook
from roost.core.state.demands import Backlog
from roost.history.subjects import StorySubject
from roost.internal.events_pb2 import LoggedReason

CLUSTER = StorySubject("", "cluster", "", "the cluster")


class StoryLine(NamedTuple):
    """One thing that happened to a subject."""

    subject: StorySubject
    # What follows the subject's title.
    words: str
    # The cause, or a reason's detail, in words.
    detail: str = ""
    # The other subjects whose stories it belongs to.
    others: tuple[StorySubject, ...] = ()
    # True if the story of the whole cluster leaves it out.
    minor: bool = False
    reason: LoggedReason | None = None
    # Tasks come and go all the time. A line with the same key as a recent one is a repeat, and is
    # only counted. A line with no key never is.
    repeat_key: str = ""
    # What stands in place of `words` where repeats are counted.
    repeat_words: str = ""


class RoutineStep(NamedTuple):
    """A step too common for a line: a backlog got a lease on `node`, or with no node finished."""

    subject: StorySubject
    node: StorySubject | None = None


Narration = StoryLine | RoutineStep


def waiting_line(demand: StorySubject, reason: LoggedReason, verb: str = "waits") -> StoryLine:
    """Return the line that says that a demand waits for a reason."""
    how_many = f" ({reason.count:,} of them)" if reason.count > 1 else ""
    if demand.kind == Backlog.kind:
        names = (reason.task_name,) if reason.task_name else demand.tasks.current
        demand = demand.as_functions(*names)
    elif reason.task_name:
        verb += f" in {reason.task_name}"
    return StoryLine(
        demand,
        f"{verb}{how_many}: {reason.code} ({reason.outlook})",
        reason.detail,
        minor=reason.outlook == Outlook.COMING,
        reason=reason,
        repeat_key=reason_key(reason) if demand.kind == Backlog.kind else "",
        repeat_words=f"waited as {reason.code}",
    )


def reason_key(reason: LoggedReason) -> str:
    """Return what tells one reason from another. As in the log, only a *never*'s words count."""
    words = reason.detail + reason.fix if reason.outlook == Outlook.NEVER else ""
    return f"{reason.code} {reason.outlook} {reason.task_name} {words}"
