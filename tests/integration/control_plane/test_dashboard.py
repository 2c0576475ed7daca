"""Tests the dashboard of a real cluster: how it starts, and what it outlives."""

import os
import signal
import ssl
import subprocess
import sys

import grpc
import pytest

from roost.local_cluster import process_records
from roost.state_dir.folder import StateDir
from tests.support.control_client import Control, cluster_file
from tests.support.dashboard_client import Viewer
from tests.support.redis import taken_port
from tests.support.waiting import wait_until

FILE = cluster_file({"resources": {"CPU": 1}})


def viewer_of(cluster, **options):
    access = cluster.started["dashboard"]
    return Viewer(access["url"], access["key"], **options)


def send_to(cluster, role, number):
    for process in process_records.running(StateDir(cluster.state_dir), role):
        process.signal(number)


def dashboards(status):
    return [service for service in status["services"] if service["role"] == "dashboard"]


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(FILE, "--dashboard", "--gcs-replicas", 2)


def test_up_starts_it_and_its_link_cannot_run_code(cluster):
    access, viewer = cluster.started["dashboard"], viewer_of(cluster)
    assert access["link"] == f"{access['url']}/?key={access['key']}"
    assert [service["url"] for service in dashboards(cluster.started)] == [access["url"]]
    assert access["url"].startswith("http://127.0.0.1:")
    elsewhere = {"ROOST_HOME": str(cluster.folder / "laptop"), "ROOST_TOKEN": cluster.token}
    assert (
        cluster.json("dashboard", "--link", "--address", cluster.address, env=elsewhere) == access
    )

    assert viewer.get(f"/?key={access['key']}").status == 303
    with pytest.raises(grpc.RpcError, match="token"):
        Control(cluster.address, access["key"]).SubmitJob(command=["true"])
    in_view = cluster.logs() + " ".join(word for p in cluster.processes() for word in p.cmdline())
    assert cluster.token not in in_view + access["link"]
    assert access["key"] not in in_view


def test_it_shows_what_the_commands_do_now_and_in_the_past(cluster):
    viewer, before = viewer_of(cluster), cluster.status()
    job = cluster.json("submit", "--detach", "--name", "<b>big", "--gpu", 9, "--", "true")
    (waiting,) = wait_until(lambda: viewer.ask("/api/status").json()["waiting"])
    assert (waiting["name"], waiting["reason"]) == ("<b>big", "NO_NODE_TYPE")
    assert viewer.ask("/api/status").json().keys() == before.keys() - {"address"}
    past = viewer.ask(f"/api/status?at={before['time_ms']}").json()
    assert (past["waiting"], past["node_types"]) == ([], before["node_types"])
    story = viewer.ask(f"/api/history?id={job['id']}").json()["events"]
    assert job["id"] in {event["subject"] for event in story}
    assert viewer.ask("/api/history?id=nobody").status == 404
    assert viewer.ask("/api/timeline").json()["points"]
    assert viewer.ask("/api/cost?by=type&last=60000").json()["rows"]


def test_init_tells_of_a_running_clusters(cluster):
    script = "import roost; print(roost.init().dashboard_url)"
    done = cluster.run(sys.executable, "-c", script)
    assert (f"http://{done.stdout}", done.stderr) == (
        f"{cluster.started['dashboard']['link']}\n",
        "",
    )


def test_it_restarts_on_its_port(cluster):
    (old,) = process_records.running(StateDir(cluster.state_dir), "dashboard")
    old.signal(signal.SIGKILL)
    wait_until(lambda: not old.alive)
    wait_until(viewer_of(cluster).answers)


def test_it_outlives_the_head_and_a_frozen_leader(cluster):
    viewer = viewer_of(cluster)

    def leaders():
        services = viewer.get("/api/status").json().get("services", ())
        return {service["pid"] for service in services if service["leader"]}

    (old,) = wait_until(leaders)
    send_to(cluster, "raylet", signal.SIGSTOP)
    os.kill(old, signal.SIGSTOP)
    try:
        wait_until(lambda: leaders() - {old})
        assert cluster.json("dashboard", "--link") == cluster.started["dashboard"]
    finally:
        os.kill(old, signal.SIGCONT)
        send_to(cluster, "raylet", signal.SIGCONT)


def test_with_the_cluster_gone_the_page_loads_and_a_resume_keeps_the_link(start_cluster):
    cluster = start_cluster(FILE, "--dashboard", "--tls")
    access = cluster.started["dashboard"]
    trust = ssl.create_default_context(cafile=cluster.state_dir / "tls-generated/roost.crt")
    viewer = viewer_of(cluster, tls=trust)
    assert access["url"].startswith("https://")
    assert "Secure" in viewer.get(f"/?key={access['key']}").headers["set-cookie"]
    wait_until(viewer.answers)
    port = access["url"].rpartition(":")[2]
    assert cluster.run(sys.executable, "-m", "roost_dashboard.health_check", port).returncode == 0

    for role in ("supervisor", "autoscaler", "raylet", "gcs", "redis"):
        send_to(cluster, role, signal.SIGKILL)
    wait_until(lambda: "Redis" in viewer.get("/api/status").json().get("error", ""))
    assert viewer.get("/api/history").status == 503
    assert viewer.get("/").status == 200
    assert "roost_up 0" in viewer.get("/metrics").text

    process_records.stop_with_descendants(
        process_records.running(StateDir(cluster.state_dir)), grace_s=0
    )
    assert f"Dashboard: {access['link']}\n" in cluster.roost("up", cluster.file).stdout
    wait_until(viewer.answers)
    cluster.roost("down")
    wait_until(lambda: not cluster.processes())


@pytest.mark.parametrize("fault", ["port", "library"])
def test_one_that_cannot_start_leaves_the_cluster_up(sandbox, fault):
    file = sandbox.write("c.yaml", FILE)
    sandbox.write("uvicorn.py", "raise ImportError('a broken install')")
    with taken_port() as port:
        if fault == "port":
            done, words = sandbox.roost("up", file, "--dashboard-port", port), f"127.0.0.1:{port}"
        else:
            done = sandbox.roost("up", file, env={"PYTHONPATH": str(sandbox.folder)})
            words = "a broken install"
    assert (done.returncode, "Dashboard:" in done.stdout) == (0, False), done.stderr
    assert "no dashboard" in done.stderr
    assert words in done.stderr
    assert dashboards(sandbox.status()) == []


def test_init_starts_one_when_asked(sandbox):
    script = "import roost; print(roost.init(include_dashboard=True).dashboard_url); input()"
    driver = sandbox.spawn(sys.executable, "-uc", script, stdin=subprocess.PIPE)
    link = f"http://{driver.stdout.readline().strip()}"
    url, _, key = link.partition("/?key=")
    wait_until(Viewer(url, key).answers)
    assert driver.communicate("\n")[1] == f"roost: the dashboard is at {link}\n"
    wait_until(lambda: not sandbox.processes())
