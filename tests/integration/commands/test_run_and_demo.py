"""Tests `roost run` and `roost demo`, whose clusters last only as long as the command."""

import contextlib
import json
import os
import pty
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.redis import taken_port
from tests.support.sandbox import ROOST
from tests.support.waiting import wait_until

EXAMPLES = Path(__file__).parents[3] / "deploy" / "examples"
FILE = """
cluster_name: own
available_node_types:
  head: {resources: {CPU: 0}}
  worker: {resources: {CPU: 1}}
"""
BUSY = """
import subprocess, time
import roost

@roost.remote(num_cpus=1)
class Holder:
    def ready(self):
        return "ready"

holder = Holder.remote()
child = subprocess.Popen(["sleep", "600"])
print(roost.get(holder.ready.remote()), flush=True)
time.sleep(600)
"""


def assert_nothing_is_left(sandbox):
    wait_until(lambda: not sandbox.processes())
    assert list(sandbox.temporary.iterdir()) == []


@pytest.mark.parametrize("options", [[], ["--as-ray"], ["--cluster", "c.yaml"]])
def test_run_passes_arguments_input_and_status_through(sandbox, options):
    sandbox.write("c.yaml", FILE)
    script = sandbox.write("s.py", "import sys; print(sys.argv[1:], input()); sys.exit(5)")
    arguments = ["--help", "--", "--cluster", "", "a b", "*"]
    done = sandbox.roost("run", *options, script, *arguments, input="typed\n")
    assert (done.returncode, done.stdout, done.stderr) == (5, f"{arguments} typed\n", "")
    assert sandbox.processes() == []


@pytest.mark.parametrize("options", [[], ["--as-ray"]])
def test_run_takes_a_module_as_python_does(sandbox, options):
    source = "import sys; print(__name__, __spec__.name, sys.argv[1:]); sys.exit(5)"
    sandbox.write("tool.py", source)
    done = sandbox.roost("run", *options, "-m", "tool", "-m", "--help")
    assert (done.returncode, done.stdout) == (5, "__main__ tool ['-m', '--help']\n")
    done = sandbox.roost("run", *options, "-m", "absent")
    assert done.returncode == 1 and done.stderr.endswith(": No module named absent\n")


def test_a_test_suite_for_ray_runs_with_a_cluster_for_each_test(sandbox):
    suite = """
        import pytest, ray
        from ray.dag.input_node import InputNode

        @pytest.fixture(params=[1, 2])
        def cpus(request):
            ray.init(num_cpus=request.param)
            yield request.param
            ray.shutdown()

        def double(n):
            assert n > 0
            return 2 * n

        @ray.remote
        def task(n):
            return double(n)

        def test_it(cpus):
            assert ray.cluster_resources()["CPU"] == cpus
            with InputNode() as n:
                assert ray.get(task.bind(n).execute(cpus)) == 2 * cpus
            with pytest.raises(AssertionError):
                ray.get(task.remote(0))
    """
    sandbox.write("test_suite.py", textwrap.dedent(suite))
    done = sandbox.roost("run", "--as-ray", "-m", "pytest", "-q", "test_suite.py")
    assert done.returncode == 0 and "2 passed" in done.stdout, done.stdout + done.stderr
    assert sandbox.processes() == []


def test_the_example_runs(sandbox):
    done = sandbox.roost("run", "--cluster", EXAMPLES / "cluster.yaml", EXAMPLES / "hello.py")
    assert done.returncode == 0, done.stderr
    assert "[0, 1, 4, 9, 16, 25, 36, 49]" in done.stdout
    assert_nothing_is_left(sandbox)


