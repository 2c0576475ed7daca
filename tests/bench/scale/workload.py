"""The cluster and its work, in proportion to the number of nodes.

2,000 nodes have 64,000 CPUs. 1,000 groups take 8,000, and 40,000 actors one each. A million tasks,
in 1,000 backlogs at 100 homes, wait for the other 16,000.
"""

import json
import os
from typing import NamedTuple

from roost.config.files.cluster import read_cluster
from roost.core.model.shapes import Shape, Strategy
from roost.internal.types_pb2 import ActorSpec, GroupSpec, TaskClass
from roost.simulation.raylet import VirtualTasks
from roost.system.clock import now_us
from roost.system.ids import new_id

CPUS = 32
BUNDLES = 8
TASKS_PER_BACKLOG = 1000
_GIB = 2**30
_ONE_CPU = Shape.parse({"CPU": 1}).to_proto()
_ACTOR_SHAPES = [Shape.parse({"CPU": 1, "memory": n * _GIB}).to_proto() for n in (1, 2, 3, 4)]
# Each home has a backlog of each. The last can never run.
_TASK_SHAPES = [
    *(Shape.parse({"CPU": 1, "memory": n * _GIB // 2}).to_proto() for n in range(1, 9)),
    Shape.parse({"CPU": 1, "GPU": 0.25}).to_proto(),
    Shape.parse({"CPU": 1, "GPU": 16}).to_proto(),
]
_PAYLOAD_BYTES = 200


class Size(NamedTuple):
    """The counts of a cluster's work, which all follow from `nodes`, a multiple of 20."""

    nodes: int

    @property
    def homes(self):
        return self.nodes // 20

    @property
    def groups(self):
        return self.nodes // 2

    @property
    def actors(self):
        return self.nodes * 20

    @property
    def backlogs(self):
        return self.homes * len(_TASK_SHAPES)

    @property
    def tasks(self):
        return self.backlogs * TASKS_PER_BACKLOG

    @property
    def task_leases(self):
        return self.nodes * CPUS - self.groups * BUNDLES - self.actors


def cluster_spec(size):
    """Return a spec whose `min_workers` make the autoscaler launch every node.

    A quarter have GPUs.
    """

    def workers(count, **more):
        resources = {"CPU": CPUS, "memory": 256 * _GIB, **more}
        return {"resources": resources, "min_workers": count, "max_workers": count}

    types = {
        "head": {"resources": {"CPU": 0}},
        "cpu": workers(size.nodes * 3 // 4),
        "gpu": workers(size.nodes // 4, GPU=8),
    }
    file = {"head_node_type": "head", "available_node_types": types}
    file |= {"max_workers": size.nodes, "upscaling_speed": 2}
    return read_cluster(json.dumps(file).encode(), "cluster.yaml").spec


def job_of(home):
    return f"job-{home.id}"


def group(home, number):
    return GroupSpec(
        id=new_id(),
        job_id=job_of(home),
        creator_id=job_of(home),
        bundles=[_ONE_CPU] * BUNDLES,
        strategy=list(Strategy)[number % len(Strategy)],
        submitted_us=now_us(),
    )


def actor(home, number):
    return ActorSpec(
        id=new_id(),
        job_id=job_of(home),
        home_id=home.id,
        class_name="Worker",
        shape=_ACTOR_SHAPES[number % len(_ACTOR_SHAPES)],
        max_restarts=-1,
        payload=os.urandom(_PAYLOAD_BYTES),
        submitted_us=now_us(),
    )


def backlogs(home):
    """Return a home's backlogs by id, one of each task shape."""
    return {
        new_id(): VirtualTasks(
            name=f"step_{number}",
            task_class=TaskClass(job_id=job_of(home), shape=shape),
            takes_ms=0,
            queued=TASKS_PER_BACKLOG,
            submitted_us=[now_us()] * TASKS_PER_BACKLOG,
        )
        for number, shape in enumerate(_TASK_SHAPES)
    }


def submit_one(home):
    tasks = next(iter(home.tasks.values()))
    home.changed()
    tasks.queued += 1
    tasks.submitted_us.append(now_us())
