"""Make a real Ray cluster hang in known ways, and record its replies for the tests.

Run it with a Python that has Ray, in a network and PID namespace of its own, whose end is what
stops the cluster: python scenarios.py CLUSTER ROOST_PYTHON. CLUSTER is a name in CLUSTERS, and
ROOST_PYTHON is a Python that has Roost. It prints each diagnosis, and tries the fixes it gives.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ADDRESS = "127.0.0.1:6379"
STORE_BYTES = 80 * 2**20
TIMEOUT_S = 90

if sys.argv[1:2] == ["mixed"]:
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}

import ray  # noqa: E402
import yaml  # noqa: E402
from ray.autoscaler._private.fake_multi_node import node_provider as fake  # noqa: E402
from ray.autoscaler.sdk import request_resources  # noqa: E402
from ray.util import placement_group, remove_placement_group  # noqa: E402
from ray.util.scheduling_strategies import (  # noqa: E402
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)


@ray.remote(num_cpus=0)
class Holder:
    def ready(self):
        return ray.get_gpu_ids()


@ray.remote(num_cpus=1)
class Loader:
    def __init__(self):
        time.sleep(3600)


@ray.remote
def crunch():
    time.sleep(3600)


def start(name):
    """Start a Ray cluster from a file in clusters/, with Ray's autoscaler and local nodes."""
    file = yaml.safe_load((HERE / "clusters" / f"{name}.yaml").read_text())
    for node_type in file["available_node_types"].values():
        node_type["resources"]["object_store_memory"] = STORE_BYTES
        node_type |= {"node_config": {}, "max_workers": node_type.get("max_workers", 0)}
    file["provider"] = {
        "type": "external",
        "module": f"{fake.__name__}.FakeMultiNodeProvider",
        "head_node_id": fake.FAKE_HEAD_NODE_ID,
    } | dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "launch_multiple"], True)
    file["provider"]["disable_launch_config_check"] = True
    for step in ("initialization", "setup", "head_setup", "worker_setup"):
        file[f"{step}_commands"] = []
    file |= {"head_start_ray_commands": [], "worker_start_ray_commands": [], "auth": {}}
    file |= {"file_mounts": {}, "cluster_synced_files": [], "idle_timeout_minutes": 60}
    # That provider has one name for a head's type.
    head = file["available_node_types"].pop("head")
    file["available_node_types"]["ray.head.default"] = head
    file["head_node_type"], head = "ray.head.default", head["resources"]
    path = Path(tempfile.mkdtemp(), "cluster.json")
    path.write_text(json.dumps(file))
    settings = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
    for variable in ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"):
        settings[variable] = fake.FAKE_HEAD_NODE_ID
    command = ["ray", "start", "--head", "--include-dashboard=false", "--disable-usage-stats"]
    command += [f"--num-cpus={head['CPU']}", f"--num-gpus={head.get('GPU', 0)}"]
    command += ["--node-ip-address=127.0.0.1", f"--object-store-memory={STORE_BYTES}"]
    command += [f"--autoscaling-config={path}"]
    subprocess.run(command, env=os.environ | settings, check=True, stdout=subprocess.DEVNULL)
    ray.init(ADDRESS, log_to_driver=False)


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, "it did not come about"
        time.sleep(0.5)


def record(name):
    # Ray's autoscaler takes a turn every 5 s.
    time.sleep(8)
    print(f"=== {name}", flush=True)
    python, file = sys.argv[2], HERE / "clusters" / f"{sys.argv[1]}.yaml"
    subprocess.run([python, HERE / "record.py", ADDRESS, HERE / "recordings" / f"{name}.json"])
    subprocess.run([python, "-m", "roost_cli", "why", "--ray", ADDRESS, "--cluster", file])


def inside(group, index, **options):
    strategy = PlacementGroupSchedulingStrategy(group, index)
    return Holder.options(scheduling_strategy=strategy, **options).remote()


def uneven():
    wait_for(lambda: ray.cluster_resources().get("CPU") == 6)
    record("nothing_waits")
    bundles = [{"CPU": 1, "GPU": 1}, {"CPU": 4}]
    group = placement_group(bundles, name="train")
    member = inside(group, 1, num_cpus=4)
    record("uneven_bundles")
    assert not group.wait(1)
    ray.kill(member)
    remove_placement_group(group)
    nodes = sorted(ray.nodes(), key=lambda node: node["Resources"]["CPU"])
    pins = [{"ray.io/node-id": node["NodeID"]} for node in nodes]
    group = placement_group(bundles, name="pinned", bundle_label_selector=pins)
    print("the fix works:", group.wait(30))
    import psutil  # Importing Ray puts its own copy on the path.

    for process in psutil.Process(1).children(recursive=True):
        if f"--node_id={nodes[1]['NodeID']}" in process.cmdline():
            process.kill()
    wait_for(lambda: not all(node["Alive"] for node in ray.nodes()))
    record("node_died")


