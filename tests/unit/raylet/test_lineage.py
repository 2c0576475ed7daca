"""Tests what an owner keeps so as to make results again, and that it keeps nothing else."""

import itertools
from collections import deque
from unittest import mock

import pytest

from roost import protocol as p
from roost.task_records.rows import unpack_levels
from roost_raylet.home.reconstruction import Reconstruction
from roost_raylet.home.task_state import PendingTask, TaskState
from roost_raylet.home.tasks import Tasks
from roost_raylet.objects.freeing import Freeing
from roost_raylet.objects.losses import Losses
from roost_raylet.objects.table import ObjectTable

ME, HOST = "me@here", "host@there"
JOB = p.JobInfo("job", "", ME, p.JobOptions())


class Owner:
    """A real table, tasks and reconstruction. Each task that has its inputs runs in `settle`."""

    def __init__(self):
        self.due, self.runs, self.blobs = deque(), [], {}
        self._numbers = itertools.count()
        self.peers = peers = mock.Mock(me=ME, **{"death_of.return_value": None})
        loop = mock.Mock(
            soon=self.due.append,
            in_slices=lambda items, handle: handle(items),
            now_us=lambda: 0,
        )
        blobs = mock.Mock(
            is_stored_here=lambda blob: False,
            own=lambda value: self.blobs.update({value.blob: None}),
            free=lambda value: self.blobs.pop(value.blob, None),
        )
        values = mock.Mock(
            size_of=lambda value: len(value.data), count=lambda _: True, free=lambda _: None
        )
        self.objects = ObjectTable(peers, blobs, values, loop)
        self.lineage, self.tasks = self.objects.lineage, Tasks(peers, self.objects, loop)
        self.losses = Losses(peers, self.objects, blobs)
        self.freeing = Freeing(self.objects, self.losses, mock.Mock())
        reconstruction = Reconstruction(
            peers, self.objects, self.freeing, self.tasks, mock.Mock(), self._start, self._start
        )
        self.objects.on_missing = reconstruction.review_later
        self.code = self.put(p.Value(b"code"))

    def new_id(self):
        return f"{ME}/{next(self._numbers):012x}"

    def large(self, size_bytes=10**6, refs=()):
        return p.Value(refs=refs, blob=self.new_id(), node=HOST, blob_bytes=size_bytes)

    def put(self, value):
        self.objects.create(object_id := self.new_id())
        self.objects.fulfil(object_id, value)
        return object_id

    def call(self, *inputs, name="large", arguments=b"", keep_inputs=False):
        """Run a task, and unless told otherwise drop the caller's references to its inputs."""
        task = p.Task(self.new_id(), name, b"", 1, arguments, inputs, inputs, self.code, retries=3)
        self._start(PendingTask(task, JOB, "caller", 0))
        if not keep_inputs:
            self.drop(*inputs)
        self.settle()
        return task.id

    def drop(self, *ids):
        self.objects.remove_refs(ids)

    def lose(self, *ids):
        self.losses.on_blobs_lost([self.objects.value_of(key).blob for key in ids], "a crash")
        self.settle()

    def error(self, object_id):
        value = self.objects.value_of(object_id)
        return value.data.decode() if value.failure is p.Failure.NOT_REMADE else None

    def settle(self):
        while self.due:
            self.due.popleft()()

    def is_empty(self):
        """True if nothing is left once the function's object has been dropped too."""
        self.drop(self.code)
        lineage = self.lineage
        left = self.objects._entries, self.objects.object_of_blob, self.objects.lost, self.blobs
        return not any((*left, lineage.tracked, lineage.records_bytes, lineage.kept_bytes))

    def _start(self, pending):
        if self.tasks.admit(pending):
            self.tasks.await_inputs(pending, lambda _: self.due.append(lambda: self._run(pending)))

    def _run(self, pending):
        if pending.state is TaskState.WAITING:
            self.runs.append(pending.task.id)
            is_small = pending.task.name == "small"
            values = [p.Value(b"small") if is_small else self.large()]
            self.tasks.on_answered(pending, p.Finished(pending.task.id, values, duration_s=2.0))


@pytest.fixture
def owner():
    return Owner()


