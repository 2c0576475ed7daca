"""Tests measured use, titles and programs' own metrics on one real cluster, with fake GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import roost
from roost import serve
from roost.util.metrics import Counter, Gauge, Histogram
from tests.serve.web import Web, free_port
from tests.support.control_client import Control
from tests.support.driving import Caller, call, cluster_of, driving
from tests.support.metrics import samples
from tests.support.waiting import wait_until

MIB = 2**20
DEVICES = [
    {"uuid": "GPU-a", "busy": 100, "memory": 1},
    {"uuid": "GPU-b", "busy": 60, "memory": 512 * MIB},
    {"uuid": "GPU-c", "busy": 0, "memory": 0},
]


@pytest.fixture(scope="module")
def cluster(start_module_cluster, tmp_path_factory):
    devices = tmp_path_factory.mktemp("nvml") / "devices.json"
    devices.write_text(json.dumps(DEVICES))
    env = {
        "PYTHONPATH": str(Path(__file__).with_name("fake_nvml")),
        "FAKE_NVML": str(devices),
        "CUDA_VISIBLE_DEVICES": "1,2",
    }
    cluster = start_module_cluster(cluster_of({"CPU": 8, "GPU": 2}), env=env)
    cluster.control = Control(cluster.address, cluster.token)
    with driving(cluster):
        yield cluster


def scraped(cluster, name, **labels):
    found = samples(cluster.control.GetMetrics().text, name)
    return [each for each in found if labels.items() <= each.labels.items()]


def total(cluster, name, **labels):
    return sum(each.value for each in scraped(cluster, name, **labels))


@roost.remote(num_cpus=1, num_gpus=1)
class Trainer:
    def start_child(self):
        source = "weights = b'x' * 100 * 2**20\nwhile True: pass"
        self.child = subprocess.Popen([sys.executable, "-c", source])

    def pid(self):
        return os.getpid()


def test_holders_show_their_pids_and_what_they_and_their_children_use(cluster):
    busy = Trainer.options(name="busy").remote()
    pid = roost.get(busy.pid.remote())
    idle = Trainer.options(name="idle").remote()
    roost.get([idle.pid.remote(), busy.start_child.remote()])

    def measured():
        status = cluster.control.GetStatus()
        holders = {each.name: each for each in status.nodes[0].holders}
        used, unused = holders["busy"].used, holders["idle"].used
        is_due = used["memory"] > 100 * MIB and used["CPU"] > 0.02 and unused.get("CPU") == 0
        return is_due and (status, holders)

    status, holders = wait_until(measured)
    node, used, unused = status.nodes[0], holders["busy"].used, holders["idle"].used
    assert holders["busy"].pids == [pid] == [a.pid for a in status.actors if a.name == "busy"]
    assert unused["memory"] < 50 * MIB
    assert used["memory"] + unused["memory"] < node.used["memory"] <= node.machine_memory_limit
    assert (used["GPU"], used["GPU_memory"], unused["GPU"]) == (0.6, 512 * MIB, 0)
    assert [device.used for device in node.devices] == [0.6, 0]
    assert [holders[name].devices[0].HasField("idle_s") for name in holders] == [False, True]
    assert total(cluster, "roost_resource_measured", node_type="head", resource="GPU") == 0.6
    page = " ".join(cluster.roost("status", env={"COLUMNS": "200"}).stdout.split())
    assert f"actor busy {node.id[:8]} {pid} 1 CPU, 1 GPU" in page
    assert "1/1 60%, 512Mi/16Gi" in page
    for actor in (busy, idle):
        roost.kill(actor)


def test_a_worker_is_titled_by_its_work_and_keeps_its_environment(cluster):
    def own_title():
        assert "SPT_NOENV" not in os.environ
        return os.getpid(), " ".join(psutil.Process().cmdline()).strip()

    assert roost.get(call.options(name="parse").remote(own_title))[1] == "roost::parse"
    assert roost.get(call.remote(own_title))[1] == "roost::call"
    pid, title = roost.get((actor := Caller.options(name="mine").remote()).call.remote(own_title))
    assert title == "roost::Caller mine"
    assert cluster.owns(psutil.Process(pid))
    roost.kill(actor)


def test_metrics_add_up_over_processes_and_outlive_them(cluster):
    rows = Counter("rows", "Rows.", ("source",)).set_default_tags({"source": 's"3\n'})
    sizes, depth = Histogram("sizes", boundaries=[1, 10]), Gauge("depth")

    def work(number):
        rows.inc(number)
        sizes.observe(number)
        depth.set(number)

    actors = [Caller.remote() for _ in range(2)]
    roost.get([actor.call.remote(work, n) for actor, n in zip(actors, (1, 20), strict=True)])
    for actor in actors:
        roost.kill(actor)
    rows.inc(100)
    wait_until(lambda: total(cluster, "ray_rows_total", source='s"3\n') == 121)
    buckets = {each.labels["le"]: each.value for each in scraped(cluster, "ray_sizes_bucket")}
    assert buckets == {"1.0": 1, "10.0": 1, "+Inf": 2}
    assert sorted(each.value for each in scraped(cluster, "ray_depth")) == [1, 20]


def test_serve_counts_requests_by_route_and_status_and_never_by_path(cluster):
    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Shop:
        def __init__(self):
            self.sold = serve.metrics.Counter("sold", tag_keys=("route",))

        def __call__(self, request):
            if request.url.path.endswith("bad"):
                raise KeyError("no such item")
            self.sold.inc()

        def price(self):
            raise ValueError("priceless")

    web = Web(free_port())
    serve.start(http_options={"host": "127.0.0.1", "port": web.port})
    handle = serve.run(Shop.bind(), name="store", route_prefix="/shop")
    paths = ["/shop/1", "/shop/2", "/shop/bad", "/nowhere"]
    assert [web.ask(path).status for path in paths] == [200, 200, 500, 404]
    with pytest.raises(ValueError, match="priceless"):
        handle.price.remote().result()
    shop = {"application": "store", "deployment": "Shop"}

    def by(name, label, **labels):
        found = scraped(cluster, f"ray_serve_{name}", **labels)
        return {(each.labels.get("route"), each.labels.get(label)): each.value for each in found}

    statuses = {("/shop", "200"): 2, ("/shop", "500"): 1, (None, "404"): 1}
    wait_until(lambda: by("num_http_requests_total", "status_code") == statuses)
    wait_until(lambda: by("http_request_latency_ms_count", "status_code") == statuses)
    assert by("num_http_error_requests_total", "error_code", **shop) == {("/shop", "500"): 1}
    wait_until(lambda: total(cluster, "ray_serve_deployment_request_counter_total", **shop) == 4)
    assert by("deployment_error_counter_total", "exception_type", **shop) == {
        ("/shop", "KeyError"): 1,
        (None, "ValueError"): 1,
    }
    assert total(cluster, "ray_sold_total", route="/shop", **shop) == 2
    serve.shutdown()
