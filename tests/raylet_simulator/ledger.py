"""What really happened in a run, as the processes and the faults tell it, and the checks on that.

It reads no raylet's state. Each value that a process reads is checked here, and each error that it
gets must be one that `excuses` can trace to a fault.
"""

import itertools
from collections import defaultdict

from roost import protocol as p
from roost.core.model.reasons import Outlook
from roost.core.model.states import DemandKind
from roost.internal.causes_pb2 import Cause
from tests.raylet_simulator.excuses import Excuses

# A host may take this long to read a call's spilled values for its worker, or to hear of its exit.
_SENDING_S = 0.03
# A driver may take this much longer than an outage to be back.
_RECONNECTING_S = 1.0
# A node that nobody can reach for this long may be declared dead.
_SILENT_S = 3.0
_LOSSES = (p.Failure.OWNER_DIED, p.Failure.OBJECT_LOST, p.Failure.NOT_REMADE)


class CallRecord:
    """A task or an actor's call: what it is to do, and what has become of it."""

    def __init__(self, caller, task, nested, actor):
        self.caller = caller
        self.parent = caller.call
        self.task = task
        # The references inside its arguments.
        self.nested = nested
        self.actor = actor
        self.group_id = ""
        # The size of each result or item.
        self.sizes = []
        self.duration_s = 0.0
        # How many steps of a program it takes.
        self.steps = 0
        # How many of its first tries raise, and how many crash.
        self.raises = self.crashes = 0
        # Its place among all the calls of the run, and how many nodes had gone by then.
        self.number = self.nodes_gone_before = self.losses_before = 0
        # The tries that workers have begun, and those that got as far as the call's own code.
        self.tries = self.runs = 0
        # How many of its runs may have given way, which uses no retry.
        self.free_runs = 0
        # The tries that ended with their worker, and of those the ones that ended with their node.
        self.tries_cut_short = self.tries_lost_with_node = 0
        self.has_raised = self.has_lacked_an_input = False
        self.is_cancelled = self.cancels_children = False
        self.was_sent_to_worker = False
        # When `why` first answered that it does not wait.
        self.said_not_to_wait_s = None

    def __str__(self):
        return f"{self.task.name}() {self.task.id}"


class ActorRecord:
    """An actor, and the faults that have struck it."""

    def __init__(self, creator, task, spec, retries):
        self.id = task.id
        self.creator = creator
        self.task = task
        self.spec = spec
        self.retries = retries
        # The node of each of its leases, by the lease's id.
        self.hosts = {}
        # Its workers' crashes, and the kills that let it restart.
        self.crashes = 0
        # How many of its workers in a row have crashed without answering a call.
        self.early_crashes = 0
        self.is_killed = self.constructor_raised = self.has_died = False
        # How often it has started, and how many starts it may have given up for a lost input.
        self.starts = self.free_starts = 0
        # True once the GCS has ended it, as no handle was left, and if a call ran again after that.
        self.is_unreferenced = self.may_be_needed_again = False


