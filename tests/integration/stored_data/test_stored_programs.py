"""Tests that users' detached actors and Serve applications go on working after an upgrade.

Each fixture is a cluster that some release stored after it ran `stored_program.py` or a RayService.
Their pickles name Roost's classes and attributes, so run this file after moving or renaming any.
"""

import contextlib
import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import roost
from roost import serve
from tests.integration.stored_data import stored_fixtures as fixtures
from tests.serve.web import Web
from tests.support.driving import driving
from tests.support.redis import running_redis
from tests.support.sandbox import Cluster
from tests.support.waiting import wait_until

CLUSTERS = Path(__file__).parents[2] / "fixtures" / "cluster"
TIMEOUT_S = 120
# By method of the program's `Keeper`: what it returns.
KEPT = {
    "objects": [1, "given", "inside"],
    "tasks": dict.fromkeys(["selector", "spread", "affinity", "labels", "group"], 4),
    "generators": [0, 1, 2],
    "actors": [2, [1, 1]],
    "handles": [11, 11, 11],
    "group": [True, [{"CPU": 0.1}], True],
    "queue": ["item", "empty"],
    "pool": [11, 12],
    "environment": "yes",
    "identifiers": [
        (name, True) for name in ("JobID", "NodeID", "PlacementGroupID", "ActorID", "TaskID")
    ],
    "errors": [True, True, True],
    "answers": [[0, 1], "never", None],
    "callables": [4, "ab", 3],
    "context": ["keeper", True],
    "operators": [["near"], ["far"]],
    "deploy": 6,
}


@contextlib.contextmanager
def resumed(path, cluster_file):
    with running_redis() as url:
        cluster = Cluster()
        try:
            python = fixtures.load_cluster(path, cluster.state_dir, url)
            if python != fixtures.PYTHON:
                pytest.skip(f"its actors were pickled on Python {python}")
            cluster.up(cluster_file, "--local")
            yield cluster
        finally:
            print(cluster.logs())
            cluster.close()


def wait_for_applications(cluster, names):
    """Return a client of the proxy, once these applications run and it listens."""

    def url():
        status = fixtures.serve_status(cluster)
        print(status)
        running = {
            name for name, app in status["applications"].items() if app["status"] == "RUNNING"
        }
        return running >= names and status["url"]

    return Web(urlsplit(wait_until(url, TIMEOUT_S, 0.5)).port)


@pytest.fixture(scope="module", params=sorted(CLUSTERS.glob("programs-*")), ids=lambda p: p.name)
def programs(request):
    node_types = fixtures.CLUSTER_FILE["available_node_types"]
    licensed = {"licensed": {"resources": {"CPU": 1, "licence": 1}, "max_workers": 1}}
    file = fixtures.CLUSTER_FILE | {"available_node_types": node_types | licensed}
    with resumed(request.param, file) as cluster:
        cluster.libraries = fixtures.read_cluster(request.param)["libraries"]
        yield cluster


def result(method, *args):
    return roost.get(method.options(max_task_retries=-1).remote(*args), timeout=TIMEOUT_S)


@pytest.mark.parametrize("namespace", ["plain", "as-ray"])
def test_stored_actors_use_all_that_they_hold(programs, namespace):
    with driving(programs, namespace=namespace):
        keeper, waiter = roost.get_actor("keeper"), roost.get_actor("waiter")
        assert {name: result(getattr(keeper, name)) for name in KEPT} == KEPT
        assert roost.get(list(keeper.pair.remote())) == [1, 2]
        assert result(waiter.doubled, 2) == result(roost.get_actor("threaded").doubled, 2) == 4
        for actor in (keeper, waiter):
            assert roost.get(list(actor.stream.remote(2))) == [0, 1]


@pytest.mark.parametrize("name", ["plain", "as-ray"])
def test_a_stored_application_starts_new_replicas(programs, name):
    wait_for_applications(programs, {name})
    with driving(programs):
        assert serve.get_app_handle(name).remote(2).result(timeout_s=TIMEOUT_S) == [12, "Composed"]


def test_a_replica_that_was_stored_as_it_waited_does_not_hold_up_its_application(programs):
    wait_for_applications(programs, {"unfinished"})
    with driving(programs):
        assert serve.get_app_handle("unfinished").remote().result(timeout_s=TIMEOUT_S) == "started"


def test_a_stored_ingress_answers_through_the_stored_proxy(programs):
    if programs.libraries != fixtures.web_libraries():
        pytest.skip(f"its routes were pickled with {programs.libraries}")
    web = wait_for_applications(programs, {"web"})
    assert wait_until(lambda: web.text("/web/hello/again"), TIMEOUT_S) == '"hello again"'
    assert web.ask("/web/router/greeting").json() == "hello"
    ordered = web.ask("/web/router/orders", '{"count": 2}', {"content-type": "application/json"})
    assert ordered.json() == "2 boxes"


@pytest.mark.parametrize("path", sorted(CLUSTERS.glob("rayservice-*")), ids=lambda path: path.name)
def test_a_stored_rayservice_imports_its_application_again(path):
    # A RayCluster deploys nothing, so the application can come only from what was stored.
    with resumed(path, fixtures.RAY_CLUSTER) as cluster:
        web = wait_for_applications(cluster, {"imported"})
        assert json.loads(wait_until(lambda: web.text("/"), TIMEOUT_S)) == ["built", {"size": 1}]
