"""Tests docker-compose.yml and its override, used as the docs say."""

import contextlib
import json
import os
import re
import shutil
import ssl
import sys

import pytest

from roost_supervisor.ports import free_port
from tests.infra.docker.engine import TOP, containers, docker, inspect, nodes_of, unique_name
from tests.serve.web import Web
from tests.support.dashboard_client import Viewer
from tests.support.waiting import wait_until

LASTING = {"redis", "gcs-1", "gcs-2", "head", "autoscaler", "dashboard"}
TIMEOUT_S = 90


class Stack:
    """A compose project of its own, with a copy of the cluster files that a test may edit."""

    def __init__(self, folder, *files):
        self.name, self.files = unique_name(), folder / "deploy/compose"
        shutil.copytree(TOP / "deploy/compose", self.files)
        # However slow the machine is, no node goes idle under a test.
        for file in self.files.rglob("cluster.yaml"):
            file.write_text(re.sub(r"(idle_timeout_minutes:) \d+", r"\1 60", file.read_text()))
        # Give the files the permissions that a clone has under umask 077.
        for path in (self.files, *self.files.rglob("*")):
            path.chmod(0o700 if path.is_dir() else 0o600)
        build = folder / "build.yml"
        build.write_text(json.dumps({"services": {"setup": {"build": {"context": str(TOP)}}}}))
        self._options = [f"--project-name={self.name}", f"--project-directory={folder}"]
        self._options += [f"--file={file}" for file in (*files, build)]
        self.env = os.environ | {
            "ROOST_PORT": "0",
            "ROOST_DASHBOARD_PORT": str(free_port("127.0.0.1")),
        }
        if (host := os.environ.get("DOCKER_HOST", "")).startswith("unix://"):
            self.env["ROOST_DOCKER_SOCKET"] = host.removeprefix("unix://")

    def compose(self, *words, **options):
        return docker("compose", *self._options, *words, env=self.env, **options)

    def up(self):
        self.compose("up", "--detach", "--wait")

    def in_head(self, *command, **options):
        return self.compose("exec", "-T", "head", *command, **options)

    def stored(self, name):
        return self.in_head("cat", f"/var/lib/roost/{name}").stdout

    def status(self):
        return json.loads(self.in_head("roost", "status", "--json").stdout)

    def workers(self):
        return [n for n in self.status()["nodes"] if n["type"] != "head" and n["state"] == "ALIVE"]

    def leader(self):
        return next(each["hostname"] for each in self.status()["services"] if each["leader"])

    def serving(self, role):
        return {each["hostname"] for each in self.status()["services"] if each["role"] == role}

    def run_job(self, *command):
        return self.in_head("roost", "submit", "--cpu", "1", "--", *command).stdout

    def containers(self):
        found = inspect(*self.compose("ps", "--all", "--quiet").stdout.split())
        return {each["Config"]["Labels"]["com.docker.compose.service"]: each for each in found}


@contextlib.contextmanager
def running(folder, *files, edit=None):
    if docker("compose", "version", check=False).returncode:
        pytest.skip("there is no `docker compose`: install the Compose plugin")
    stack = Stack(folder, *files)
    if edit:
        edit(stack.files)
    try:
        stack.up()
        yield stack
    finally:
        print(stack.compose("logs", "--tail=40", check=False).stdout)
        stack.compose("down", "--volumes")
        docker("rmi", f"{stack.name}-roost", f"{stack.name}-roost-docker", check=False)


@pytest.fixture(scope="module")
def stack(image, tmp_path_factory):
    """Run a stack. It depends on `image` so that its build finds those layers in the cache."""
    with running(tmp_path_factory.mktemp("compose"), "docker-compose.yml") as stack:
        yield stack


def test_a_job_runs_from_zero_workers_and_not_as_root(stack):
    assert stack.workers() == []
    assert stack.in_head("stat", "-c", "%u %a", "/var/lib/roost/token").stdout == "10001 600\n"
    assert stack.run_job("id", "-u") == "10001\n"
    assert [node["type"] for node in stack.workers()] == ["cpu"]


def test_every_service_is_healthy_and_ports_are_only_on_loopback(stack):
    found = stack.containers()
    assert {found[name]["State"]["Health"]["Status"] for name in LASTING} == {"healthy"}
    ports = {
        (name, binding["HostIp"])
        for name, each in found.items()
        for bindings in (each["HostConfig"]["PortBindings"] or {}).values()
        for binding in bindings
    }
    assert ports == {("head", "127.0.0.1"), ("dashboard", "127.0.0.1")}


