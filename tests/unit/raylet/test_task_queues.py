"""Tests a home's backlogs and routes against messages that come late, twice or out of order."""

import asyncio
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest

from roost import protocol as p
from roost.core.model.crash_loops import CRASHES_IN_A_LOOP
from roost.internal.calls_pb2 import Call
from roost.internal.reports_pb2 import NodeReport
from roost.internal.types_pb2 import Preference, TaskClass
from roost_raylet.background import Background
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.home import generators
from roost_raylet.home.actor_route import ActorRoute
from roost_raylet.home.backlog import SATURATING_QUEUE, TaskBacklog
from roost_raylet.home.task_state import PendingTask
from roost_raylet.home.tasks import Tasks
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import SLICE

ME, HOST = "me@here", "host@there"
JOB = p.JobInfo("job", "", ME, p.JobOptions())


@pytest.fixture
async def home():
    peers = mock.Mock(me=ME, **{"death_of.return_value": None})
    objects = ObjectTable(peers, mock.Mock(), mock.Mock(), Background())
    tasks, numbers = Tasks(peers, objects, Background()), itertools.count()

    def admit(name, inputs=(), **fields):
        task_id, code = f"{ME}/{next(numbers)}", f"{ME}/code"
        task = p.Task(task_id, name, b"", 1, b"", inputs, inputs, code, **fields)
        tasks.admit(pending := PendingTask(task, JOB, "caller", 0))
        return pending

    def pushed():
        """Return the name and grant of each task that was pushed since the last call."""
        sent = [each.args[1] for each in peers.send.call_args_list]
        peers.send.reset_mock()
        return [(push.task.name, push.grant) for push in sent if isinstance(push, p.Push)]

    def backlog(*pendings):
        made = TaskBacklog(pendings[0], tasks, mock.Mock(), mock.Mock(), mock.Mock())
        for pending in pendings:
            made.add(pending)
        return made

    def value(pending):
        return objects.value_of(pending.task.id)

    return SimpleNamespace(
        peers=peers, tasks=tasks, admit=admit, pushed=pushed, backlog=backlog, value=value
    )


def done(queue, grant, pending, duration_s=0.0001, data=b""):
    finished = p.Finished(pending.task.id, [p.Value(data)], duration_s)
    return queue.on_done(p.Done(queue.id, grant, finished))


async def test_deeper_tasks_go_first_and_name_the_backlog(home):
    backlog = home.backlog(home.admit("old"), home.admit("deep", depth=2), home.admit("new"))
    report = backlog.describe()
    assert (report.wanted, report.name, report.depth) == (3, "deep", 2)
    for lease_id in (1, 2, 3):
        backlog.grant(lease_id, HOST, 1)
    assert home.pushed() == [("deep", 1), ("old", 2), ("new", 3)]


async def test_a_later_group_or_actor_is_ordered_behind_tasks_that_joined_a_reported_backlog(home):
    reporter = Reporter(mock.AsyncMock(), "me", NodeReport, Background())
    first = home.admit("first")
    backlog = TaskBacklog(first, home.tasks, reporter, mock.Mock(), mock.Mock())
    backlog.add(first)
    await reporter.send(NodeReport())
    assert reporter.order_after_backlogs(Call()).after.number == 1
    backlog.add(home.admit("second"))
    assert reporter.order_after_backlogs(Call()).after.number == 2


async def test_tasks_queue_on_a_worker_only_while_they_prove_short_and_stay_wanted(home):
    a, b, c, d, _ = pendings = [home.admit(name) for name in "abcde"]
    backlog = home.backlog(*pendings)
    backlog.grant(1, HOST, 1)
    done(backlog, 1, a, duration_s=1)
    assert home.pushed() == [("a", 1), ("b", 1)]
    done(backlog, 1, b)
    assert (home.pushed(), backlog.wanted) == ([("c", 1), ("d", 1)], 3)
    backlog.on_returned(p.TasksReturned(backlog.id, 1, [d.task.id]))
    assert (home.pushed(), backlog.wanted) == ([], 3)
    backlog.grant(2, HOST, 2)
    assert home.pushed() == [("d", 2)]
    assert not done(backlog, 1, d)
    assert done(backlog, 1, c)


