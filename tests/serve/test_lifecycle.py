"""Tests updates, faults and recovery, on a cluster with workers."""

import os
import signal

import pytest

import roost
from roost import serve
from roost.exceptions import RayActorError
from roost.serve._client import releases
from roost.serve._common.messages import ImportSource
from roost.serve.exceptions import DeploymentUnavailableError, RayServeException
from roost.util import get_current_placement_group
from tests.serve.deploying import (
    Load,
    Probe,
    answers,
    app_status,
    controller_pid,
    delete_all,
    living_groups,
    replica_names,
    serving,
    states_of,
)
from tests.support.driving import (
    is_all_free,
    is_gone,
    node_id,
    raylet_pid,
    script,
    until_exists,
)
from tests.support.waiting import wait_until

CLUSTER = {
    "cluster_name": "serve",
    "max_workers": 3,
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {"CPU": 0, "slot": 2}},
        "worker": {"resources": {"CPU": 1}, "min_workers": 2, "max_workers": 3},
    },
}
# Each replica fills a worker node.
Whole = Probe.options(ray_actor_options={"num_cpus": 1}, num_replicas=2)


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(CLUSTER)


@pytest.fixture
def driver(cluster):
    with serving(cluster):
        yield
        delete_all()
        assert (replica_names(), living_groups()) == (set(), [])
        wait_until(is_all_free)


@pytest.mark.parametrize("resources", [{}, {"slot": 1}], ids=["with room", "with none"])
def test_a_rolling_update_loses_no_request(driver, resources):
    probe = Probe.options(num_replicas=2, ray_actor_options={"num_cpus": 0, "resources": resources})
    with Load(serve.run(probe.bind("v1"))) as load:
        handle = serve.run(probe.bind("v2"))
        assert states_of() == {"RUNNING": 2}
        assert {handle.remote().result() for _ in range(10)} == {"v2"}
        load.more()
    assert (load.errors, set(load.results)) == ([], {"v1", "v2"})


def test_a_composed_application_on_a_full_cluster_loses_no_request_to_updates(driver):
    slot = {"ray_actor_options": {"num_cpus": 0, "resources": {"slot": 1}}}
    model = Probe.options(max_constructor_retry_count=1, **slot)

    @serve.deployment(**slot)
    class Front:
        def __init__(self, model):
            self.model = model

        async def __call__(self):
            return await self.model.remote()

    with Load(serve.run(Front.bind(model.bind("v1")))) as load:
        with pytest.raises(RuntimeError, match="the weights are missing"):
            serve.run(Front.bind(model.bind("broken")))
        load.more()
        assert states_of("Front") == {"RUNNING": 1}
        serve.run(Front.bind(model.options(name="Renamed").bind("v2")))
        load.more()
    assert (load.errors, set(load.results)) == ([], {"v1", "v2"})


def test_an_update_stops_just_the_old_replicas_that_are_in_its_way(driver):
    def grouped(slots, count):
        return Probe.options(num_replicas=count, placement_group_bundles=[{"slot": slots}])

    serve.run(grouped(0.5, 4).bind("v1"))
    with Load(serve.get_app_handle("default")) as load:
        handle = serve.run(grouped(1, 2).bind("v2"))
        assert (states_of(), handle.remote().result()) == ({"RUNNING": 2}, "v2")
    assert load.errors == []


def test_replicas_with_a_limit_for_each_node_start_together(driver, tmp_path):
    @serve.deployment(ray_actor_options={"num_cpus": 0}, num_replicas=3, max_replicas_per_node=1)
    class Together(Probe.func_or_class):
        def __init__(self, tag):
            (tmp_path / f"{tag}-{node_id()}").touch()
            wait_until(lambda: len(list(tmp_path.glob("v1-*"))) == 3)

    # The second version does not count the first's replicas, and so needs no more nodes.
    for tag in ("v1", "v2"):
        assert len(answers(serve.run(Together.bind(tag)).node, 3)) == 3


