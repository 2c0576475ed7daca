"""The simulated cluster with the verbs that tests drive it by.

Every part acts in every step, and the invariants are checked after every batch.
"""

from functools import partial

from roost.core.decide import Decision, Tick
from roost.core.decide.notices import notices_for
from roost.core.fold import apply_batch
from roost.core.fold.turn import Turn
from roost.core.model.labels import parse_selector
from roost.core.model.quantities import ONE, to_cap
from roost.core.model.shapes import Shape
from roost.core.model.states import ActorState, DemandKind
from roost.core.schedule.preemptions import call_off, preempt
from roost.core.snapshot import restore
from roost.core.state.cluster import State
from roost.core.state.victims import may_preempt
from roost.core.views.answers import StateReader
from roost.internal import types_pb2 as types
from roost.internal.calls_pb2 import DrainNode, EndJob, Floor, KillActor
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Batch
from roost.internal.reports_pb2 import LEASE_PHASE_BLOCKED, LEASE_PHASE_EXITED, LEASE_PHASE_RUNNING
from roost.simulation.cluster import SimulatedCluster
from roost.simulation.raylet import VirtualTasks
from tests.virtual import invariants
from tests.virtual.autoscaler import Autoscaler
from tests.virtual.provider import Provider
from tests.virtual.raylet import Raylet

STEP_MS = 1000
FOR_EVER_S = 10**6
NEVER_US = 2**62
# A livelock fails rather than hangs.
MAX_ROUNDS = 50


