"""One seed's run: work under faults, then healing, then the end of the work."""

import contextlib
import hashlib
from collections import Counter
from dataclasses import replace
from random import Random

from roost.core.consolidation.moves import next_step_ms
from roost.core.model.errors import Refused
from roost.core.snapshot import capture, restore
from roost.core.state.cluster import State
from tests.simulator import consolidation, promise, safety
from tests.simulator.cluster import FaultyCluster, Rates
from tests.simulator.command_line import Outcome
from tests.simulator.faults import Faults, summary
from tests.simulator.workload import Workload, draw_head, draw_spec
from tests.virtual.autoscaler import Autoscaler
from tests.virtual.cluster import FOR_EVER_S, MAX_ROUNDS

# The longest gap between ticks over which the GCS still counts a node's silence.
TICK_MS = 2000
# A cluster that never comes to rest fails rather than hangs.
MAX_ROUNDS_TO_REST = 400
# The core may ask for reviews for ever. After this many that change nothing, the run stops waiting
# for them.
_FRUITLESS_REVIEWS = 3
# One seed in this many has work with choices of labels. Such work rarely collides with other work.
_CHOICES_EVERY = 5
# The seeds with these remainders, divided by 8, have queues.
_WITH_QUEUES = (2, 3, 5)
# The seeds with this remainder, divided by 7, have actors with a limit for each node.
_WITH_REPLICAS = 4
# The seeds with these remainders, divided by 8, have preemptible work.
_WITH_PREEMPTION = (2, 3, 6)
# One seed in this many goes on to a cluster of half-used nodes.
_CONSOLIDATES_EVERY = 4
# A task that ends later than this is one that runs for ever.
_HORIZON_MS = FOR_EVER_S * 1000 // 2


def simulate(seed, trace=None):
    """Run one seed, and raise if a check or the core fails. `trace` gets each line of the story."""
    return _Run(seed, trace).run()


def simulated_log(seed):
    """Return the batches of one seed's run, for tests of what reads a log."""
    run = _Run(seed, None)
    run.run()
    return run.cluster.log


