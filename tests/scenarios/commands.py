"""The commands of a transcript. Each returns, or yields, the lines that it prints."""

import json
import textwrap
from itertools import groupby

from roost.config.files.cluster import read_cluster
from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import exit_cause
from roost.core.model.errors import Refused
from roost.core.model.quantities import MEMORY, format_amount, to_amounts
from roost.core.model.states import GroupState
from roost.core.views import status
from roost.core.views.lookup import find_subject
from roost.core.views.node_reasons import node_reasons
from roost.internal.causes_pb2 import Cause
from tests.virtual.cluster import VirtualCluster

_WIDTH = 96
# What a transcript tells of the log: kind of event to verb, and whether its detail is shown.
_TOLD = {
    "instance_launched": ("launch", False),
    "node_joined": ("join", False),
    "instance_stopping": ("stop", True),
    "instance_stop_failed": ("cannot stop", True),
    "move_ended": ("end the move of", True),
    "drain_called_off": ("keep", True),
    "group_placed": ("place", False),
    "actor_started": ("start", False),
    "actor_restarting": ("restart", True),
    "job_requeued": ("requeue", True),
    "preference_dropped": ("unpin", True),
    "hold_started": ("hold for", False),
    "hold_ended": ("end the hold for", True),
    "group_yielded": ("let go", True),
    "preemption_started": ("warn", True),
    "preemption_called_off": ("spare", False),
}


