"""The clusters that a seed can pick, and what their users do."""

from itertools import count

from roost.core.model.errors import InvalidInput
from roost.core.model.labels import NODE_ID_LABEL
from roost.core.model.quantities import ONE
from roost.core.model.shapes import Strategy
from roost.core.model.spec import ClusterSpec, NodeType, QueueSpec
from roost.core.views.status import everything
from tests.virtual.cluster import FOR_EVER_S

# Name, zone, CPUs and GPUs. Few and small, so that work collides and brute force stays quick.
_MACHINES = (("a", "a", 2, 0), ("b", "b", 4, 1), ("c", "a", 4, 2))
# The head, and nodes that are joined by hand, have no zone.
_PRESENCES = [{"zone": "exists()"}, {"zone": "!exists()"}]


def draw_spec(random, head, most_workers):
    while True:
        priced = random.random() < 0.3
        types = [_draw_type(random, priced, *each) for each in _MACHINES if random.random() < 0.85]
        try:
            return ClusterSpec(
                "simulated",
                head.name,
                (head, *types),
                max_workers=max(random.randint(0, most_workers), random.randint(0, most_workers)),
                idle_timeout_ms=random.choice([1000, 8000, 60_000]),
                launch_timeout_ms=random.choice([8000, 30_000]),
            )
        except InvalidInput:
            continue  # The minimums add up to more than the cap.


def draw_queues(random):
    """Return some queues. A later draw may change or remove any of them."""
    promises = [
        ({}, {}),
        ({}, {}),
        ({"CPU": 2 * ONE}, {}),
        ({"GPU": ONE}, {"CPU": 6 * ONE}),
        ({}, {"CPU": 3 * ONE}),
        ({"CPU": ONE}, {"CPU": 5 * ONE, "GPU": ONE}),
    ]
    return tuple(
        QueueSpec(name, *random.choice(promises), weight=random.choice([1, 1, 3]) * ONE)
        for name in ("default", "p", "q")
        if random.random() < 0.85
    )


def draw_head(random):
    return NodeType("head", {"CPU": random.choice([0, 1, 1, 2]) * ONE})


def _draw_type(random, priced, name, zone, cpus, gpus):
    hosts = random.choice([1, 1, 1, 2])
    most = random.choice([0, 1, 2, 2, 3, 3]) // hosts * hosts
    return NodeType(
        name,
        {"CPU": cpus * random.choice([1] * 7 + [2]) * ONE, "GPU": gpus * ONE},
        {"zone": zone},
        min_workers=min(random.choice([0, 0, 1]), most),
        max_workers=most,
        hosts=hosts,
        suspended=random.random() < 0.1,
        price_micros=random.randint(1, 9) * 100_000 if priced else None,
    )


