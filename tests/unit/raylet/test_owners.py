"""Tests how a node finds the owners of moved ids. The machine runs on a scripted network."""

from collections import deque
from unittest import mock

import pytest

from roost import protocol as p
from roost_raylet.objects.copy_tracker import CopyTracker
from roost_raylet.objects.owners import Owners
from roost_raylet.ports import SLICE

ME, CREATOR, FIRST, SECOND = (p.node_ref(name, "there") for name in ("me", "c", "a", "b"))
ID = f"{CREATOR}/1"


class World:
    """The Network and the Loop of one node, whose creator has left."""

    me = ME

    def __init__(self):
        self.dead = {CREATOR: "it left"}
        self.death_of = self.dead.get
        # By node: its answers to FindOwner, of which the last is repeated.
        self.answers = {}
        # What the GCS lists, or None while it is away.
        self.listed = []
        self.due = deque()
        self.later_slices = []
        self.owners = Owners(self, self)
        self.listener = mock.Mock()
        self.owners.listeners.append(self.listener)

    def soon(self, callback, *arguments):
        self.due.append((callback, arguments))

    def in_slices(self, items, handle):
        handle(items[:SLICE])
        self.later_slices.append(items[SLICE:])

    def request(self, node, question, then):
        if node in self.dead:
            self.soon(then, None)
        elif isinstance(question, p.Ping):
            self.soon(then, p.Ack())
        else:
            answers = self.answers[node]
            self.soon(then, answers.pop(0) if len(answers) > 1 else answers[0])

    def list_owners(self, creator, then):
        if self.listed is not None:
            self.soon(then, self.listed)

    def settle(self):
        while self.due:
            callback, arguments = self.due.popleft()
            callback(*arguments)


@pytest.fixture
def world():
    return World()


def test_the_sender_of_a_reference_leads_to_its_owner_while_the_gcs_is_away(world):
    world.listed = None
    world.answers = {FIRST: [p.OwnerFound([], [SECOND])], SECOND: [p.OwnerFound([ID], [])]}
    world.owners.add(ID)
    world.settle()
    world.owners.sync([ID], synced := mock.Mock(), lead=FIRST)
    world.settle()
    assert (world.owners.owner_of(ID), synced.call_count) == (SECOND, 1)


def test_an_id_that_moves_to_a_node_which_has_been_asked_is_still_found(world):
    world.listed = [FIRST, SECOND]
    nothing = p.OwnerFound([], [])
    world.answers = {FIRST: [nothing, p.OwnerFound([ID], [])], SECOND: [nothing]}
    world.owners.add(ID)
    world.settle()
    world.listener.on_owner_changed.assert_called_once_with([ID])
    assert world.owners.owner_of(ID) == FIRST


def test_an_id_that_no_node_has_is_lost_with_the_death_of_its_creator(world):
    world.listed, world.answers = [FIRST], {FIRST: [p.OwnerFound([], [])]}
    world.owners.add(ID)
    world.settle()
    world.listener.on_owner_lost.assert_called_once_with([ID], "it left")


def test_a_sync_follows_an_id_that_the_slices_of_a_death_have_yet_to_reach(world):
    ids = [f"{CREATOR}/{number}" for number in range(SLICE + 1)]
    for key in ids:
        world.owners.set_owner(key, FIRST)
    world.dead[FIRST] = "it crashed"
    world.listed, world.answers = [SECOND], {SECOND: [p.OwnerFound(ids, [])]}
    world.owners.on_death(FIRST, "it crashed")
    (last,) = world.later_slices
    owners_when_synced = []
    world.owners.sync(last, lambda: owners_when_synced.extend(map(world.owners.owner_of, last)))
    world.settle()
    assert owners_when_synced == [SECOND]


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_miss_makes_a_new_owner_find_out_whether_a_copy_was_lost_during_the_move(
    world, is_stored
):
    world.send, holder_peers = mock.Mock(), mock.Mock()
    owner = CopyTracker(world, world.owners, world, lambda blob: False)
    holder = CopyTracker(holder_peers, mock.Mock(), world, lambda blob: is_stored)
    holder_peers.send = lambda node, lost: owner.on_copy_lost(FIRST, lost)
    owner.on_lost = mock.Mock()
    owner.take_ownership(ID, [FIRST])
    owner.find_copies(p.FindCopies(ID), mock.Mock())
    world.send.assert_called_once_with(FIRST, p.CheckCopy(ID))
    holder.on_check_copy(ME, p.CheckCopy(ID))
    assert owner.copies_of(ID) == ([FIRST] if is_stored else [])
    cause = f"node {p.id_of(FIRST)} lost it while its owner handed it over"
    assert owner.on_lost.call_args_list == ([] if is_stored else [mock.call([ID], cause)])


def test_a_move_is_reported_and_remembered_only_while_the_id_is_here(world):
    owners, other = world.owners, f"{FIRST}/1"
    owners.set_owner(ID, ME)
    owners.set_owner(other, SECOND)
    assert owners.creators(only_owned=True) == [CREATOR]
    assert owners.creators(only_owned=False) == [FIRST, CREATOR]
    assert (owners.remove(ID), owners.remove(other)) == (ME, SECOND)
    assert (owners.moved, owners.creators(only_owned=False)) == ({}, [])
