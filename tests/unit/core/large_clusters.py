"""Builds the states of large clusters by folding made-up events. All counts scale with `nodes`.

At 2,000 nodes each has 40,000 actors, 1,000 groups, 20,000 task leases and a million queued tasks.
"""

import itertools
import random

from roost.core.fit.resources import fit
from roost.core.fold.turn import Turn
from roost.core.model.labels import NODE_ID_LABEL, node_labels
from roost.core.model.quantities import to_amounts
from roost.core.model.shapes import Shape, Strategy
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.state.cluster import State
from roost.core.state.placement import device_shares
from roost.internal.events_pb2 import Event

GIB = 2**30
CPUS = 32
TYPES = {
    "plain": {"CPU": CPUS, "memory": 128 * GIB},
    "roomy": {"CPU": CPUS, "memory": 256 * GIB},
    "fast": {"CPU": CPUS, "memory": 96 * GIB},
    "gpu": {"CPU": CPUS, "memory": 256 * GIB, "GPU": 4},
}
ACTORS_PER_NODE = 20
QUEUED_TASKS_PER_NODE = 500


class LargeCluster:
    """The state of a cluster in which every CPU is allocated.

    The `wait_` methods add waiting work, and can be chained. The autoscaler may launch
    `launchable_nodes` more nodes. With `by_hand` no node has an instance, and with `capped` the job
    is at its limit of CPUs.
    """

    def __init__(self, nodes, launchable_nodes=0, by_hand=False, capped=False):
        self.state, self.random = State(), random.Random(0)
        self._turn, self._ids = Turn(self.state, 0), itertools.count()
        each = 0 if by_hand else (nodes + launchable_nodes) // len(TYPES)
        types = [NodeType(name, to_amounts(has), max_workers=each) for name, has in TYPES.items()]
        spec = ClusterSpec("large", "head", (NodeType("head"), *types), each * len(TYPES))
        self._emit(spec_applied=spec.to_proto())
        self._emit(node_joined={"id": "head", "head": True})
        cap = to_amounts({"CPU": nodes * CPUS}) if capped else {}
        self._emit(job_started={"id": "job", "home_id": "head", "max_resources": cap})
        self.nodes = [self._join(types[n % len(types)], by_hand) for n in range(nodes)]
        self._fill()
        self._turn = Turn(self.state, 0)

    def wait_tasks(self, classes):
        for number in range(classes):
            shape = {"CPU": 1 + number % 4, "memory": (1 + number // 4) * GIB // 4}
            shape |= {"GPU": 0.5} if number % 10 == 0 else {}
            self.backlog(shape, len(self.nodes) * QUEUED_TASKS_PER_NODE // classes)
        return self

    def wait_at_homes(self, homes):
        """Add ten backlogs of different shapes, as each of this many home raylets would."""
        for _, gib in itertools.product(range(homes), range(1, 11)):
            self.backlog({"CPU": 1, "memory": gib * GIB}, 1000)
        return self

    def block_a_task(self):
        """Block a task in `get` on a backlog, so that the reasons must look for a deadlock."""
        lease = next(each for each in self.state.leases.values() if each.kind == "task")
        awaited = {"demand_ids": [list(self.state.backlogs)[-1]], "untimed": True}
        self._emit(lease_blocked={"id": lease.id, "awaited": awaited})
        return self

    def wait_actors(self, count):
        for number in range(count):
            self.actor({"CPU": 1 + number % 8}, f"Waiter{number % 8}")
        return self

    def wait_groups(self, count):
        for _ in range(count):
            bundles = [{"CPU": self.random.choice([1, 4])}] * self.random.choice([2, 8])
            self.group(bundles, self.random.choice(list(Strategy)))
        return self

    def wait_inside_groups(self):
        """Give each group a backlog whose running tasks fill the group's bundles."""
        for group in list(self.state.groups.live.values()):
            id = self.backlog({"CPU": 1}, 1000, bundle={"group_id": group.id, "index": -1})
            for index, reservation in group.placed.items():
                node = self.state.nodes.live[reservation.node_id]
                self._grant(id, node, bundle={"group_id": group.id, "index": index})
        return self

    def wait_on_each_node(self):
        for node in self.nodes:
            self.backlog({"CPU": 1}, 1, {NODE_ID_LABEL: node.id})
        return self

    def wait_for_ever(self, classes):
        """Add backlogs that no node type can run."""
        for number in range(classes):
            self.backlog({"CPU": CPUS + 1 + number} if number % 2 else {f"disk{number}": 1}, 10)
        return self

    def launch(self, count):
        for number in range(count):
            self._launch(list(TYPES)[number % len(TYPES)])
        return self

    def backlog(self, resources, wanted, selector=None, bundle=None):
        id = self._id()
        task_class = {"job_id": "job", "shape": Shape.parse(resources, selector).to_proto()}
        task_class["bundle"] = bundle
        changed = {"id": id, "home_id": "head", "name": f"step{id[-3:]}", "wanted": wanted}
        self._emit(backlog_changed=changed | {"task_class": task_class})
        return id

    def actor(self, resources, class_name):
        id, shape = self._id(), Shape.parse(resources).to_proto()
        spec = {"id": id, "job_id": "job", "home_id": "head", "class_name": class_name}
        self._emit(actor_created=spec | {"shape": shape})
        return id

    def group(self, bundles, strategy):
        id, shapes = self._id(), [Shape.parse(each).to_proto() for each in bundles]
        self._emit(
            group_created={"id": id, "job_id": "job", "bundles": shapes, "strategy": strategy}
        )
        return id

    def _fill(self):
        """Allocate every CPU. Uneven memory leaves no two nodes with the same free resources."""
        tasks = [
            self.backlog({"CPU": 1}, len(self.nodes)) for _ in range(CPUS - ACTORS_PER_NODE - 2)
        ]
        for number, node in enumerate(self.nodes):
            for nth in range(ACTORS_PER_NODE):
                shape = {"CPU": 1} | ({} if nth else {"memory": GIB + number * 2**20})
                shape |= {"GPU": 0.75} if nth < 4 and node.empty.devices else {}
                self._grant(id := self.actor(shape, f"Worker{nth % 5}"), node)
                self._emit(actor_started={"id": id})
            for id in tasks:
                self._grant(id, node)
        for pair in zip(self.nodes[::2], self.nodes[1::2], strict=True):
            id = self.group([{"CPU": 1}] * 4, Strategy.PACK)
            bundles = [{"index": n, "node_id": pair[n % 2].id} for n in range(4)]
            self._emit(group_placed={"id": id, "bundles": bundles})

    def _join(self, node_type, by_hand):
        id = self._id()
        info = {"id": id, "node_type": node_type.name, "resources": node_type.resources}
        info |= {} if by_hand else {"instance_id": self._launch(node_type.name)}
        self._emit(node_joined=info | {"labels": node_labels({}, node_type.name, id)})
        return self.state.nodes.live[id]

    def _launch(self, name):
        id = self._id()
        self._emit(instance_launched={"id": id, "node_type": name, "replica_id": id})
        return id

    def _grant(self, demand_id, node, bundle=None):
        shape = self.state.lease_demand(demand_id).ask.to_run
        devices = [] if bundle else device_shares(fit(node.resources, shape))
        lease = {"id": self.state.last_lease + 1, "demand_id": demand_id, "node_id": node.id}
        self._emit(lease_granted=lease | {"devices": devices, "bundle": bundle})

    def _id(self):
        return f"{self.random.getrandbits(96):024x}{next(self._ids):08x}"

    def _emit(self, **event):
        self._turn.emit(Event(**event))
        del self._turn.events[1:]


def situations(nodes):
    """Return, by name, a function that builds each kind of large cluster.

    The number of task classes does not grow with `nodes`.
    """
    return {
        "300 classes, full": lambda: LargeCluster(nodes).wait_tasks(300),
        "and waiting actors": lambda: LargeCluster(nodes).wait_tasks(300).wait_actors(nodes),
        "waiting groups": lambda: LargeCluster(nodes).wait_groups(nodes // 2).wait_tasks(20),
        "impossible shapes": lambda: LargeCluster(nodes).wait_for_ever(100).wait_tasks(20),
        "joined by hand": lambda: (
            LargeCluster(nodes, by_hand=True).wait_for_ever(20).wait_tasks(300)
        ),
        "growing": lambda: LargeCluster(nodes, nodes // 4).launch(nodes // 8).wait_tasks(300),
        "growing for groups": lambda: LargeCluster(nodes, nodes // 4).wait_groups(nodes // 2),
        "many homes": lambda: LargeCluster(nodes).wait_at_homes(nodes // 20),
        "a blocked task": lambda: LargeCluster(nodes).wait_tasks(300).block_a_task(),
        "a capped job": lambda: LargeCluster(nodes, capped=True).wait_tasks(300),
        "full bundles": lambda: LargeCluster(nodes).wait_inside_groups(),
        "pinned to each node": lambda: LargeCluster(nodes).wait_on_each_node(),
    }
