"""Tests `roost serve run`, `deploy`, `delete` and `shutdown`."""

import json
import signal
from pathlib import Path

import pytest

from roost.core.model.errors import InvalidInput
from roost_cli.definitions.serve import app
from roost_cli.inputs import serve_target
from tests.serve.web import Web, free_port
from tests.support.packages import tree
from tests.support.waiting import wait_until

CODE = """
import os
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
class Model:
    def __init__(self, word):
        self.word = word

    def reconfigure(self, config):
        self.word = config

    def __call__(self, request):
        print("asked for", self.word)
        return self.word + os.environ.get("MARK", "")

app = Model.bind("plain")

def build(args):
    return Model.bind(args["word"])
"""
NO_OPTIONS = serve_target.TargetOptions(None, None, None, None, None)


def config(port, *applications):
    return json.dumps({"http_options": {"port": port}, "applications": applications})


def application(name, **keys):
    return {"name": name, "route_prefix": f"/{name}", "import_path": "model:app"} | keys


def test_applications_are_deployed_replaced_and_deleted(start_cluster):
    cluster = start_cluster({"available_node_types": {"head": {"resources": {"CPU": 0}}}})
    web = Web(free_port())

    def serve(*words, status=0, **options):
        done = cluster.roost("serve", *words, **options)
        assert done.returncode == status and "Traceback" not in done.stdout, done.stderr
        return done

    tuned = application("a", deployments=[{"name": "Model", "user_config": "tuned"}])
    bad = application("b", runtime_env={"working_dir": "nowhere"})
    # The module is in the current folder, and a path in the file starts at the file's.
    tuned["runtime_env"] = {"working_dir": "data"}
    files = {"model.py": CODE, "conf/data/x": "", "conf/serve.yaml": config(web.port, tuned, bad)}
    tree(cluster.folder, files)
    done = serve("deploy", "conf/serve.yaml", "--json", status=1)
    assert "error: application b has failed" in done.stderr and "warning" not in done.stderr
    assert json.loads(done.stdout)["url"] == f"http://127.0.0.1:{web.port}"
    assert wait_until(lambda: web.text("/a"), 90) == "tuned"

    words = [
        "model:build",
        "word=hi",
        "--name",
        "mine",
        "--route-prefix",
        "/mine",
        "--runtime-env-json",
    ]
    running = cluster.spawn_roost("serve", "run", *words, '{"env_vars": {"MARK": "!"}}')
    assert running.stdout.readline().startswith(f"Serving mine at http://127.0.0.1:{web.port}.")
    assert web.text("/mine") == "hi!"
    assert running.stdout.readline().endswith("asked for hi\n")
    running.send_signal(signal.SIGINT)
    assert running.wait(60) == 0
    assert (web.ask("/mine").status, web.text("/a")) == (404, "tuned")

    words = ["--non-blocking", "model:app", "--name", "stays", "--route-prefix", "/stays"]
    assert serve("run", *words).stdout == f"Serving stays at http://127.0.0.1:{web.port}.\n"
    assert web.text("/stays") == "plain"
    serve("delete", "stays")

    assert "Serve has a and b" in serve("delete", "c", status=1).stderr
    assert json.loads(serve("delete", "b", "--json").stdout) == {"deleted": ["b"]}
    assert "nothing was deleted" in serve("shutdown", status=1).stderr
    assert web.text("/a") == "tuned"
    done = serve("shutdown", "--json", input="y\n")
    assert json.loads(done.stdout) == {"stopped": True, "deleted": ["a"]}
    with pytest.raises(ConnectionError):
        web.ask("/a")


def test_run_starts_a_cluster_that_ends_with_it(sandbox):
    web = Web(free_port())
    files = {"shop/model.py": CODE, "shop/serve.yaml": config(web.port, application("a"))}
    tree(sandbox.folder, files)
    running = sandbox.spawn_roost("serve", "run", "shop/serve.yaml")
    assert running.stdout.readline().startswith("Serving a at ")
    assert web.text("/a") == "plain"
    running.terminate()
    assert running.wait(60) == 0
    wait_until(lambda: not sandbox.processes())


