"""The three services' loops around the production core. Nothing here decides anything."""

from collections import Counter

from roost.core.answers import Reader
from roost.core.decide import Tick, decide, review
from roost.core.errors import Refused
from roost.core.fold import apply_batch
from roost.core.nodes import InstanceState
from roost.core.quantities import ONE, to_cap
from roost.core.scaling.propose import propose
from roost.core.scaling.reconcile import Step, reconcile
from roost.core.shapes import Shape
from roost.core.snapshot import restore
from roost.core.state import State
from roost.internal import types_pb2 as types
from roost.internal.calls_pb2 import Call, DrainNode, Floor, KillActor
from roost.internal.events_pb2 import Batch
from roost.internal.reports_pb2 import (
    LEASE_PHASE_BLOCKED,
    LEASE_PHASE_RUNNING,
    AutoscalerReport,
    Observation,
    Report,
)
from tests.virtual import invariants
from tests.virtual.provider import Provider, Refusal
from tests.virtual.raylet import Raylet, Tasks

STEP_MS = 1000
FOR_EVER_S = 10**6
NEVER_US = 2**62
# A livelock fails rather than hangs.
MAX_ROUNDS = 50


class VirtualCluster:
    """Ids are the names that a test gives, and a worker's node id is its instance id."""

    def __init__(self, spec):
        self.now_ms = self.last_us = 0
        self.state = State()
        self.log = []
        self.snapshot = None
        self.raylets = {}
        self.provider = Provider()
        self.autoscaler_runs = True
        # The autoscaler's own fold of the log.
        self.followed = State()
        self.intents = []
        self.apply(spec)
        head = spec.types[spec.head_type]
        self.head = self.join("head", head.resources, head.labels, head=True)

    def turn(self, *inputs):
        before = Counter(each.node_type.name for each in self.state.instances.live.values())
        self._store(decide(self.state, inputs, self.now_ms))
        self._check_no_launch_passed_a_cap(before)

    def _store(self, decision):
        if decision.events:
            batch = Batch(
                sequence=self.state.sequence, time_ms=self.state.time_ms, events=decision.events
            )
            self.log.append(Batch.FromString(batch.SerializeToString()))
            apply_batch(self.followed, self.log[-1])
            invariants.check(self.state)
        for id, batch in decision.notices.items():
            if id in self.raylets:
                self.raylets[id].inbox.append(batch)
        for refusal in decision.refusals.values():
            raise Refused(refusal.code, refusal.message)

    def settle(self):
        """Exchange reports and notices until nothing more follows from them."""
        for _ in range(MAX_ROUNDS):
            batches = len(self.log)
            for raylet in self.raylets.values():
                raylet.step(self.now_ms)
            self.raylets = {id: r for id, r in self.raylets.items() if not r.dead}
            self.turn(*(r.report() for r in self.raylets.values() if not r.cut_off))
            self._store(review(self.state, self.now_ms))
            if len(self.log) == batches:
                return
        raise AssertionError("the cluster does not settle")

    def wait(self, seconds):
        self._scale()
        for _ in range(seconds * 1000 // STEP_MS):
            self.now_ms += STEP_MS
            self._scale()
            self.turn(Tick())

    def restart_gcs(self):
        """From the last snapshot, if there is one."""
        self.state = restore(self.snapshot) if self.snapshot else State()
        for batch in self.log[self.state.sequence :]:
            apply_batch(self.state, batch)
        self.turn(Tick())

    def why(self, query=""):
        return Reader(self.state, self.now_ms).why(query)

    def apply(self, spec):
        self.turn(Call(apply_spec=spec.to_proto()))

    def join(self, id, resources, labels=None, **more):
        info = types.NodeInfo(id=id, resources=resources, labels=labels, **more)
        raylet = self.raylets[id] = Raylet(info)
        self.turn(raylet.report())
        return raylet

    def crash(self, id):
        self.raylets.pop(id, None)

    def job(self, id, cap=None, parent=""):
        if not self.state.jobs.get(id):
            self.head.drivers.add(id)
            spec = types.JobSpec(
                id=id, home_id=self.head.info.id, max_resources=to_cap(cap or {}), parent_id=parent
            )
            self.turn(Call(start_job=spec))
        return id

    def tasks(self, name, needs, count=1, takes=FOR_EVER_S, job="main", home=None, **more):
        """`steady` tasks stand for a stream, in which the next to begin has only just come."""
        setup_s, steady = more.pop("setup", 0), more.pop("steady", False)
        task_class = types.TaskClass(
            job_id=self.job(job), environment=str(setup_s or ""), **_ask(needs, **more)
        )
        tasks = Tasks(name, task_class, int((setup_s + takes) * 1000))
        tasks = (self.raylets[home] if home else self.head).tasks.setdefault(name, tasks)
        tasks.queued += count
        tasks.submitted_us += [NEVER_US if steady else self._stamp()] * count
        return tasks

    def actor(self, name, needs=None, job="main", restarts=0, detached=False, **more):
        spec = types.ActorSpec(
            id=name,
            class_name=name,
            job_id=self.job(job),
            home_id=self.head.info.id,
            needs_cpu_to_place=needs is None,
            max_restarts=restarts,
            detached=detached,
            submitted_us=self._stamp(),
            payload=str(more.pop("setup", "")).encode(),
            **_ask(needs or {}, **more),
        )
        self.turn(Call(create_actor=spec))

    def group(self, name, bundles, strategy="PACK", job="main", where=None, priority=0):
        spec = types.GroupSpec(
            id=name,
            name=name,
            job_id=self.job(job),
            bundles=[
                (b if isinstance(b, Shape) else Shape.parse(b, where)).to_proto() for b in bundles
            ],
            strategy=strategy,
            priority=priority,
            submitted_us=self._stamp(),
        )
        self.turn(Call(create_group=spec))

    def request_cpus(self, cpus, job="main"):
        self.turn(Call(request_resources=Floor(job_id=self.job(job), cpus=cpus * ONE)))

    def request(self, needs, count, job="main"):
        shapes = [types.ShapeCount(shape=Shape.parse(needs).to_proto(), count=count)]
        self.turn(Call(request_resources=Floor(job_id=self.job(job), shapes=shapes)))

    def kill(self, name):
        self.turn(Call(kill_actor=KillActor(id=name)))

    def remove(self, name):
        self.turn(Call(remove_group=name))

    def drain(self, node, deadline=None):
        deadline_in_ms = None if deadline is None else deadline * 1000
        self.turn(Call(drain_node=DrainNode(id=node, deadline_in_ms=deadline_in_ms)))

    def block(self, name, on=(), timed=False):
        """All that runs for a demand calls `get` on other demands' work."""
        state, awaited = self.state, types.Awaited(demand_ids=on, untimed=not timed)
        for lease in (state.leases[id] for id in state.leasing(name).leases):
            if (host := self.raylets.get(lease.node_id)) and lease.id in host.hosted:
                host.awaited[lease.id] = awaited
                host.hosted[lease.id] = LEASE_PHASE_BLOCKED if on else LEASE_PHASE_RUNNING

    def exit(self, job="main"):
        """As when the driver is killed: its raylet just stops listing it."""
        self.head.end_job(job)

    def _stamp(self):
        self.last_us = max(self.last_us + 1, self.now_ms * 1000)
        return self.last_us

    def _scale(self):
        for _ in range(MAX_ROUNDS):
            for id, node_type in list(self.provider.arrivals(self.now_ms)):
                self.join(id, node_type.resources, node_type.labels, instance_id=id)
            self.settle()
            batches = len(self.log)
            if self.autoscaler_runs:
                self.turn(Report(autoscaler=AutoscalerReport(observations=self._reconcile())))
                proposal, _, self.intents = propose(self.followed, self.now_ms, self.intents)
                self.turn(Report(autoscaler=AutoscalerReport(proposal=proposal)))
            if len(self.log) == batches:
                return
        raise AssertionError("the autoscaler does not settle")

    def _reconcile(self):
        instances = self.followed.instances.live
        logged = {id: instance.state for id, instance in instances.items()}
        observations = []
        for id, step in reconcile(logged, self.provider.instances()).items():
            try:
                if step is Step.LAUNCH:
                    self.provider.launch(id, instances[id].node_type, self.now_ms)
                    continue
                if step is Step.TERMINATE:
                    self.provider.terminate(id)
                    self.crash(id)
                observations.append(Observation(instance_id=id, gone=True))
            except Refusal as error:
                kind = "failed" if logged.get(id) is InstanceState.LAUNCHING else "stop_failed"
                observations.append(Observation(instance_id=id, **{kind: str(error)}))
        return observations

    def _check_no_launch_passed_a_cap(self, before):
        spec = self.state.spec
        after = Counter(each.node_type.name for each in self.state.instances.live.values())
        for name in after - before:
            assert after[name] <= spec.bounds[name].maximum
            assert after.total() <= spec.max_workers


def _ask(needs, where=None, inside=None, bundle=-1, priority=0, **preference):
    return {
        "preference": types.Preference(**preference) if preference else None,
        "shape": Shape.parse(needs, where).to_proto(),
        "bundle": types.BundleRef(group_id=inside, index=bundle) if inside else None,
        "priority": priority,
    }
