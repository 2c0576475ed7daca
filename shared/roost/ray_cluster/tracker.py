"""Diagnoses one reading of a Ray cluster after another, for `roost dashboard --ray`.

It keeps what one reading cannot show: which suspicions have lasted, since when work has waited
where Ray does not say, and which waits and launches have ended. Its only clock is the readings'.
"""

from collections import Counter
from typing import NamedTuple

from roost.ray_cluster.diagnosis import AUTOSCALER_TIMEOUT_S, diagnose
from roost.ray_cluster.findings import Diagnosis
from roost.ray_cluster.reading import RayReading
from roost.ray_cluster.waiting import WaitingWork


class RayChanges(NamedTuple):
    """What has happened between two readings."""

    # The kind of work that no longer waits, for how many ms it did, and how much of it there is.
    ended_waits: list[tuple[str, int, int]]
    # The node type of each launch that has failed. Those of one second count once.
    failed_launches: list[str]


class _SeenWait(NamedTuple):
    """A demand that waited in the last reading."""

    kind: str
    times: int
    # When its oldest part began to wait: by Ray, or 0 where Ray does not say, and as it is shown.
    ray_since_ms: int
    since_ms: int
    # When some of it was last seen to be served, or 0.
    moved_ms: int


class RayTracker:
    """What the readings of one Ray cluster have shown so far."""

    def __init__(self) -> None:
        # False once Ray's autoscaler has been silent for AUTOSCALER_TIMEOUT_S.
        self.autoscaler_runs = True
        self._last_turn: tuple[int, int] | None = None
        # The diagnosis that a new one is compared with, and whether the autoscaler ran after it.
        self._earlier: tuple[Diagnosis | None, bool] = None, True
        # The one that replaces it once Ray has had time to act, and the serial of its reading.
        self._next: tuple[Diagnosis, int] | None = None
        self._waits: dict[str, _SeenWait] = {}
        self._failures: set[tuple[str, int]] | None = None

    def track(self, waiting: WaitingWork) -> tuple[Diagnosis, RayChanges]:
        """Return the diagnosis of the next reading, in which all work has a `since_ms`."""
        reading = waiting.reading
        self._note_autoscaler(reading)
        self._advance(reading)
        diagnosis = diagnose(waiting, *self._earlier)
        self._next = self._next or (diagnosis, reading.status.usage.serial)
        changes = RayChanges(self._update_waits(diagnosis), self._new_failures(reading))
        entries = [
            (subject._replace(since_ms=self._waits[subject.id].since_ms), finding)
            for subject, finding in diagnosis.entries
        ]
        return diagnosis._replace(entries=entries), changes

    def unmoved_since_ms(self, id: str) -> int:
        """Return since when all of a demand of the last reading has waited, with none served."""
        return max(self._waits[id].since_ms, self._waits[id].moved_ms)

    def _note_autoscaler(self, reading: RayReading) -> None:
        serial = reading.status.scaling.seen_serial
        if self._last_turn is None or self._last_turn[0] != serial:
            self._last_turn = serial, reading.time_ms
        self.autoscaler_runs = reading.time_ms - self._last_turn[1] <= AUTOSCALER_TIMEOUT_S * 1000

    def _advance(self, reading: RayReading) -> None:
        """Compare with the newer diagnosis from now on, if Ray could have acted on it."""
        if self._next is None:
            return
        diagnosis, serial = self._next
        has_acted = not diagnosis.awaits_autoscaler or reading.status.scaling.seen_serial >= serial
        if reading.status.usage.serial < serial:
            # Ray's GCS has started again, so nothing has had its time.
            self._earlier, self._next = (None, True), None
        elif has_acted or not self.autoscaler_runs:
            self._earlier, self._next = (diagnosis, has_acted), None

    def _update_waits(self, diagnosis: Diagnosis) -> list[tuple[str, int, int]]:
        """Remember what waits now, and return the waits that have ended."""
        now_ms, before, times = diagnosis.time_ms, self._waits, Counter[str]()
        for subject, finding in diagnosis.entries:
            times[subject.id] += finding.times
        self._waits, ended = {}, []
        for id, subject in {each.id: each for each, _ in diagnosis.entries}.items():
            # Ray's clock may be ahead of this one.
            since_ms = min(subject.since_ms or now_ms, now_ms)
            wait = _SeenWait(subject.kind, times[id], subject.since_ms, since_ms, moved_ms=0)
            if old := before.pop(id, None):
                if wait.ray_since_ms in (0, old.ray_since_ms):
                    wait = old._replace(times=wait.times)
                # A queue that is filled as fast as it is served shows that only by its oldest task.
                served = max(old.times - wait.times, int(0 < old.ray_since_ms < wait.ray_since_ms))
                if served:
                    ended.append(old._replace(times=served))
                wait = wait._replace(moved_ms=now_ms if served else old.moved_ms)
            self._waits[id] = wait
        return [(w.kind, max(now_ms - w.since_ms, 0), w.times) for w in (*ended, *before.values())]

    def _new_failures(self, reading: RayReading) -> list[str]:
        """Return the types of the failed launches that are new since the last reading, if any."""
        before = self._failures
        self._failures = {(f.node_type, f.failed_s) for f in reading.status.scaling.failures}
        return [] if before is None else [name for name, _ in self._failures - before]
