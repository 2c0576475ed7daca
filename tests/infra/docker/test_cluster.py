"""Tests `roost up` on this machine, with its nodes in containers."""

import os
import signal
import sys

from tests.infra.docker.engine import built, docker, inspect, nodes_of, unique_name
from tests.support.sandbox import end_all
from tests.support.waiting import wait_until

TIMEOUT_S = 90
SMALL = {"CPU": 1, "memory": "512Mi"}


def cluster_file(image, **types):
    return {
        "provider": {"type": "docker", "image": image},
        "max_workers": 5,
        "head_node_type": "head",
        "available_node_types": {"head": {"resources": {"CPU": 0}}, **types},
    }


def nodes(cluster, *labels):
    return nodes_of((cluster.state_dir / "cluster-id").read_text(), *labels)


def failing(cluster):
    waiting = cluster.json("why")["waiting"]
    return next((each for each in waiting if each["reason"] == "LAUNCH_FAILING"), None)


def test_demand_makes_containers_that_share_objects_and_go(image, start_cluster):
    idle = {"resources": SMALL, "idle_timeout_s": 1}
    cluster = start_cluster(cluster_file(image, w=idle, kept={"resources": {"x": 1}}))
    script = """
import roost, socket

@roost.remote(num_cpus=1)
class Holder:
    def make(self): return bytes(5_000_000)
    def read(self, data): return socket.gethostname(), len(data)

roost.init()
first, second = Holder.remote(), Holder.remote()
data = first.make.remote()
seen = set(roost.get([first.read.remote(data), second.read.remote(data)]))
print(len(seen), {size for _, size in seen}, len(roost.get(data)))
"""
    done = cluster.run(sys.executable, "-c", script)
    assert done.stdout == "2 {5000000} 5000000\n", done.stderr
    wait_until(lambda: not nodes(cluster), TIMEOUT_S)

    cluster_id = (cluster.state_dir / "cluster-id").read_text()
    assert cluster.roost("submit", "--resource=x=1", "--", "true", cwd="/").returncode == 0
    assert len(nodes_of(cluster_id)) == 1
    cluster.json("down")
    assert nodes_of(cluster_id) == []


def test_an_image_without_roost_keeps_its_user_and_packages(engine, start_cluster):
    recipe = f"""
FROM {os.environ["ROOST_BASE_IMAGE"]}
RUN mkdir -p /own /usr/local/nvidia/lib64 && echo 'VERSION = "own"' > /own/rich.py
ENV PYTHONPATH=/own LD_LIBRARY_PATH=/cuda
USER 4321
"""
    look = "import os, rich, roost; print(os.getuid(), rich.VERSION, os.environ['LD_LIBRARY_PATH'])"
    with built("-", input=recipe) as image:
        cluster = start_cluster(cluster_file(image, w={"resources": SMALL}))
        done = cluster.roost("submit", "--cpu=1", "--", "python", "-c", look, cwd="/")
        assert done.stdout == "4321 own /cuda:/usr/local/nvidia/lib64\n", done.stderr
        (node,) = nodes(cluster)
        assert cluster.address in docker("exec", node, "roost", "status", "--json").stdout
        assert "roost" in docker("exec", node, "python", "-m", "roost_cli", "--version").stdout
        cluster.json("down")


def test_roosts_image_finds_a_gpus_driver_where_gke_mounts_it(image):
    found = docker("run", "--rm", image, "sh", "-c", "echo $PATH; echo $LD_LIBRARY_PATH").stdout
    assert found.endswith(":/usr/local/nvidia/bin\n/usr/local/nvidia/lib64\n")


def test_a_container_ends_without_its_head_and_is_replaced_when_that_returns(image, start_cluster):
    file = cluster_file(image, w={"resources": SMALL, "min_workers": 1, "max_workers": 1})
    file["provider"]["give_up_after_s"] = 10
    cluster = start_cluster(file)
    (left,) = nodes(cluster)
    end_all(cluster, signal.SIGKILL)
    wait_until(lambda: inspect(left)[0]["State"]["Status"] == "exited", TIMEOUT_S)
    cluster.up(file)
    wait_until(lambda: left not in nodes(cluster), TIMEOUT_S)
    assert cluster.roost("submit", "--cpu=1", "--", "true", cwd="/").returncode == 0


def test_refused_launches_say_why_and_are_tried_again(image, registry, start_cluster):
    late = f"{registry[0]}/{unique_name()}"
    scarce = {"resources": SMALL | {"x": 1}, "node_config": {"image": late}}
    cluster = start_cluster(cluster_file(image, scarce=scarce, other={"resources": SMALL}))
    job = cluster.json("submit", "--detach", "--resource=x=1", "--", "echo", "ran", cwd="/")
    waiting = wait_until(lambda: failing(cluster), TIMEOUT_S)
    assert f"cannot pull the image {late}" in waiting["detail"]
    assert "next try" in waiting["detail"].lower()
    docker("tag", image, late)
    try:
        assert cluster.roost("logs", "--follow", job["id"]).stdout == "ran\n"
    finally:
        cluster.json("down")
        docker("rmi", late)


def test_another_type_stands_in_for_one_that_the_engine_refuses(image, start_cluster):
    cheap = {"resources": SMALL, "price": 1, "node_config": {"volumes": ["not:absolute"]}}
    file = cluster_file(image, cheap=cheap, dear={"resources": SMALL, "price": 3})
    cluster = start_cluster(file)
    assert cluster.roost("submit", "--cpu=1", "--", "true", cwd="/").returncode == 0
    assert len(nodes(cluster)) == len(nodes(cluster, "roost.node-type=dear")) == 1
    assert "Check the volumes" in cluster.roost("history").stdout

    del cheap["node_config"]
    cluster.json("apply", cluster.write("mended.yaml", file))
    for _ in range(2):
        cluster.json("submit", "--detach", "--cpu=1", "--", "sleep", "600", cwd="/")
    wait_until(lambda: nodes(cluster, "roost.node-type=cheap"), TIMEOUT_S)


def test_apply_keeps_a_types_workers_if_its_new_image_is_missing(image, registry, start_cluster):
    kept = {"resources": SMALL, "min_workers": 1}
    file = cluster_file(image, kept=kept, other={"resources": {"x": 1}})
    cluster = start_cluster(file)
    before = nodes(cluster)
    kept["node_config"] = {"image": f"{registry[0]}/{unique_name()}"}
    done = cluster.roost("apply", cluster.write("mistyped.yaml", file))
    assert done.returncode == 2 and "nothing was changed: Docker cannot find" in done.stderr
    assert [each["state"] for each in cluster.status()["instances"]] == ["RUNNING"]
    assert nodes(cluster) == before
