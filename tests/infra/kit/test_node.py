"""Tests a node that gets its kit from a real server, on a Python that has neither Roost nor pip.

That Python has packages of its own, under the names of Roost's dependencies, which are too old for
Roost and could not stand in for them.
"""

import json
import os
import platform
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import PurePosixPath

import pytest

from roost.internal.causes_pb2 import Cause
from roost.kit.bootstrap import KitFailure
from roost.kit.script import SCRIPT, failure_cause
from roost.state_dir.folder import KIT_ADDRESS, StateDir
from roost_autoscaler.kits.contents import WHEELS_VARIABLE, KitContents, NodePlatform
from roost_autoscaler.providers.join_config import JoinConfig
from tests.support.files_server import FilesServer
from tests.support.packages import tree, wheel, zip_of
from tests.support.providers.kits import bootstrap, serving_kits
from tests.support.waiting import wait_until

# For each of the user's packages: its module, and its version.
OWN = {
    "cloudpickle": ("cloudpickle", "2.2.1"),
    "grpcio": ("grpc", "1.50.0"),
    "msgspec": ("msgspec", "0.18.6"),
    "numpy": ("numpy", "1.26.4"),
    "protobuf": ("google.protobuf", "3.20.3"),
    "psutil": ("psutil", "5.9.0"),
    "redis": ("redis", "4.5.0"),
    "typing_extensions": ("typing_extensions", "4.5.0"),
    "urllib3": ("urllib3", "1.25.11"),
}
VERSIONS = dict(OWN.values())
SEEN = f"{{name: __import__('importlib').import_module(name).OWN for name in {list(VERSIONS)}}}"


@pytest.fixture(scope="module")
def buckets():
    with FilesServer() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(buckets, start_module_cluster, tmp_path_factory):
    """A cluster whose only CPUs are on such a node. `python` and `kit` are that node's."""
    folder = tmp_path_factory.mktemp("node")
    venv.create(folder / "venv", symlinks=True)
    files = {"google/protobuf/descriptor_pb2.py": ""}
    for name, (module, version) in OWN.items():
        files[f"{module.replace('.', '/')}/__init__.py"] = f"OWN = {version!r}"
        files[f"{name}-{version}.dist-info/METADATA"] = f"Name: {name}\nVersion: {version}"
    tree(folder / sysconfig.get_path("purelib", "venv", {"base": "venv"}), files)
    head = {"head_node_type": "head", "available_node_types": {"head": {"resources": {"CPU": 0}}}}
    cluster, state_dir = start_module_cluster(head), StateDir(folder / "secrets")
    state_dir.write("token", cluster.token.encode())
    with serving_kits(state_dir):
        join_config = JoinConfig(cluster.address, {}, kit_address=state_dir.stored(KIT_ADDRESS))
        variables = join_config.environment(PurePosixPath(state_dir.path))
        variables |= {"PATH": f"{folder}/venv/bin:/usr/bin:/bin", "PYTHONPATH": ""}
        variables |= {"AWS_ENDPOINT_URL": buckets.url, "API_ENDPOINT_OVERRIDE": buckets.url}
        words = ["start", folder, "roost_raylet", f"--address={cluster.address}", "--num-cpus=4"]
        raylet = cluster.spawn("sh", "-c", SCRIPT, "roost", *words, env=variables, stderr=None)
        wait_until(lambda: raylet.poll() is not None or len(cluster.status()["nodes"]) == 2, 100, 3)
    assert raylet.poll() is None
    cluster.python, cluster.kit = folder / "venv/bin/python", folder / "kit"
    yield cluster
    raylet.terminate()
    raylet.wait()


def job(cluster, *words):
    done = cluster.roost("submit", "--cpu=1", *words)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


PROGRAM = f"""
import json, subprocess, sys
import roost
from roost.util import state

class Sum:
    def __init__(self, n): self.add = lambda more: n + more

@roost.remote
def look(given):
    from roost.util.state import list_nodes

    child = "import json, roost; roost.remote; print(json.dumps({SEEN}))"
    child_saw = json.loads(subprocess.check_output([sys.executable, "-c", child]))
    import builtins
    builtins.added_late = 0
    return [added_late + len(list_nodes()), {SEEN}, child_saw], Sum(given.add(1))

roost.init()
seen, total = roost.get(look.remote(Sum(1)))
print(json.dumps([*seen, type(total) is Sum, total.add(1), len(state.list_nodes())]))
"""
# Workers would take the path of a driver on their own machine.
ELSEWHERE = "import socket; socket.gethostname = lambda: 'elsewhere'"


def test_a_driver_elsewhere_exchanges_code_with_workers_that_keep_their_own_packages(cluster):
    done = cluster.run(sys.executable, "-c", ELSEWHERE + PROGRAM)
    assert json.loads(done.stdout or "[]") == [2, VERSIONS, VERSIONS, True, 3, 2], done.stderr


def test_a_job_imports_roost_and_its_own_packages_whatever_its_pythonpath(cluster):
    program = f"{PROGRAM}print(json.dumps({SEEN}))"
    output = job(cluster, "--env=PYTHONPATH=/nowhere", "--", "python", "-c", program)
    assert list(map(json.loads, output.splitlines())) == [
        [2, VERSIONS, VERSIONS, True, 3, 2],
        VERSIONS,
    ]


def test_commands_work_in_a_job(cluster):
    script = "roost status --json && python -m roost_cli --version && py-spy --version"
    assert cluster.address in job(cluster, "--", "sh", "-c", script)