class Workload:
    """What users do, as the methods that `WEIGHTS` names. One with no subject does nothing."""

    WEIGHTS = (
        ("tasks", 6),
        ("pinned", 1),
        ("nested", 2),
        ("actor", 4),
        ("group", 5),
        ("member", 4),
        ("block", 2),
        ("parent", 2),
        ("stream", 1),
        ("rivals", 1),
        ("request", 1),
        ("submit", 1),
        ("submit_with_retries", 1.5),
        ("attach", 2),
        ("end_one", 2),
        ("drain", 1),
        ("join", 0.5),
    )

    def __init__(self, cluster, with_choices, with_replicas, with_preemption):
        """`with_choices` adds fallbacks, soft labels, and labels that must exist or be missing.

        `with_replicas` makes most actors come in sets, of which a node takes only so many.
        `with_preemption` makes most work preemptible, and adds work that contends for room.
        """
        self._with_replicas = with_replicas
        self._with_preemption = with_preemption
        self.cluster, self.random = cluster, cluster.random
        self._with_choices = with_choices
        self._numbers = count(1)

    def tasks(self, **more):
        options = {
            "needs": self._needs(),
            "where": self._where(),
            "count": self.random.choice([1, 1, 2, 3, 5, 8]),
            "takes": self.random.choice([1, 4, FOR_EVER_S, FOR_EVER_S]),
            "priority": self._priority(),
            "spread": self.random.random() < 0.2,
            "setup": self.random.choice([0] * 7 + [2]),
            "job": self._job(),
            "choices": self._choices(),
        }
        self._do("tasks", self._name("t"), **options | more)

    def pinned(self):
        if id := self._pick(self.cluster.state.nodes.live):
            soft = {"node_id": id, "spills": self.random.random() < 0.5}
            self.tasks(**self.random.choice([soft, {"where": {NODE_ID_LABEL: id}}]))

    def nested(self):
        """Give a busy node some objects and tasks of its own, as work that runs there does."""
        running = (id for id, r in self.cluster.raylets.items() if r.hosted.keys() - r.gone_ms)
        if id := self._pick(running):
            self.cluster.raylets[id].objects += 4
            self.tasks(home=id)

    def actor(self, **more):
        options = {
            "needs": self.random.choice([None, self._needs(), self._needs(), self._needs()]),
            "where": self._where(),
            "restarts": self.random.choice([0, 1, -1]),
            "detached": self.random.random() < 0.25,
            "priority": self._priority(),
            "job": self._job(),
            "choices": self._choices(),
        }
        replicas = 1
        if self._with_replicas and not more and (per_node := self.random.choice([0, 1, 1, 2])):
            replicas, needs = (
                self.random.randint(1, 4),
                self.random.choice([{}, {"CPU": 0.5}, None]),
            )
            more = {"limit_key": f"k{per_node}", "per_node": per_node}
            more |= {} if needs is None else {"needs": needs}
        for _ in range(replicas):
            self._do("actor", self._name("x"), **options | more)

    def group(self):
        bundles = [self._needs() for _ in range(self.random.randint(1, 3))]
        self._do(
            "group",
            self._name("g"),
            bundles=self.random.choice([bundles, bundles[:1] * len(bundles)]),
            strategy=str(self.random.choice(list(Strategy))),
            where=self._where(),
            priority=self._priority(),
            job=self._job(),
        )

    def member(self):
        groups = self.cluster.state.groups.live
        if id := self._pick(groups):
            index = self.random.randrange(-1, len(groups[id].bundles))
            whole = _numbers(groups[id].bundles[index])
            needs = self.random.choice([whole, whole, {"CPU": 0.5}, self._needs()])
            self.random.choice([self.tasks, self.actor])(inside=id, bundle=index, needs=needs)

    def block(self):
        state = self.cluster.state
        running = (x.demand_id for x in state.leases.values() if state.lease_demand(x.demand_id))
        waiting = self._pick(demand.id for demand in everything(state) if demand.unmet)
        if waiting and (id := self._pick(running)):
            self._do("block", id, on=[waiting], timed=self.random.random() < 0.2)

    def parent(self):
        """Make running work submit a task of its own size, and wait for it."""
        state = self.cluster.state
        if id := self._pick(x.demand_id for x in state.leases.values() if x.state != "REVOKED"):
            parent = state.lease_demand(id)
            inside, bundle = parent.ask.bundle or (None, -1)
            needs, name = _numbers(parent.ask.to_place), self._name("t")
            self._do("tasks", name, needs=needs, job=parent.job_id, inside=inside, bundle=bundle)
            self._do("block", id, on=[name])

    def stream(self):
        self.tasks(needs={"CPU": 1}, where=None, count=16, takes=4, steady=True, priority=0)

    def rivals(self):
        """Create two groups that are left half-placed if nodes die."""
        for _ in range(2):
            bundles = [{"CPU": 2}] * 2
            self._do("group", self._name("g"), bundles=bundles, strategy="SPREAD", job=self._job())

    def contend(self):
        """Now and then, fill the cluster with work, or add small work that may need its room."""
        if self._with_preemption and self.random.random() < 0.4:
            needs = self.random.choice([{"CPU": 1}, {"CPU": 1}, {"CPU": 2}, {"CPU": 1, "GPU": 1}])
            plain = {"needs": needs, "where": None, "choices": []}
            if self.random.random() < 0.5:
                self.tasks(**plain, count=4, takes=FOR_EVER_S, priority=-1)
            elif queue := self._pick(
                q.name for q in self.cluster.state.spec.queues if q.guaranteed
            ):
                self._do("job", job := self._name("j"), queue=queue)
                self.actor(**plain, job=job)
            else:
                self.actor(**plain)

    def request(self):
        self._do("request", self._needs(), count=self.random.randint(0, 6), job=self._job())

    def submit(self):
        self._do(
            "submit", self._name("j"), needs=self._needs(), cap=self._cap(), queue=self._queue()
        )

    def submit_with_retries(self):
        needs, retries = {"CPU": self.random.choice([0.5, 2])}, self.random.choice([1, 1, 2])
        self._do(
            "submit",
            self._name("j"),
            needs=needs,
            cap=self._cap(),
            retries=retries,
            queue=self._queue(),
        )

    def attach(self):
        """Start a driver for some try of a submitted job, even a lost one, and give it an actor."""
        jobs = self.cluster.state.jobs.live
        if id := self._pick(id for id, job in jobs.items() if job.spec.retries and job.tries):
            number, name = self.random.randint(1, jobs[id].tries), self._name("j")
            self._do("job", name, parent=id, parent_try=number)
            self.actor(job=name)

    def end_one(self):
        state = self.cluster.state
        verb, table = self.random.choice(
            [("kill", state.actors), ("remove", state.groups)] * 2 + [("cancel", state.jobs)]
        )
        if id := self._pick(table.live):
            self._do(verb, id)

    def change_queues(self):
        self.cluster.say("$ apply other queues")
        self.cluster.apply(self.cluster.state.spec)

    def drain(self):
        if id := self._pick(self.cluster.state.nodes.live):
            self._do("drain", id, deadline=self.random.choice([None, 0, 5]))

    def join(self):
        self._do("join", self._name("n"), resources={"CPU": 2 * ONE, "GPU": ONE})

    def _do(self, verb, subject, **options):
        if self._with_preemption and verb in ("tasks", "actor", "group", "submit"):
            options["preemptible"] = self.random.random() < 0.7
        shown = " ".join(f"{key}={value}" for key, value in options.items() if value)
        self.cluster.say(f"$ {verb} {subject} {shown}")
        getattr(self.cluster, verb)(subject, **options)

    def _job(self):
        running = [id for id, job in self.cluster.state.jobs.live.items() if not job.unmet]
        is_enough = len(running) > 1 or (running and self.random.random() < 0.7)
        if len(running) > 2 if self.cluster.queues_random else is_enough:
            return self._pick(running)
        self._do("job", id := self._name("j"), cap=self._cap(), queue=self._queue())
        return id

    def _queue(self):
        random = self.cluster.queues_random
        return pick(random, self.cluster.state.spec.queue_specs) if random else ""

    def _name(self, letter):
        return f"{letter}{next(self._numbers)}"

    def _pick(self, ids):
        return pick(self.random, ids)

    def _needs(self):
        cpus = self.random.choice([0.5, 1, 1, 2, 2, 4])
        gpus = self.random.choice([0] * 6 + [0.4, 0.6, 1, 2])
        return {"CPU": cpus, "GPU": gpus} if gpus else {"CPU": cpus}

    def _where(self):
        more = _PRESENCES if self._with_choices else []
        return self.random.choice([None] * 8 + [{"zone": "a"}, {"zone": "!a"}, *more])

    def _choices(self):
        """Return selectors, best first. An empty one makes those before it mere preferences."""
        if not self._with_choices or self.random.random() < 0.3:
            return []
        selectors = [{}, {"zone": "a"}, {"zone": "b"}, {"zone": "!b"}, {"zone": "z"}, *_PRESENCES]
        if id := self._pick(self.cluster.state.nodes.live):
            selectors += [{NODE_ID_LABEL: id}, {NODE_ID_LABEL: f"!{id}"}]
        if id := self._pick(self.cluster.state.nodes.live):
            selectors.append({NODE_ID_LABEL: id, "zone": "!b"})
        return self.random.sample(selectors, self.random.choice([2, 2, 3]))

    def _priority(self):
        return self.random.choice([0, 0, 0, 1])

    def _cap(self):
        return self.random.choice([None, None, {"CPU": 4}, {"CPU": 12, "GPU": 2}])


def _numbers(shape):
    return {name: units / ONE for name, units in shape.amounts}


def pick(random, ids):
    ids = sorted(set(ids))
    return random.choice(ids) if ids else None
