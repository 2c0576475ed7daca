"""Tests that each way to give a runtime_env takes code from buckets, on one cluster.

The zip file is in moto's S3. The wheel is at a fake of Google's storage, which has only that file.
"""

import json
import os
from pathlib import Path

import pytest

import roost
from roost.exceptions import RuntimeEnvSetupError
from tests.serve.web import Web, free_port
from tests.support.dashboard_client import Viewer
from tests.support.driving import Caller, call, driving
from tests.support.files_server import FilesServer
from tests.support.manifests import group, manifest
from tests.support.packages import wheel, zip_of
from tests.support.waiting import wait_until

WHEEL = "recsys-7-py3-none-any.whl"
ENVIRONMENT = {"working_dir": "s3://code/v1/shop.zip", "py_modules": [f"gs://wheels/{WHEEL}"]}
FILES = {
    "shop/look.py": "import recsys\nFOUND = open('notes.txt').read() + recsys.VERSION",
    "shop/main.py": "import look\nprint('found', look.FOUND)",
    "shop/notes.txt": "notes-",
    "shop/server.py": (
        "import look\nfrom ray import serve\n"
        "app = serve.deployment(lambda: look.FOUND, name='Shop').bind()"
    ),
}
LOOK = "__import__('look').FOUND"


@pytest.fixture(scope="module")
def credentials(tmp_path_factory):
    """Fill the two stores, and give the variables by which a node reads them."""
    import boto3
    from moto.server import ThreadedMotoServer

    folder, moto = tmp_path_factory.mktemp("code"), ThreadedMotoServer("127.0.0.1", 0, False)
    moto.start()
    endpoint = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
    keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
    s3 = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
    s3.create_bucket(Bucket="code")
    s3.put_object(Bucket="code", Key="v1/shop.zip", Body=zip_of(folder / "z", FILES).read_bytes())
    with FilesServer() as google:
        content = Path(wheel(folder, "recsys", "7")).read_bytes()
        google.answers[f"/download/storage/v1/b/wheels/o/{WHEEL}?alt=media"] = 200, {}, content
        variables = {"AWS_ENDPOINT_URL": endpoint, "STORAGE_EMULATOR_HOST": google.url}
        yield variables | {name.upper(): value for name, value in keys.items()}
    moto.stop()


@pytest.fixture(scope="module")
def cluster(credentials, start_module_cluster):
    """A cluster whose nodes have the credentials, which the tests and their commands lack."""
    offline = {"UV_OFFLINE": "1", "PIP_CONFIG_FILE": os.devnull, "no_proxy": "*"}
    file = manifest(group("cpu", "4"))
    cluster = start_module_cluster(file, "--local", "--dashboard", env=credentials | offline)
    for name in credentials:
        del cluster.env[name]
    return cluster


def wait_for_job(cluster, name):
    wait_until(lambda: "found notes-7" in cluster.roost("logs", name).stdout, 90, 0.3)


def apply(cluster, kind, spec_key, **spec):
    file = manifest(group("cpu", "4"))
    file |= {"kind": kind, "spec": {spec_key: file["spec"], **spec}}
    path = cluster.write("applied.yaml", file)
    checked = cluster.roost("check", path)
    assert checked.returncode == 0 and "://" not in checked.stdout + checked.stderr
    cluster.json("apply", path)


def application(name):
    keys = {"import_path": "server:app", "runtime_env": ENVIRONMENT}
    return {"name": name, "route_prefix": f"/{name}", **keys}


def test_tasks_and_actors(cluster):
    with driving(cluster):
        assert roost.get(call.options(runtime_env=ENVIRONMENT).remote(eval, LOOK)) == "notes-7"
        actor = Caller.options(runtime_env=ENVIRONMENT).remote()
        assert roost.get(actor.call.remote(eval, LOOK)) == "notes-7"
        missing = call.options(runtime_env={"working_dir": "s3://code/v9.zip"}).remote(int)
        with pytest.raises(RuntimeEnvSetupError, match=r"s3://code/v9\.zip: there is no such"):
            roost.get(missing)


def test_init(cluster):
    with driving(cluster, runtime_env=ENVIRONMENT):
        assert roost.get(call.remote(eval, LOOK)) == "notes-7"


def test_submit(cluster):
    file = cluster.write("env.json", {"py_modules": ENVIRONMENT["py_modules"]})
    options = "--working-dir", ENVIRONMENT["working_dir"], "--runtime-env", file
    done = cluster.roost("submit", *options, "--", "python", "main.py")
    assert "found notes-7" in done.stdout, done.stderr


def test_the_jobs_api(cluster):
    viewer = Viewer(cluster.json("dashboard", "--link")["url"], cluster.token)
    job = {"entrypoint": "python main.py", "submission_id": "rest", "runtime_env": ENVIRONMENT}
    reply = viewer.get("/api/jobs/", "POST", json.dumps(job), content_type="application/json")
    assert reply.status == 200, reply.text
    wait_for_job(cluster, "rest")


def test_a_rayjob(cluster):
    job = {"entrypoint": "python main.py", "runtimeEnvYAML": json.dumps(ENVIRONMENT)}
    apply(cluster, "RayJob", "rayClusterSpec", jobId="manifest", **job)
    wait_for_job(cluster, "manifest")


def test_a_rayservice_and_a_serve_config(cluster):
    web = Web(free_port())
    config = {"http_options": {"port": web.port}, "applications": [application("a")]}
    apply(cluster, "RayService", "rayClusterConfig", serveConfigV2=json.dumps(config))
    wait_until(lambda: web.text("/a") == "notes-7", 90)
    file = cluster.write("serve.yaml", config | {"applications": [application("b")]})
    done = cluster.roost("serve", "deploy", file)
    assert done.returncode == 0, done.stderr
    wait_until(lambda: web.text("/b") == "notes-7", 90)
