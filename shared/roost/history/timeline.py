"""Answer `GetTimeline`: demand, use, capacity and price over time, for the dashboard's charts.

Each batch of the log is folded once. Its sums are kept in spans, which are joined as they age.
"""

from bisect import bisect_right
from dataclasses import dataclass

from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import to_number
from roost.core.model.spec import MICROS
from roost.history.log_source import LogSource, resolve
from roost.history.running_sums import RunningSums, Series, Sums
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


@dataclass(slots=True)
class _Span:
    """A stretch of time in which some sum changed."""

    start_ms: int
    length_ms: int
    # The highest value of each sum during the span, and the sums at its end.
    peak: Sums
    last: Sums


class Timeline:
    """The timeline of one log. It stays valid as that log grows and is trimmed."""

    def __init__(self) -> None:
        self._running: RunningSums | None = None
        self._from_ms = 0
        # The sums before the first span.
        self._first: Sums = {}
        self._spans: list[_Span] = []
        self._merge_at = _SPANS_BETWEEN_MERGES

    def answer(self, source: LogSource, request: GetTimelineRequest) -> GetTimelineResponse:
        first_ms, last_ms = source.first_ms, source.last_ms
        since_ms = resolve(source, request.since, first_ms)
        until_ms = resolve(source, request.until, last_ms)
        if since_ms > until_ms and request.HasField("since") and request.HasField("until"):
            raise InvalidInput("a timeline's since must not be after its until")
        since_ms, until_ms = (min(max(ms, first_ms), last_ms) for ms in (since_ms, until_ms))
        self._catch_up(source, first_ms, since_ms)
        max_points = min(request.max_points or DEFAULT_POINTS, MAX_POINTS)
        reply = self._steps(since_ms, until_ms, max_points)
        reply.kept_since_ms, reply.now_ms = first_ms, last_ms
        return reply

    def _catch_up(self, source: LogSource, first_ms: int, since_ms: int) -> None:
        """Fold the new batches, or start again if the spans begin too late or the log was cut."""
        # `_running` is unset during the fold, so that a fault halfway through a batch makes the
        # next call start again.
        running, self._running = self._running, None
        if running is None or since_ms < self._from_ms or running.state.date_ms < first_ms:
            running = RunningSums(source.start(since_ms))
            self._from_ms, self._first = running.state.date_ms, dict(running.sums)
            self._spans, self._merge_at = [], _SPANS_BETWEEN_MERGES
        for batch in source.batches(running.state.sequence):
            running.apply(batch)
            self._add_sums(batch.time_ms, running.sums)
            if len(self._spans) >= self._merge_at:
                self._merge(first_ms, source.last_ms)
        self._running = running

    def _add_sums(self, time_ms: int, sums: Sums) -> None:
        """Record the sums after a batch, in the current span or in a new one."""
        span = self._spans[-1] if self._spans else None
        before = span.last if span else self._first
        if sums == before:
            return
        if span is None or time_ms >= span.start_ms + span.length_ms:
            span = _Span(time_ms - time_ms % LEAST_STEP_MS, LEAST_STEP_MS, dict(before), before)
            self._spans.append(span)
        span.last = dict(sums)
        _raise_peak(span.peak, sums)

    def _merge(self, first_ms: int, now_ms: int) -> None:
        """Drop the spans that the log no longer has, and join old ones."""
        kept: list[_Span] = []
        for span in self._spans:
            if span.start_ms + span.length_ms <= first_ms:
                self._first = span.last
                continue
            while span.length_ms * 2 * _AGE_PER_LENGTH <= now_ms - span.start_ms:
                span.length_ms *= 2
            span.start_ms -= span.start_ms % span.length_ms
            if kept and span.start_ms < kept[-1].start_ms + kept[-1].length_ms:
                _raise_peak(kept[-1].peak, span.peak)
                kept[-1].last = span.last
            else:
                kept.append(span)
        self._spans, self._merge_at = kept, len(kept) + _SPANS_BETWEEN_MERGES

    def _steps(self, since_ms: int, until_ms: int, max_points: int) -> GetTimelineResponse:
        """Return the points between two dates, with the shortest step that keeps them few."""
        start = bisect_right(self._spans, since_ms, key=lambda s: s.start_ms + s.length_ms)
        spans = self._spans[start : bisect_right(self._spans, until_ms, key=lambda s: s.start_ms)]
        step_ms = max((span.length_ms for span in spans), default=LEAST_STEP_MS)
        while until_ms // step_ms - since_ms // step_ms >= max_points:
            step_ms *= 2
        reply = GetTimelineResponse(step_ms=step_ms)
        level = self._spans[start - 1].last if start else self._first
        spans.reverse()
        for time_ms in range(since_ms - since_ms % step_ms, until_ms + 1, step_ms):
            peak = dict(level)
            while spans and spans[-1].start_ms < time_ms + step_ms:
                span = spans.pop()
                _raise_peak(peak, span.peak)
                level = span.last
            _fill(reply.points.add(time_ms=time_ms), peak)
        return reply


def _raise_peak(peak: Sums, sums: Sums) -> None:
    """Raise each number in `peak` to the one in `sums`, where that is higher."""
    for key, number in sums.items():
        if number > peak.get(key, 0):
            peak[key] = number


def _fill(point: TimelinePoint, sums: Sums) -> None:
    for (series, name), number in sums.items():
        match series:
            case Series.NODES:
                point.nodes = number
            case Series.PRICE:
                point.price_per_hour = number / MICROS
            case Series.WAITING:
                point.waiting[name] = number
            case _:
                getattr(point, series)[name] = to_number(number)
