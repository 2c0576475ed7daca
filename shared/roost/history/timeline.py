"""Answer `GetTimeline`: demand, use, capacity and price over time, for the dashboard's charts.

Each batch of the log is folded once. Its sums are kept in spans, which are joined as they age. A
close look at an old stretch folds that stretch again.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import to_number
from roost.core.model.spec import MICROS
from roost.history.log_source import LogSource, fold_until, resolve
from roost.history.running_sums import Key, RunningSums, Series, Sums
from roost.v1.control_plane_pb2 import GetTimelineRequest, GetTimelineResponse
from roost.v1.history_pb2 import TimelinePoint

DEFAULT_POINTS = 300
MAX_POINTS = 1000
# Every step and span is this times a power of two, and starts at a multiple of its own length. So
# a span lies within one step, and the points stay put from one poll to the next.
LEAST_STEP_MS = 125
# A span may grow to this part of its age, so their number goes with the logarithm of the time kept.
_AGE_PER_LENGTH = 512
_SPANS_BETWEEN_MERGES = 2048
# How many stretches that were folded again are kept, as each viewer asks for theirs repeatedly.
_MAX_REFOLDED = 16


class _Window(NamedTuple):
    """The dates that a request asks for, and the shortest step that keeps its points few."""

    since_ms: int
    until_ms: int
    step_ms: int


class _Peak(NamedTuple):
    """The highest value of a sum, and when it first had it."""

    number: int
    time_ms: int


@dataclass(slots=True)
class _Span:
    """A stretch of time in which some sum changed."""

    start_ms: int
    length_ms: int
    # The sums at its end, and the peaks of those that rose during it.
    last: Sums
    peaks: dict[Key, _Peak] = field(default_factory=dict)


@dataclass(slots=True)
class _Track:
    """The sums at some moment, and the spans that follow it."""

    first: Sums
    spans: list[_Span] = field(default_factory=list)

    def add(self, time_ms: int, sums: Sums, length_ms: int) -> None:
        """Record the sums after a batch, in the current span or in a new one of this length."""
        span = self.spans[-1] if self.spans else None
        before = span.last if span else self.first
        if sums == before:
            return
        if span is None or time_ms >= span.start_ms + span.length_ms:
            span = _Span(time_ms - time_ms % length_ms, length_ms, before)
            self.spans.append(span)
        span.last = dict(sums)
        risen = {key: _Peak(n, time_ms) for key, n in sums.items() if n > before.get(key, 0)}
        _raise_peaks(span.peaks, risen)

    def merge(self, first_ms: int, now_ms: int) -> None:
        """Drop the spans that the log no longer has, and join old ones."""
        kept: list[_Span] = []
        for span in self.spans:
            if span.start_ms + span.length_ms <= first_ms:
                self.first = span.last
                continue
            while span.length_ms * 2 * _AGE_PER_LENGTH <= now_ms - span.start_ms:
                span.length_ms *= 2
            span.start_ms -= span.start_ms % span.length_ms
            if kept and span.start_ms < kept[-1].start_ms + kept[-1].length_ms:
                _raise_peaks(kept[-1].peaks, span.peaks)
                kept[-1].last = span.last
            else:
                kept.append(span)
        self.spans = kept

    def steps(self, window: _Window) -> GetTimelineResponse:
        """Return a window's points. Their step is longer than it asks if a span in it is."""
        since_ms, until_ms, step_ms = window
        start = bisect_right(self.spans, since_ms, key=lambda s: s.start_ms + s.length_ms)
        spans = self.spans[start : bisect_right(self.spans, until_ms, key=lambda s: s.start_ms)]
        step_ms = max([step_ms, *(span.length_ms for span in spans)])
        reply = GetTimelineResponse(step_ms=step_ms)
        level = self.spans[start - 1].last if start else self.first
        spans.reverse()
        for time_ms in range(since_ms - since_ms % step_ms, until_ms + 1, step_ms):
            peaks = {key: _Peak(n, max(time_ms, since_ms)) for key, n in level.items()}
            while spans and spans[-1].start_ms < time_ms + step_ms:
                span = spans.pop()
                _raise_peaks(peaks, span.peaks)
                level = span.last
            _fill(reply.points.add(time_ms=time_ms), peaks)
        return reply