def test_a_chain_too_long_for_recursion_is_made_again_in_order_and_then_freed(owner):
    last = owner.call()
    for _ in range(3000):
        last = owner.call(last)
    first_runs, owner.runs = owner.runs, []
    assert len(owner.blobs) == 1
    owner.lose(last)
    assert owner.runs == first_runs
    assert list(owner.blobs) == [owner.objects.value_of(last).blob]
    owner.drop(last)
    assert owner.is_empty()


def test_a_task_that_runs_again_counts_once_and_so_does_its_duration(owner):
    owner.lose(owner.call())
    (batch,) = owner.tasks.records.take([], [])
    (counts,) = unpack_levels(batch.levels).counts
    assert (len(owner.runs), counts.submitted, counts.finished, counts.total_s) == (2, 1, 1, 2.0)


def test_results_that_are_small_or_dropped_leave_nothing(owner):
    small = owner.call(owner.call(), name="small")
    assert not owner.lineage.tracked
    for _ in range(100):
        owner.drop(owner.call(owner.call(owner.put(owner.large()))))
    owner.drop(small)
    assert owner.is_empty()


def test_a_kept_value_keeps_neither_the_large_results_nor_the_actors_inside_it(owner):
    inner, actor = owner.call(), owner.put(p.Value())
    outer = owner.put(p.Value(b"list", (inner, actor)))
    owner.drop(inner, actor)
    result = owner.call(outer)
    assert len(owner.blobs) == 1
    assert not owner.objects.has_value(actor)
    owner.runs.clear()
    owner.lose(result)
    assert sorted(owner.runs) == [inner, result]
    owner.drop(result)
    assert owner.is_empty()


def test_past_the_cap_the_oldest_records_go_and_the_error_says_so(owner):
    owner.lineage.records_cap_bytes = 100_000
    results = [owner.call(arguments=bytes(10_000)) for _ in range(20)]
    assert 80_000 < owner.lineage.records_bytes <= 100_000
    owner.lose(results[0], results[-1])
    assert "the cap on lineage" in owner.error(results[0])
    assert owner.objects.value_of(results[-1]).blob
    owner.drop(*results)
    assert owner.is_empty()


def test_an_endless_chain_stays_under_the_cap(owner):
    owner.lineage.records_cap_bytes = 100_000
    last = owner.call()
    for _ in range(500):
        last = owner.call(last)
    assert len(owner.lineage.tracked) < 60
    owner.lose(last)
    assert "the cap on lineage" in owner.error(last)
    owner.drop(last)
    assert owner.is_empty()


def test_kept_inputs_have_a_cap_that_counts_only_those_with_no_reference(owner):
    owner.lineage.kept_cap_bytes = 3_500_000
    shared = owner.put(owner.large(10**9))
    from_shared = owner.call(shared, keep_inputs=True)
    results = [owner.call(owner.put(owner.large())) for _ in range(5)]
    assert len(owner.blobs) == 2 + 5 + 3
    owner.lose(from_shared, *results)
    assert [bool(owner.error(each)) for each in (from_shared, *results)] == [0, 1, 1, 0, 0, 0]
    assert "the cap on lineage" in owner.error(results[0])
    owner.drop(shared, from_shared, *results)
    assert owner.is_empty()


def test_a_kept_input_that_is_lost_fails_what_is_made_from_it(owner):
    value = owner.large()
    result = owner.call(owner.put(value))
    owner.losses.on_blobs_lost([value.blob], "a crash")
    owner.lose(result)
    assert "it came from put()" in owner.error(result)
    owner.drop(result)
    assert owner.is_empty()


def test_an_input_that_is_dropped_before_it_has_a_value_gets_a_record_and_is_not_kept(owner):
    slow = p.Task(owner.new_id(), "large", b"", 1, b"", (), (), owner.code, retries=3)
    owner.tasks.admit(pending := PendingTask(slow, JOB, "caller", 0))
    result = owner.call(owner.put(p.Value(b"list", (slow.id,))))
    owner.drop(slow.id)
    owner.tasks.finish(pending, [owner.large()])
    assert list(owner.blobs) == [owner.objects.value_of(result).blob]
    assert owner.lineage.origin_of(slow.id).task is slow
    owner.drop(result)
    assert owner.is_empty()


def test_a_jobs_end_frees_what_was_kept_for_its_results(owner):
    result = owner.call(owner.put(owner.large()))
    owner.tasks.end_job(JOB.id, "its driver left")
    assert len(owner.blobs) == 1
    owner.lose(result)
    assert "the job of large() has ended" in owner.error(result)
    owner.drop(result)
    assert owner.is_empty()