async def test_a_recalled_lease_is_held_until_its_task_ends_and_takes_no_other(home):
    backlog = home.backlog(first := home.admit("first"), home.admit("second"))
    backlog.grant(1, HOST, 1)
    backlog.recall(1)
    assert list(backlog.leases) == [1]
    done(backlog, 1, first)
    assert (list(backlog.leases), home.pushed()) == ([], [("first", 1)])


async def test_a_result_from_a_lost_lease_does_not_count(home):
    backlog = home.backlog(pending := home.admit("task", retries=1))
    backlog.grant(1, HOST, 1)
    backlog.on_death(HOST, "its node died")
    backlog.grant(2, HOST, 2)
    assert not done(backlog, 1, pending, data=b"late")
    backlog.on_death(HOST, "its node died")
    assert home.value(pending).failure is p.Failure.NODE_DIED
    assert backlog.wanted == 0


@pytest.mark.parametrize("crashed", [False, True])
async def test_only_a_worker_s_own_crash_counts_towards_a_loop(home, crashed):
    backlog = home.backlog(pending := home.admit("task", retries=-1))
    for grant in range(1, CRASHES_IN_A_LOOP + 1):
        backlog.grant(grant, HOST, grant)
        backlog.on_lost(p.GrantLost(backlog.id, grant, [pending.task.id], "", crashed=crashed))
    assert len(backlog.paused) == crashed


async def test_a_superseded_incarnation_cannot_answer(home):
    pending = home.admit("call", actor=f"{ME}/actor", retries=1)
    route = ActorRoute(pending, home.tasks)
    route.enter(pending)
    route.add(pending)
    route.on_alive(HOST, 1)
    route.on_alive("other@there", 2)
    assert home.pushed() == [("call", 1), ("call", 2)]
    assert not done(route, 1, pending, data=b"old")
    route.on_lost(p.GrantLost(route.id, 1, [pending.task.id], "late news"))
    assert done(route, 2, pending, data=b"new")
    assert home.value(pending).data == b"new"


async def test_calls_that_never_reached_a_crashed_actor_go_to_the_next_one_in_order(home):
    calls = [home.admit(name, actor=f"{ME}/actor") for name in ("crash", "b", "c", "d")]
    route = ActorRoute(calls[0], home.tasks)
    route.on_alive(HOST, 1)
    for pending in calls:
        if pending.task.name == "d":
            route.on_lost(p.GrantLost(route.id, 1, [calls[0].task.id], "it crashed"))
        route.enter(pending)
        route.add(pending)
    home.pushed()
    route.on_alive(HOST, 2)
    assert home.pushed() == [("b", 2), ("c", 2), ("d", 2)]
    assert home.value(calls[0]).failure is p.Failure.ACTOR_DIED


@pytest.mark.parametrize(
    ("preference", "reused"),
    [
        (Preference(spread=True), False),
        (Preference(node_id="other", spills=True), False),
        (Preference(node_id="host", spills=True), True),
        (Preference(node_id="gone"), True),
    ],
)
async def test_a_lease_is_reused_unless_the_gcs_might_choose_a_better_node(
    home, preference, reused
):
    first, second = home.admit("first"), home.admit("second")
    first.task.task_class = TaskClass(preference=preference).SerializeToString()
    backlog = home.backlog(first, second)
    backlog.grant(1, HOST, 1)
    done(backlog, 1, first)
    assert (("second", 1) in home.pushed(), 1 in backlog.leases) == (reused, reused)


async def test_a_long_spread_queue_reuses_its_leases_one_task_at_a_time(home):
    pendings = [home.admit(str(n)) for n in range(SATURATING_QUEUE + 2)]
    pendings[0].task.task_class = TaskClass(preference={"spread": True}).SerializeToString()
    backlog = home.backlog(*pendings)
    backlog.grant(1, HOST, 1)
    done(backlog, 1, pendings[0])
    done(backlog, 1, pendings[1])
    assert (home.pushed(), backlog.leases) == ([("0", 1), ("1", 1)], {})


