"""Decides whether the faults of a run explain an error, by the rules that the manual promises.

Where a process cannot see what a raylet did, such as whether a task was on its way to a node that
died, the doubt counts for the raylet. Calls with unlimited retries leave no such doubt.
"""

import re

from msgspec import msgpack

from roost import protocol as p
from roost.core.model.crash_loops import CRASHES_IN_A_LOOP
from roost.protocol import Failure

_CRASHES = (Failure.WORKER_CRASHED, Failure.NODE_DIED)
_ACTOR_DEATHS = (Failure.ACTOR_DIED, Failure.ACTOR_PREEMPTED, Failure.ACTOR_INIT_FAILED)
# A reason may take this long to reach its reader.
_REASON_DELAY_S = 1.0
# Only a reason's words name its worker or node. They are the same inside a RECONSTRUCTING.
_CRASH_LOOP = re.compile(r"crashed (\d+) times in a row\. The last time, its worker \(pid (\d+) ")
_UNREACHABLE = re.compile(r"Node (\S+) does not answer at (\S+)\. ")


class Excuses:
    """The rules for each kind of failure, over the ledger's facts."""

    def __init__(self, ledger):
        self._ledger = ledger

    @property
    def any_loss(self):
        """True if a value may have been lost, with its node or with its file."""
        return self._any_crash or bool(self._ledger.lost_files)

    @property
    def _any_crash(self):
        """True if any node has gone without handing everything over."""
        return not all(self._ledger.gone.values())

    def explain(self, object_id, value):
        """True if an object may have this failure, of its own or from an input of its call."""
        if value.failure is Failure.RAISED:
            name = msgpack.decode(value.data, type=p.Raised).function_name
            return any(
                call.task.name == name and self._may_raise(call) for call in self._calls(object_id)
            )
        return any(self._may_have(each, value.failure) for each in self._objects(object_id))

    def may_be_stuck(self, reason):
        """True if a stuck reason tells of crashes that happened, or of a node that is cut off."""
        ledger = self._ledger
        if found := _CRASH_LOOP.search(reason.detail):
            crashes, pid = map(int, found.groups())
            by_pid = {worker.pid: count for worker, count in ledger.early_crashes.items()}
            return CRASHES_IN_A_LOOP <= crashes <= by_pid.get(pid, 0)
        if found := _UNREACHABLE.search(reason.detail):
            node_id, address = found.groups()
            if p.node_ref(node_id, address) in ledger.gone:
                return True
            healed_s = ledger.cut_until_s.get(address)
            return healed_s is not None and ledger.world.now_s < healed_s + _REASON_DELAY_S
        return False

    def may_have_moved(self, object_id):
        """True if an object's creator has gone, or has been told to and so hands objects over."""
        creator = p.owner_of(object_id)
        return creator in self._ledger.gone or creator in self._ledger.leaving

    def may_fail(self, call):
        """True if a call may have failed in any way."""
        objects = self._objects(call.task.id)
        return any(each.has_raised for each in self._calls(call.task.id)) or any(
            self._may_have(object_id, failure) for object_id in objects for failure in Failure
        )

    def _objects(self, object_id):
        """Return an object with all that it is made from through calls' inputs."""
        found = [object_id]
        for each in found:
            if call := self._ledger.call_of(each):
                found += [key for key in call.task.inputs if key not in found]
        return found

    def _calls(self, object_id):
        return filter(None, map(self._ledger.call_of, self._objects(object_id)))

    def _may_have(self, object_id, failure):
        call = self._ledger.call_of(object_id)
        if failure is Failure.OWNER_DIED:
            return self.has_lost_its_owner(object_id)
        if failure is Failure.OBJECT_LOST:
            return self._may_be_freed_on_its_way(object_id)
        if failure is Failure.NOT_REMADE:
            return self._may_be_lost(object_id) and any(
                map(self._may_not_be_remade, self._objects(object_id))
            )
        if call is None:
            return False
        if failure is Failure.CANCELLED:
            return self._is_cancelled(call) or self._may_be_freed_on_its_way(object_id)
        if call.group_id in self._ledger.removed_groups:
            return failure is Failure.GROUP_REMOVED or failure in _CRASHES
        if call.actor is None:
            return failure in _CRASHES and self._may_be_out_of_tries(call)
        if failure is Failure.ACTOR_UNAVAILABLE:
            return bool(call.actor.spec.max_restarts) and self._may_be_out_of_tries(call)
        return failure in _ACTOR_DEATHS and self._may_be_dead(call.actor)

    def _may_raise(self, call):
        is_retried = call.task.retry_on and not call.has_lacked_an_input
        if is_retried and not self._is_cancelled(call):
            return call.has_raised and 0 <= call.task.retries < self._most_tries(call)
        return call.has_raised

    def _may_not_be_remade(self, object_id):
        """True if an object that is lost, or that a lost one is made from, may be gone for good."""
        call = self._ledger.call_of(object_id)
        # An object's lineage stays with its creator.
        if self.may_have_moved(object_id) or self._may_be_freed_on_its_way(object_id):
            return True
        # A value that no run can replace is kept for as long as a lost one may need it.
        if call is None or not call.task.retries:
            return self._may_be_lost(object_id)
        if not self._ledger.writers[object_id]:
            return False
        # A generator that raises may have yielded fewer items than in an earlier run.
        if self._is_cancelled(call) or (call.task.yields and call.has_raised):
            return True
        if call.group_id in self._ledger.removed_groups:
            return True
        if call.actor and (call.actor.is_unreferenced or self._may_be_dead(call.actor)):
            return True
        # One of the nodes that have gone took the value, and cost no try by that.
        # A generator's node may have taken both at once, even a try that was only pushed to it.
        took_both = call.task.yields and call.tries_cut_short
        took_value = 0 if self._ledger.lost_files or took_both else 1
        return 0 <= call.task.retries < max(self._most_tries(call) - took_value, call.tries)

    def has_lost_its_owner(self, object_id):
        """True if its creator crashed, or may have handed it over to a node that did."""
        return self.may_have_moved(object_id) and self._any_crash

    def _may_be_freed_on_its_way(self, object_id):
        """True if a node that passed a reference on has crashed, and so may have taken its pin."""
        ledger = self._ledger
        return self._any_crash and any(node in ledger.gone for node in ledger.carriers[object_id])

    def _may_be_lost(self, object_id):
        """True if a large value may have lost its last copy."""
        ledger = self._ledger
        if object_id in ledger.lost_files:
            return True
        # A node drops its copy if the owner goes before it has said where the object has moved.
        if ledger.writers[object_id] and ledger.gone.get(p.owner_of(object_id)) is False:
            return True
        return self._any_crash and any(node in ledger.gone for node in ledger.writers[object_id])

    def _is_cancelled(self, call):
        if call.is_cancelled:
            return True
        while call := call.parent:
            if call.cancels_children:
                return True
        return False

    def _may_be_out_of_tries(self, call):
        has_met_a_fault = call.tries_cut_short or self._unseen_losses(call)
        return bool(has_met_a_fault) and 0 <= call.task.retries < self._most_tries(call)

    def _most_tries(self, call):
        """Return how many tries a call's home may have counted."""
        return call.tries + max(self._unseen_losses(call) - call.tries_lost_with_node, 0)

    def _unseen_losses(self, call):
        """Return how many faults may have cost a call a try that no worker began."""
        ledger = self._ledger
        if call.actor:
            return self._losses_of(call.actor)
        # A node that had just died may still have been pushed to.
        return (
            len(ledger.gone.keys() | ledger.evicting) + ledger.unseen_crashes - call.losses_before
        )

    def _losses_of(self, actor):
        """Return how many incarnations of an actor faults may have ended."""
        ledger = self._ledger
        lost = [
            node for node in actor.hosts.values() if node in ledger.gone or node in ledger.evicting
        ]
        return actor.crashes + len(lost) + ledger.unseen_crashes

    def _may_be_dead(self, actor):
        if actor.is_killed or actor.constructor_raised:
            return True
        # Lineage keeps no actor alive, so a call that runs again may find its handles dead.
        if actor.is_unreferenced and actor.may_be_needed_again:
            return True
        if 0 <= actor.spec.max_restarts < self._losses_of(actor):
            return True
        return self.has_lost_its_owner(actor.id) or self._may_be_freed_on_its_way(actor.id)
