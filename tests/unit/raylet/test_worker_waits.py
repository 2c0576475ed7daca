"""Tests what a host reports of a waiting worker, with itself as the owner of the objects."""

import asyncio
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest

from roost import protocol as p
from roost.internal.reports_pb2 import HostedLease
from roost.internal.types_pb2 import Awaited
from roost_raylet.background import Background
from roost_raylet.home.actor_route import ActorRoute
from roost_raylet.home.backlog import TaskBacklog
from roost_raylet.home.task_state import PendingTask
from roost_raylet.home.tasks import Tasks
from roost_raylet.links.peers import Peers
from roost_raylet.objects.table import ObjectTable
from roost_raylet.reasons import worker_waits

ME = "me@here"
JOB = p.JobInfo("job", "", ME, p.JobOptions())


@pytest.fixture
async def node(monkeypatch):
    monkeypatch.setattr(worker_waits, "_ROUND_S", 0.001)
    background, numbers = Background(), itertools.count()
    peers = Peers(ME, "token", mock.Mock(), background)
    peers.routing.handlers[p.Push] = lambda *_: None
    objects = ObjectTable(peers, mock.Mock(), mock.Mock(), background)
    tasks, status = Tasks(peers, objects, background), HostedLease()
    tracer = worker_waits.WorkerWaits(peers, objects, mock.Mock(), background)
    peers.routing.answerers[p.TraceObjects] = tracer.answer
    peers.routing.handlers[p.Pinned] = objects.pins.on_pinned

    def admit(*inputs, **fields):
        ids = tuple(each.task.id for each in inputs)
        task = p.Task(f"{ME}/{next(numbers)}", "f", b"", 1, b"", ids, (), f"{ME}/code", **fields)
        tasks.admit(pending := PendingTask(task, JOB, "caller", 0))
        return pending

    def backlog(*pendings):
        made = TaskBacklog(pendings[0], tasks, mock.Mock(), mock.Mock(), mock.Mock())
        for pending in pendings:
            made.add(pending)
        return made

    async def shown():
        later = tracer.round + 4
        while tracer.round < later and not worker.is_idle:
            await asyncio.sleep(0.001)
        return status.awaited if status.HasField("awaited") else None

    worker = worker_waits.WorkerWait(tracer, "prefix", lambda: status)
    yield SimpleNamespace(
        tasks=tasks, admit=admit, backlog=backlog, worker=worker, status=status, shown=shown
    )
    await background.stop()


def stall(worker, *pendings):
    worker.watch(ids := [each.task.id for each in pendings])
    worker.on_stalled(p.Stalled(ids))


async def test_a_stall_follows_its_task_from_backlog_to_lease_and_is_cleared_at_once(node):
    backlog = node.backlog(first := node.admit(), node.admit())
    stall(node.worker, node.admit(node.admit(first)))
    assert await node.shown() == Awaited(demand_ids=[backlog.id], untimed=True)
    backlog.grant(7, ME, 1)
    assert await node.shown() == Awaited(lease_ids=[7], untimed=True)
    node.worker.on_stalled(p.Stalled([]))
    assert not node.status.HasField("awaited")


async def test_a_stall_names_nothing_that_is_ready_or_was_only_polled(node):
    polled, ready, missing = pendings = [node.admit() for _ in range(3)]
    backlogs = [node.backlog(each) for each in pendings]
    node.worker.watch([polled.task.id])
    assert await node.shown() == Awaited(demand_ids=[backlogs[0].id])
    stall(node.worker, ready, missing)
    node.worker.unwatch([ready.task.id])
    assert await node.shown() == Awaited(demand_ids=[backlogs[2].id], untimed=True)
    node.worker.leave()
    assert await node.shown() is None


async def test_a_call_gives_its_actor_and_what_the_call_ahead_of_it_lacks(node):
    backlog = node.backlog(lacking := node.admit())
    ahead, behind = node.admit(lacking, actor=f"{ME}/z"), node.admit(actor=f"{ME}/z")
    route = ActorRoute(ahead, node.tasks)
    route.enter(ahead)
    route.enter(behind)
    stall(node.worker, behind)
    assert await node.shown() == Awaited(demand_ids=[backlog.id, "z"], untimed=True)


async def test_the_report_stays_small_however_much_is_awaited(node):
    backlog = node.backlog(*(pendings := [node.admit() for _ in range(2000)]))
    for lease_id in range(1000):
        backlog.grant(lease_id, ME, 1)
    node.worker.watch([each.task.id for each in pendings])
    assert await node.shown() == Awaited(demand_ids=[backlog.id], lease_ids=range(64))