def test_a_killed_node_loses_only_the_requests_in_flight_on_it(cluster, driver):
    handle = serve.run(Whole.options(max_ongoing_requests=1).bind())
    victim = answers(handle.node, 2).pop()
    with Load(handle.node, threads=6) as load:
        os.kill(raylet_pid(cluster, victim), signal.SIGKILL)
        wait_until(lambda: len(set(load.results) - {victim}) == 2)
    assert len(load.errors) <= 1
    assert all(isinstance(error, RayActorError) for error in load.errors)


@pytest.mark.parametrize("count", [1, 3], ids=["with room", "at the cap"])
def test_replicas_leave_a_draining_node(cluster, driver, count):
    handle = serve.run(Whole.options(num_replicas=count).bind())
    leaving = handle.node.remote().result()
    with Load(handle.node) as load:
        assert cluster.roost("drain", leaving).returncode == 0
        wait_until(lambda: leaving not in [n["NodeID"] for n in roost.nodes() if n["Alive"]])
        wait_until(lambda: len(set(load.results) - {leaving}) == count)
    assert load.errors == []


def test_a_new_controller_finishes_the_last_of_updates_that_overlap(driver, tmp_path):
    @serve.deployment(ray_actor_options={"num_cpus": 0}, num_replicas=2)
    class Slow(Probe.func_or_class):
        def __init__(self, tag):
            super().__init__(tag)
            if tag != "v1":
                (tmp_path / tag).touch()
                until_exists(tmp_path / f"{tag} may start")

    with Load(serve.run(Slow.bind("v1"))) as load:
        serve.run(Slow.bind("v2"), _blocking=False)
        serve.run(Slow.bind("v3"), _blocking=False)
        wait_until((tmp_path / "v3").exists)
        os.kill(controller_pid(), signal.SIGKILL)
        (tmp_path / "v3 may start").touch()
        wait_until(lambda: app_status().status == "RUNNING")
        load.more()
    assert (load.errors, set(load.results), len(replica_names())) == ([], {"v1", "v3"}, 2)


def test_a_new_controller_adopts_the_replicas_and_requests_flow_meanwhile(driver):
    grouped = Probe.options(num_replicas=2, placement_group_bundles=[{"slot": 0.5}] * 2)
    handle = serve.run(grouped.bind())
    assert handle.call.remote(lambda _: get_current_placement_group().bundle_count).result() == 2
    with pytest.raises(RayServeException, match="route_prefix / is being used by the application"):
        serve.run(Probe.bind(), name="rival")
    pids, names, before = answers(handle.pid, 2), replica_names(), serve.status()
    with Load(handle.pid) as load:
        os.kill(controller_pid(), signal.SIGKILL)
        assert serve.status() == before
        load.more()
    assert (load.errors, set(load.results), replica_names()) == ([], pids, names)
    # A new controller replaces a replica that died while there was no controller.
    crashed = controller_pid()
    os.kill(crashed, signal.SIGSTOP)
    os.kill(pids.pop(), signal.SIGKILL)
    os.kill(crashed, signal.SIGKILL)
    assert pids < answers(handle.pid, 2)
    wait_until(lambda: (len(replica_names()), len(living_groups())) == (2, 2))


def test_a_constructor_that_raises_fails_its_release_and_the_running_one_serves_on(driver):
    once = Probe.options(max_constructor_retry_count=1)
    with Load(serve.run(once.bind("v1"))) as load:
        with pytest.raises(RuntimeError, match="ValueError: the weights are missing"):
            serve.run(once.bind("broken"))
        with pytest.raises(RuntimeError, match="Deploying application new failed"):
            serve.run(once.bind("broken"), name="new", route_prefix="/new")
        with pytest.raises(DeploymentUnavailableError, match="the weights are missing"):
            serve.get_app_handle("new").remote().result()
    assert (load.errors, set(load.results)) == ([], {"v1"})
    assert app_status().status == app_status("new").status == "DEPLOY_FAILED"
    # A replica of the version that ran is still replaced.
    handle = serve.get_app_handle("default")
    os.kill(pid := handle.pid.remote().result(), signal.SIGKILL)
    wait_until(lambda: states_of() == {"RUNNING": 1} and handle.pid.remote().result() != pid)
    assert serve.run(once.bind("v3")).remote().result() == "v3"


