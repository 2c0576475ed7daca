"""Answer `roost history`: the lines that concern one subject, or the whole cluster.

It folds the log up to the start of the span, has the narrator tell the batches within it, keeps the
lines of the subject that was asked for, and folds runs of routine ones into one.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from roost.core.explain.cause_words import cause_words
from roost.core.explain.explainer import Explainer
from roost.core.feasibility.reasons import wait_reasons
from roost.core.model.errors import InvalidInput, RefusalCode, Refused
from roost.core.model.phrases import counted, duration, listed
from roost.core.state.cluster import State
from roost.history.clock import iso_time
from roost.history.log_source import LogSource, fold_until, out_of_range, resolve
from roost.history.narrator import Narrator
from roost.history.story_lines import CLUSTER, Narration, RoutineStep, StoryLine, waiting_line
from roost.history.subjects import StorySubject, Subjects, find
from roost.internal.events_pb2 import Batch, LoggedReason, StoreHealed
from roost.v1.control_plane_pb2 import GetHistoryRequest, GetHistoryResponse
from roost.v1.history_pb2 import HistoryEvent

DEFAULT_LINES = 100
MAX_LINES = 50_000
_MAX_BYTES = 32 * 2**20
# A line that last came longer ago than this is no repeat, and a pause this long ends a run.
_QUIET_MS = 60_000


def history(source: LogSource, request: GetHistoryRequest) -> GetHistoryResponse:
    """Return the story that a request asks for. Raises `Refused` or `InvalidInput`."""
    since_ms, until_ms = _span(source, request)
    ids = _subject_ids(source, request.id, since_ms) if request.id else None
    # Finding the ids reads the whole log, whose start may be trimmed meanwhile, so ask afresh.
    state = _start(source, since_ms)
    fold_until(source, state, since_ms - 1)
    narrator = Narrator(state)
    story = _Story(ids, min(request.limit or DEFAULT_LINES, MAX_LINES))
    opening = Batch(sequence=state.sequence, time_ms=max(since_ms, state.date_ms))
    if state.sequence:
        for line in _already_there(state, narrator.subjects, ids, since_ms):
            story.add(opening, "already_there", line)
    epoch = None
    # The loop starts one batch early, to learn which leader wrote the batch before the story.
    for batch in source.batches(max(state.sequence - 1, 0)):
        if batch.time_ms > until_ms:
            break
        if batch.HasField("store_healed") and batch.sequence > state.sequence:
            story.add(batch, "store_healed", _healed_line(batch.store_healed))
        elif epoch not in (None, batch.epoch):
            story.add(batch, "leader_changed", StoryLine(CLUSTER, "has a new GCS leader"))
        epoch = batch.epoch
        if batch.sequence > state.sequence:
            for kind, narration in narrator.narrate(batch):
                story.add(batch, kind, narration)
    events, omitted = story.finish()
    return GetHistoryResponse(events=events, omitted=omitted, kept_since_ms=source.first_ms)


def _healed_line(healed: StoreHealed) -> StoryLine:
    """Return the line that marks where Redis lost data."""
    lost = "had come back empty"
    if healed.last_kept_ms:
        lost = f"had lost what was written after {iso_time(healed.last_kept_ms)}"
    history = "The history is whole"
    if healed.history_lost:
        history = "The history has a gap: all before its first line is gone"
    return StoryLine(CLUSTER, f"healed its store, as Redis {lost}", history)


def _span(source: LogSource, request: GetHistoryRequest) -> tuple[int, int]:
    """Return the request's first and last dates. They may reach past the log, but not miss it."""
    since_ms = resolve(source, request.since, source.first_ms)
    until_ms = resolve(source, request.until, source.last_ms)
    if since_ms > source.last_ms or until_ms < source.first_ms:
        raise out_of_range(source, since_ms if since_ms > source.last_ms else until_ms)
    if since_ms > until_ms:
        raise InvalidInput("`since` is later than `until`")
    return since_ms, until_ms


def _start(source: LogSource, since_ms: int) -> State:
    """Return a state from just before a date, or the oldest state if there is none so early."""
    return source.start(max(since_ms - 1, source.first_ms))


def _subject_ids(source: LogSource, query: str, since_ms: int) -> set[str]:
    """Return the ids of the subjects that a query means. Raises `Refused` if there are none."""
    state = _start(source, since_ms)
    if ids := find(query, state, source.batches(state.sequence)):
        return ids
    since = iso_time(max(state.date_ms, source.first_ms))
    problem = f"no task, actor, job, group, node or instance is known as {query[:200]!r}"
    raise Refused(RefusalCode.NOT_FOUND, f"{problem} since {since}")


def _already_there(
    state: State, subjects: Subjects, ids: set[str] | None, since_ms: int
) -> Iterator[StoryLine]:
    """Yield lines on how things stood at the start, since a wait can last hours with no event."""
    if since_ms <= state.date_ms:
        yield StoryLine(CLUSTER, "has no older history")
        tables = (state.nodes, state.instances, state.actors, state.jobs, state.groups)
        for id in sorted(subjects.by_id.keys() & (ids or ())):
            found = next(filter(None, (table.get(id) for table in tables)), None)
            condition = f"was {found.state}" if found else "was there"
            detail = cause_words(getattr(found, "cause", None))
            yield StoryLine(subjects[id], f"{condition} when the kept history begins", detail)
    now_ms = max(since_ms - state.clock_offset_ms, state.time_ms)
    explain = Explainer(state, now_ms).explain
    for id, reasons in wait_reasons(state, now_ms).items():
        for reason in reasons:
            yield waiting_line(subjects[id], explain(reason), "still waits")