def test_a_rerun_that_nobody_needs_is_withdrawn_and_uses_no_retry(owner):
    first = owner.call()
    result = owner.call(first, keep_inputs=True)
    owner.losses.on_blobs_lost([owner.objects.value_of(first).blob], "a crash")
    owner.runs.clear()
    owner.due.popleft()()
    # The rerun has been admitted, and its run comes after the review.
    owner.drop(first)
    owner.due.rotate(1)
    owner.settle()
    assert (owner.runs, owner.lineage.record_of(first).retries) == ([], 3)
    owner.drop(result)
    assert owner.is_empty()


@pytest.mark.parametrize("inner_value", ["small", "large", "none yet"])
def test_an_unfinished_result_inside_the_arguments_is_there_for_a_rerun(owner, inner_value):
    inner = PendingTask(p.Task(owner.new_id(), "f", b"", 1, b"", (), (), owner.code), JOB, "", 0)
    inner.retries = 1
    owner.tasks.admit(inner)
    outer = p.Task(owner.new_id(), "g", b"", 1, b"", (), (inner.task.id,), owner.code, retries=1)
    owner._start(PendingTask(outer, JOB, "caller", 0))
    owner.drop(inner.task.id)
    owner.settle()
    value = owner.large() if inner_value == "large" else p.Value(b"small")
    if inner_value != "none yet":
        owner.tasks.finish(inner, [value])
    # This is what a rerun of the outer task does.
    owner.objects.add_refs(outer.refs)
    owner.settle()
    if inner_value == "none yet":
        owner.tasks.finish(inner, [value])
    assert not owner.objects.value_of(inner.task.id).failure
    owner.drop(inner.task.id, outer.id)
    assert owner.is_empty()


@pytest.mark.parametrize(
    ("value", "is_kept"),
    [(None, True), (p.Value(b"small"), True), (p.Value(), False)],
    ids=["unfinished", "small", "an actor's handle"],
)
def test_another_owners_unread_object_inside_the_arguments_stays_borrowed(owner, value, is_kept):
    def sent():
        return [call.args[1] for call in owner.peers.send.call_args_list]

    borrowed = f"{HOST}/{7:012x}"
    task = p.Task(owner.new_id(), "g", b"", 1, b"", (), (borrowed,), owner.code, retries=1)
    owner._start(PendingTask(task, JOB, "caller", 0))
    owner.settle()
    assert sent() == [p.Borrow(borrowed), p.RequestValue(borrowed)]
    if value:
        owner.objects.on_ready(HOST, p.Ready(borrowed, value))
    assert (p.Unborrow(borrowed) not in sent()) == is_kept
    owner.drop(task.id)
    assert sent()[2:] == [p.Unborrow(borrowed)]
    assert owner.is_empty()


def test_a_value_that_is_lost_while_it_is_handed_over_fails_at_its_new_owner(owner):
    moved = f"{HOST}/object"
    owner.objects.take_ownership({moved: owner.large()}, HOST)
    owner.losses.on_values_lost(HOST, p.ValuesLost([moved]))
    owner.settle()
    assert "handed it over" in owner.error(moved)


def test_a_freed_result_lets_go_of_its_record_and_of_the_inputs_that_it_kept(owner):
    result = owner.call(owner.put(owner.large()))
    owner.freeing.free([result])
    owner.settle()
    assert owner.objects.value_of(result).failure is p.Failure.FREED
    assert (owner.runs, owner.blobs, owner.lineage.tracked) == ([result], {}, {})
    owner.drop(result)
    assert owner.is_empty()


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_freed_input_is_made_again_for_a_lost_result_unless_it_was_put(owner, is_dropped):
    inputs = [owner.call(), owner.put(owner.large())]
    results = [owner.call(each, keep_inputs=True) for each in inputs]
    owner.freeing.free(inputs)
    owner.drop(*inputs * is_dropped)
    owner.runs.clear()
    owner.lose(*results)
    assert owner.runs == [inputs[0], results[0]]
    assert "internal.free()" in owner.error(results[1])
    owner.drop(*results, *inputs * (not is_dropped))
    assert owner.is_empty()