def test_the_health_check_fails_where_nothing_answers(stack):
    done = stack.in_head("python", "-m", "roost_cli.containers.health_check", "10002", check=False)
    assert done.returncode == 1
    assert "no cluster answers" in done.stderr


def test_secrets_are_needed_and_are_shown_nowhere(stack):
    password = re.search(r"//:(\w+)@", stack.stored("redis-url"))[1]
    shown = json.dumps(stack.containers()) + stack.compose("logs").stdout
    for service in LASTING:
        shown += stack.compose(
            "exec", "-T", service, "sh", "-c", "cat /proc/[0-9]*/cmdline; :"
        ).stdout
    assert "redis-server" in shown
    assert password not in shown
    assert stack.stored("token") not in shown
    ping = "exec", "-T", "redis", "redis-cli"
    assert "NOAUTH" in stack.compose(*ping, "--tls", "--insecure", "ping", check=False).stdout
    assert stack.compose(*ping, "ping", check=False).returncode


def test_a_command_and_a_driver_connect_from_the_host(stack, sandbox):
    address = stack.compose("port", "head", "10001").stdout.strip()
    env = {"ROOST_ADDRESS": address, "ROOST_TOKEN": stack.stored("token")}
    assert sandbox.json("status", env=env)["cluster_name"] == "compose"
    script = """
import roost, socket
roost.init()
echo = roost.remote(lambda data: (socket.gethostname(), data))
where, data = roost.get(echo.remote(roost.put(bytes(5_000_000))))
print(where, len(data))
"""
    done = sandbox.run(sys.executable, "-c", script, env=env)
    assert done.stdout == "autoscaler 5000000\n", done.stderr


def test_the_dashboards_link_works_from_the_host(stack):
    access = json.loads(stack.in_head("roost", "dashboard", "--link", "--json").stdout)
    assert access["url"].startswith("https://")
    trust = ssl.create_default_context(cadata=stack.stored("tls-generated/roost.crt"))
    stranger, viewer = (Viewer(access["url"], key, trust) for key in (None, access["key"]))
    assert stranger.get("/").status == 401
    assert stranger.get(access["link"].removeprefix(access["url"])).status == 303
    assert "<html" in viewer.get("/").text
    assert viewer.get("/api/status").json()["cluster_name"] == "compose"
    assert "roost_up 1" in viewer.get("/metrics", Host="dashboard:8265").text
    assert access["key"] not in stack.compose("logs").stdout


def test_roost_down_in_a_container_deletes_nothing(stack):
    done = stack.in_head("roost", "down", check=False)
    assert done.returncode == 1
    assert "docker compose down" in done.stderr
    assert stack.status()["cluster_name"] == "compose"


def test_it_survives_the_kill_of_the_leading_gcs(stack):
    leader = stack.leader()
    assert f"leader at {leader}:" in stack.in_head("roost", "status").stdout
    stack.compose("kill", leader)
    assert stack.run_job("echo", "after") == "after\n"
    assert {leader, stack.leader()} == {"gcs-1", "gcs-2"}

    second = stack.leader()
    stack.compose("start", leader)
    wait_until(lambda: stack.serving("gcs") == {"gcs-1", "gcs-2"}, TIMEOUT_S)
    stack.compose("kill", second)
    assert stack.run_job("echo", "again") == "again\n"
    assert stack.leader() == leader
    stack.compose("start", second)


def test_down_and_up_keep_secrets_and_detached_groups_and_read_the_file_again(stack):
    script = """
import roost
from roost.util import placement_group
roost.init(namespace="n")
roost.get(placement_group([{"CPU": 1}], name="kept", lifetime="detached").ready())
"""
    stack.in_head("python", "-c", script)
    secrets = [stack.stored(name) for name in ("token", "redis-url", "cluster-id")]
    earlier = {node["id"] for node in stack.workers()}
    stack.compose("down")
    assert not containers(f"com.docker.compose.project={stack.name}")

    file = stack.files / "cluster.yaml"
    file.write_text(file.read_text().replace("max_workers: 6", "max_workers: 5"))
    stack.up()
    assert [stack.stored(name) for name in ("token", "redis-url", "cluster-id")] == secrets
    assert stack.status()["max_workers"] == 5
    script = """
import roost
from roost.util import get_placement_group
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy as In
roost.init(namespace="n")
where = roost.remote(lambda: roost.get_runtime_context().get_node_id())
print(roost.get(where.options(scheduling_strategy=In(get_placement_group("kept"))).remote()))
"""
    node_id = stack.in_head("python", "-c", script).stdout.strip()
    assert node_id in {node["id"] for node in stack.workers()} - earlier


