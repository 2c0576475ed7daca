"""Random clusters, work and faults on the core. The virtual cluster checks the fold's invariants
after every batch; these tests check the promise itself, against brute force."""

import contextlib
from itertools import product

from hypothesis import assume, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from roost.core.busy_hold import Held
from roost.core.demands import Group
from roost.core.errors import InvalidInput, Refused
from roost.core.holds import current_holds
from roost.core.labels import NODE_ID_LABEL
from roost.core.nodes import NodeState
from roost.core.quantities import ONE
from roost.core.shapes import Strategy
from roost.core.snapshot import capture, restore
from roost.core.spec import ClusterSpec, NodeType
from roost.core.views import everything
from roost.internal import reports_pb2 as reports
from tests.unit.core import brute_force
from tests.virtual.cluster import VirtualCluster

HEAD = NodeType("head", {"CPU": ONE})

needs = st.fixed_dictionaries(
    {"CPU": st.sampled_from([0.5, 1, 1, 2, 4]), "GPU": st.sampled_from([0, 0, 0, 0.4, 0.6, 1, 2])}
)
where = st.sampled_from([None] * 4 + [{"zone": "a"}, {"zone": "!a"}])
jobs = st.integers(0, 1)
priorities = st.sampled_from([0, 0, 0, 1])
caps = st.sampled_from([None, {"CPU": 4}, {"CPU": 12, "GPU": 2}])
picks = st.integers(0, 100)


