"""Tests that locating a task stays cheap along a chain, and blames no node for being busy."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from roost import protocol as p
from roost_raylet.background import Background
from roost_raylet.home.task_state import PendingTask
from roost_raylet.home.tasks import Tasks
from roost_raylet.links.peers import Peers
from roost_raylet.objects.table import ObjectTable
from roost_raylet.reasons import locating

ME = "me@here"


@pytest.fixture
async def node():
    background = Background()
    peers = Peers(ME, "token", mock.Mock(), background)
    objects = ObjectTable(peers, mock.MagicMock(), mock.Mock(), background)
    tasks, locator = (
        Tasks(peers, objects, background),
        locating.WaitLocator(peers, objects, mock.Mock(), background),
    )
    yield SimpleNamespace(peers=peers, objects=objects, tasks=tasks, locator=locator)
    await background.stop()


def submit_chain(tasks, length):
    chain, inputs = [], ()
    for index in range(length):
        task = p.Task(f"{ME}/{index}", f"step{index}", b"", 1, b"", inputs, inputs, f"{ME}/code")
        tasks.admit(
            pending := PendingTask(task, p.JobInfo("job", "", ME, p.JobOptions()), "caller", 0)
        )
        tasks.await_inputs(pending, lambda _: None)
        chain.append(pending)
        inputs = (task.id,)
    return chain


async def test_a_chain_is_followed_once_for_all_of_its_tasks(node):
    chain = submit_chain(node.tasks, 300)
    with mock.patch.object(
        node.objects, "producer_of", wraps=node.objects.producer_of
    ) as producer_of:
        waits = [await node.locator.locate_task(pending) for pending in chain]
    assert waits[-1].input == "the result of step298(), which in turn needs the result of step0()"
    assert producer_of.call_count < 10 * len(chain)

    node.tasks.finish(chain[0], [p.Value()])
    assert (await node.locator.locate_task(chain[-1])).input.endswith("the result of step1()")


async def test_a_node_that_acknowledges_but_answers_late_is_not_unreachable(node, monkeypatch):
    monkeypatch.setattr(locating, "_PEER_TIMEOUT_S", 0.01)
    monkeypatch.setattr(node.peers, "ask", lambda *_: asyncio.Event().wait())
    (progress,) = await node.locator.progress("other@there", [("backlog", 1)])
    assert progress.reasons[p.ANY_GROUP].outlook == "coming"
