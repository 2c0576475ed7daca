"""Runs the benchmark's phases at one size, records what each cost, and checks the outcome."""

import asyncio
import contextlib
import gc
import itertools
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

from roost.core.model.quantities import ONE
from roost.internal.calls_pb2 import Call, WaitActor
from roost.internal.types_pb2 import JobSpec
from roost.store.leadership import leader_address
from roost.store.log import Log
from roost.store.service_list import list_services
from roost.system.open_files import raise_open_file_limit
from roost.v1.control_plane_pb2 import GetStatusResponse, WhyResponse
from tests.bench.scale import workload
from tests.bench.scale.autoscaler import LAUNCHES
from tests.bench.scale.fleet import Fleet
from tests.bench.scale.services import running_services
from tests.bench.scale.user import running_user

_TIMEOUT_S = 100
# How many tasks a second end while questions are asked, for each node.
_STEADY_CHURN = 0.5
_QUESTIONS = 15


@dataclass
class Phase:
    """What one phase did, and what that cost."""

    operations: int = 0
    wall_s: float = 0.0
    # By process.
    cpu_s: dict = field(default_factory=dict)
    longest_wait_s: float = 0.0


@dataclass
class Figures:
    """All that one run measured."""

    size: workload.Size
    phases: dict = field(default_factory=dict)
    # By question: the seconds that each answer took.
    answers_s: dict = field(default_factory=dict)
    # By process: with no node, and with all the work.
    empty_bytes: dict = field(default_factory=dict)
    memory_bytes: dict = field(default_factory=dict)
    recoveries_s: dict = field(default_factory=dict)
    false_deaths: int = 0


def measure(size, span_s):
    """Run every phase, and return the figures. A phase with no end of its own lasts `span_s`."""
    spec = workload.cluster_spec(size)

    async def main(services, user):
        async with Fleet.open(services.state_dir) as fleet:
            return await _Run(size, span_s, spec, services, fleet, user).all_phases()

    with running_services(spec) as services, running_user() as user:
        raise_open_file_limit()
        # A collection would stop every raylet at once.
        gc.disable()
        try:
            return asyncio.run(main(services, user))
        finally:
            gc.enable()


