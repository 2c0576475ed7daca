"""Tests the state that is built from a reading of Ray."""

import pytest

from roost.core.fold.turn import Turn
from roost.core.model.quantities import GPU, ONE
from roost.core.state.cluster import State
from roost.ray_cluster.connection import RayConnection
from roost.ray_cluster.model import RayModel
from roost.ray_cluster.reading import read
from roost.ray_cluster.waiting import WaitingWork
from roost_cli.inputs import cluster_file
from roost_cli.inputs.source import ClusterSource
from tests.ray_cluster.replay import HERE

RECORDINGS = sorted(path.stem for path in (HERE / "recordings").glob("*.json"))


def model_of(ray, cluster=None):
    spec = None
    if cluster:
        source = ClusterSource(HERE / "clusters" / f"{cluster}.yaml")
        spec = cluster_file.load(source).cluster().spec
    return RayModel(read(RayConnection(ray.address)), spec)


@pytest.mark.parametrize("recording", RECORDINGS)
def test_the_state_is_the_fold_of_its_events(replay, recording):
    model = model_of(replay(recording))
    WaitingWork(model)
    again = Turn(State(), model.reading.time_ms)
    for event in model.turn.events:
        again.emit(event)
    assert again.state == model.state


def test_unnamed_work_may_hold_a_sum_that_no_task_could_ask_for(replay):
    ray = replay("nothing_waits")
    node = ray.status.usage.nodes[0]
    node.total[GPU], node.available[GPU] = 2, 0.2
    state = model_of(ray).state
    (lease,) = state.leases.values()
    assert dict(lease.allocation.amounts) == {GPU: ONE * 18 // 10}
    assert state.demand(lease.demand_id).title == "unnamed work"


def test_a_launch_is_as_old_as_ray_says(replay):
    ray = replay("misspelt_resource")
    ray.status.scaling.launches.add(node_type="tpu", count=1, asked_s=1000)
    instances = model_of(ray, "mixed").state.instances
    assert instances.live["tpu (launch 1)"].launched_ms == 1_000_000
