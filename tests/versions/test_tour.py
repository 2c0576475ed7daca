"""Uses Roost's dependencies as a user would, but for those that the Makefile has other tests of.

`make test-versions` runs this at the lowest versions that pyproject.toml allows, and on the newest
Python. It may import only what Roost and its extras bring, and pytest.
"""

import json

import pytest
import typer
from websockets.sync.client import connect

from roost_cli.main import app
from tests.serve.web import Web, free_port
from tests.support.dashboard_client import Viewer
from tests.support.driving import cluster_of, script
from tests.support.isolation import ROOT
from tests.support.packages import tree, wheel
from tests.support.waiting import wait_until

EXAMPLES = ROOT / "deploy" / "examples"


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    file, offline = cluster_of({"CPU": 0}, worker={"CPU": 2}), {"UV_OFFLINE": "1"}
    return start_module_cluster(file, "--dashboard", env=offline)


def run(cluster, source):
    done = cluster.run(*script(cluster, source))
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    return done.stdout


def test_the_demo(sandbox):
    steps = [step["status"] for step in sandbox.json("demo")["steps"]]
    assert [instance["type"] for instance in steps[0]["instances"]] == ["cpu"] * 3
    assert [entry["reason"] for entry in steps[3]["waiting"]] == ["NO_NODE_TYPE"]


def test_every_command_has_help(capsys):
    commands = typer.main.get_command(app).commands
    names = [[name] for name in commands] + [["serve", name] for name in commands["serve"].commands]
    for words in [], *names:
        with pytest.raises(SystemExit, match="0"):
            app([*words, "--help"], prog_name="roost")
        assert " ".join(["Usage: roost", *words]) in capsys.readouterr().out


def test_a_mistake_on_the_command_line_is_named(sandbox):
    for words, named in (["up", "--port", "x"], "--port"), (["cancel"], "Missing"):
        done = sandbox.roost(*words)
        assert (done.returncode, named in done.stderr) == (2, True), done.stderr


def test_a_plan(sandbox):
    files = "raycluster.yaml", "workload.yaml", "--prices", "prices.yaml"
    done = sandbox.roost("plan", *files, cwd=EXAMPLES)
    assert "gpu" in done.stdout and "Traceback" not in done.stderr, done.stderr


def test_the_dashboard_and_its_metrics(cluster):
    access = cluster.started["dashboard"]
    viewer = Viewer(access["url"], access["key"])
    assert "<title>" in viewer.ask("/").text
    assert viewer.ask("/api/status").json()["nodes"]
    wait_until(lambda: "\nroost_nodes{" in viewer.ask("/metrics").text)
    assert "head" in cluster.roost("status").stdout


def test_work_with_an_environment(cluster, tmp_path):
    folder = tree(tmp_path / "code", {"kept.txt": "", "left.txt": ""})
    environment = {"working_dir": str(folder), "excludes": ["left.*"]}
    environment["py_modules"] = [wheel(tmp_path, "plugin", "7")]
    source = f"""
        import os, roost

        @roost.remote(runtime_env={environment})
        class Look:
            async def around(self, blob):
                return os.listdir(), __import__("plugin").VERSION, len(blob)

        print(roost.get(Look.remote().around.remote(roost.put(bytes(2**20)))))
    """
    assert run(cluster, source) == "(['kept.txt'], '7', 1048576)\n"


def test_a_stack(cluster):
    source = "import time\ndef doze(): time.sleep(600)\ndoze()"
    job = cluster.json("submit", "--detach", "--cpu=1", "--", *script(cluster, source))["id"]
    wait_until(lambda: "doze" in cluster.roost("stack", job).stdout, 30, 0.5)
    cluster.json("cancel", job)


def test_serve_with_fastapi_and_a_websocket(cluster):
    web = Web(free_port())
    source = f"""
        from fastapi import FastAPI, WebSocket
        from roost import serve

        api = FastAPI()

        @serve.deployment
        @serve.ingress(api)
        class Echo:
            @api.get("/double")
            def double(self, n: int):
                return 2 * n

            @api.websocket("/echo")
            async def echo(self, socket: WebSocket):
                await socket.accept()
                await socket.send_text(await socket.receive_text())
                await socket.close()

        serve.start(http_options={{"port": {web.port}}})
        serve.run(Echo.bind())
    """
    run(cluster, source)
    assert json.loads(wait_until(lambda: web.text("/double?n=21"))) == 42
    with connect(f"ws://127.0.0.1:{web.port}/echo", open_timeout=60) as socket:
        socket.send("hello")
        assert socket.recv(60) == "hello"