class Ledger:
    """The facts of one run. Its `on_` methods record one each, and fail if it may not be."""

    def __init__(self, world):
        self.world = world
        self.calls = {}
        self.names = itertools.count()
        self.actors = {}
        self.removed_groups = set()
        # The object that each process waits for.
        self.waits = {}
        # By node that has gone: True if it had handed over all that others need.
        self.gone = {}
        # The nodes that were told to leave, and those that end their work at a deadline.
        self.leaving = set()
        self.evicting = set()
        # The crashes of workers that had yet to begin anything. Each may cost some call a try.
        self.unseen_crashes = 0
        # The ids of the nodes on which some lease was warned.
        self.warned_nodes = set()
        # By object: the nodes that wrote a blob for it, and those that passed it on to others.
        self.writers = defaultdict(set)
        self.carriers = defaultdict(set)
        # The objects that have had a file removed.
        self.lost_files = set()
        # When a worker last exited, or a fault last struck or held a raylet up.
        self.disturbed_s = -1.0
        # The nodes that a fault has crashed or cut off from the GCS.
        self.struck = set()
        # For how long in all some part of the network has been cut, or some raylet paused.
        self.outage_s = 0.0
        # By address: when its last cut from another node ends.
        self.cut_until_s = {}
        # By worker that crashed: its actor's early crashes in a row by then.
        self.early_crashes = {}
        self.drivers = []
        # Each is a driver with an object that it referred to when that was handed over.
        self.handed_over = set()
        # The nodes whose workers have returned a reference to an object of their own.
        self.lenders = set()
        self.excuses = Excuses(self)
        self._results = {}
        self._drivers_by_job = {}
        self._ended_jobs = set()
        self._originals = {}
        self._last_reports = {}
        self._actors_by_demand = {}
        self._outcomes = {}
        self._last_begun = {}

    def call_of(self, object_id):
        """Return the call that makes a result or a stream's item, or None for a put."""
        return self._results.get(object_id) or self.calls.get(p.task_of(object_id))

    def is_from_an_actor(self, object_id):
        call = self.call_of(object_id)
        return bool(call and call.actor)

    def counts(self, process):
        """True unless a process is doomed. One that is may be told anything as its world ends."""
        job_id = process.welcome.job.id
        if actor := getattr(process, "actor", None):
            job_id = actor.spec.job_id
            # An actor that is ended while it starts may find its class freed.
            if process.call is None and (actor.is_killed or actor.has_died):
                return False
        if process.home in self.gone or job_id in self._ended_jobs:
            return False
        driver = self._drivers_by_job[job_id]
        return driver.home not in self.gone and self.outage_s + _RECONNECTING_S < driver.grace_s

    def add_call(self, call):
        call.number, call.nodes_gone_before = len(self.calls), len(self.gone)
        call.losses_before = self.unseen_crashes
        self.calls[call.task.id] = call
        self._results.update(dict.fromkeys(call.task.result_ids(), call))
        for ref in call.task.refs:
            self.carriers[ref].add(call.caller.home)

    def add_actor(self, actor):
        self.actors[actor.id] = self._actors_by_demand[actor.spec.id] = actor

    def on_stored(self, process, object_id, refs, is_blob):
        if is_blob:
            self.writers[object_id].add(process.home)
        for ref in refs:
            self.carriers[ref] |= {process.home, p.owner_of(object_id)}
            if process.call and p.owner_of(ref) == process.home:
                self.lenders.add(process.home)

    def on_sent_to_worker(self, host, call):
        """Check that a call which was said not to wait was then on its way to a worker."""
        said_s = call.said_not_to_wait_s
        # A host that has been declared dead may still begin a call that has failed for that.
        is_first = not call.was_sent_to_worker and host not in self.gone
        if said_s and is_first and self.disturbed_s < said_s - _SENDING_S:
            assert self.world.now_s < said_s + _SENDING_S, f"{call} waited with no reason"
        call.was_sent_to_worker = True

    def on_constructing(self, worker, construct):
        actor = worker.actor
        actor.starts += 1
        limit = actor.spec.max_restarts
        starts = actor.starts - actor.free_starts
        assert limit < 0 or starts <= limit + 1, f"{actor.id} started too often"
        self._originals.update({copy: key for key, copy in construct.copies.items()})
        if construct.restarted:
            self.world.note("states", "actor_restarted", actor.id)
        if construct.copies:
            self.world.note("states", "actor_built_from_backup", actor.id)

    def on_running(self, worker, call, task):
        """Record that a call's own code begins to run, and return which run this is."""
        call.runs += 1
        self.world.say(f"{worker.name} on {worker.home} begins run {call.runs} of {call}")
        retries = call.task.retries
        counted = call.runs - call.free_runs
        assert retries < 0 or counted <= retries + 1, f"{call} ran more often than it may"
        if call.runs > 1:
            self.world.note("states", "call_ran_again", call)
            for actor in self.actors.values():
                actor.may_be_needed_again |= self.excuses.any_loss
        if not task.ordered:
            # Only a call that makes a lost result again leaves its place in its caller's order.
            assert self.excuses.any_loss, f"{call} was made again, though nothing was lost"
            self.world.note("states", "actor_call_remade" if call.actor else "task_remade", call)
        elif call.actor:
            # A worker's calls keep their order across its tasks, so the worker is the caller.
            last = self._last_begun.get((worker, call.caller), call)
            assert last.number <= call.number, f"{call} ran out of order, after {last}"
            self._last_begun[worker, call.caller] = call
        return call.runs

    def on_content(self, process, object_id, content):
        expected = self._originals.get(object_id, object_id)
        assert content.id == expected, f"{object_id} has the wrong value, that of {content.id}"
        self._on_outcome(process, object_id, content.attempt)

    def on_failure(self, process, object_id, value):
        if not self.counts(process):
            return
        object_id = self._originals.get(object_id, object_id)
        self.world.note("errors excused", value.failure.name, object_id)
        # A driver's home keeps its own copy of what was handed over, so no crash can take it.
        is_safe = (process, object_id) in self.handed_over and not self.lost_files
        assert not (is_safe and value.failure in _LOSSES), (
            f"{object_id} was lost after its handover"
        )
        assert self.excuses.explain(object_id, value), (
            f"{process.name} got {value.failure.name} for {self.call_of(object_id) or object_id}, "
            f"which no fault explains: {value.data[:200]}"
        )
        self._on_outcome(process, object_id, value.failure)

    def on_stream_end(self, process, call, count):
        self.world.note("states", "stream_read_to_its_end", call)
        if self.counts(process):
            assert count == len(call.sizes), f"the stream of {call} ended after {count} items"

    def on_why(self, process, call, reason):
        if reason:
            self.on_reason(process, reason)
        elif self.counts(process) and p.owner_of(call.task.id) not in self.gone:
            call.said_not_to_wait_s = call.said_not_to_wait_s or self.world.now_s

    def on_why_lost(self, process, object_id, reason):
        """Check the reason of an object that was lost from before the question to its answer."""
        if reason:
            self.on_reason(process, reason)
        elif self.counts(process) and not self.excuses.may_have_moved(object_id):
            raise AssertionError(f"{object_id} is being made again, but has no reason")

    def on_reason(self, process, reason):
        self.world.note("reasons", reason.reason)
        if self.counts(process) and reason.outlook == Outlook.STUCK:
            is_true = self.excuses.may_be_stuck(reason)
            assert is_true, f"work that can run was called stuck: {reason}"

    def on_actor_crash(self, worker, actor):
        actor.early_crashes = 0 if worker.tasks_finished else actor.early_crashes + 1
        self.early_crashes[worker] = actor.early_crashes

    def on_worker_exit(self, worker):
        self.waits.pop(worker, None)
        self.disturbed_s = self.world.now_s
        # A worker may crash just as its lease is stopped, before the warning has reached it.
        if worker.call and worker.machine.node_id in self.warned_nodes:
            worker.call.free_runs += 1
        if (
            worker.call
            and worker.was_warned
            and not (worker.has_crashed or worker.machine.loop.is_killed)
        ):
            worker.call.tries -= 1
        elif worker.call:
            worker.call.tries_cut_short += 1
            worker.call.tries_lost_with_node += worker.machine.loop.is_killed

    def on_welcomed(self, driver):
        self._drivers_by_job[driver.welcome.job.id] = driver

    def on_driver_exit(self, driver):
        self.waits.pop(driver, None)
        if driver.welcome:
            self._ended_jobs.add(driver.welcome.job.id)

    def on_dismissed(self, driver, detail):
        if driver.welcome and self.counts(driver):
            raise AssertionError(f"{driver.name} was dismissed with no cause: {detail}")

    def on_report(self, report):
        node = p.node_ref(report.info.id, report.info.address)
        if report.leaving and node in self._last_reports:
            # A task that was unfinished at the deadline may end too late to be handed over.
            report.pinned |= self._last_reports[node].pinned
        self._last_reports[node] = report
        if report.leaving:
            self.on_stopped(node)

    def on_stopped(self, node):
        """Record that a node runs no more. The GCS may yet hear that it left in good order."""
        self.gone.setdefault(node, False)

    def on_decision(self, decision):
        for event in decision.events:
            if event.HasField("actor_created"):
                self._on_actor_created(event.actor_created)
            elif event.HasField("preemption_started"):
                self.warned_nodes.update(decision.notices)
            elif event.actor_restarting.cause.code == Cause.GAVE_WAY:
                self.world.note("states", "actor_gave_way", event.actor_restarting.id)
                self._actors_by_demand[event.actor_restarting.id].free_starts += 1
            elif event.HasField("actor_unscheduled"):
                self.world.note("states", "actor_unscheduled", event.actor_unscheduled.id)
                self._actors_by_demand[event.actor_unscheduled.id].free_starts += 1
        for node_id in sorted(decision.notices):
            for notice in decision.notices[node_id].notices:
                lease = notice.lease
                if lease.kind == DemandKind.ACTOR:
                    node = p.node_ref(lease.node_id, lease.node_address)
                    self._actors_by_demand[lease.demand_id].hosts[lease.id] = node
        for event in decision.events:
            if event.HasField("node_died"):
                self._on_declared_dead(event.node_died)
            elif event.HasField("actor_died"):
                actor = self._actors_by_demand[event.actor_died.id]
                actor.has_died = True
                actor.is_unreferenced |= event.actor_died.cause.code == Cause.NO_HANDLE_LEFT

    def check_all_ran(self, drivers):
        """Check that each call of a driver that is still there has run, or had a cause not to."""
        for call in self.calls.values():
            if call.caller in drivers and self.counts(call.caller) and not call.tries:
                assert self.excuses.may_fail(call), f"{call} never ran"

    def _on_actor_created(self, spec):
        """Have a replacement share the record of its original, whose payload it has."""
        if spec.id not in self._actors_by_demand:
            actor = next(each for each in self.actors.values() if each.spec.payload == spec.payload)
            assert self.excuses.any_loss, f"{actor.id} was replaced, though nothing was lost"
            self.world.note("states", "actor_replaced", spec.id)
            self._actors_by_demand[spec.id] = actor
            self.actors[f"{p.owner_of(actor.id)}/{spec.id}"] = actor

    def _on_declared_dead(self, death):
        node = next(node for node in self._last_reports if p.id_of(node) == death.id)
        report, code = self._last_reports[node], death.cause.Code.Name(death.cause.code)
        was_told_to_go = code in ("DRAIN_REQUESTED", "DRAIN_DEADLINE_PASSED", "PREEMPTED")
        has_cause = was_told_to_go or node in self.struck or self.outage_s >= _SILENT_S
        assert has_cause or node in self.leaving, f"{node} died with no cause: {code}"
        is_clean = was_told_to_go and not (report.has_objects or report.pinned)
        self.gone[node] = is_clean
        self.world.note("states", f"node_{code.lower()}", node)
        if is_clean:
            self.world.note("states", "handover_completed", node)
        for driver in self.drivers if not self.excuses.any_loss else ():
            self.handed_over.update((driver, key) for key in driver.refs if p.owner_of(key) == node)

    def _on_outcome(self, process, object_id, outcome):
        """Check that all agree on how a call ended. Only a lost node can give it a second end."""
        if self.counts(process) and self._outcomes.setdefault(object_id, outcome) != outcome:
            first = self._outcomes[object_id]
            assert self.excuses.any_loss, f"{object_id} ended twice: as {first} and as {outcome}"
