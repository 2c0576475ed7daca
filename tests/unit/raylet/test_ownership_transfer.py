"""Tests to whom a leaving node offers its objects, and at what cost, on a scripted network."""

import asyncio
import itertools
from unittest import mock

from roost import protocol as p
from roost.protocol import Value
from roost_raylet.leaving.handover import Handover
from roost_raylet.leaving.ownership_transfer import OwnershipTransfer
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import SLICE

ME, FIRST, SECOND, THIRD, HEAD = (p.node_ref(name, "there") for name in ("me", "a", "b", "c", "h"))


class World:
    """The peers of a leaving node, of which each takes all that it is offered."""

    me = ME

    def __init__(self):
        self.death_of = {}.get
        self.send = mock.Mock()
        self.on_offer = lambda: None
        # By node: the objects that it was asked to copy.
        self.copied = {}
        self.objects = ObjectTable(self, mock.Mock(), mock.Mock(), mock.Mock())
        creations = mock.Mock(actors={})
        self.transfer = OwnershipTransfer(self, self.objects, mock.Mock(), creations, lambda: False)

    def lend(self, name, *nodes, value=Value(b"x")):  # noqa: B008
        key = f"{ME}/{name}"
        self.objects.create(key)
        if value:
            self.objects.fulfil(key, value)
        for node in nodes:
            self.objects.add_refs([key])
            self.objects.lent[node][key] = None
        return key

    async def ask(self, node, question):
        return p.NodeRole(has_drivers=False, is_head=False)

    def request(self, node, question, then):
        if isinstance(question, p.TakeOwnership):
            self.on_offer()
        elif question.to_copy:
            self.copied.setdefault(node, set()).update(question.to_copy)
        asyncio.get_running_loop().call_soon(then, p.Ack())

    async def update(self):
        await self.transfer.update(mock.AsyncMock(return_value=[HEAD]))


async def test_an_object_that_gets_its_value_during_a_move_still_goes_to_its_borrower():
    world = World()
    late = world.lend("late", FIRST, value=None)
    world.lend("early", FIRST)
    world.on_offer = lambda: world.objects.fulfil(late, Value(b"x"))
    await world.update()
    await world.update()
    assert world.objects.owners.owner_of(late) == FIRST


async def test_one_other_borrower_copies_each_object_with_what_it_contains():
    world = World()
    inner = world.lend("inner")
    shared = world.lend("shared", FIRST, SECOND, THIRD, value=Value(b"x", refs=(inner,)))
    paired = world.lend("paired", FIRST, THIRD)
    world.lend("alone", FIRST)
    await world.update()
    assert world.copied == {SECOND: {shared, inner}, THIRD: {paired}}


async def test_no_turn_of_the_loop_looks_at_all_that_a_node_borrows():
    world, turn, looks = World(), [0], {}
    for number in range(6 * SLICE):
        world.lend(number, FIRST, SECOND)
    is_due = world.transfer._is_due

    def counting(key):
        looks[turn[0]] = looks.get(turn[0], 0) + 1
        return is_due(key)

    world.transfer._is_due = counting
    update = asyncio.create_task(world.update())
    while not update.done():
        turn[0] += 1
        await asyncio.sleep(0)
    await update
    assert max(looks.values()) <= 2 * SLICE


async def test_a_handover_whose_attempts_are_costly_pauses_longer_between_them(monkeypatch):
    background = mock.Mock(spawn=asyncio.create_task, cpu_s=itertools.count(0, 0.01).__next__)
    sleep = mock.AsyncMock(side_effect=asyncio.CancelledError)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    transfer, blobs = mock.AsyncMock(), mock.Mock(primary_copies={})
    handover = Handover(transfer, mock.Mock(), blobs, mock.Mock(), mock.Mock(), background)
    await asyncio.wait([handover._task])
    sleep.assert_awaited_once_with(0.1)