async def test_a_failed_environment_fails_the_queue_with_no_retry_and_leaves_running_tasks(home):
    running, *others = [home.admit(name, retries=3) for name in "abc"]
    backlog = home.backlog(running, *others)
    backlog.grant(1, HOST, 1)
    backlog.grant(2, HOST, 1)
    backlog.on_lost(p.GrantLost(backlog.id, 2, [], "no such", failure=p.Failure.ENVIRONMENT_FAILED))
    assert [home.value(each).failure for each in others] == [p.Failure.ENVIRONMENT_FAILED] * 2
    assert (home.value(running), backlog.wanted) == (None, 1)


async def test_a_stream_pauses_at_its_cap_and_the_driver_is_told(home, monkeypatch):
    monkeypatch.setattr(generators, "MAX_UNREAD_BYTES", 10)
    stream = home.admit("endless", yields=p.Yields(p.Returns.STREAMING)).stream
    granted = []
    stream.await_capacity(0, granted.append)
    assert [stream.add(index, p.Value(b"12345")) for index in (0, 0, 1)] == [True, False, True]
    stream.await_capacity(2, granted.append)
    assert granted == [p.StreamCapacity(p.WINDOW_ITEMS)]
    assert "endless() has too many unread items" in home.peers.send.call_args.args[1].text
    stream.read(1)
    assert granted[1:] == [p.StreamCapacity(2 + p.WINDOW_ITEMS)]


async def later_turns():
    for _ in range(5):
        await asyncio.sleep(0)


@pytest.mark.parametrize("waits_for", ["the actor", "an input"])
async def test_a_long_queue_of_calls_goes_out_in_order_over_several_turns(home, waits_for):
    gate = home.admit("gate")
    first = home.admit("0", (gate.task.id,), actor=f"{ME}/actor")
    route = ActorRoute(first, home.tasks)

    def submit(pending):
        route.enter(pending)
        home.tasks.await_inputs(pending, route.add)

    steps = [lambda: route.on_alive(HOST, 1), lambda: home.tasks.finish(gate, [p.Value()])]
    early, late = steps if waits_for == "an input" else reversed(steps)
    submit(first)
    early()
    for number in range(1, SLICE + 10):
        submit(home.admit(str(number), actor=route.actor))
    late()
    assert len(pushed := home.pushed()) == SLICE
    submit(home.admit(str(SLICE + 10), actor=route.actor))
    await later_turns()
    assert [int(name) for name, _ in pushed + home.pushed()] == list(range(SLICE + 11))


async def test_the_many_tasks_that_need_one_input_hear_of_it_over_several_turns(home):
    gate, other, ready = home.admit("gate"), home.admit("other"), []
    waiting = [home.admit("next", (gate.task.id,)) for _ in range(SLICE + 1)]
    waiting.append(home.admit("last", (other.task.id,)))
    for pending in waiting:
        home.tasks.await_inputs(pending, ready.append)
    home.tasks.finish(gate, [p.Value()])
    home.tasks.finish(other, [p.Value()])
    assert len(ready) == SLICE
    await later_turns()
    assert ready == waiting


async def test_cancelling_a_task_reaches_all_its_unfinished_children_and_no_others(home):
    children = [home.admit("child", parent="parent") for _ in range(SLICE + 2)]
    stranger = home.admit("stranger", parent="another")
    home.tasks.finish(children[0], [p.Value()])
    home.tasks.cancel_children(p.Cancel("parent", force=False, recursive=True))
    await later_turns()
    assert list(map(home.value, children)) == [p.Value()] + [p.CANCELLED] * (SLICE + 1)
    assert home.value(stranger) is None


async def test_tasks_in_a_long_queue_share_the_fields_that_are_equal(home):
    def admit(number):
        environment = p.Environment({"N": str(number)})
        return home.admit(f"task {number}", environment=environment).task

    *_, first, second, other = [admit(1) for _ in range(SLICE)] + [admit(2)]
    assert first.name is second.name
    assert first.code is second.code
    assert first.environment is second.environment
    assert (other.name, other.environment.env_vars) == ("task 2", {"N": "2"})