def test_run_shows_the_users_part_of_a_failed_import(sandbox):
    sandbox.write("model.py", "raise OSError('no weights')")
    done = sandbox.roost("serve", "run", "model:app")
    assert done.returncode == 1
    assert done.stderr.startswith("error: model:app could not be built")
    assert done.stderr.count('File "') == 1 and done.stderr.endswith("OSError: no weights\n")


@pytest.mark.parametrize(
    ("target", "arguments", "options", "error"),
    [
        ("gone.yaml", [], {}, "gone.yaml: cannot read it"),
        ("model.py", [], {}, "as model:app"),
        ("model", [], {}, "neither a file nor an import path"),
        ("model:app", ["word"], {}, "'word' is not of the form KEY=VALUE"),
        ("model:app", [], {"working_dir": "gone"}, "'gone', which does not exist"),
        ("model:app", [], {"runtime_env_json": "[1]"}, "--runtime-env-json:1: .* a mapping"),
        ("model:app", [], {"runtime_env_json": '{"pipp": []}'}, "did you mean 'pip'"),
        ("model:app", [], {"runtime_env_json": "{}", "runtime_env": Path("a")}, "not both"),
        ("empty.yaml", ["a=b"], {}, "put them under args"),
        ("misspelt.yaml", [], {}, "misspelt.yaml:1: this is not a Serve config"),
        ("service.yaml", [], {}, "give it to `roost up`"),
        ("twice.yaml", [], {}, "until you fix the error above"),
    ],
)
def test_bad_input_is_named(target, arguments, options, error, tmp_path, monkeypatch):
    files = {
        "empty.yaml": "applications: []",
        "misspelt.yaml": "aplications: [{import_path: 'model:app'}]",
        "service.yaml": "{apiVersion: ray.io/v1, kind: RayService, spec: {}}",
        "twice.yaml": config(0, application("a", deployments=[{"name": "M"}, {"name": "M"}])),
    }
    monkeypatch.chdir(tree(tmp_path, files))
    with pytest.raises(InvalidInput, match=error):
        serve_target.load(target, arguments, NO_OPTIONS._replace(**options), None)


def test_a_file_warns_only_of_what_has_no_effect(tmp_path, capsys):
    spread = {"name": "M", "num_replicas": 5, "max_replicas_per_node": 2}
    first = application("a", runtime_env={"pip": ["x"]}, logging_config={"log_level": "INFO"})
    tree(tmp_path, {"serve.yaml": config(0, first, application("b", deployments=[spread]))})
    serve_target.load(str(tmp_path / "serve.yaml"), [], NO_OPTIONS._replace(name="c"), None)
    name, logging = capsys.readouterr().err.splitlines()
    assert "--name" in name
    assert "serve.yaml:1: Roost does not act on applications[0].logging_config" in logging


def test_an_import_path_comes_from_the_current_folder_or_else_the_working_dir(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tree(tmp_path, {"here.py": "", "code/there.py": ""}))
    options = NO_OPTIONS._replace(working_dir="code")
    assert serve_target.load("here:app", [], options, None).app_dir == Path()
    assert serve_target.load("there.app", [], options, None).app_dir == tmp_path / "code"


@pytest.mark.parametrize(
    ("words", "way"),
    [
        ("build model:app", "serve build: write the config"),
        ("run --reload model:app", "serve --reload: run the command again"),
        ("status --address=head:8265", "serve --address: set ROOST_ADDRESS"),
    ],
)
def test_what_only_rays_command_has_is_refused_with_the_nearest_way(words, way):
    with pytest.raises(InvalidInput, match=way):
        app(words.split(), standalone_mode=False)
