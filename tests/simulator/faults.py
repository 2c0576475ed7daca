"""The faults that strike once. Those that strike at a rate are in `cluster.py`."""

from roost.internal import reports_pb2 as reports
from tests.simulator.cluster import Rates
from tests.simulator.workload import draw_spec, pick

START_MS = 1000
_NO_LIMIT = 10**6


class Faults:
    """The faults, as the methods that `WEIGHTS` names.

    Each returns what it struck, or None if there was nothing to strike.
    """

    WEIGHTS = (
        ("node_crash", 2),
        ("rack_crash", 1),
        ("node_cut_off", 1),
        ("node_unreachable", 1),
        ("preemption", 1),
        ("actor_crash_loop", 1),
        ("worker_crash", 1),
        ("worker_blocks", 1),
        ("workers_exit_slowly", 1),
        ("driver_crash", 0.5),
        ("gcs_crash", 2),
        ("autoscaler_crash", 1),
        ("second_autoscaler", 1),
        ("launches_fail", 1),
        ("launches_are_slow", 1),
        ("instance_vanishes", 1),
        ("instance_exits", 1),
        ("terminations_fail", 1),
        ("caps_change", 1.5),
    )

    def __init__(self, cluster):
        self.cluster, self.random, self.provider = cluster, cluster.random, cluster.provider
        self.provider.start_ms = START_MS

    def heal(self):
        cluster, provider = self.cluster, self.provider
        cluster.say("the faults heal")
        cluster.rates, cluster.autoscaler_runs, cluster.second_autoscaler = Rates(), True, None
        provider.refuses, provider.hangs, provider.cannot_terminate = {}, [], []
        provider.start_ms, provider.capacity = START_MS, _NO_LIMIT
        for raylet in cluster.raylets.values():
            raylet.cut_off, raylet.unreachable, raylet.crashing = False, set(), set()

    def node_crash(self):
        if id := self._worker():
            self.cluster.crash(id)
        return id

    def rack_crash(self):
        return list(filter(None, [self.node_crash(), self.node_crash()])) or None

    def node_cut_off(self):
        """Cut a node off from the GCS, or connect it again if it was cut off."""
        if id := self._worker() or pick(self.random, self.cluster.raylets):
            self.cluster.raylets[id].cut_off ^= True
        return id

    def node_unreachable(self):
        """Make one node unreachable from another. Both still reach the GCS."""
        nodes = self.cluster.raylets
        if len(nodes) < 2:
            return None
        sender, receiver = self.random.sample(sorted(nodes), 2)
        nodes[sender].unreachable.add(receiver)
        return f"{receiver} from {sender}"

    def actor_crash_loop(self):
        if id := pick(self.random, self.cluster.state.actors.live):
            self.cluster.ledger.struck.add(id)
            for raylet in self.cluster.raylets.values():
                raylet.crashing.add(id)
                for lease in (
                    each for each in raylet.hosted if raylet.grants[each].demand_id == id
                ):
                    raylet.hosted[lease] = reports.LEASE_PHASE_EXITED
        return id

    def preemption(self):
        if id := self._worker():
            self.cluster.raylets[id].preempted = True
        return id

    def worker_crash(self):
        return self._set_phase(reports.LEASE_PHASE_EXITED)

    def worker_blocks(self):
        """Block a worker, or resume it."""
        phases = [reports.LEASE_PHASE_BLOCKED, reports.LEASE_PHASE_RUNNING]
        return self._set_phase(self.random.choice(phases))

    def workers_exit_slowly(self):
        for raylet in self.cluster.raylets.values():
            raylet.exit_ms = 3000
        return "everywhere"

    def driver_crash(self):
        if id := pick(self.random, self.cluster.head.drivers):
            self.cluster.ledger.doomed.add(id)
            self.cluster.exit(id)
        return id

    def gcs_crash(self):
        away_ms = self.random.choice([0, 2000, 9000])
        self.cluster.now_ms += away_ms
        self.cluster.restart_gcs()
        return f"for {away_ms} ms"

    def autoscaler_crash(self):
        self.cluster.autoscaler = self.cluster.new_autoscaler()
        self.cluster.autoscaler_runs = self.random.random() < 0.6
        return "and restarts" if self.cluster.autoscaler_runs else "and stays down"

    def second_autoscaler(self):
        self.cluster.second_autoscaler = self.cluster.new_autoscaler()
        return "starts"

    def launches_fail(self):
        self.provider.refuses = dict.fromkeys(self._types(), "sold out")
        return list(self.provider.refuses)

    def launches_are_slow(self):
        provider = self.provider
        provider.hangs, provider.capacity = self._types()[1:], self.random.choice([1, 2, _NO_LIMIT])
        provider.start_ms = self.random.choice([START_MS, 6000])
        return f"{provider.start_ms} ms, {provider.capacity} at most, and never {provider.hangs}"

    def instance_vanishes(self):
        if id := self._lose_instance():
            self.provider.vanish(id)
        return id

    def instance_exits(self):
        if id := self._lose_instance():
            self.provider.exited.add(id)
            self.provider.started.add(id)
        return id

    def terminations_fail(self):
        self.provider.cannot_terminate = list(self.provider.launched)
        return self.provider.cannot_terminate or None

    def caps_change(self):
        old = self.cluster.state.spec
        self.cluster.apply(draw_spec(self.random, old.types[old.head_type], 4))
        return summary(self.cluster.state.spec)

    def _worker(self):
        return pick(self.random, (id for id, r in self.cluster.raylets.items() if not r.info.head))

    def _types(self):
        return self.random.sample("abc", self.random.randint(1, 3))

    def _lose_instance(self):
        id = pick(self.random, self.provider.launched)
        for raylet in list(self.cluster.raylets.values()):
            if raylet.info.instance_id == id:
                self.cluster.crash(raylet.info.id)
        return id

    def _set_phase(self, phase):
        hosts = {id: raylet for raylet in self.cluster.raylets.values() for id in raylet.hosted}
        running = (
            id for id, host in hosts.items() if host.hosted[id] != reports.LEASE_PHASE_EXITED
        )
        if id := pick(self.random, running):
            hosts[id].hosted[id] = phase
            if phase == reports.LEASE_PHASE_EXITED:
                self.cluster.ledger.struck.add(hosts[id].grants[id].demand_id)
        return id and f"under lease {id}"


def summary(spec):
    types = (
        f"{t.name} {dict(t.resources)} x {spec.bounds[t.name].minimum}..{t.max_workers}"
        + f" by {t.hosts}" * (t.hosts > 1)
        + " suspended" * t.suspended
        for t in spec.node_types
    )
    return f"at most {spec.max_workers} of {'; '.join(types)}"