@st.composite
def specs(draw):
    node_types = []
    for name, zone, cpu, gpu in (("a", "a", 2, 0), ("b", "b", 4, 1), ("c", "a", 4, 2)):
        hosts = draw(st.sampled_from([1, 1, 1, 2]))
        most = draw(st.integers(0, 3 // hosts)) * hosts
        node_types.append(
            NodeType(
                name,
                {"CPU": cpu * ONE, "GPU": gpu * ONE},
                {"zone": zone},
                min_workers=min(draw(st.sampled_from([0, 0, 0, 1])), most),
                max_workers=most,
                hosts=hosts,
                suspended=draw(st.sampled_from([False] * 5 + [True])),
            )
        )
    try:
        cap = draw(st.integers(1, 4))
        return ClusterSpec("c", "head", (HEAD, *node_types), cap, idle_timeout_ms=8000)
    except InvalidInput:
        assume(False)


class Promise(RuleBasedStateMachine):
    cluster = None

    @initialize(spec=specs(), cap=caps)
    def up(self, spec, cap):
        self.cluster = VirtualCluster(spec)
        self.cluster.provider.start_ms = 2000
        self.names = (f"d{n}" for n in range(10**6))
        self.jobs = [next(self.names), self.cluster.job(next(self.names), cap)]

    @rule(
        needs=needs,
        where=where,
        count=st.integers(1, 6),
        takes=st.sampled_from([1, 4, 10**6]),
        job=jobs,
        priority=priorities,
        spread=st.booleans(),
    )
    def tasks(self, job, **options):
        self.cluster.tasks(next(self.names), job=self.jobs[job], **options)

    @rule(pick=picks, needs=needs, kind=st.sampled_from(["hard", "soft", "spills"]), job=jobs)
    def pinned(self, pick, kind, job, needs):
        node_id = _pick(self.cluster.state.nodes.live, pick)
        pin = {"node_id": node_id, "spills": kind == "spills"}
        pin = {"where": {NODE_ID_LABEL: node_id}} if kind == "hard" else pin
        self.cluster.tasks(next(self.names), needs, count=2, job=self.jobs[job], **pin)

    @rule(pick=picks, other=picks, timed=st.booleans())
    def block(self, pick, other, timed):
        state = self.cluster.state
        held = (lease for lease in state.leases.values() if lease.node_id in self.cluster.raylets)
        running = {lease.demand_id for lease in held if state.leasing(lease.demand_id)}
        waiting = [demand.id for demand in everything(state) if demand.unmet]
        if running and waiting:
            self.cluster.block(_pick(running, pick), [_pick(waiting, other)], timed=timed)

    @rule(pick=picks, deadline=st.sampled_from([0, 5]))
    def drain(self, pick, deadline):
        if id := _pick(self.cluster.state.nodes.live.keys() - {"head"}, pick):
            self.cluster.drain(id, deadline)

    @rule(
        needs=st.none() | needs,
        where=where,
        restarts=st.integers(0, 1),
        job=jobs,
        detached=st.booleans(),
    )
    def actor(self, job, **options):
        self.cluster.actor(next(self.names), job=self.jobs[job], **options)

    @rule(
        bundles=st.lists(needs, min_size=1, max_size=3),
        strategy=st.sampled_from(Strategy),
        where=where,
        job=jobs,
        priority=priorities,
    )
    def group(self, job, **options):
        with contextlib.suppress(Refused):  # It is larger than its job's cap.
            self.cluster.group(next(self.names), job=self.jobs[job], **options)

    @rule(pick=picks, needs=needs, bundle=st.integers(-1, 1), as_actor=st.booleans(), job=jobs)
    def member(self, pick, as_actor, job, **options):
        if group := _pick(self.cluster.state.groups.live, pick):
            submit = self.cluster.actor if as_actor else self.cluster.tasks
            with contextlib.suppress(Refused):
                submit(next(self.names), inside=group, job=self.jobs[job], **options)

    @rule(needs=needs, count=st.integers(0, 6), job=jobs)
    def request(self, job, **options):
        self.cluster.request(job=self.jobs[job], **options)

    @rule(pick=picks, actor=st.booleans())
    def end_one(self, pick, actor):
        state = self.cluster.state
        if id := _pick(state.actors.live if actor else state.groups.live, pick):
            (self.cluster.kill if actor else self.cluster.remove)(id)

    @rule(job=jobs)
    def exit(self, job):
        self.cluster.exit(self.jobs[job])
        self.jobs[job] = next(self.names)

    @rule(pick=picks, phase=st.sampled_from(["BLOCKED", "RUNNING", "EXITED"]))
    def worker(self, pick, phase):
        hosts = {lease: r for r in self.cluster.raylets.values() for lease in r.hosted}
        if lease := _pick(hosts, pick):
            hosts[lease].hosted[lease] = getattr(reports, f"LEASE_PHASE_{phase}")

    @rule(pick=picks, fault=st.sampled_from(["crash", "vanish", "cut", "heal", "repeat"]))
    def node_fault(self, pick, fault):
        cluster = self.cluster
        if not (id := _pick(cluster.raylets.keys() - {"head"}, pick)):
            return
        if fault == "vanish":
            cluster.provider.vanish(id)
        if fault in ("crash", "vanish"):
            cluster.crash(id)
        elif fault == "repeat":
            report = cluster.raylets[id].report()
            cluster.turn(report, report)
        else:
            cluster.raylets[id].cut_off = fault == "cut"

    @rule(refused=st.sets(st.sampled_from("abc"), max_size=2), room=st.sampled_from([1, 2, 99]))
    def provider_fault(self, refused, room):
        self.cluster.provider.refuses = dict.fromkeys(refused, "sold out")
        self.cluster.provider.room = room

    @rule(spec=specs())
    def apply(self, spec):
        self.cluster.apply(spec)

    @rule()
    def snapshot(self):
        self.cluster.snapshot = capture(self.cluster.state)

    @rule()
    def restart_gcs(self):
        before = self.cluster.state
        self.cluster.restart_gcs()
        assert self.cluster.state == before

    @rule(seconds=st.sampled_from([0, 1, 3, 7]))
    def wait(self, seconds):
        self.cluster.wait(seconds)

    @invariant()
    def every_demand_runs_or_is_explained(self):
        self.cluster.settle()
        state, entries = self.cluster.state, self.cluster.why()
        assert self.cluster.followed == state == restore(capture(state))
        for demand in (each for each in everything(state) if each.unmet):
            its = [entry for entry in entries if entry.id == demand.id]
            assert sum(entry.count for entry in its) == demand.unmet
            assert [entry.reason for entry in its] == [reason.code for reason in demand.reasons]
            assert all(e.detail and bool(e.fix) == (e.outlook != "coming") for e in its), its
            if not getattr(demand.ask, "bundle", None):
                assert _is_excused(state, demand) or not _fits_now(state, demand), its
                half_placed = isinstance(demand, Group) and demand.placed
                if not demand.ask.shapes[0].named_nodes and not half_placed:
                    assert (its[0].outlook == "never") != _fits_ever(state.spec, demand), its

    def teardown(self):
        if cluster := self.cluster:
            self._heal()
            cluster.wait(self._until_launches_are_retried() + 25)
            for entry in cluster.why():
                assert entry.outlook in ("never", "queued") or "DEADLOCK" in str(entry), entry
                in_use = any(n.leases or n.bundles for n in cluster.state.nodes.live.values())
                assert entry.outlook == "never" or in_use, entry
            for job in self.jobs:
                cluster.exit(job)
            for actor in list(cluster.state.actors.live):
                cluster.kill(actor)
            cluster.wait(20)
            self._assert_nothing_is_left()

    def _heal(self):
        self.cluster.provider.refuses, self.cluster.provider.room = {}, 99
        for raylet in self.cluster.raylets.values():
            raylet.cut_off = False
        for tasks in self.cluster.head.tasks.values():
            tasks.queued *= tasks.takes_ms > 10_000

    def _until_launches_are_retried(self):
        times = [back_off.retry_at_ms for back_off in self.cluster.state.back_offs.values()]
        return max([0, *(time - self.cluster.now_ms for time in times)]) // 1000

    def _assert_nothing_is_left(self):
        state = self.cluster.state
        assert not (everything(state) or state.leases or state.queues or state.gathering)
        assert not (state.busy_hold or state.awaited or state.preparing)
        assert not (state.explained or state.impossible or state.names)
        assert all(node.room == node.empty for node in state.nodes.live.values())
        launched = sorted(
            node_type.name for node_type, _ in self.cluster.provider.launched.values()
        )
        assert launched == [name for name, b in state.spec.bounds.items() for _ in range(b.minimum)]


def _pick(ids, pick):
    return sorted(ids)[pick % len(ids)] if ids else None


def _is_excused(state, demand):
    letting_go = isinstance(demand, Group) and demand.is_letting_go
    held = current_holds(state) or Held(state).binds(demand)
    return held or letting_go or not Held(state).allows(demand)


def _request(demand):
    if isinstance(demand, Group):
        return demand.ask.bundles, demand.strategy
    return [demand.ask.place], "PACK"


def _fits_now(state, demand):
    bundles, strategy = _request(demand)
    taken = demand.ask.kept if strategy == "STRICT_SPREAD" else ()
    nodes = [
        (
            node.room.free | {"GPU": list(node.room.devices.get("GPU", {}).values())},
            node.info.labels,
        )
        for node in state.nodes.live.values()
        if node.state is NodeState.ALIVE and node.id not in taken
    ]
    return brute_force.fits(bundles, strategy, nodes)


def _fits_ever(spec, demand):
    types = spec.node_types
    ranges = [
        range(spec.bounds[t.name].minimum, spec.bounds[t.name].maximum + 1, t.hosts) for t in types
    ]
    for counts in product(*ranges):
        workers = [t for t, count in zip(types, counts, strict=True) for _ in range(count)]
        nodes = [(node_type.resources, node_type.labels) for node_type in (HEAD, *workers)]
        if len(workers) <= spec.max_workers and brute_force.fits(*_request(demand), nodes):
            return True
    return False


TestPromise = Promise.TestCase
TestPromise.settings = settings(
    derandomize=True, deadline=None, database=None, max_examples=60, stateful_step_count=30
)
