"""Tests that a raylet which raises on a peer's message or question leaves nobody waiting."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from roost import protocol as p
from roost_raylet.background import Background
from roost_raylet.handler_faults import HandlerFaults
from roost_raylet.home.backlog import TaskBacklog
from roost_raylet.home.task_state import PendingTask
from roost_raylet.home.tasks import Tasks
from roost_raylet.links.peers import PeerFault, Peers
from roost_raylet.objects.awaiting import ready
from roost_raylet.objects.table import ObjectTable

ME = "me@here"


def broken(*_):
    raise KeyError("a bug")


@pytest.fixture
async def node():
    """A node that is its own host, with one task that waits for a lease."""
    background = Background()
    peers = Peers(ME, "token", mock.Mock(), background)
    objects = ObjectTable(peers, mock.MagicMock(), mock.Mock(), background)
    tasks = Tasks(peers, objects, background)
    peers.routing.on_fault = HandlerFaults(peers, objects, tasks).fail_dependents
    peers.routing.handlers[p.Done] = tasks.on_done
    task = p.Task(f"{ME}/1", "f", b"", 1, b"", (), (), f"{ME}/code")
    tasks.admit(pending := PendingTask(task, p.JobInfo("job", "", ME, p.JobOptions()), "caller", 0))
    backlog = TaskBacklog(pending, tasks, mock.Mock(), mock.Mock(), mock.Mock())
    tasks.queues[backlog.id] = backlog
    backlog.add(pending)
    yield SimpleNamespace(peers=peers, objects=objects, tasks=tasks, backlog=backlog, task=task)
    await background.stop()


@pytest.mark.parametrize("faulty", [p.Push, p.Done])
async def test_a_task_fails_with_the_fault(node, faulty):
    def run(home, push):
        node.peers.send(home, p.Done(push.demand, push.grant, p.Finished(push.task.id, [], 0.0)))

    node.peers.routing.handlers[p.Push] = run
    node.peers.routing.handlers[faulty] = broken
    node.backlog.grant(7, ME, 1)
    value = await asyncio.wait_for(ready(node.objects, node.task.id), 10)
    assert value.failure
    assert f"failed to handle {faulty.__name__}: KeyError('a bug')" in value.data.decode()
    assert not (node.tasks.any_unfinished or node.backlog.wanted)


async def test_the_rest_of_a_batch_is_still_handled(node):
    node.peers.routing.handlers[p.Unpin] = broken
    node.peers.send(ME, p.Unpin(1))
    assert await asyncio.wait_for(node.peers.ask(ME, p.Ping()), 10) == p.Ack()


async def test_a_question_whose_answer_fails_raises_at_its_asker(node):
    node.peers.routing.answerers[p.FindCopies] = mock.AsyncMock(side_effect=broken)
    with pytest.raises(PeerFault, match="failed to handle FindCopies"):
        await asyncio.wait_for(node.peers.ask(ME, p.FindCopies("blob")), 10)


async def test_every_part_hears_of_a_death_though_one_fails(node):
    node.peers.routing.death_steps = (broken, heard := mock.Mock())
    node.peers.record_death("other@there", "it crashed")
    heard.assert_called_once()