def test_serve_runs_on_the_kits_starlette(cluster):
    program = """
from roost import serve

@serve.deployment(ray_actor_options={"num_cpus": 1})
def echo(request):
    from starlette.requests import Request
    return Request.__name__ + request

print("got", serve.run(echo.bind(), route_prefix=None).remote("!").result())
serve.shutdown()
"""
    assert "got Request!" in job(cluster, "--", "python", "-c", program)


def test_an_environment_installs_with_the_kits_uv_and_fetches_no_roost(cluster, tmp_path):
    wanted = wheel(tmp_path, "plugin", requires=["roost"])
    environment = {"pip": ["--no-index", wanted], "env_vars": {"LC_ALL": "C"}}
    program = f"""
import roost
roost.init(runtime_env={environment})
print(roost.get(roost.remote(lambda: __import__("plugin").VERSION).remote()))
"""
    done = cluster.run(sys.executable, "-c", ELSEWHERE + program)
    assert done.stdout == "1\n", done.stderr


def test_code_comes_from_buckets_through_the_kits_libraries(cluster, buckets, tmp_path):
    paths = {"a": "/code/a.zip", "b": "/download/storage/v1/b/code/o/b.zip?alt=media"}
    for name, path in paths.items():
        content = zip_of(tmp_path / name, {f"{name}.py": f"print('from {name}')"}).read_bytes()
        buckets.answers[path] = 200, {}, content
    environment = {"working_dir": "s3://code/a.zip", "py_modules": ["gs://code/b.zip"]}
    file = cluster.write("env.json", environment)
    output = job(cluster, "--runtime-env", file, "--", "python", "-c", "import a, b")
    assert output == "from a\nfrom b\n"


def run_among(files, program, cluster, folder):
    """Run a program that has the kit and no package but these files, and expect it to end well."""
    venv.create(folder / "bare", symlinks=True)
    tree(folder, files)
    variables = {"PYTHONPATH": f"{cluster.kit}/path:{folder}"}
    done = cluster.run("bare/bin/python", "-c", program, env=variables, cwd=folder)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_package_that_the_kit_supplies_leaves_its_namespace_open(cluster, tmp_path):
    program = "import roost, sys; roost.remote; sys.path.append('later'); import google.cloud"
    run_among({"later/google/cloud/__init__.py": ""}, program, cluster, tmp_path)


@pytest.mark.parametrize("pickler", ["2.2.1", "99"])
def test_the_kit_hides_nothing_in_a_namespace_that_it_adds_to(cluster, tmp_path, pickler):
    files = {"google/cloud/__init__.py": "", "google/protobuf/__init__.py": "OWN = 1"}
    files |= {
        f"{each}.dist-info/METADATA": "" for each in ("protobuf-99", f"cloudpickle-{pickler}")
    }
    program = "import roost, google.auth, google.cloud; from google.protobuf import OWN"
    run_among(files, program, cluster, tmp_path)


def test_a_plain_folder_is_not_taken_for_a_package_that_the_user_lacks(cluster, tmp_path):
    files = {"grpc/shop.proto": "", "msgspec/notes.txt": "", "rich.py": "OWN = 1"}
    program = "import roost; roost.remote; from grpc import Channel; from rich import OWN"
    run_among(files, program, cluster, tmp_path)


def test_a_platform_that_the_cluster_has_nothing_for_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    state_dir = StateDir(tmp_path)
    state_dir.write("token", b"secret")
    shim = f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} "$@"'
    other = "import platform\nplatform.machine = lambda: 'vax'"
    tree(tmp_path, {"python": shim, "sitecustomize.py": other})
    (tmp_path / "python").chmod(0o755)
    with serving_kits(state_dir):
        address = state_dir.stored(KIT_ADDRESS)
        variables = JoinConfig("", {}, kit_address=address).environment(PurePosixPath(tmp_path))
        done = bootstrap("start", tmp_path, "roost_raylet", python_folder=tmp_path, **variables)
    cause = failure_cause(done.stderr)
    assert cause.code == Cause.NO_KIT
    assert "on vax" in cause.text and "grpcio," in cause.text and WHEELS_VARIABLE in cause.text


def test_another_python_gets_wheels_from_the_folder_or_else_from_pip(tmp_path, monkeypatch):
    minor = sys.version_info.minor + 1
    node = NodePlatform(f"3.{minor}.0", "cpython", platform.machine(), "2.36", head=False)
    for name in ("kept", "index"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv(WHEELS_VARIABLE, str(tmp_path / "kept"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    contents = KitContents()
    with pytest.raises(KitFailure) as failure:
        contents.manifest(node)
    lacking = failure.value.details.partition("lacks ")[2].partition(", and")[0].split(", ")
    assert "grpcio" in lacking and "redis" not in lacking
    for name in lacking:
        folder, stem = "kept" if name == "grpcio" else "index", name.replace("-", "_")
        with zipfile.ZipFile(wheel(tmp_path, stem, metadata.version(name))) as made:
            files = {each: made.read(each) for each in made.namelist()}
        tag = f"cp3{minor}-cp3{minor}-manylinux2014_{node.machine}"
        zip_of(tmp_path / folder / f"{stem}-{metadata.version(name)}-{tag}.whl", files)
    packages = contents.manifest(node)["packages"]
    assert [packages[name]["modules"] for name in ("grpcio", "redis")] == [["grpcio"], ["redis"]]
    assert "numpy" not in packages