def test_a_replica_that_fits_no_node_type_says_so_to_the_waiting_driver(cluster, driver):
    handle = serve.run(Probe.bind(), name="big")
    waiting = cluster.spawn(
        *script(
            cluster,
            """
            from roost import serve

            @serve.deployment(ray_actor_options={"num_cpus": 64})
            class Probe: ...

            serve.run(Probe.bind(), name="big")
            """,
        )
    )
    assert any("a replica of big/Probe waits. NO_NODE_TYPE" in line for line in waiting.stderr)
    status = app_status("big")
    (reason,) = status.deployments["Probe"].waiting.values()
    assert (status.status, reason.reason) == ("DEPLOYING", "NO_NODE_TYPE")
    assert reason.fix and reason.fix in status.message
    assert handle.remote().result() == "v1"
    serve.delete("big")
    assert "replaced or deleted" in waiting.communicate(timeout=60)[1]


def test_an_import_is_built_with_its_args_and_a_wrong_one_fails_alone(driver, tmp_path):
    (tmp_path / "shop.py").write_text(
        "import os\nfrom roost import serve\n"
        "@serve.deployment(ray_actor_options={'num_cpus': 0})\n"
        "class Till:\n"
        "    def __init__(self, price): self.price = price\n"
        "    def __call__(self): return self.price, os.environ['UNIT'], os.getpid()\n"
        "def build(args): return Till.bind(args['price'])\n"
    )

    def deploy(path, **overrides):
        environment = {"working_dir": str(tmp_path), "env_vars": {"UNIT": "eur"}}
        source = ImportSource(path, {"price": 3}, environment, overrides)
        releases.wait_until_running("shop", releases.deploy_import("shop", "/shop", source))

    deploy("shop:build")
    first = serve.get_app_handle("shop").remote().result()
    assert first[:2] == (3, "eur")
    with pytest.raises(RuntimeError, match="No module named 'shoq'"):
        deploy("shoq:build")
    assert serve.get_app_handle("shop").remote().result() == first
    deploy("shop.build", Till={"num_replicas": 2})
    assert first in answers(serve.get_app_handle("shop"), 2)


def test_an_application_outlives_its_driver_and_a_restart_of_the_head(cluster):
    cluster.write("prices.py", "def price(): return 7")
    cluster.write(
        "deploy.py",
        "import os, ray\nfrom ray import serve\nfrom ray.serve.handle import DeploymentHandle\n"
        "ray.init(runtime_env={'env_vars': {'UNIT': 'eur'}})\n"
        "serve.start(proxy_location='Disabled')\n"
        "@serve.deployment\n"
        "def till():\n"
        "    import prices, ray.serve\n"
        "    return prices.price(), os.environ['UNIT'], os.getpid()\n"
        "assert serve.run(till.bind()).remote().result()[0] == 7\n",
    )
    done = cluster.roost("run", "--as-ray", "deploy.py")
    assert done.returncode == 0, done.stderr
    with serving(cluster):
        head = node_id()
        before = serve.get_app_handle("default").remote().result()
    os.kill(raylet_pid(cluster, head), signal.SIGKILL)
    wait_until(
        lambda: any(
            node["type"] == "head" and node["state"] == "ALIVE" and node["id"] != head
            for node in cluster.status()["nodes"]
        )
    )
    with serving(cluster):
        handle = serve.get_app_handle("default")
        assert handle.remote().result() == before
        os.kill(before[2], signal.SIGKILL)
        wait_until(lambda: is_gone(before[2]) and app_status().status == "RUNNING")
        after = handle.remote().result()
        assert after[:2] == (7, "eur") and after != before
        serve.shutdown()
        assert roost.util.list_named_actors(all_namespaces=True) == []