def fractional():
    wait_for(lambda: ray.cluster_resources().get("GPU") == 2)
    group = placement_group([{"GPU": share} for share in (0.3, 0.3, 0.7, 0.7)], name="shares")
    record("fractional_gpus")
    assert not group.wait(1)
    remove_placement_group(group)
    group = placement_group([{"GPU": share} for share in (0.7, 0.3, 0.7, 0.3)], name="shares")
    print("the fix works:", group.wait(30))
    first = inside(group, 0, num_gpus=0.5)
    ray.get(first.ready.remote())
    _second = inside(group, 0, num_gpus=0.5, name="second")
    record("bundle_full")
    remove_placement_group(group)
    slow_python = Path(tempfile.mkdtemp(), "python")
    slow_python.write_text("#!/bin/sh\nsleep 3600\n")
    slow_python.chmod(0o755)
    environment = {"py_executable": str(slow_python)}
    slow = [each.options(num_cpus=0.5, runtime_env=environment) for each in (Holder, crunch)]
    _loader = Loader.remote()
    time.sleep(15)
    _waiting = [each.remote() for each in slow]
    record("slow_starts")


def leftover():
    holders = [Holder.options(num_gpus=0.6).remote() for _ in range(3)]
    ray.get([holder.ready.remote() for holder in holders], timeout=TIMEOUT_S)
    last = Holder.options(num_gpus=0.6).remote()
    record("leftover_shares")
    (full,) = [node["NodeID"] for node in ray.nodes() if "GPU" in node["Resources"]]
    again = Holder.options(num_gpus=0.6, label_selector={"ray.io/node-id": f"!in({full})"}).remote()
    print("the fix works:", bool(ray.wait([again.ready.remote()], timeout=TIMEOUT_S)[0]))
    record("leftover_beside_a_free_node")
    assert not ray.wait([last.ready.remote()], timeout=1)[0]


def mixed():
    """Record the situations of the "mixed" cluster, which runs with Ray's token on."""
    wait_for(lambda: ray.cluster_resources().get("CPU") == 2)
    misspelt = crunch.options(resources={"tpu-v4": 1}, name="embed").remote()
    record("misspelt_resource")
    ray.cancel(misspelt)
    group = placement_group([{"CPU": 2}] * 2, "STRICT_SPREAD", name="pair")
    record("max_workers")
    remove_placement_group(group)
    _tasks = [crunch.remote() for _ in range(7)]
    _elsewhere = Holder.options(label_selector={"zone": "in(b,c)"}).remote()
    request_resources(num_cpus=5)
    wait_for(lambda: not ray.available_resources().get("CPU"))
    record("busy")


def two_sizes():
    group = placement_group([{"GPU": 0.6}] * 3, "STRICT_PACK", name="trio")
    wait_for(lambda: ray.cluster_resources().get("GPU"))
    time.sleep(10)
    record("wrong_node_launched")
    assert not group.wait(1)
    request_resources(bundles=[{"CPU": 1, "GPU": 4}])
    print("the fix works:", group.wait(TIMEOUT_S))


def strategies():
    wait_for(lambda: ray.cluster_resources().get("CPU") == 2)
    group = placement_group([{"CPU": 1, "GPU": 0.5}] * 2, name="halves")
    assert group.wait(TIMEOUT_S)
    anywhere = PlacementGroupSchedulingStrategy(group)
    shared = crunch.options(num_gpus=0.5, scheduling_strategy=anywhere, name="share")
    (node,) = [node["NodeID"] for node in ray.nodes() if "GPU" in node["Resources"]]
    tied = crunch.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
    _tasks = [each.remote() for each in (shared, shared, shared, tied, tied)]
    time.sleep(10)
    record("strategies")


CLUSTERS = {
    each.__name__: each for each in (uneven, fractional, leftover, mixed, two_sizes, strategies)
}

if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray reaches out as it starts: run this where there is only loopback")
    start(sys.argv[1])
    CLUSTERS[sys.argv[1]]()
    sys.stdout.flush()
    os._exit(0)
