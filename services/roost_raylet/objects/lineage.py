"""Remembers how to make each large result again, for as long as that result can be reached.

The object table has one Lineage, and tells it when a tracked object loses its last reference. This
module only keeps accounts: it says what to keep and what to free, and `home/reconstruction` runs
the tasks. It has no clock and does no I/O.

An object can be reached while it has a reference, or while a record *needs* it: as an input, as
code, or inside one of those. A needed object that can itself be made again is freed as usual. Any
other, such as a `put`, is *kept*: the table holds on to its value, with no reference.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from roost import protocol as p
from roost.protocol import ObjectId, Value

_MIN_RECORDS_CAP_BYTES = 16 * 2**20
_MAX_RECORDS_CAP_BYTES = 2**30
_MIN_KEPT_CAP_BYTES = 2**30
# About what Python takes for a record, and for each object that it names, beside the task's data.
_RECORD_BYTES = 1200
_OBJECT_BYTES = 400


class NotRemade(Enum):
    """Why an object is not made again."""

    NO_RETRIES = auto()
    RETRIES_USED = auto()
    NO_CALL_RETRIES = auto()
    CALL_RETRIES_USED = auto()
    PUT = auto()
    HANDED_OVER = auto()
    EVICTED = auto()
    CANCELLED = auto()
    JOB_ENDED = auto()


class FinalResult(NamedTuple):
    """An object that is not made again if it is lost."""

    why: NotRemade
    # The function that returned it, if that is known.
    name: str = ""


@dataclass(slots=True, eq=False)
class ActorRecord:
    """All that it takes to replace an actor that has ended for lack of handles."""

    request: p.CreateActor
    job: p.JobInfo
    # How often it may still start. -1 is unlimited. It is 0 once it has ended for another cause.
    restarts: int
    # The actor that takes its calls' reruns: the original, or the latest replacement.
    current: ObjectId


@dataclass(slots=True, eq=False)
class TaskRecord:
    """All that it takes to run a task again."""

    task: p.Task
    job: p.JobInfo
    # How often it may still run. -1 is unlimited.
    retries: int
    # Set for a call of an actor that this node owns, and that may restart.
    actor: ActorRecord | None = None
    # Its large results and items that can be reached. The record goes with the last of them.
    results: dict[ObjectId, None] = field(default_factory=dict)

    @property
    def needs(self) -> tuple[ObjectId, ...]:
        """The objects that the task runs from. No result keeps an actor alive, only its class."""
        code = self.actor.request.constructor if self.actor else self.task.code
        return (code, *self.task.refs) if code else self.task.refs

    @property
    def size_bytes(self) -> int:
        task = self.task
        data_bytes = len(task.arguments) + len(task.task_class) + len(task.retry_on)
        return _RECORD_BYTES + data_bytes + _OBJECT_BYTES * len(task.refs)


@dataclass(slots=True)
class _Tracked:
    """An object that is a large result, or that a record needs, or both."""

    origin: TaskRecord | FinalResult | None = None
    # How many records and kept values need it.
    needed_by: int = 0
    is_referenced: bool = True


class Lineage:
    """The records of one owner, and the values that it keeps for them. Each has a cap in bytes.

    Past a cap the oldest go first, and what they would have made again fails if it is lost.
    """

    def __init__(self, store_cap_bytes: int = 0) -> None:
        self.records_cap_bytes = min(
            max(store_cap_bytes // 4, _MIN_RECORDS_CAP_BYTES), _MAX_RECORDS_CAP_BYTES
        )
        self.kept_cap_bytes = max(store_cap_bytes, _MIN_KEPT_CAP_BYTES)
        self.records_bytes = 0
        self.kept_bytes = 0
        self.tracked: dict[ObjectId, _Tracked] = {}
        # The objects that have ceased to be kept. The table frees them, and empties this.
        self.released: list[ObjectId] = []
        # By task id, oldest first.
        self._records: OrderedDict[ObjectId, TaskRecord] = OrderedDict()
        # The size and the contents of each kept value, oldest first.
        self._kept: OrderedDict[ObjectId, tuple[int, tuple[ObjectId, ...]]] = OrderedDict()

    def origin_of(self, object_id: ObjectId) -> TaskRecord | FinalResult | None:
        """Return the record that makes an object again, or why none does. None if it is neither."""
        return tracked.origin if (tracked := self.tracked.get(object_id)) else None

    def record_of(self, task_id: ObjectId) -> TaskRecord | None:
        return self._records.get(task_id)

    def add_result(
        self,
        object_id: ObjectId,
        task: p.Task,
        job: p.JobInfo,
        retries: int,
        actor: ActorRecord | None = None,
    ) -> None:
        """Note that a task, which may run `retries` more times, has made a large result."""
        if not retries:
            self.add_final(object_id, FinalResult(why_no_retry(task), task.name))
            return
        if (record := self._records.get(task.id)) is None:
            record = self._records[task.id] = TaskRecord(task, job, retries, actor)
            self.records_bytes += record.size_bytes
            self._add_needs(record.needs)
        self._track(object_id).origin = record
        if object_id not in record.results:
            record.results[object_id] = None
            self.records_bytes += _OBJECT_BYTES
        while self.records_bytes > self.records_cap_bytes:
            self.drop(next(iter(self._records.values())), NotRemade.EVICTED)

    def add_final(self, object_id: ObjectId, final: FinalResult) -> None:
        """Note why a large result cannot be made again, unless its task still has a record."""
        tracked = self._track(object_id)
        if not isinstance(tracked.origin, TaskRecord):
            tracked.origin = final

    def drop(self, record: TaskRecord, why: NotRemade) -> None:
        """Forget a record whose task will not run again, and let go of what only it needed."""
        if self._records.get(record.task.id) is not record:
            return
        final = FinalResult(why, record.task.name)
        for object_id in record.results:
            self.tracked[object_id].origin = final
        self._remove_needs(self._remove_record(record))

    def end_job(self, job_id: str) -> None:
        """Forget a job's records, since no task of a job runs after its end."""
        for record in [each for each in self._records.values() if each.job.id == job_id]:
            self.drop(record, NotRemade.JOB_ENDED)

    def on_unreferenced(
        self, object_id: ObjectId, value: Value | None, data_bytes: int, is_coming: bool
    ) -> bool:
        """Note that a tracked object has no reference left. Return True if its value is kept.

        The caller still removes the references to the value's contents, which are needed in turn.
        An object whose value `is_coming`, from a task or its owner, is kept so as to take it.
        """
        tracked = self.tracked[object_id]
        tracked.is_referenced = False
        if not tracked.needed_by:
            self._remove_needs(self._untrack(object_id))
            return False
        if value is None and is_coming and not tracked.origin:
            self._kept[object_id] = 0, ()
            return True
        if value is None or (value.blob and isinstance(tracked.origin, TaskRecord)):
            return False
        size_bytes = value.blob_bytes or data_bytes
        # The object behind an actor's handles has no data, and keeping it would keep the actor.
        if not (size_bytes or value.blob):
            return False
        size_bytes += _OBJECT_BYTES
        if size_bytes > self.kept_cap_bytes:
            self._mark_evicted(object_id)
            return False
        self._add_needs(value.refs)
        while self.kept_bytes + size_bytes > self.kept_cap_bytes:
            oldest = next(iter(self._kept))
            self._mark_evicted(oldest)
            self.released.append(oldest)
            self._remove_needs(self._stop_keeping(oldest))
        self._kept[object_id] = size_bytes, value.refs
        self.kept_bytes += size_bytes
        if not tracked.needed_by:
            # Only one of the values that have just been evicted needed this one.
            self._remove_needs((*self._stop_keeping(object_id), *self._untrack(object_id)))
            return False
        return True

    def on_referenced(self, ids: list[ObjectId]) -> None:
        """Note that tracked objects have references again, as have the contents of kept ones."""
        for object_id in ids:
            self.tracked[object_id].is_referenced = True
        self._remove_needs([each for object_id in ids for each in self._stop_keeping(object_id)])

    def disown(self, object_id: ObjectId) -> None:
        """Forget how an object was made, as another node has become its owner."""
        if tracked := self.tracked.get(object_id):
            needs = self._untrack(object_id)
            if tracked.needed_by:
                tracked.origin, self.tracked[object_id] = None, tracked
            self._remove_needs(needs)

    def _track(self, object_id: ObjectId) -> _Tracked:
        if (tracked := self.tracked.get(object_id)) is None:
            tracked = self.tracked[object_id] = _Tracked()
        return tracked

    def _add_needs(self, ids: Iterable[ObjectId]) -> None:
        for object_id in ids:
            self._track(object_id).needed_by += 1

    def _remove_needs(self, ids: Iterable[ObjectId]) -> None:
        """Count one need fewer of each object. A chain may be far too long for recursion."""
        left = list(ids)
        while left:
            object_id = left.pop()
            tracked = self.tracked[object_id]
            tracked.needed_by -= 1
            if tracked.needed_by or (tracked.is_referenced and tracked.origin):
                continue
            if object_id in self._kept:
                self.released.append(object_id)
                left += self._stop_keeping(object_id)
            left += self._untrack(object_id)

    def _untrack(self, object_id: ObjectId) -> tuple[ObjectId, ...]:
        """Forget an object. If its record goes with it, return what that needed."""
        tracked = self.tracked.pop(object_id, None)
        if tracked is None or not isinstance(record := tracked.origin, TaskRecord):
            return ()
        del record.results[object_id]
        self.records_bytes -= _OBJECT_BYTES
        return () if record.results else self._remove_record(record)

    def _remove_record(self, record: TaskRecord) -> tuple[ObjectId, ...]:
        """Take a record out of the accounts, and return what it needed."""
        del self._records[record.task.id]
        self.records_bytes -= record.size_bytes + _OBJECT_BYTES * len(record.results)
        record.results = {}
        return record.needs

    def _stop_keeping(self, object_id: ObjectId) -> tuple[ObjectId, ...]:
        """Take an object out of the kept ones if it is there, and return its contents."""
        size_bytes, contents = self._kept.pop(object_id, (0, ()))
        self.kept_bytes -= size_bytes
        return contents

    def _mark_evicted(self, object_id: ObjectId) -> None:
        tracked = self.tracked[object_id]
        if not isinstance(tracked.origin, TaskRecord):
            tracked.origin = FinalResult(NotRemade.EVICTED)


def why_no_retry(task: p.Task) -> NotRemade:
    """Return why a task that has no retry left may not run again."""
    if task.actor:
        return NotRemade.CALL_RETRIES_USED if task.retries else NotRemade.NO_CALL_RETRIES
    return NotRemade.RETRIES_USED if task.retries else NotRemade.NO_RETRIES
