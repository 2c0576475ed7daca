"""Tests the chart with a team's own manifest, whose image has Python and Ray but no Roost."""

import base64
import json
import re
from pathlib import Path

import boto3
import pytest
from botocore.config import Config

from tests.infra.kubernetes.pods import required
from tests.infra.kubernetes.release import FEW, NAME, Release, eventually, small_manifest
from tests.support.isolation import RAY_OFFLINE_SETTINGS
from tests.support.packages import wheel, zip_of

pytestmark = pytest.mark.timeout(600)

# The first trial to start never ends, so the sweep is sure to be under way when its pod is deleted.
SWEEP = """
import json, os, socket, time
import ray
from ray import tune

@ray.remote(num_cpus=0)
class Starts:
    def __init__(self):
        self.hosts = []

    def add(self, host):
        self.hosts.append(host)
        return len(self.hosts)

def objective(config):
    if ray.get(starts.add.remote(socket.gethostname())) == 1:
        print(f"held on {socket.gethostname()}.", flush=True)
        time.sleep(600)
    return {"loss": (config["x"] - 2) ** 2, "uid": os.getuid()}

ray.init()
at_first = ray.cluster_resources().get("CPU", 0)
starts = Starts.remote()
run = tune.RunConfig(verbose=0, failure_config=tune.FailureConfig(max_failures=3))
results = tune.Tuner(objective, param_space={"x": tune.grid_search(range(4))}, run_config=run).fit()
losses = {result.config["x"]: result.metrics["loss"] for result in results}
uids = sorted({result.metrics["uid"] for result in results})
print("outcome:", json.dumps([at_first, sorted(losses.items()), uids, results.num_errors]))
"""
MODEL = """
import os
import ranker, tokens
from ray import serve

@serve.deployment
class Model:
    def __call__(self, request):
        return {"ranker": ranker.VERSION, "tokens": tokens.VERSION, "uid": os.getuid()}

app = Model.bind()
"""
GET = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1], None, 20).read().decode())"
MADE_UP_KEY = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}


@pytest.fixture
def image():
    return required("TEST_RAY_IMAGE")


def stock_manifest(image, variables, **options):
    """Return a manifest whose head and workers run the image, and have these variables."""
    found = small_manifest(image=image, **options)
    env = [{"name": k, "value": v} for k, v in (RAY_OFFLINE_SETTINGS | variables).items()]
    for group in (found["spec"]["headGroupSpec"], *found["spec"]["workerGroupSpecs"]):
        group["template"]["spec"]["containers"][0]["env"] = env
    return found


def test_a_sweep_scales_from_zero_outlives_a_worker_and_scales_back(image, api, tmp_path):
    def held_on():
        log = release.roost("logs", job)
        assert "Traceback" not in log, log
        return re.search(r"held on (\S+)\.", log)

    release = Release(api, tmp_path)
    release.deploy(stock_manifest(image, {}, idle_s=5, maxReplicas=2), **FEW)
    assert "No module named" in release.exec("python", "-I", "-c", "import roost").stderr
    assert not release.workers()

    job = release.roost("submit", "--detach", "--as-ray", "--", "python", "-c", SWEEP).strip()
    held = eventually(held_on)[1]
    assert api.get("Pod", held)["spec"]["containers"][0]["image"] == image
    api.delete("Pod", held, grace_s=1)

    done = release.exec("roost", "logs", "--follow", job, timeout_s=300)
    outcome = re.search("outcome: (.*)", done.stdout)
    assert outcome, done.stdout + done.stderr
    assert json.loads(outcome[1]) == [0, [[0, 4], [1, 1], [2, 0], [3, 1]], [1000], 0]
    eventually(lambda: not release.workers())


def serve_bucket(api, image, files):
    """Run an emulator of S3 at http://s3:5000, whose bucket `releases` has these files."""
    moto = ["env", "PYTHONPATH=/opt/moto", "python", "-m", "moto.server", "--host=0.0.0.0"]
    api.serve("s3", 5000, {"image": image, "command": [*moto, "--port=5000"]})
    url = f"http://127.0.0.1:{api.forward('pod/s3', 5000)}"
    s3 = boto3.client("s3", "us-east-1", endpoint_url=url, config=Config(proxies={}), **MADE_UP_KEY)
    s3.create_bucket(Bucket="releases")
    for file in map(Path, files):
        s3.put_object(Bucket="releases", Key=file.name, Body=file.read_bytes())


def serve_wheel(api, image, file):
    """Run a web server at http://wheels:8000, whose one page links to this wheel."""
    files = {file.name: base64.b64encode(file.read_bytes()).decode()}
    api.create({"kind": "ConfigMap", "metadata": {"name": "wheels"}, "binaryData": files})
    server = {"image": image, "command": ["python", "-m", "http.server", "--directory", "/wheels"]}
    server["volumeMounts"] = [{"name": "wheels", "mountPath": "/wheels"}]
    api.serve("wheels", 8000, server, volumes=[{"name": "wheels", "configMap": {"name": "wheels"}}])


def test_a_ray_service_has_its_code_from_a_bucket_and_its_packages_from_pip(image, api, tmp_path):
    release = Release(api, tmp_path)
    code = zip_of(tmp_path / "shop.zip", {"repo/model.py": MODEL})
    serve_bucket(api, image, [code, wheel(tmp_path, "ranker", "1.2")])
    serve_wheel(api, image, Path(wheel(tmp_path, "tokens", "3")))

    runtime_env = {
        "working_dir": "s3://releases/shop.zip",
        "py_modules": ["s3://releases/ranker-1.2-py3-none-any.whl"],
        "pip": ["tokens==3"],
    }
    shop = {"name": "shop", "import_path": "model:app", "runtime_env": runtime_env}
    variables = {name.upper(): value for name, value in MADE_UP_KEY.items()}
    variables |= {"AWS_ENDPOINT_URL": "http://s3:5000", "AWS_DEFAULT_REGION": "us-east-1"}
    variables |= {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": "http://wheels:8000/",
        "PIP_TRUSTED_HOST": "wheels",
    }
    cluster = stock_manifest(image, variables, idle_s=60)
    spec = {
        "serveConfigV2": json.dumps({"applications": [shop]}),
        "rayClusterConfig": cluster["spec"],
    }
    notes = release.deploy(cluster | {"kind": "RayService", "spec": spec}, **FEW)
    assert f"port-forward svc/{NAME}-serve 8000" in notes

    ask = ("python", "-c", GET, f"http://{NAME}-serve:8000/")
    answer = eventually(lambda: api.exec("wheels", *ask).stdout)
    assert json.loads(answer) == {"ranker": "1.2", "tokens": "3", "uid": 1000}
    assert "shop" in release.roost("serve", "status")
