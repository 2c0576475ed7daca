"""What must hold at every step, beyond the fold's own invariants in tests/virtual."""

from collections import Counter
from dataclasses import fields

from roost.core.model.quantities import CPU, ONE
from roost.core.model.states import InstanceState
from roost.internal.causes_pb2 import Cause
from roost.internal.reports_pb2 import LEASE_PHASE_EXITED
from tests.simulator import capacity, preemption

_CREATIONS = {"start_job": "jobs", "create_actor": "actors", "create_group": "groups"}


class Ledger:
    """Records what users were promised, and checks that none of it ends without a cause."""

    def __init__(self):
        self.promised = []
        self.created = set()
        # The ids of what a user ended.
        self.doomed = set()
        # The ids of the demands whose process a fault struck, and of the groups that let go.
        self.struck = set()
        # By actor, as its creator asked.
        self.actor_specs = {}
        # The leases that ever lent out their CPU.
        self.lenders = set()
        # By job: how many of its tries were started, and how many were lost.
        self.tries, self.lost_tries = Counter(), Counter()
        # The jobs that lost a try in the last batch.
        self.requeued = set()
        # By job: the leases of the actors that ended with its last try.
        self.ending_leases = {}
        # By job: how many of its lost tries gave way, which use no retry.
        self.free_tries = Counter()
        self.warnings = preemption.Warnings()

    def asked(self, call):
        self.doomed.update([call.kill_actor.id, call.remove_group, call.end_job.id])
        if call.HasField("create_actor"):
            self.actor_specs[call.create_actor.id] = call.create_actor

    def acknowledged(self, call):
        if (kind := call.WhichOneof("kind")) in _CREATIONS:
            self.promised.append((_CREATIONS[kind], getattr(call, kind).id))

    def check(self, cluster, events):
        state = cluster.state
        self.requeued = {e.job_requeued.id for e in events if e.job_requeued.lost_try}
        self.warnings.check(state, events, cluster.now_ms)
        for event in events:
            kind = event.WhichOneof("kind")
            body = getattr(event, kind)
            self._follow_tries(state, kind, body, events)
            if kind in ("job_started", "actor_created", "group_created", "instance_launched"):
                assert (kind, body.id) not in self.created, f"{body.id} was created twice"
                self.created.add((kind, body.id))
            elif kind == "lease_lent":
                self.lenders.add(body.id)
            elif kind == "group_yielded":
                self.struck.add(body.id)
            elif kind == "node_died" and body.cause.code == Cause.IDLE:
                self._check_it_was_idle(cluster.raylets.get(body.id))
            elif kind in ("job_ended", "actor_died", "group_removed"):
                has_cause = body.id in self.doomed or getattr(self, f"_why_{kind}")(state, body.id)
                assert has_cause, f"{body.id} ended with no cause: {body.cause}"

    def _follow_tries(self, state, kind, body, events):
        """Check that a job is tried as often as it may be, and that no two tries overlap."""
        if kind == "job_started" and body.parent_try:
            assert body.parent_try > self.lost_tries[body.parent_id], "a lost try started a driver"
        elif kind == "try_started":
            job = state.jobs[body.job_id]
            self.tries[job.id] += 1
            assert body.try_number == self.tries[job.id] == self.lost_tries[job.id] + 1
            counted = body.try_number - self.free_tries[job.id]
            assert counted <= job.spec.retries + 1, f"{job.id} was tried too often"
            left = self.ending_leases.pop(job.id, set()) & state.leases.keys()
            assert not left, f"{job.id} began while the leases {left} of its last try were left"
        elif kind == "job_requeued":
            if self.tries[body.id] > self.lost_tries[body.id]:
                self.lost_tries[body.id] += 1
                self.free_tries[body.id] += body.cause.code == Cause.GAVE_WAY
                self._check_try_is_over(state, state.jobs[body.id], events)
        elif kind == "job_ended" and body.cause.code == Cause.NODE_GONE:
            assert not state.jobs[body.id].spec.retries, f"{body.id} failed with retries left"
        elif kind == "job_ended" and body.cause.code == Cause.RETRIES_USED_UP:
            counted = self.tries[body.id] - self.free_tries[body.id]
            assert counted == state.jobs[body.id].spec.retries + 1, "retries were left"

    def _check_try_is_over(self, state, job, events):
        """Check that nothing of a lost try is left, and note the leases that are still ending."""
        drivers = [each for each in state.jobs.live.values() if each.spec.parent_id == job.id]
        left = job.owned | {each.id for each in drivers if each.home_id}
        # The workload gives tasks to the job itself, where a real driver is a job of its own. So
        # a home that has not heard of the loss may report them anew later in the same turn.
        requeued = [event.job_requeued.id for event in events].index(job.id)
        left -= {event.backlog_changed.id for event in events[requeued:]}
        assert not left, f"{left} outlived a try of {job.id}"
        revoked = [event.lease_revoked for event in events if event.HasField("lease_revoked")]
        self.ending_leases[job.id] = {
            each.id
            for each in revoked
            if (lease := state.leases.get(each.id))
            and (actor := state.actors.get(lease.demand_id))
            and state.jobs[actor.job_id].spec.parent_id == job.id
            and each.cause.behind.code == Cause.TRY_LOST
        }

    def _check_it_was_idle(self, raylet):
        if raylet:
            running = raylet.hosted.keys() - raylet.gone_ms.keys()
            assert not (running or raylet.objects), f"{raylet.info.id} was ended as idle, in use"

    def _why_job_ended(self, state, id):
        if state.jobs[id].cause and state.jobs[id].cause.code == Cause.TRY_LOST:
            return True
        lost = id in self.struck or state.jobs[id].node_id in state.nodes.past
        return lost or id in state.actors.past

    def _why_group_removed(self, state, id):
        job_id = state.groups[id].job_id
        return job_id in state.jobs.past or job_id in self.requeued

    def _why_actor_died(self, state, id):
        actor = state.actors[id]
        group_id = actor.ask.bundle.group_id if actor.ask.bundle else None
        if group_id and state.groups[group_id].state == "REMOVED":
            return True
        if actor.job_id != id and (
            actor.job_id in state.jobs.past or actor.job_id in self.requeued
        ):
            return True
        spec = self.actor_specs[id]
        if actor.home_id in state.nodes.past and not spec.detached:
            return True
        if actor.cause and actor.cause.code == Cause.PINNED:
            named = map(state.nodes.live.get, actor.ask.to_place.named_nodes)
            left = [capacity.node_offer(n) for n in named if n and (not n.drain or n.drain.idle)]
            return not capacity.Request.of(actor).fits(left) and actor.ask.to_place.named_nodes
        lost = actor.node_id in state.nodes.past or self.struck & {id, group_id}
        return lost and actor.restarts == spec.max_restarts