class Commands:
    """The verbs of a transcript, which act on one virtual cluster."""

    def __init__(self):
        self.file = {"head_node_type": "head", "available_node_types": {"head": {}}}
        self.cluster = None
        self.told = 0

    def up(self, types, head=None, **top):
        """Start a cluster with these node types.

        The head has no CPU unless `head` gives it some.
        """
        types["head"] = {"resources": head or {"CPU": 0}}
        self.cluster = VirtualCluster(self._read(types, {"max_workers": 1000} | top))
        self.told = len(self.cluster.log)

    def apply(self, types=None, **top):
        """Apply the cluster file again, with only the given keys changed. `null` removes a type."""
        self.cluster.apply(self._read(types or {}, top))

    def provider(self, start=None, **settings):
        if start is not None:
            settings["start_ms"] = start * 1000
        for name, value in settings.items():
            assert hasattr(self.cluster.provider, name)
            setattr(self.cluster.provider, name, value)

    def wait(self, seconds):
        self.cluster.wait(int(seconds))

    def stream(self, name, seconds, **options):
        """Submit one new task every second."""
        for _ in range(seconds):
            self.cluster.tasks(name, **options)
            self.cluster.wait(1)

    def cut(self, node):
        """Cut a node off, so that it gets no notices and sends no reports."""
        self.cluster.raylets[node].cut_off = True

    def isolate(self, node, from_nodes):
        """Make a node unreachable from these nodes, though all of them reach the GCS."""
        for each in from_nodes:
            self.cluster.raylets[each].unreachable.add(node)

    def crashing(self, node, actors):
        """Make these actors crash whenever they start on that node."""
        self.cluster.raylets[node].crashing = set(actors)

    def heal(self, node):
        self.cluster.raylets[node].cut_off = False

    def pin(self, node, pinned=True):
        """Give a node something that it cannot hand over."""
        self.cluster.raylets[node].pinned = pinned

    def objects(self, node, count):
        self.cluster.raylets[node].objects = count

    def preempt(self, node):
        self.cluster.raylets[node].preempted = True

    def join(self, node, resources, labels=None):
        """Join a raylet by hand."""
        self.cluster.join(node, to_amounts(resources), labels)

    def leases(self, name):
        state = self.cluster.state
        return [
            " ".join(state.leases[id].node_id for id in sorted(state.lease_demand(name).leases))
        ]

    def queues(self):
        for queue in status.queues(self.cluster.state):
            used = ", ".join(f"{name} {amount:g}" for name, amount in sorted(queue.used.items()))
            name = queue.name + " (removed)" * queue.removed
            yield f"{name}: {used or 'nothing'} ({queue.share:.0%}), {queue.waiting} waiting"

    def holds(self, *names):
        return [", ".join(f"{x} has {len(self.cluster.state.demand(x).leases)}" for x in names)]

    def driver(self, id, **options):
        """Start a driver, or print the refusal."""
        try:
            self.cluster.job(id, **options)
        except Refused as refusal:
            return [f"refused: {refusal}"]
        return []

    def recalls(self):
        """Print how many leases were recalled in the last 10 s."""
        recent = (b for b in self.cluster.log if b.time_ms > self.cluster.now_ms - 10_000)
        return [f"{sum(e.HasField('lease_recalled') for b in recent for e in b.events)} recalls"]

    def vanish(self, instance):
        self.cluster.provider.vanish(instance)
        self.cluster.crash(instance)

    def autoscaler(self, runs):
        self.cluster.autoscaler_runs = runs

    def reasons(self):
        entries = [f"{w.count} x {w.name}: {w.reason}" for w in self.cluster.why()]
        return entries or ["nothing waits"]

    def why(self, name=""):
        for each in self.cluster.why(name):
            yield f"{each.count} x {each.name}: {each.reason} ({each.outlook})"
            for text in filter(None, [each.detail, each.fix and f"Fix: {each.fix}"]):
                yield from textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent="  ")

    def why_node(self, id):
        state = self.cluster.state
        for each in node_reasons(state, find_subject(state, id), self.cluster.now_ms):
            text = f"{each.reason}: {each.detail} {each.fix and 'Fix: '}{each.fix}"
            yield from textwrap.wrap(text, _WIDTH, subsequent_indent="  ")

    def could_save(self):
        about = status.status(self.cluster.state, self.cluster.now_ms).consolidation
        return [f"{about.could_save_per_hour:g} an hour, and {about.could_save_nodes} nodes"]

    def nodes(self):
        """Print what is in use on each node. Detected memory is left out while none is used."""

        def detects_memory(node):
            spec = self.cluster.state.spec
            node_type = spec.types.get(spec.head_type if node.info.head else node.info.node_type)
            return node_type and node_type.detects_memory

        def usage(node):
            used = (
                f"{name} {format_amount(name, units - node.resources.amounts[name])}"
                f"/{format_amount(name, units)}"
                for name, units in node.empty.amounts.items()
                if name != MEMORY or node.used(name) or not detects_memory(node)
            )
            return ", ".join(used) + " (draining)" * bool(node.drain)

        nodes = [n for n in self.cluster.state.nodes.live.values() if n.empty.amounts]
        lines = [f"{_fold([n.id for n in run])}: {text}" for text, run in groupby(nodes, usage)]
        return lines or ["no workers"]

    def groups(self):
        for group in self.cluster.state.groups.live.values():
            where = [
                group.placed[index].node_id if index in group.placed else "-"
                for index in range(len(group.bundles))
            ]
            if group.state is not GroupState.PENDING:
                yield f"{group.name}: {group.state} on {' '.join(where)}"

    def jobs(self):
        jobs = self.cluster.state.jobs
        for job in sorted((jobs.live | jobs.past).values(), key=lambda job: job.age):
            where = f" on {job.node_id}" if job.id in jobs.live and job.node_id else ""
            tries = f", tries {job.tries}" if job.spec.command else ""
            yield f"{job.id}: {job.state}{where}{tries}"
            if job.id in jobs.past:
                yield from textwrap.wrap(
                    cause_words(job.cause), _WIDTH, initial_indent="  ", subsequent_indent="  "
                )

    def command_exits(self, job, code, evicted=False):
        """End a job's command with this exit code, by itself or at a drain's deadline."""
        (lease_id,) = self.cluster.state.jobs[job].leases
        node_id = self.cluster.state.leases[lease_id].node_id
        cause = Cause(code=Cause.COMMAND_ENDED, behind=exit_cause(code))
        if evicted:
            cause = Cause(code=Cause.DRAIN_DEADLINE_PASSED, node_id=node_id)
        self.cluster.raylets[node_id].exits[lease_id] = code, cause

    def attach(self, driver, parent, parent_try):
        """Start a driver on the head for one try of a submitted job, or print the refusal."""
        try:
            self.cluster.job(driver, parent=parent, parent_try=parent_try)
        except Refused as refusal:
            return [f"refused: {refusal}"]
        return []

    def slow_exits(self, node, seconds):
        self.cluster.raylets[node].exit_ms = seconds * 1000

    def fate(self, name):
        actor = self.cluster.state.actors.get(name)
        return [cause_words(actor.cause) if actor else self.cluster.head.tasks[name].refusal]

    def finished(self, name):
        return [f"{self.cluster.head.tasks[name].finished} finished"]

    def news(self):
        """Print what the log has gained since the last command, with like events on one line."""
        batches, self.told = self.cluster.log[self.told :], len(self.cluster.log)
        entries = [
            (batch.time_ms // 1000, verb, cause_words(body.cause) if shown else "", self._id(body))
            for batch in batches
            for event in batch.events
            if (kind := event.WhichOneof("kind")) in _TOLD
            for body, (verb, shown) in [(getattr(event, kind), _TOLD[kind])]
        ]
        for (seconds, verb, detail), run in groupby(entries, lambda entry: entry[:3]):
            ids = _fold([entry[3] for entry in run])
            yield f"{seconds:4} s  {verb} {ids}" + f": {detail}" * bool(detail)

    def _id(self, body):
        """Return the id that an event is about. A lease stands for its demand."""
        if isinstance(body.id, str):
            return body.id
        grants = (event.lease_granted for batch in self.cluster.log for event in batch.events)
        return body.group_id or next(each.demand_id for each in grants if each.id == body.id)

    def _read(self, types, top):
        self.file |= top
        for name, keys in types.items():
            if keys is None:
                del self.file["available_node_types"][name]
            else:
                self.file["available_node_types"].setdefault(name, {}).update(keys)
        return read_cluster(json.dumps(self.file).encode(), "transcript").spec


def _fold(ids):
    """Abbreviate runs of ids, so that w-1 w-2 w-3 becomes w-1..3."""
    split = [id.rpartition("-") for id in ids]
    if not all(number.isdigit() for _, _, number in split):
        return " ".join(ids)
    numbered = sorted((int(number), stem) for stem, _, number in split)
    parts = []
    for (stem, _), run in groupby(enumerate(numbered), lambda e: (e[1][1], e[1][0] - e[0])):
        first, *rest = (number for _, (number, _) in run)
        parts.append(f"{stem}-{first}" + (f"..{rest[-1]}" if rest else ""))
    return " ".join(parts)
