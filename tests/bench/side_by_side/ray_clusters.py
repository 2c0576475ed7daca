"""Ray's clusters, started with the tools that Ray has for several nodes on one machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ray

# A test cluster's default store, of 150 MiB, would have to spill the arrays.
_STORE_BYTES = 2**30
_LOCAL_PROVIDER_SWITCHES = (
    *("use_node_id_as_ip", "launch_multiple"),
    *("disable_node_updaters", "disable_launch_config_check"),
)
_REQUIRED_LISTS = (
    *("cluster_synced_files", "initialization_commands", "setup_commands"),
    *("head_setup_commands", "worker_setup_commands"),
    *("head_start_ray_commands", "worker_start_ray_commands"),
)
LAUNCHES_FILE = Path.home() / "launches"


def start_fixed(offers):
    """Start a zero-CPU head and a node for each offer. Return each raylet's pid by node id."""
    from ray.cluster_utils import Cluster

    cluster, pids = Cluster(), {}
    cluster.add_node(num_cpus=0, include_dashboard=False, object_store_memory=_STORE_BYTES)
    for offer in map(dict, offers):
        cpus = offer.pop("CPU")
        node = cluster.add_node(num_cpus=cpus, resources=offer, object_store_memory=_STORE_BYTES)
        pids[node.node_id] = node.all_processes["raylet"][0].process.pid
    ray.init(cluster.address)
    return pids


def start_autoscaled(node_types):
    """Start a head with autoscaler v2 at its default pace, and Ray's local provider."""
    from ray.autoscaler._private.fake_multi_node.node_provider import (
        FAKE_HEAD_NODE_ID,
        FAKE_HEAD_NODE_TYPE,
    )

    offers = {FAKE_HEAD_NODE_TYPE: {"CPU": 0}, **node_types}
    file = {
        "cluster_name": "bench",
        "max_workers": len(node_types),
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            name: {"resources": offer, "node_config": {}, "max_workers": int(name in node_types)}
            for name, offer in offers.items()
        },
        "provider": {
            "type": "external",
            "module": f"{__package__}.ray_provider.Provider",
            "head_node_id": FAKE_HEAD_NODE_ID,
            **dict.fromkeys(_LOCAL_PROVIDER_SWITCHES, True),
        },
        **{key: {} for key in ("auth", "docker", "file_mounts")},
        **{key: [] for key in _REQUIRED_LISTS},
    }
    Path("cluster.yaml").write_text(json.dumps(file))
    fake_cloud = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
    }
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--num-cpus=0"]
    options = ["--include-dashboard=false", "--autoscaling-config=cluster.yaml"]
    subprocess.run([*command, *options], env=os.environ | fake_cloud, check=True)
    ray.init("auto")


def launch_times():
    return list(map(float, LAUNCHES_FILE.read_text().split()))
