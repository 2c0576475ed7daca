"""Tests the raylet's simulator by planting bugs of the kinds that raylets have had.

It must catch each.
"""

import re

import pytest

from roost.internal.reports_pb2 import TaskWait
from roost.protocol.resumable import StreamSender
from roost.sdk.client.group_order import GroupOrder
from roost_raylet.home.actor_route import ActorRoute
from roost_raylet.home.backlogs import Backlogs
from roost_raylet.home.results import Results
from roost_raylet.home.task_state import PendingTask
from roost_raylet.leaving.ownership_transfer import OwnershipTransfer
from roost_raylet.objects.copy_tracker import CopyTracker
from roost_raylet.objects.lending import Lending
from roost_raylet.objects.lineage import Lineage
from roost_raylet.objects.pins import Pins
from roost_raylet.reasons.locating import WaitLocator
from tests.raylet_simulator.run import simulate
from tests.raylet_simulator.style import THEMES

MOST_SEEDS = 400
# The planted bugs, each with the words of the check that must catch it.
BUGS = []


def caught_by(words, theme):
    """Register a planted bug. Only the seeds of one theme are tried, to save time."""
    return lambda plant: BUGS.append(pytest.param(plant, words, theme, id=plant.__name__))


def wrap(patch, owner, name, wrapper):
    """Replace a function by a wrapper, which gets the real function and then its arguments."""
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: wrapper(real, *arguments))


def skip(patch, owner, name):
    patch.setattr(owner, name, lambda *arguments: None)


@caught_by("got OBJECT_LOST", "handover")
def a_reference_on_its_way_is_not_pinned(patch):
    skip(patch, Pins, "pin")


@caught_by("something is left", "lineage")
def a_dead_node_goes_on_borrowing(patch):
    skip(patch, Lending, "on_death")


@caught_by("still has the blobs", "lineage")
def a_freed_blob_keeps_its_copies(patch):
    skip(patch, CopyTracker, "free")


@caught_by("more often than it may", "actors")
def a_retry_is_not_counted(patch):
    patch.setattr(PendingTask, "use_retry", lambda pending: not pending.cancelled)


@caught_by("a wait never ends", "lineage")
def a_backlog_does_not_hear_of_a_death(patch):
    skip(patch, Backlogs, "on_death")


@caught_by("out of order", "actors")
def lost_calls_are_sent_again_backwards(patch):
    def lose_incarnation(real, route, *arguments):
        route.pushed = dict(reversed(route.pushed.items()))
        real(route, *arguments)

    wrap(patch, ActorRoute, "lose_incarnation", lose_incarnation)


@caught_by("wrong value|ended after", "generators")
def a_retried_generator_repeats_its_items(patch):
    def on_yielded(real, results, pending, index, value):
        real(results, pending, pending.stream.count if pending.stream else index, value)

    wrap(patch, Results, "on_yielded", on_yielded)


@caught_by("got NOT_REMADE", "lineage")
def lineage_forgets_the_retries(patch):
    def add_result(real, lineage, object_id, task, job, retries, actor):
        real(lineage, object_id, task, job, 0, actor)

    wrap(patch, Lineage, "add_result", add_result)


@caught_by("got OWNER_DIED|lost after its handover", "handover")
def a_node_leaves_before_its_objects_have_moved(patch):
    patch.setattr(OwnershipTransfer, "is_complete", True)
    patch.setattr(OwnershipTransfer, "_is_due", lambda *arguments: False)


@caught_by("no reason", "lineage")
def a_waiting_task_has_no_reason(patch):
    async def locate_task(*arguments):
        return TaskWait()

    patch.setattr(WaitLocator, "locate_task", locate_task)


@caught_by("a wait never ends|died with no cause", "links")
def what_a_broken_connection_lost_is_not_sent_again(patch):
    patch.setattr(StreamSender, "to_resend", lambda sender: [])


@caught_by("got (REFUSED|GROUP_REMOVED)", "links")
def a_task_overtakes_the_creation_of_its_group(patch):
    patch.setattr(GroupOrder, "holds_on", lambda *arguments: [])


@caught_by("logged an error", "mixed")
def a_handler_raises(patch):
    wrap(patch, Pins, "unpin", lambda real, *arguments: (real(*arguments), real(*arguments)))


@pytest.mark.parametrize(("plant", "words", "theme"), BUGS)
def test_it_is_caught(plant, words, theme, monkeypatch):
    plant(monkeypatch)
    others = []
    for seed in range(list(THEMES).index(theme), MOST_SEEDS * len(THEMES), len(THEMES)):
        try:
            simulate(seed)
        except AssertionError as error:
            if re.search(words, str(error)):
                return
            others.append(str(error))
    pytest.fail(f"no seed failed with {words!r}; the other failures were {others}")