class VirtualCluster(SimulatedCluster):
    """A cluster that a test drives by method calls. Time passes only in `wait`.

    Ids are the names that a test gives.
    """

    def __init__(self, spec):
        super().__init__(Provider())
        self.last_us = 0
        self.log = []
        self.snapshot = None
        self.autoscaler_runs = True
        # By name: the ids of all the replicas that it has had, and what creates another.
        self.deployments = {}
        self.autoscaler = Autoscaler(self.log, State(), self.provider)
        self.apply(spec)
        self.start_head("head")

    @property
    def followed(self):
        """The autoscaler's own fold of the whole log."""
        self.autoscaler.follow()
        return self.autoscaler.state

    def store(self, decision):
        if decision.wording_fault:
            raise decision.wording_fault
        super().store(decision)

    def append(self, batch):
        self.log.append(Batch.FromString(batch.SerializeToString()))
        invariants.check(self.state, self.log[-1])

    def notify(self, raylet, batch):
        raylet.inbox.append(batch)

    def new_raylet(self, info):
        return Raylet(info)

    def step_raylets(self):
        """Step every raylet, and return the reports of those that live on and are not cut off."""
        for id, raylet in list(self.raylets.items()):
            raylet.step(self.now_ms)
            instance_id = raylet.info.instance_id
            if raylet.dead or (instance_id and instance_id not in self.provider.launched):
                self.crash(id)
        return [raylet.report() for raylet in self.raylets.values() if not raylet.cut_off]

    def start_instances(self):
        for id, node_id, node_type in list(self.provider.arrivals(self.now_ms)):
            self.join(
                node_id, self.provider.resources_of(node_type), node_type.labels, instance_id=id
            )

    def settle(self):
        """Exchange reports and notices until nothing more follows from them."""
        for _ in range(MAX_ROUNDS):
            batches = len(self.log)
            self.step_deployments()
            self.send(*self.step_raylets())
            self.review()
            if len(self.log) == batches:
                return
        raise AssertionError("the cluster does not settle")

    def wait(self, seconds):
        self._scale()
        for _ in range(seconds * 1000 // STEP_MS):
            self.now_ms += STEP_MS
            self._scale()
            self.turn(Tick())

    def recover(self):
        """Return the state that a new service would fold: the last snapshot and the log since."""
        state = restore(self.snapshot) if self.snapshot else State()
        for batch in self.log[state.sequence :]:
            apply_batch(state, batch)
        return state

    def restart_gcs(self):
        self.state, self.review_due = self.recover(), True
        self.turn(Tick())

    def why(self, query=""):
        return StateReader(self.state, self.now_ms).why(query)

    def start_head(self, id):
        head = self.state.spec.types[self.state.spec.head_type]
        self.head = self.join(id, self.provider.resources_of(head), head.labels, head=True)

    def crash(self, id):
        self.raylets.pop(id, None)

    def job(self, id, cap=None, parent="", parent_try=0, home=None, queue=""):
        """Start a driver, on the head unless `home` names another node."""
        if not self.state.jobs.get(id):
            raylet = self.raylets[home] if home else self.head
            raylet.drivers.add(id)
            spec = types.JobSpec(id=id, home_id=raylet.info.id, max_resources=to_cap(cap or {}))
            spec.parent_id, spec.parent_try, spec.queue = parent, parent_try, queue
            self.call(start_job=spec)
        return id

    def submit(self, id, needs, cap=None, retries=0, where=None, queue="", **more):
        """Submit a job whose command runs until its lease is reported to have exited."""
        shape, cap = Shape.parse(needs, where).to_proto(), to_cap(cap or {})
        spec = types.JobSpec(
            id=id,
            command=["run"],
            shape=shape,
            max_resources=cap,
            retries=retries,
            queue=queue,
            **more,
        )
        self.call(start_job=spec)

    def cancel(self, job):
        self.call(end_job=EndJob(id=job, cancelled=True))

    def tasks(self, name, needs, count=1, takes=FOR_EVER_S, job="main", home=None, **more):
        """Queue `count` tasks that each take `takes` seconds.

        `steady` tasks stand for a stream, in which the next to begin has only just been submitted.
        """
        setup_s, steady = more.pop("setup", 0), more.pop("steady", False)
        task_class = types.TaskClass(
            job_id=self.job(job), environment=str(setup_s or ""), **_ask(needs, **more)
        )
        tasks = VirtualTasks(name, task_class, int((setup_s + takes) * 1000))
        tasks = (self.raylets[home] if home else self.head).tasks.setdefault(name, tasks)
        tasks.queued += count
        tasks.submitted_us += [NEVER_US if steady else self._stamp()] * count
        return tasks

    def actor(self, name, needs=None, job="main", restarts=0, detached=False, **more):
        spec = types.ActorSpec(
            id=name,
            class_name=name,
            job_id=self.job(job),
            home_id=more.pop("home", self.head.info.id),
            needs_cpu_to_place=needs is None,
            replaceable=more.pop("replaceable", False),
            max_restarts=restarts,
            detached=detached,
            submitted_us=self._stamp(),
            payload=str(more.pop("setup", "")).encode(),
            **_ask(needs or {}, **more),
        )
        self.call(create_actor=spec)

    def replica(self, name, needs, **options):
        """Create an actor that is replaced when its node drains, as Serve's controller does."""
        self.deployments[name] = [name], partial(self.actor, needs=needs, **options)
        self.actor(name, needs, replaceable=True, **options)

    def step_deployments(self):
        """Start a successor to each replica on a draining node, and stop whichever is spare."""
        actors = self.state.actors
        for name, (ids, create) in self.deployments.items():
            live = [actors.live[id] for id in ids if id in actors.live]
            node = self.state.nodes.live.get(live[0].node_id) if live else None
            if len(live) == 1 and node and node.drain and live[0].job_id in self.state.jobs.live:
                ids.append(f"{name}.{len(ids)}")
                create(ids[-1], replaceable=True)
            elif len(live) == 2 and not (node and node.drain):
                self.kill(live[1].id)
            elif len(live) == 2 and live[1].state is ActorState.ALIVE:
                self.kill(live[0].id)

    def group(self, name, bundles, strategy="PACK", job="main", where=None, **more):
        spec = types.GroupSpec(
            id=name,
            name=name,
            job_id=self.job(job),
            bundles=[
                (b if isinstance(b, Shape) else Shape.parse(b, where)).to_proto() for b in bundles
            ],
            strategy=strategy,
            submitted_us=self._stamp(),
            **more,
        )
        self.call(create_group=spec)

    def request_cpus(self, cpus, job="main"):
        self.call(request_resources=Floor(job_id=self.job(job), cpus=cpus * ONE))

    def request(self, needs, count, job="main"):
        shapes = [types.ShapeCount(shape=Shape.parse(needs).to_proto(), count=count)]
        self.call(request_resources=Floor(job_id=self.job(job), shapes=shapes))

    def kill(self, name):
        self.call(kill_actor=KillActor(id=name))

    def remove(self, name):
        self.call(remove_group=name)

    def drain(self, node, deadline=None):
        deadline_in_ms = None if deadline is None else deadline * 1000
        self.call(drain_node=DrainNode(id=node, deadline_in_ms=deadline_in_ms))

    def warn(self, name, stays=False):
        """Preempt a group, or the leases of a demand, for no waiting work. `stays` calls it off."""
        state, turn = self.state, Turn(self.state, self.now_ms)
        demand = state.demand(name)
        is_group = demand.kind == DemandKind.GROUP
        for victim in [demand] if is_group else [state.leases[id] for id in sorted(demand.leases)]:
            if stays:
                call_off(turn, victim)
            elif may_preempt(state, victim):
                preempt(turn, victim, Cause(code=Cause.UNRECOGNISED, text="the test says so"))
        self.review_due = True
        self.store(Decision(turn.events, *notices_for(state, turn.events), {}))

    def block(self, name, on=(), timed=False):
        """Make all that runs for a demand block in `get` on other demands, or with none resume."""
        state, awaited = self.state, types.Awaited(demand_ids=on, untimed=not timed)
        awaited.task_name = "" if timed else name
        for lease in (state.leases[id] for id in state.lease_demand(name).leases):
            host = self.raylets.get(lease.node_id)
            # A process may have exited before the GCS hears of it.
            if host and host.hosted.get(lease.id, LEASE_PHASE_EXITED) != LEASE_PHASE_EXITED:
                host.awaited[lease.id] = awaited
                # An actor keeps its CPUs while it waits in `get`.
                lends = on and lease.kind != DemandKind.ACTOR
                host.hosted[lease.id] = LEASE_PHASE_BLOCKED if lends else LEASE_PHASE_RUNNING

    def exit(self, job="main"):
        """End a job as when its driver is killed: its raylet just stops listing it."""
        self.head.end_job(job)

    def _stamp(self):
        """Return a submission time that is later than every earlier one."""
        self.last_us = max(self.last_us + 1, self.now_ms * 1000)
        return self.last_us

    def _scale(self):
        for _ in range(MAX_ROUNDS):
            self.start_instances()
            self.settle()
            batches = len(self.log)
            if self.autoscaler_runs:
                for act in (self.autoscaler.reconcile, self.autoscaler.plan):
                    self.autoscaler.follow()
                    self.send(act(self.now_ms))
            if len(self.log) == batches:
                return
        raise AssertionError("the autoscaler does not settle")


def _ask(
    needs,
    where=None,
    choices=(),
    inside=None,
    bundle=-1,
    priority=0,
    preemptible=False,
    **preference,
):
    shape = Shape.parse(needs, where).with_choices(map(parse_selector, choices))
    shape = shape.limited(preference.pop("limit_key", "limit"), preference.pop("per_node", 0))
    return {
        "preference": types.Preference(**preference) if preference else None,
        "shape": shape.to_proto(),
        "bundle": types.BundleRef(group_id=inside, index=bundle) if inside else None,
        "priority": priority,
        "preemptible": preemptible,
    }
