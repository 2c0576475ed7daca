"""Tests the simulator by planting bugs of the kinds that schedulers have had.

It must catch each.
"""

import re

import pytest

from roost.core import decide
from roost.core.autoscale import reconcile
from roost.core.consolidation import moves, work
from roost.core.decide import autoscaler_reports, calls, node_reports
from roost.core.feasibility import deadlocks
from roost.core.fit import resources
from roost.core.fold import leases, nodes
from roost.core.model.states import InstanceState, LeaseState
from roost.core.plan import caps
from roost.core.schedule import endings, reclaims
from roost.core.schedule.endings import end_lease
from roost.core.state.demands import Actor
from tests.simulator import cluster
from tests.simulator.run import simulate
from tests.virtual.autoscaler import Autoscaler

MOST_SEEDS = 200
# The planted bugs, each with the words of the check that must catch it.
BUGS = []


def caught_by(words, first_seed=0):
    """Register a planted bug. One that few seeds reach names the first that did, to save time."""
    return lambda plant: BUGS.append(pytest.param(plant, words, first_seed, id=plant.__name__))


def wrap(patch, owner, name, wrapper):
    """Replace a function by a wrapper, which gets the real function and then its arguments."""
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: wrapper(real, *arguments))


@caught_by("ended with no cause")
def a_report_is_evidence_about_later_grants(patch):
    def on_node_report(real, turn, report):
        if report.info.id in turn.state.nodes.live:
            report.applied_sequence = turn.state.sequence
        real(turn, report)

    wrap(patch, decide, "on_node_report", on_node_report)


@caught_by("ended with no cause")
def an_actor_is_given_up_with_restarts_left(patch):
    patch.setattr(Actor, "may_restart", False)


@caught_by("allocated twice on", first_seed=111)
def a_revoked_lease_is_freed_before_its_process_exits(patch):
    def follow_lease(real, turn, lease, entry):
        if lease.state is LeaseState.REVOKED:
            return end_lease(turn, lease, "")
        return real(turn, lease, entry)

    wrap(patch, node_reports, "_follow_lease", follow_lease)


@caught_by("passed its cap")
def the_gcs_trusts_a_stale_proposal(patch):
    def on_autoscaler_report(real, turn, report):
        report.proposal.sequence = turn.state.sequence
        real(turn, report)

    wrap(patch, decide, "on_autoscaler_report", on_autoscaler_report)
    patch.setattr(
        autoscaler_reports, "_is_due", lambda turn, x, _: x.node_type in turn.state.spec.types
    )


@caught_by("fits now")
def freed_capacity_wakes_nothing(patch):
    patch.setattr(leases, "_capacity_appeared", lambda state, lease: None)


@caught_by("is not (MAX_WORKERS|BUSY)")
def the_planner_stops_one_short_of_the_cap(patch):
    wrap(patch, caps.Headroom, "nodes_left", lambda real, headroom: real(headroom) - 1)


@caught_by("is not DEADLOCK")
def any_blocked_holder_means_a_deadlock(patch):
    patch.setattr(deadlocks.DeadlockDetector, "_that_could_run", lambda *arguments: set())


@caught_by("ended as idle", first_seed=217)
def an_idle_drain_does_not_wait_for_objects(patch):
    wrap(patch, node_reports, "follow_drain", lambda real, turn, node, _: real(turn, node, False))


@caught_by("it keeps|stays PLANNING")
def an_instance_that_exited_is_never_terminated(patch):
    exited = InstanceState.STOPPING, reconcile.Presence.EXITED
    patch.setitem(reconcile.STEPS, exited, reconcile.Step.NOTHING)


@caught_by("what a new leader recovers")
def a_snapshot_forgets_the_last_lease_id(patch):
    def capture(real, state):
        snapshot = real(state)
        snapshot.last_lease = 0
        return snapshot

    wrap(patch, cluster, "capture", capture)


@caught_by("was terminated while|the log does not count it", first_seed=472)
def an_autoscaler_acts_on_a_log_that_it_lags(patch):
    patch.setattr(Autoscaler, "_latest", lambda self, id: self.state.instances.live.get(id))


@caught_by("outlived a try", first_seed=112)
def a_driver_on_another_node_outlives_its_try(patch):
    patch.setattr(endings, "_end_drivers", lambda *arguments: None)


@caught_by("a lost try started a driver", first_seed=344)
def a_lost_try_may_start_a_driver(patch):
    patch.setattr(calls, "check_not_lost", lambda *arguments: None)


@caught_by("passed its limit", first_seed=37)
def a_limit_is_not_applied_to_work_that_was_there(patch):
    patch.setattr(nodes, "in_queue", lambda state, accounts, queue: ())


@caught_by("has too many of", first_seed=39)
def a_limit_for_each_node_counts_nothing_that_runs(patch):
    patch.setattr(resources, "left_under_limit", lambda free, shape: shape.per_node)


@caught_by("was stopped after", first_seed=43)
def a_victim_has_no_minimum_running_time(patch):
    patch.setattr(reclaims, "protected_until_ms", lambda state, victim: 0)


@caught_by("could preempt", first_seed=14)
def nothing_is_ever_preempted(patch):
    patch.setattr(reclaims, "_waiters", lambda state, reasons: [])


@caught_by("was stopped, and is not preemptible")
def a_move_stops_whatever_is_in_its_way(patch):
    for module in (work, moves):
        patch.setattr(module, "may_preempt", lambda state, x: x.id not in state.preemptions)


@pytest.mark.parametrize(("plant", "words", "first_seed"), BUGS)
def test_it_is_caught(plant, words, first_seed, monkeypatch):
    plant(monkeypatch)
    others = []
    for seed in range(first_seed, first_seed + MOST_SEEDS):
        try:
            simulate(seed)
        except AssertionError as error:
            if re.search(words, str(error)):
                return
            others.append(str(error))
    pytest.fail(f"no seed failed with {words!r}; the other failures were {others}")