def test_a_script_reaches_its_own_cluster_whatever_the_environment_names(start_cluster):
    users = start_cluster("available_node_types: {head: {resources: {CPU: 1}}}")
    before = users.status()
    file = users.write("c.yaml", FILE.replace("{CPU: 1}", "{CPU: 1}, min_workers: 1"))
    script = users.write("s.py", "import subprocess; subprocess.run(['roost', 'status', '--json'])")
    url = (users.state_dir / "redis-url").read_text()
    theirs = {"ROOST_ADDRESS": users.address, "ROOST_TOKEN": users.token, "ROOST_REDIS_URL": url}
    own = json.loads(users.roost("run", "--cluster", file, script, env=theirs).stdout)
    assert (own["cluster_name"], len(own["nodes"])) == ("own", 2)
    assert own["services"][0]["address"] != before["services"][0]["address"]
    assert users.status()["sequence"] == before["sequence"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing(sandbox, number):
    file, script = sandbox.write("c.yaml", FILE), sandbox.write("s.py", BUSY)
    run = sandbox.spawn_roost("run", "--cluster", file, script)
    assert run.stdout.readline() == "ready\n"
    run.send_signal(number)
    assert run.wait() in (128 + number, -signal.SIGKILL)
    assert_nothing_is_left(sandbox)


def test_run_cleans_up_after_a_supervisor_that_was_killed(sandbox):
    file, script = sandbox.write("c.yaml", FILE), sandbox.write("s.py", BUSY)
    run = sandbox.spawn_roost("run", "--cluster", file, script)
    assert run.stdout.readline() == "ready\n"
    (supervisor,) = [p for p in sandbox.processes() if "roost_supervisor" in p.cmdline()]
    supervisor.kill()
    run.terminate()
    assert_nothing_is_left(sandbox)


@pytest.mark.parametrize("throwaway", [True, False])
def test_on_a_terminal_run_tells_of_nodes_and_ctrl_c_ends_it(sandbox, throwaway):
    file, script = sandbox.write("c.yaml", FILE), sandbox.write("s.py", BUSY)
    if not throwaway:
        sandbox.json("up", file)
    keyboard, terminal = pty.openpty()
    take_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = *ROOST, "run", *["--cluster", file] * throwaway, script
    run = sandbox.spawn(
        sys.executable, "-c", take_terminal, *command, stdin=terminal, start_new_session=False
    )
    os.close(terminal)
    screen = b""
    with open(keyboard, "r+b", buffering=0) as device:
        while b"ready" not in screen or b"1 worker node joined" not in screen:
            screen += device.read(4096)
        device.write(b"\x03")
        with contextlib.suppress(OSError):  # The terminal closes.
            while chunk := device.read(4096):
                screen += chunk
    assert run.wait() == (130 if throwaway else -signal.SIGINT)
    assert screen.count(b"KeyboardInterrupt") == 1
    assert sandbox.json("down") == {"stopped": not throwaway}
    assert_nothing_is_left(sandbox)


def test_the_demo_shows_each_step_on_a_cluster_of_its_own(sandbox):
    with taken_port() as port:
        theirs = {"ROOST_ADDRESS": f"127.0.0.1:{port}", "ROOST_REDIS_URL": f"redis://:{port}"}
        done = sandbox.roost("demo", "--json", env=theirs)
    assert done.returncode == 0, done.stderr
    up, group, shares, impossible, down = (s["status"] for s in json.loads(done.stdout)["steps"])
    assert [instance["type"] for instance in up["instances"]] == ["cpu"] * 3
    assert [entry["state"] for entry in group["groups"]] == ["CREATED"]
    free = [device["available"] for node in shares["nodes"] for device in node["devices"]]
    assert sorted(free) == [0.15, 0.4]
    assert [entry["reason"] for entry in shares["waiting"]] == ["BUSY"]
    assert [entry["reason"] for entry in impossible["waiting"]] == ["NO_NODE_TYPE"]
    assert [node["type"] for node in down["nodes"] if node["state"] != "DEAD"] == ["head"]
    assert impossible["waiting"][0]["fix"] in " ".join(done.stderr.split())
    assert done.stderr.count("NO_NODE_TYPE") == 1
    assert not sandbox.state_dir.exists()
    assert_nothing_is_left(sandbox)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_demo_leaves_nothing(sandbox, number):
    demo = sandbox.spawn_roost("demo")
    assert any("joined" in line for line in demo.stdout)
    os.killpg(demo.pid, number)
    assert "Traceback" not in demo.stderr.read()
    assert_nothing_is_left(sandbox)