class _Run:
    """The phases of one run, which `all_phases` takes in order."""

    def __init__(self, size, span_s, spec, services, fleet, user):
        self.size, self.span_s, self.spec = size, span_s, spec
        self.services, self.fleet, self.user = services, fleet, user
        self.figures, self.random = Figures(size), random.Random(0)
        self.homes, self.actor_ids, self.group_ids = [], [], []
        self.finished = 0

    async def all_phases(self):
        await self.user.connect(await self.fleet.leader_other_than(None), self.fleet.token)
        await self.until(self.services.have_started)
        self.figures.empty_bytes = self.services.memory_bytes()
        launches = self.fleet.spawn(self.start_launched_nodes())
        for step in (self.join, self.place_groups, self.place_actors, self.queue_tasks):
            await step()
        await self.until_the_log_rests()
        await self.ask_questions("quiet")
        await self.idle()
        await self.churn()
        self.figures.memory_bytes = self.services.memory_bytes()
        await self.lose_a_node()
        await self.lose_the_leader()
        await self.check_outcome()
        launches.cancel()
        return self.figures

    @contextlib.asynccontextmanager
    async def phase(self, name, operations=0):
        phase = self.figures.phases[name] = Phase(operations)
        await self.user.longest_wait_s()
        before, started_s = self.services.cpu_s(), time.monotonic()
        yield phase
        phase.wall_s = time.monotonic() - started_s
        phase.cpu_s = {name: s - before[name] for name, s in self.services.cpu_s().items()}
        phase.longest_wait_s = await self.user.longest_wait_s()
        used = ", ".join(f"{name} {s:.2f}" for name, s in phase.cpu_s.items())
        took = f"{phase.wall_s:.2f} s, longest wait {phase.longest_wait_s:.2f} s"
        print(f"{name}: {phase.operations:,} in {took}; CPU: {used}", file=sys.stderr)

    async def until(self, condition):
        async with asyncio.timeout(_TIMEOUT_S):
            while not condition():
                assert self.fleet.deaths.keys() <= self.fleet.killed, "a live node was called dead"
                await asyncio.sleep(0.005)

    async def start_launched_nodes(self):
        async for entries in self.fleet.store.follow(LAUNCHES, 0):
            for _, instance_id, node_type in entries:
                resources = self.spec.types[node_type.decode()].resources
                self.fleet.start(resources, instance_id=instance_id.decode())
                await asyncio.sleep(0)

    async def join(self):
        async with self.phase("node", self.size.nodes):
            self.head = self.fleet.start({}, head=True, node_type="head")
            await self.until(lambda: self.fleet.joined > self.size.nodes)
        self.homes = list(self.fleet.raylets.values())[1 :: self.size.nodes // self.size.homes]
        for home in self.homes:
            home.drivers.add(workload.job_of(home))
            home.changed()
        jobs = ((home, JobSpec(id=workload.job_of(home), home_id=home.id)) for home in self.homes)
        await asyncio.gather(*(home.leader.call(Call(start_job=job)) for home, job in jobs))

    async def place_groups(self):
        """Time from the first call until the last home has read that its group is placed."""
        homes = itertools.cycle(self.homes)
        groups = [(h := next(homes), workload.group(h, n)) for n in range(self.size.groups)]
        self.group_ids = [group.id for _, group in groups]
        async with self.phase("group", self.size.groups):
            calls = ((Call(create_group=g), Call(wait_group=g.id), home) for home, g in groups)
            answers = [home.leader.call(call) for *pair, home in calls for call in pair]
            await asyncio.gather(*answers)

    async def place_actors(self):
        """Time from the first call until the last host has read its grant."""
        each_has = range(self.size.actors // self.size.homes)
        actors = {home: [workload.actor(home, n) for n in each_has] for home in self.homes}
        self.actor_ids, answers = [spec.id for specs in actors.values() for spec in specs], []
        async with self.phase("actor", self.size.actors):
            for home, specs in actors.items():
                answers += [home.leader.call(Call(create_actor=spec)) for spec in specs]
                waits = (Call(wait_actor=WaitActor(id=spec.id)) for spec in specs)
                answers += map(home.leader.call, waits)
                await asyncio.sleep(0)
            await self.until(lambda: self.fleet.hosted["actor"] == self.size.actors)
        for answer in answers:
            await answer

    async def queue_tasks(self):
        """Time from the first report of a backlog until every home and host has read its grants."""
        backlogs = {home: workload.backlogs(home) for home in self.homes}
        async with self.phase("task lease", self.size.task_leases):
            for home in self.homes:
                home.tasks = backlogs[home]
                home.changed()
            await self.until(self.is_full)

    def is_full(self):
        leases = min(len(self.fleet.running), self.fleet.hosted["task"] - self.finished)
        return leases >= self.size.task_leases

    async def until_the_log_rests(self):
        log, end = Log(self.fleet.store), None
        async with asyncio.timeout(_TIMEOUT_S):
            while end != (end := await log.end()):
                await asyncio.sleep(self.span_s)

    async def idle(self):
        reports = self.reports_sent()
        async with self.phase("heartbeat") as phase:
            await asyncio.sleep(self.span_s)
            phase.operations = self.reports_sent() - reports

    def reports_sent(self):
        return sum(raylet.number for raylet in self.fleet.raylets.values())

    async def ask_questions(self, when):
        backlog_id = next(iter(self.homes[-1].tasks))
        questions = {
            "why, one id": ("Why", {"id": backlog_id}, _QUESTIONS),
            "why, all": ("Why", {}, _QUESTIONS),
            "status": ("GetStatus", {}, 2),
        }
        for name, (method, fields, times) in questions.items():
            took_s = self.figures.answers_s[f"{name}, {when}"] = []
            for _ in range(times):
                # The leader spaces out costly answers, so these are not asked back to back.
                await asyncio.sleep(self.span_s / times)
                took_s.append((await self.user.ask(method, **fields))[1])
            print(f"{name}, {when}:", *(f"{s:.3f}" for s in took_s), file=sys.stderr)

    async def churn(self):
        """Measure leases that are given back after each task, so that each needs a new grant."""
        async with self.churning(per_s=float("inf")), self.phase("lease in churn") as phase:
            before = self.fleet.hosted["task"]
            await asyncio.sleep(2 * self.span_s)
            phase.operations = self.fleet.hosted["task"] - before
        async with self.churning(per_s=_STEADY_CHURN * self.size.nodes):
            await self.ask_questions("in churn")

    @contextlib.asynccontextmanager
    async def churning(self, per_s):
        job = self.fleet.spawn(self.finish_tasks(per_s))
        yield
        job.cancel()
        await self.until(self.is_full)

    async def finish_tasks(self, per_s):
        """Finish random tasks at this rate, and submit a new one for each.

        It pauses while a quarter of the leases are waiting to be granted again.
        """
        running, started_s, before = self.fleet.running, time.monotonic(), self.finished
        while True:
            await asyncio.sleep(0.01)
            due = before + per_s * (time.monotonic() - started_s)
            while self.finished < due and len(running) > self.size.task_leases * 3 // 4:
                place = self.random.randrange(len(running))
                running[place], running[-1] = running[-1], running[place]
                home, backlog_id, lease_id = running.pop()
                if home.finish(backlog_id, lease_id):
                    workload.submit_one(self.homes[-1])
                    self.finished += 1

    async def lose_a_node(self):
        workers = (each for each in self.fleet.raylets.values() if not each.drivers)
        lost = next(w for w in workers if _actors_on(w) == workload.CPUS)
        actors = [lease.demand_id for lease in lost.grants.values()]
        waits = (Call(wait_actor=WaitActor(id=id, after_incarnation=1)) for id in actors)
        started_s = time.monotonic()
        self.fleet.kill(lost)
        async with asyncio.timeout(_TIMEOUT_S), self.churning(_STEADY_CHURN * self.size.nodes):
            await asyncio.gather(*map(self.head.leader.call, waits))
            self.recovered("a node's death, to its actors running again", started_s)
        await self.until(lambda: lost.id in self.fleet.deaths)
        self.figures.recoveries_s["a node's death, to the first notice"] = (
            self.fleet.deaths[lost.id] - started_s
        )

    async def lose_the_leader(self):
        address, started_s = await leader_address(self.fleet.store), time.monotonic()
        self.services.start("standby", "roost_gcs")
        while not await self.has_standby(address):
            await asyncio.sleep(0.1)
        self.recovered("a new standby, to having caught up", started_s)
        self.fleet.dead_leaders.add(address)
        self.services.processes.pop("GCS").kill()
        started_s = time.monotonic()
        async with asyncio.timeout(_TIMEOUT_S):
            ask = [each.leader.call(Call(get_group=self.group_ids[0])) for each in self.homes]
            await asyncio.wait(ask, return_when=asyncio.FIRST_COMPLETED)
            self.recovered("the leader's death, to the first answer", started_s)
            await asyncio.gather(*ask)
        await self.user.connect(await leader_address(self.fleet.store), self.fleet.token)
        # Long enough for the new leader to take a node for dead.
        async with self.churning(per_s=_STEADY_CHURN * self.size.nodes):
            await asyncio.sleep(1.5 * self.span_s)

    async def has_standby(self, leader):
        services = await list_services(self.fleet.store, leader)
        return any(s.role == "gcs" and s.HasField("lag_s") and s.lag_s < 0.1 for s in services)

    def recovered(self, what, started_s):
        took_s = self.figures.recoveries_s[what] = time.monotonic() - started_s
        print(f"from {what}: {took_s:.2f} s", file=sys.stderr)

    async def check_outcome(self):
        """Check the placements by what the hosts and homes were told, not by the GCS's own sums."""
        raylets = self.fleet.raylets.values()
        self.figures.false_deaths = len(self.fleet.deaths.keys() - self.fleet.killed)
        hosted = (lease for raylet in raylets for lease in raylet.grants.values())
        actors = sorted(lease.demand_id for lease in hosted if lease.kind == "actor")
        assert actors == sorted(self.actor_ids), "not every actor is hosted exactly once"
        waits = (self.head.leader.call(Call(wait_group=id)) for id in self.group_ids)
        groups = [answer.group for answer in await asyncio.gather(*waits)]
        bundles = Counter(bundle.node_id for group in groups for bundle in group.bundles)
        assert bundles.keys() <= self.fleet.raylets.keys(), "a bundle is on no live node"
        for raylet in raylets:
            used = raylet.used() + Counter(CPU=bundles[raylet.id] * ONE)
            for name, units in used.items():
                limit = raylet.info.resources[name] if isinstance(name, str) else ONE
                assert units <= limit, f"node {raylet.id} has too much of {name} allocated"
        status = GetStatusResponse.FromString((await self.user.ask("GetStatus"))[0])
        assert not status.malformed_reports
        queued = sum(tasks.queued for home in self.homes for tasks in home.tasks.values())
        assert queued == self.size.tasks - self.size.task_leases
        # The last reports may still be on their way.
        async with asyncio.timeout(_TIMEOUT_S):
            while await self.tasks_with_a_reason() != queued:
                await asyncio.sleep(0.1)

    async def tasks_with_a_reason(self):
        reply = WhyResponse.FromString((await self.user.ask("Why"))[0])
        return sum(each.count for each in reply.waiting)


def _actors_on(raylet):
    return sum(lease.kind == "actor" for lease in raylet.grants.values())
