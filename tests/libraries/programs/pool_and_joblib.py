"""`multiprocessing.Pool` and joblib, from a head with no workers and through the loss of a node."""

import joblib
import pytest
import ray
from cluster import kill_node
from ray.util.joblib import register_ray
from ray.util.multiprocessing import Pool


def square(n):
    return n * n


def node_id(_=None):
    return ray.get_runtime_context().get_node_id()


def nodes_of(pool):
    return set(pool.map(node_id, range(4), chunksize=1))


with pytest.raises(ValueError, match="pool with 7 processes"):
    Pool(7)
with pytest.raises(ValueError, match="must be >0"):
    Pool(processes=0)
assert "CPU" not in ray._private.state.cluster_resources()
assert len(ray.nodes()) == 1

register_ray()
with joblib.parallel_backend("ray", n_jobs=-1):
    assert joblib.Parallel()(map(joblib.delayed(square), range(9))) == [n * n for n in range(9)]
    assert node_id() not in joblib.Parallel()(map(joblib.delayed(node_id), range(4)))
assert ray.cluster_resources()["CPU"] == 2

with Pool(4, ray_remote_args={"max_restarts": -1, "max_task_retries": -1}) as pool:
    lost, kept = nodes_of(pool)
    assert node_id() not in (lost, kept)
    kill_node(lost)
    assert pool.map(square, range(50)) == [n * n for n in range(50)]
    assert not nodes_of(pool) & {lost, node_id()}
assert {row["state"] for row in ray.util.placement_group_table().values()} == {"REMOVED"}
