"""`roost history`: the lines that concern one subject, with the routine ones folded."""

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
from roost.history.narrator import CLUSTER, Narrator, Routine, StoryLine, Told, waits
from roost.history.record import LogSource, fold_until, out_of_range, resolve
from roost.history.subjects import StorySubject, Subjects, find
from roost.internal.events_pb2 import Batch, LoggedReason
from roost.v1.control_plane_pb2 import GetHistoryRequest, GetHistoryResponse
from roost.v1.history_pb2 import HistoryEvent

DEFAULT_LINES = 100
MAX_LINES = 50_000
_MAX_BYTES = 32 * 2**20
# After a pause this long, what tasks do is news again.
_QUIET_MS = 60_000


def history(record: LogSource, request: GetHistoryRequest) -> GetHistoryResponse:
    since_ms, until_ms = _span(record, request)
    ids = _subject_ids(record, request.id, since_ms) if request.id else None
    # Finding them reads the whole log, and meanwhile its start may have been trimmed.
    state = _start(record, since_ms)
    fold_until(record, state, since_ms - 1)
    narrator = Narrator(state)
    story = _Story(ids, min(request.limit or DEFAULT_LINES, MAX_LINES))
    opening = Batch(sequence=state.sequence, time_ms=max(since_ms, state.date_ms))
    for line in _already_there(state, narrator.subjects, ids, since_ms) if state.sequence else ():
        story.add(opening, "already_there", line)
    epoch = None
    # From one batch earlier, to know who led then.
    for batch in record.batches(max(state.sequence - 1, 0)):
        if batch.time_ms > until_ms:
            break
        if epoch not in (None, batch.epoch):
            story.add(batch, "leader_changed", StoryLine(CLUSTER, "has a new GCS leader"))
        epoch = batch.epoch
        for kind, told in narrator.tell(batch) if batch.sequence > state.sequence else ():
            story.add(batch, kind, told)
    events, omitted = story.finish()
    return GetHistoryResponse(events=events, omitted=omitted, kept_since_ms=record.first_ms)


def _span(record: LogSource, request: GetHistoryRequest) -> tuple[int, int]:
    """It may reach past either end of the record, but must not miss it."""
    since_ms = resolve(record, request.since, record.first_ms)
    until_ms = resolve(record, request.until, record.last_ms)
    if since_ms > record.last_ms or until_ms < record.first_ms:
        raise out_of_range(record, since_ms if since_ms > record.last_ms else until_ms)
    if since_ms > until_ms:
        raise InvalidInput("`since` is later than `until`")
    return since_ms, until_ms


def _start(record: LogSource, since_ms: int) -> State:
    return record.start(max(since_ms - 1, record.first_ms))


def _subject_ids(record: LogSource, query: str, since_ms: int) -> set[str]:
    state = _start(record, since_ms)
    if ids := find(query, state, record.batches(state.sequence)):
        return ids
    since = iso_time(max(state.date_ms, record.first_ms))
    problem = f"no task, actor, job, group, node or instance is known as {query[:200]!r}"
    raise Refused(RefusalCode.NOT_FOUND, f"{problem} since {since}")


def _already_there(
    state: State, subjects: Subjects, ids: set[str] | None, since_ms: int
) -> Iterator[StoryLine]:
    """Where things stood as the story begins, since a wait can last all night with no event."""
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
        yield from (waits(subjects[id], explain(reason), "still waits") for reason in reasons)


@dataclass
class _Run:
    """Routine steps and repeats that follow one another."""

    first: Batch
    last: Batch
    subject: StorySubject
    count: int = 0
    titles: dict[str, None] = field(default_factory=dict)
    leases: Counter[str] = field(default_factory=Counter)
    repeats: Counter[str] = field(default_factory=Counter)
    # By id and title: whether the last news of those tasks is that they finished.
    finished: dict[tuple[str, str], bool] = field(default_factory=dict)

    def add(self, batch: Batch, told: Told) -> None:
        self.last, self.count = batch, self.count + 1
        self.titles[told.subject.title] = None
        done = isinstance(told, Routine) and told.node is None
        self.finished[told.subject.id, told.subject.title] = done
        if isinstance(told, StoryLine):
            self.repeats[told.brief or told.words] += 1
        elif told.node:
            self.leases[told.node.title] += 1

    def event(self) -> HistoryEvent:
        leases = f"got {counted(self.leases.total(), 'lease')} on {listed(list(self.leases))}"
        parts = [leases] * bool(self.leases)
        parts += [f"{words} {counted(n, 'more time')}" for words, n in self.repeats.items()]
        going_on = {title for (_, title), done in self.finished.items() if not done}
        if not going_on:
            parts.append("finished")
        elif done := [title for title in self.titles if title not in going_on]:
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
    """Of some subjects, or with None of the cluster. It keeps only its newest lines."""

    def __init__(self, ids: set[str] | None, limit: int) -> None:
        self._ids, self._limit = ids, limit
        self._events: deque[HistoryEvent] = deque()
        self._omitted = self._bytes = 0
        self._run: _Run | None = None
        # By job, title, kind of event and gist: when it last came.
        self._last_ms: dict[tuple[str, ...], int] = {}

    def add(self, batch: Batch, kind: str, told: Told) -> None:
        if not self._includes(told):
            return
        if self._run and batch.time_ms - self._run.last.time_ms > _QUIET_MS:
            self._end_run()
        if isinstance(told, Routine) or self._is_repeat(batch, kind, told):
            self._run = self._run or _Run(batch, batch, told.subject)
            self._run.add(batch, told)
        else:
            self._end_run()
            self._keep(_event(batch, kind, told))

    def finish(self) -> tuple[deque[HistoryEvent], int]:
        self._end_run()
        return self._events, self._omitted

    def _includes(self, told: Told) -> bool:
        if self._ids is None:
            return isinstance(told, Routine) or not told.minor
        others = told.others if isinstance(told, StoryLine) else filter(None, [told.node])
        return any(s.id in self._ids or s.parent_id in self._ids for s in (told.subject, *others))

    def _is_repeat(self, batch: Batch, kind: str, line: StoryLine) -> bool:
        if not line.gist:
            return False
        key = line.subject.parent_id, line.subject.title, kind, line.gist
        last_ms, self._last_ms[key] = self._last_ms.get(key), batch.time_ms
        return last_ms is not None and batch.time_ms - last_ms <= _QUIET_MS

    def _end_run(self) -> None:
        if self._run:
            self._keep(self._run.event())
        self._run = None

    def _keep(self, event: HistoryEvent) -> None:
        self._events.append(event)
        self._bytes += event.ByteSize()
        while len(self._events) > self._limit or self._bytes > _MAX_BYTES:
            self._bytes -= self._events.popleft().ByteSize()
            self._omitted += 1


def _event(batch: Batch, kind: str, line: StoryLine) -> HistoryEvent:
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