@dataclass
class _RoutineRun:
    """Routine steps and repeats that follow one another, and become one line."""

    first: Batch
    last: Batch
    subject: StorySubject
    count: int = 0
    # The titles of its subjects, in order of appearance.
    titles: dict[str, None] = field(default_factory=dict)
    # Leases by the title of their node, and repeated lines by their words.
    leases: Counter[str] = field(default_factory=Counter)
    repeats: Counter[str] = field(default_factory=Counter)
    # By id and title: whether the last news of those tasks is that they finished.
    finished: dict[tuple[str, str], bool] = field(default_factory=dict)

    def add(self, batch: Batch, narration: Narration) -> None:
        self.last, self.count = batch, self.count + 1
        self.titles[narration.subject.title] = None
        done = isinstance(narration, RoutineStep) and narration.node is None
        self.finished[narration.subject.id, narration.subject.title] = done
        if isinstance(narration, StoryLine):
            self.repeats[narration.repeat_words or narration.words] += 1
        elif narration.node:
            self.leases[narration.node.title] += 1

    def event(self) -> HistoryEvent:
        """Return the one line that sums up the run."""
        parts = []
        if self.leases:
            parts.append(
                f"got {counted(self.leases.total(), 'lease')} on {listed(list(self.leases))}"
            )
        parts += [f"{words} {counted(n, 'more time')}" for words, n in self.repeats.items()]
        unfinished = {title for (_, title), done in self.finished.items() if not done}
        if not unfinished:
            parts.append("finished")
        elif done := [title for title in self.titles if title not in unfinished]:
            parts.append(f"{listed(done)} finished")
        lasted_ms = self.last.time_ms - self.first.time_ms
        lasted = f" (over {duration(lasted_ms)})" if lasted_ms >= 1000 else ""
        return HistoryEvent(
            sequence=self.first.sequence,
            time_ms=self.first.time_ms,
            kind="tasks_ran",
            subject=self.subject.id,
            name=self.subject.name,
            description=f"{listed(list(self.titles))} {listed(parts, '; ', '; ')}{lasted}",
            count=self.count,
            until_ms=self.last.time_ms,
        )


class _Story:
    """Collects the newest lines about some subjects, or about the cluster if `ids` is None."""

    def __init__(self, ids: set[str] | None, limit: int) -> None:
        self._ids, self._limit = ids, limit
        self._events: deque[HistoryEvent] = deque()
        self._omitted = self._bytes = 0
        self._run: _RoutineRun | None = None
        # By job, title, kind of event and repeat key: when such a line last came.
        self._last_ms: dict[tuple[str, ...], int] = {}

    def add(self, batch: Batch, kind: str, narration: Narration) -> None:
        if not self._includes(narration):
            return
        if self._run and batch.time_ms - self._run.last.time_ms > _QUIET_MS:
            self._end_run()
        if isinstance(narration, RoutineStep) or self._is_repeat(batch, kind, narration):
            self._run = self._run or _RoutineRun(batch, batch, narration.subject)
            self._run.add(batch, narration)
        else:
            self._end_run()
            self._keep(_event(batch, kind, narration))

    def finish(self) -> tuple[deque[HistoryEvent], int]:
        """Return the lines that were kept, and how many older ones were left out."""
        self._end_run()
        return self._events, self._omitted

    def _includes(self, narration: Narration) -> bool:
        if self._ids is None:
            return isinstance(narration, RoutineStep) or not narration.minor
        subjects = [narration.subject]
        if isinstance(narration, StoryLine):
            subjects += narration.others
        elif narration.node:
            subjects.append(narration.node)
        return any(each.id in self._ids or each.parent_id in self._ids for each in subjects)

    def _is_repeat(self, batch: Batch, kind: str, line: StoryLine) -> bool:
        """True if a line like this one came lately. It records this one for the next time."""
        if not line.repeat_key:
            return False
        key = line.subject.parent_id, line.subject.title, kind, line.repeat_key
        last_ms, self._last_ms[key] = self._last_ms.get(key), batch.time_ms
        return last_ms is not None and batch.time_ms - last_ms <= _QUIET_MS

    def _end_run(self) -> None:
        if self._run:
            self._keep(self._run.event())
        self._run = None

    def _keep(self, event: HistoryEvent) -> None:
        """Add a line, and drop the oldest ones while there are too many lines or bytes."""
        self._events.append(event)
        self._bytes += event.ByteSize()
        while len(self._events) > self._limit or self._bytes > _MAX_BYTES:
            self._bytes -= self._events.popleft().ByteSize()
            self._omitted += 1


def _event(batch: Batch, kind: str, line: StoryLine) -> HistoryEvent:
    """Return a story's line as the public API shows it."""
    reason = line.reason or LoggedReason()
    return HistoryEvent(
        sequence=batch.sequence,
        time_ms=batch.time_ms,
        kind=kind,
        subject=line.subject.id,
        name=line.subject.name,
        description=f"{line.subject.title} {line.words}",
        reason=reason.code,
        outlook=reason.outlook,
        detail=line.detail,
        fix=reason.fix,
        count=1,
        until_ms=batch.time_ms,
    )
