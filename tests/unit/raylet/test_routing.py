"""Tests that a node has a handler for every message and question that another raylet may send."""

from unittest import mock

import pytest

from roost import protocol as p
from roost.internal.types_pb2 import NodeInfo
from roost_raylet.node import MachineParts, RayletNode

# What passes only between a raylet and one of its processes. All else is in the routing table.
PROCESS_MESSAGES = """
    AbandonBlob ActorConstructed AddRef Attach BlobUnreadable Blocked ConstructActor CreateActor
    Exiting Finished Goodbye InputLost Install ItemsRead LeaseStarted Put RemoveRefs RetireActor Run
    Preempt
    ActorChanged RunCommand Stalled StartLease StartWorker Submit Unpack Watch WatchGroup Welcome
    AskStacks DriverOutput MetricsChanged OwnStacks Printed
"""
PROCESS_QUESTIONS = """
    AllocateBlob AwaitFreed CallGcs FreeObjects GetClusterId KillActor ListReruns WatchActor
    RelayCall WhyActor WhyGroup WhyObject
"""


@pytest.fixture
async def routing(tmp_path):
    forks = mock.Mock(folder=tmp_path)
    store, backups, leader = mock.MagicMock(), mock.Mock(), mock.Mock()
    machine = MachineParts(
        store, backups, None, leader, forks, mock.Mock(), tmp_path, "token", None, 2**20
    )
    return RayletNode(NodeInfo(id="me", address="here:1"), machine).peers.routing


def names(kinds):
    return {kind.__name__ for kind in kinds}


async def test_every_message_between_raylets_has_a_handler(routing):
    expected = names(p.Message.__subclasses__()) - set(PROCESS_MESSAGES.split())
    assert names(routing.handlers) == expected


async def test_every_question_between_raylets_has_an_answerer(routing):
    expected = names(p.Question.__subclasses__()) - set(PROCESS_QUESTIONS.split())
    assert names(routing.answerers) == expected