class _Run:
    """One seed's cluster, workload and faults, and the phases that they go through."""

    def __init__(self, seed, trace):
        self.random = random = Random(seed)
        # No launch can replace a node that was joined by hand.
        self.by_hand = random.choice([0, 0, 0, 1, 4])
        # Only a cap above 5 lets the rate limit put launches off.
        most_workers = random.choice([4] * 5 + [9]) - self.by_hand
        spec = draw_spec(random, draw_head(random), most_workers)
        with_preemption = seed % 8 in _WITH_PREEMPTION
        if with_preemption:
            grace_ms, least_ms = random.choice([0, 3000, 10_000]), random.choice([0, 1000, 10_000])
            spec = replace(spec, preemption_grace_ms=grace_ms, min_runtime_ms=least_ms)
        queues_random = Random(-seed) if seed % 8 in _WITH_QUEUES else None
        self.cluster = FaultyCluster(spec, random, trace, queues_random)
        self.workload = Workload(
            self.cluster,
            with_choices=seed % _CHOICES_EVERY == 0,
            with_replicas=seed % 7 == _WITH_REPLICAS,
            with_preemption=with_preemption,
        )
        self.faults = Faults(self.cluster)
        self.confirmed = Counter()
        self._consolidates = seed % _CONSOLIDATES_EVERY == 1

    def run(self):
        cluster = self.cluster
        cluster.say(summary(cluster.state.spec))
        for _ in range(self.by_hand):
            self.workload.join()
        self._work_under_faults()
        self.faults.heal()
        self._come_to_rest()
        if self.random.random() < 0.3:
            self._end_what_runs()
            self._come_to_rest()
        self._end_all_work()
        self._come_to_rest()
        if self._consolidates:
            self._leave_nodes_half_used()
            self._end_all_work()
            self._come_to_rest()
        promise.check_nothing_is_left(cluster)
        fresh = Autoscaler(cluster.log, State(), None)
        fresh.follow()
        safety.check_same(cluster.state, fresh.state, "a fresh fold")
        safety.check_same(cluster.state, restore(capture(cluster.state)), "its snapshot")
        return self._outcome()

    def _work_under_faults(self):
        cluster, random = self.cluster, self.random
        cluster.rates = Rates.drawn(random)
        work, faults = self._some_of(Workload.WEIGHTS), self._some_of(Faults.WEIGHTS)
        fault_rate = random.choice([0.1, 0.4, 0.7])
        for _ in range(random.choice([4, 7, 7, 11, 24])):
            with contextlib.suppress(Refused):
                if random.random() < 0.7:
                    getattr(self.workload, random.choices(*work)[0])()
            if cluster.queues_random and cluster.queues_random.random() < 0.08:
                self.workload.change_queues()
            with contextlib.suppress(Refused):
                self.workload.contend()
            if random.random() < fault_rate:
                (fault,) = random.choices(*faults)
                if (struck := getattr(self.faults, fault)()) is not None:
                    cluster.note(fault, struck)
            cluster.now_ms += random.choice([0, 250, 1000, TICK_MS, TICK_MS])
            cluster.exchange()
            if random.random() < 0.15:
                self._check_promise(at_rest=False)

    def _leave_nodes_half_used(self):
        """Fill a cluster, end some of the work, and have the rest moved, at first under faults."""
        cluster, random = self.cluster, self.random
        cluster.say("nodes are left half used")
        cluster.apply(consolidation.draw_spec(random, cluster.state.spec))
        cluster.say(summary(cluster.state.spec))
        consolidation.fill(self.workload)
        self._come_to_rest()
        consolidation.thin_out(self.workload)
        cluster.rates = Rates.drawn(random)
        work, faults = self._some_of(Workload.WEIGHTS), self._some_of(Faults.WEIGHTS)
        rate = random.choice([0, 0.05, 0.15])
        for _ in range(random.choice([0, 10, 20])):
            with contextlib.suppress(Refused):
                if random.random() < rate:
                    getattr(self.workload, random.choices(*work)[0])()
            if random.random() < rate:
                getattr(self.faults, random.choices(*faults)[0])()
            cluster.now_ms += TICK_MS
            cluster.exchange()
            if random.random() < 0.2:
                self.confirmed.update(consolidation.check_reasons(cluster, at_rest=False))
        self.faults.heal()
        self._come_to_rest()

    def _some_of(self, weights):
        """Return the names with their weights skewed at random.

        Each seed so leaves some kinds out and dwells on others, which reaches what an even mix
        hides.
        """
        names = [name for name, _ in weights]
        return names, [weight * self.random.choice([0.01, 1, 1, 3]) for _, weight in weights]

    def _check_promise(self, at_rest):
        cluster = self.cluster
        for _ in range(MAX_ROUNDS):
            if cluster.state.leader_local.review_ms != cluster.now_ms:
                break
            cluster.review()
        self.confirmed.update(promise.check(cluster, at_rest))

    def _come_to_rest(self):
        """Skip from one timer to the next until none is left, and then check the promise."""
        cluster, fruitless = self.cluster, 0
        for _ in range(MAX_ROUNDS_TO_REST):
            if cluster.exchange():
                fruitless = 0
                continue
            timers = self._timers_ms()
            review_ms = cluster.state.leader_local.review_ms
            is_watching = cluster.state.busy_hold or cluster.state.preemptible
            if review_ms and (fruitless < _FRUITLESS_REVIEWS or is_watching):
                # Reviews come ever further apart, as a hold's timeout grows with its demand's wait.
                timers.append(max(review_ms, cluster.now_ms + 1000 * 4**fruitless))
            if not timers:
                safety.check_levels_agree(cluster)
                self._check_promise(at_rest=True)
                self.confirmed.update(consolidation.check_reasons(cluster, at_rest=True))
                return
            if (cluster.state.busy_hold or cluster.state.nominations) and not fruitless:
                self._check_promise(at_rest=False)
            fruitless += 1
            cluster.now_ms = max(min(timers), cluster.now_ms + 250)
        raise AssertionError("the cluster never comes to rest")

    def _timers_ms(self):
        cluster, now_ms = self.cluster, self.cluster.now_ms
        state, provider = cluster.state, cluster.provider
        times = [time for raylet in cluster.raylets.values() for time in raylet.timers_ms()]
        times += [due_ms for due_ms, _ in cluster.in_flight]
        times += [each.deadline_ms for each in state.preemptions.values()]
        times += [
            at + provider.start_ms
            for id, (_, at) in provider.launched.items()
            if id not in provider.started
        ]
        launching = (each for each in state.instances.live.values() if each.state == "LAUNCHING")
        times += [each.launched_ms + state.spec.launch_timeout_ms + 1 for each in launching]
        if cluster.autoscaler.plan_at_ms is not None:
            times.append(cluster.autoscaler.plan_at_ms)
        times += filter(None, [next_step_ms(state, now_ms)])
        if state.nodes.live.keys() != cluster.raylets.keys():
            times.append(now_ms + TICK_MS)
        return [time for time in times if time - now_ms < _HORIZON_MS]

    def _end_what_runs(self):
        """End all that runs, so that what waited for it must run or get another true reason."""
        cluster = self.cluster
        cluster.say("what runs ends")
        for raylet in cluster.raylets.values():
            for tasks in raylet.tasks.values():
                tasks.running = dict.fromkeys(tasks.running, cluster.now_ms)
        for id in [id for id, actor in cluster.state.actors.live.items() if actor.leases]:
            cluster.kill(id)

    def _end_all_work(self):
        cluster = self.cluster
        cluster.say("all work ends")
        cluster.ledger.doomed.update(cluster.head.drivers)
        for id in sorted(cluster.head.drivers):
            cluster.exit(id)
        for id in [id for id, job in cluster.state.jobs.live.items() if not job.home_id]:
            (cluster.kill if id in cluster.state.actors.live else cluster.cancel)(id)

    def _outcome(self):
        digest, reached = hashlib.sha256(), Counter()
        for batch in self.cluster.log:
            digest.update(batch.SerializeToString(deterministic=True))
            for event in batch.events:
                reached["events", event.WhichOneof("kind")] += 1
                for reason in event.reason_changed.reasons:
                    reached["reasons logged", reason.code] += 1
        reached.update({("faults", name): n for name, n in self.cluster.faults.items()})
        reached.update({("reasons confirmed", code): n for code, n in self.confirmed.items()})
        return Outcome(digest.hexdigest(), reached)