def test_an_edit_takes_effect_at_up_and_a_bad_one_is_refused(stack):
    file = stack.files / "cluster.yaml"
    good = re.sub(r"(?m)^max_workers: \d+", "max_workers: 3", file.read_text())
    file.write_text(good + "provider: {type: docker}\n")
    assert stack.compose("up", "--detach", check=False).returncode
    assert "docker compose down --volumes" in stack.compose("logs", "setup").stdout

    file.write_text("max_workers: [")
    assert stack.compose("up", "--detach", check=False).returncode
    assert "/etc/roost/cluster.yaml:1" in stack.compose("logs", "setup").stdout
    # Services restart with the last good file, as they do when the host does.
    stack.compose("restart", "--no-deps", "head")
    wait_until(lambda: not stack.in_head("roost", "status", check=False).returncode, TIMEOUT_S)

    file.write_text(good)
    stack.up()
    assert stack.status()["max_workers"] == 3


def test_tls_can_be_turned_off_and_the_stack_then_stays_as_it_was(stack):
    """This is the stack's last test, as the next `up` would make every container anew."""
    try:
        stack.env["ROOST_USE_TLS"] = "0"
        stack.up()
    finally:
        del stack.env["ROOST_USE_TLS"]
    # The volumes are now as the last release left them.
    stack.compose("run", "--rm", "--no-deps", "setup")
    assert stack.stored("redis-url").startswith("redis://")
    assert stack.in_head("roost", "dashboard", "--link").stdout.startswith("http://")
    assert stack.run_job("echo", "plain") == "plain\n"


@pytest.mark.parametrize(
    ("provider", "words"),
    [("docker", "docker-compose.containers.yml"), ("aws, region: us-east-1", "roost up --host")],
)
def test_a_provider_that_the_stack_cannot_use_is_refused(image, provider, words):
    file = (TOP / "deploy/compose/cluster.yaml").read_text() + f"provider: {{type: {provider}}}\n"
    setup = [
        "python",
        "-m",
        "roost_cli.containers.compose",
        "-",
        "--redis-address=r:1",
        "--redis-folder=r",
    ]
    done = docker("run", "--rm", "--interactive", image, *setup, input=file, check=False)
    assert done.returncode == 1
    assert words in done.stderr


def test_a_rayservice_answers_on_the_host_with_the_code_beside_its_file(image, tmp_path):
    def use_example(files):
        shutil.copy(TOP / "deploy/examples/greeter/greeter.py", files)
        text = (TOP / "deploy/examples/rayservice.yaml").read_text()
        (files / "cluster.yaml").write_text(text.replace("working_dir: greeter", "working_dir: ."))

    with running(tmp_path, "docker-compose.yml", edit=use_example) as stack:

        def greeting():
            port = stack.compose("port", "head", "8000").stdout.rpartition(":")[2]
            return Web(int(port)).text("/greet?name=Ada")

        assert wait_until(greeting, TIMEOUT_S) == "Hello, Ada\n"
        applied = stack.in_head("ls", "/var/lib/roost/applied").stdout.split()
        assert applied == ["cluster.yaml", "containers", "greeter.py"]

        code = stack.files / "greeter.py"
        code.write_text(code.read_text().replace("{self.greeting},", "{self.greeting} again,"))
        stack.up()
        wait_until(lambda: greeting() == "Hello again, Ada\n", TIMEOUT_S)


def test_with_the_override_nodes_are_containers_that_go_at_down(image, tmp_path):
    with running(tmp_path, "docker-compose.yml", "docker-compose.containers.yml") as stack:
        cluster_id = stack.stored("cluster-id")
        assert stack.run_job("sh", "-c", "id -u; test ! -e /var/run/docker.sock") == "10001\n"
        (node,) = nodes_of(cluster_id)
        limits = inspect(node)[0]["HostConfig"]
        assert (limits["NanoCpus"], limits["Memory"]) == (10**9, 2**30)

        stack.compose("restart", "--no-deps", "autoscaler")
        wait_until(lambda: stack.serving("autoscaler"), TIMEOUT_S)
        assert nodes_of(cluster_id) == [node]

        stack.compose("kill", "autoscaler")
        stack.compose("down")
        assert nodes_of(cluster_id) == []
        assert stack.name not in docker("network", "ls").stdout