def check_outside(cluster):
    """Check the cluster as its raylets, its provider and its users see it."""
    state = cluster.state
    for table, id in cluster.ledger.promised:
        assert getattr(state, table).get(id), f"{id} was acknowledged, and is lost"
    for raylet in cluster.raylets.values():
        for lease_id, number in raylet.tries.items():
            job = state.jobs[raylet.grants[lease_id].demand_id]
            assert number <= job.tries, f"{job.id} runs a try that the log does not count"
        if len(raylet.hosted) > 1:
            _no_process_shares_its_resources(raylet, cluster.ledger.lenders)
    # Every instance is in the log, so the caps that hold for the log also hold for the bill.
    for id in cluster.provider.launched:
        assert id in state.instances.live, f"{id} runs, and the log does not count it"
    for id in cluster.provider.terminated:
        instance = state.instances[id]
        stopped = instance.state in (InstanceState.STOPPING, InstanceState.ENDED)
        assert stopped, f"{id} was terminated while {instance.state}"


def _no_process_shares_its_resources(raylet, lenders):
    amounts, devices = Counter(), Counter()
    for id, phase in raylet.hosted.items():
        if phase != LEASE_PHASE_EXITED:
            grant = raylet.grants[id]
            for name, units in grant.amounts.items():
                amounts[name] += 0 if name == CPU and id in lenders else units
            for share in grant.devices:
                devices[share.resource, share.index] += share.units
    where = f"allocated twice on {raylet.info.id}"
    assert all(units <= ONE for units in devices.values()), f"a device is {where}"
    for name, units in amounts.items():
        assert units <= raylet.info.resources.get(name, 0), f"{name} is {where}"


def check_same(state, other, what):
    if state != other:
        names = (field.name for field in fields(state) if field.compare)
        differ = [name for name in names if getattr(state, name) != getattr(other, name)]
        raise AssertionError(f"the live state and {what} differ in {differ}")


def check_levels_agree(cluster):
    """Check that the GCS and the raylets have one view, once reports get through."""
    state, raylets = cluster.state, cluster.raylets
    assert raylets.keys() == state.nodes.live.keys(), "the log has other nodes than those that run"
    wanted = {}
    for id, raylet in raylets.items():
        assert raylet.hosted.keys() == state.nodes.live[id].leases, f"{id} hosts other leases"
        for name, tasks in raylet.tasks.items():
            if tasks.queued or tasks.running:
                wanted[name] = tasks.queued + len(tasks.running), set(tasks.running)
    logged = {id: (backlog.wanted, backlog.leases) for id, backlog in state.backlogs.items()}
    assert logged == wanted, f"the log has the backlogs {logged}, and the homes {wanted}"