class Timeline:
    """The timeline of one log. It stays valid as that log grows and is trimmed."""

    def __init__(self) -> None:
        self._running: RunningSums | None = None
        self._from_ms = 0
        self._track = _Track({})
        self._merge_at = _SPANS_BETWEEN_MERGES
        # The least recently used comes first.
        self._refolded: dict[_Window, GetTimelineResponse] = {}

    def answer(self, source: LogSource, request: GetTimelineRequest) -> GetTimelineResponse:
        first_ms, last_ms = source.first_ms, source.last_ms
        since_ms = resolve(source, request.since, first_ms)
        until_ms = resolve(source, request.until, last_ms)
        if since_ms > until_ms and request.HasField("since") and request.HasField("until"):
            raise InvalidInput("a timeline's since must not be after its until")
        since_ms, until_ms = (min(max(ms, first_ms), last_ms) for ms in (since_ms, until_ms))
        self._catch_up(source, first_ms, since_ms)
        window = _window(since_ms, until_ms, min(request.max_points or DEFAULT_POINTS, MAX_POINTS))
        reply = self._track.steps(window)
        # A window that reaches the present moves with it, and would be folded anew at each poll.
        if reply.step_ms > window.step_ms and until_ms < last_ms:
            reply.CopyFrom(self._in_detail(source, window))
        reply.kept_since_ms, reply.now_ms = first_ms, last_ms
        return reply

    def _catch_up(self, source: LogSource, first_ms: int, since_ms: int) -> None:
        """Fold the new batches, or start again if the spans begin too late or the log was cut."""
        # `_running` is unset during the fold, so that a fault halfway through a batch makes the
        # next call start again.
        running, self._running = self._running, None
        if running is None or since_ms < self._from_ms or running.state.date_ms < first_ms:
            running = RunningSums(source.start(since_ms))
            self._from_ms, self._track = running.state.date_ms, _Track(dict(running.sums))
            self._merge_at = _SPANS_BETWEEN_MERGES
        for batch in source.batches(running.state.sequence):
            running.apply(batch)
            self._track.add(batch.time_ms, running.sums, LEAST_STEP_MS)
            if len(self._track.spans) >= self._merge_at:
                self._track.merge(first_ms, source.last_ms)
                self._merge_at = len(self._track.spans) + _SPANS_BETWEEN_MERGES
        self._running = running

    def _in_detail(self, source: LogSource, window: _Window) -> GetTimelineResponse:
        """Return the points of a past window whose spans have been joined beyond its step."""
        reply = self._refolded.pop(window, None) or _refold(source, window)
        self._refolded[window] = reply
        if len(self._refolded) > _MAX_REFOLDED:
            del self._refolded[next(iter(self._refolded))]
        return reply


def _window(since_ms: int, until_ms: int, max_points: int) -> _Window:
    step_ms = LEAST_STEP_MS
    while until_ms // step_ms - since_ms // step_ms >= max_points:
        step_ms *= 2
    return _Window(since_ms, until_ms, step_ms)


def _refold(source: LogSource, window: _Window) -> GetTimelineResponse:
    """Return a window's points, from a fold of just that stretch of the log."""
    state = source.start(window.since_ms)
    fold_until(source, state, window.since_ms)
    running = RunningSums(state)
    track = _Track(dict(running.sums))
    for batch in source.batches(state.sequence):
        if batch.time_ms > window.until_ms:
            break
        running.apply(batch)
        track.add(batch.time_ms, running.sums, window.step_ms)
    return track.steps(window)


def _raise_peaks(peaks: dict[Key, _Peak], later: dict[Key, _Peak]) -> None:
    """Replace each of `peaks` by the later one, where that is higher."""
    for key, peak in later.items():
        if key not in peaks or peak.number > peaks[key].number:
            peaks[key] = peak


def _fill(point: TimelinePoint, peaks: dict[Key, _Peak]) -> None:
    for (series, name), (number, time_ms) in peaks.items():
        match series:
            case Series.NODES:
                point.nodes = number
            case Series.PRICE:
                point.price_per_hour = number / MICROS
            case Series.WAITING:
                point.waiting[name] = number
            case _:
                getattr(point, series)[name] = to_number(number)
        if time_ms > point.time_ms:
            point.peak_ms[f"{series}.{name}" if name else series] = time_ms
