"""Tests jobs that bring their code: from `roost submit`, gRPC, Ray's REST API and a RayJob.

tests/libraries has Ray's own clients use that API.
"""

import json
import os
import shutil
import sys

import grpc
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

import roost
from roost.config.files.cluster import read_cluster
from roost.state_dir.dashboard_key import cookie_name
from tests.support.control_client import Control
from tests.support.dashboard_client import Viewer
from tests.support.driving import driving
from tests.support.manifests import group, manifest
from tests.support.packages import SlowPackage, tree, wheel, zip_of
from tests.support.waiting import wait_until

PROJECT = {
    "data.txt": "21",
    "left_out.log": "",
    "src/helper.py": "NAME = 'helper'",
    "src/main.py": """
        import os, sys
        import ray

        def seen():
            import brought, helper, installed, lib
            names = ("PLAIN", "FROM_FILE", "BOTH", "FROM_INIT")
            files = open("data.txt").read(), os.path.exists("left_out.log")
            modules = brought.VERSION, helper.NAME, installed.VERSION, lib.NAME
            return *files, *modules, *map(os.environ.get, names)

        @ray.remote(num_cpus=0, max_restarts=1, max_task_retries=1)
        class Reader:
            def read(self):
                return os.getpid(), open("data.txt").read()

        ray.init(namespace="n", runtime_env={"env_vars": {"FROM_INIT": "init"}})
        reader = Reader.options(name="reader", lifetime="detached").remote()
        ray.get(reader.read.remote())
        print(*seen())
        print(*ray.get(ray.remote(seen).remote()))
        """,
}


def ray_job(**keys):
    cluster = manifest(group("worker"))
    spec = {
        "entrypoint": "echo $WORD $RAY_ADDRESS && cat cluster.yaml > /dev/null",
        "runtimeEnvYAML": "env_vars: {WORD: 007}",
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": cluster["spec"],
    }
    return cluster | {"kind": "RayJob", "spec": spec | keys}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(ray_job(), "--local", "--dashboard")


@pytest.fixture
def control(cluster):
    return Control(cluster.address, cluster.token)


@pytest.fixture
def api(cluster):
    return Viewer(cluster.started["dashboard"]["url"], cluster.token)


def submit(api, entrypoint, **fields):
    return api.get("/api/jobs/", "POST", json.dumps({"entrypoint": entrypoint, **fields}))


def info_once(api, id, status):
    return wait_until(
        lambda: (job := api.get(f"/api/jobs/{id}").json())["status"] == status and job
    )


def tail(api, id, secret):
    headers = {"Authorization": f"Bearer {secret}"}
    url = f"ws://{api.place}/api/jobs/{id}/logs/tail"
    return connect(url, additional_headers=headers, proxy=None)


def ended(control, job):
    """Wait for a job's end, and return its details and its output."""
    output = b"".join(each.data for each in control.ReadJobOutput(job_id=job.id, follow=True))
    return control.GetJob(job_id=job.id).details, output.decode()


def test_a_job_and_its_work_have_all_that_it_brought(cluster, tmp_path):
    laptop = tree(tmp_path / "laptop", {"lib/__init__.py": "NAME = 'lib'"})
    tree(laptop / "my project", PROJECT)
    runtime_env = {
        "py_modules": ["lib", wheel(laptop, "brought", "2")],
        "pip": [wheel(tmp_path, "installed", "3")],
        "excludes": ["*.log"],
        "env_vars": {"FROM_FILE": "${BOTH}-file", "BOTH": "file"},
    }
    (laptop / "env.json").write_text(json.dumps(runtime_env))
    options = "--working-dir", "my project", "--runtime-env", "env.json", "--as-ray", "--detach"
    variables = "--env", "PLAIN=a=$HOME", "--env", "BOTH=option"
    job = cluster.json("submit", *options, *variables, "--", "python", "src/main.py", cwd=laptop)
    shutil.rmtree(laptop)

    done = cluster.json("logs", "--follow", job["id"])
    seen = "21 False 2 helper 3 lib a=$HOME option-file option"
    assert done["stdout"].splitlines() == [f"{seen} None", f"{seen} init"], done
    assert done["state"] == "SUCCEEDED"
    with driving(cluster, namespace="n"):
        reader = roost.get_actor("reader")
        pid, _ = roost.get(reader.read.remote())
        os.kill(pid, 9)
        assert roost.get(reader.read.remote())[1] == "21"
        roost.kill(reader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--env", "hunter2"], "--env takes NAME=VALUE"),
        (["--working-dir", "absent"], "'absent', which does not exist"),
        (["--runtime-env", "env.yaml"], "env.yaml:2: "),
    ],
)
def test_a_bad_option_is_refused_before_any_cluster_is_asked(sandbox, options, message):
    sandbox.write("env.yaml", "env_vars: {A: 1}\nconda: base\n")
    done = sandbox.roost("submit", *options, "--", "true")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert "hunter2" not in done.stderr


def test_an_upload_goes_in_chunks_and_a_job_keeps_the_one_that_it_was_given(control, tmp_path):
    def upload(word):
        files = {"word": word, "filler": os.urandom(100_000)}
        data, first = zip_of(tmp_path / "code.zip", files).read_bytes(), 2**16
        begun = control.WriteUpload(name="code.zip", data=data[:first], more=True)
        rest = {"name": "code.zip", "data": data[first:], "upload_id": begun.upload_id}
        with pytest.raises(grpc.RpcError, match="does not go on at offset 5"):
            control.WriteUpload(**rest, offset=5)
        (uri,) = {control.WriteUpload(**rest, offset=first).uri for _ in range(2)}
        return json.dumps({"working_dir": uri})

    request = {"command": ["cat", "word"], "runtime_env_json": upload("old")}
    first = control.SubmitJob(job_id="first", **request).job
    upload("new")
    assert control.SubmitJob(job_id="first", **request).job.id == first.id
    second = control.SubmitJob(**request).job
    assert [ended(control, job)[1] for job in (first, second)] == ["old", "new"]


@pytest.mark.parametrize(
    ("runtime_env", "message"),
    [
        ("[", "is not JSON"),
        ({"working_dir": "/"}, "the cluster cannot read"),
        ({"py_modules": ["roost://1"]}, "the cluster cannot read"),
        ({"pip": "requirements.txt"}, "must list the packages"),
        ({"working_dir": "gcs://absent.zip"}, "there is no upload 'absent.zip'"),
        ({"py_modules": ["gcs://../a.whl"]}, "cannot name an upload"),
        ({"env_vars": {"A": 1}}, "must map str to str"),
        ({"conda": "base"}, "conda"),
        ({"pip": {"packages": ["a"], "_constraints": 1}}, "must be a list"),
        ({"pip": {"packages": ["a"], "pip_version": "\ud800"}}, "is not JSON"),
    ],
)
def test_the_gcs_refuses_a_bad_environment(control, runtime_env, message):
    text = runtime_env if isinstance(runtime_env, str) else json.dumps(runtime_env)
    with pytest.raises(grpc.RpcError, match=message):
        control.SubmitJob(command=["true"], runtime_env_json=text)


def test_a_job_fails_with_the_cause_if_its_environment_does(control):
    uri = control.WriteUpload(name="broken.zip", data=b"no zip").uri
    job = control.SubmitJob(command=["true"], runtime_env_json=json.dumps({"working_dir": uri})).job
    details, output = ended(control, job)
    assert (details.job.state, details.environment_failed) == ("FAILED", True)
    for text in (details.job.detail, output):
        assert "unpacking broken.zip failed" in text and "not a zip file" in text


def test_a_job_says_that_it_installs_and_its_cancellation_ends_that(cluster, control, tmp_path):
    slow = SlowPackage(tmp_path)
    job = control.SubmitJob(command=["true"], runtime_env_json=json.dumps(slow.runtime_env)).job
    (pid,) = wait_until(slow.builds)
    details = wait_until(lambda: (found := control.GetJob(job_id=job.id).details).waiting and found)
    assert (details.preparing, details.waiting[0].reason) == (True, "PREPARING_ENV")
    control.CancelJob(job_id=job.id)
    wait_until(lambda: pid not in [each.pid for each in cluster.processes()])


def test_an_environment_may_be_larger_than_one_variable_and_its_file_goes(control):
    script = """if True:
        import os, roost
        print(roost.get(roost.remote(num_cpus=0)(lambda: len(os.environ["C"])).remote()))
        print(os.environ["ROOST_JOB_ENVIRONMENT"])
        """
    runtime_env = json.dumps({"env_vars": dict.fromkeys("ABC", "x" * 50_000)})
    job = control.SubmitJob(command=[sys.executable, "-c", script], runtime_env_json=runtime_env)
    length, file = ended(control, job.job)[1].splitlines()
    assert length == "50000"
    wait_until(lambda: not os.path.exists(file))


def test_only_the_token_opens_any_of_it(cluster, api):
    key, body = cluster.started["dashboard"]["key"], json.dumps({"entrypoint": "true"})
    job = f"/api/jobs/{submit(api, 'true').json()['submission_id']}"
    before = len(api.get("/api/jobs/").json())
    requests = [
        *(("GET", path) for path in ("/api/version", "/api/jobs/", job, f"{job}/logs")),
        *(("POST", path) for path in ("/api/jobs/", "/api/jobs", f"{job}/stop")),
        ("DELETE", job),
        ("PUT", "/api/packages/gcs/a.zip"),
    ]
    cookie = {"Cookie": f"{cookie_name(cluster.token)}={key}"}
    for secret, headers, status in (
        (None, {}, 401),
        ("x", {}, 401),
        (key, {}, 403),
        ("", cookie, 403),
    ):
        for method, path in requests:
            reply = Viewer(api.url, secret).get(path, method, body, **headers)
            assert (reply.status, "RAY_AUTH_TOKEN" in reply.error) == (status, True), path
    with pytest.raises(InvalidStatus, match="403"):
        tail(api, job.rpartition("/")[2], key)
    assert len(api.get("/api/jobs/").json()) == before
    assert "Traceback" not in cluster.logs()


def test_a_job_runs_in_its_package_and_its_output_is_followed(cluster, api, tmp_path):
    path, go = "/api/packages/gcs/_ray_pkg_1.zip", tmp_path / "go"
    files = {"main.py": "import ray; print(ray.init.__module__)", "large": os.urandom(3 * 2**20)}
    assert api.get(path).status == 404
    assert api.get(path, "PUT", zip_of(tmp_path / "a.zip", files).read_bytes()).status == 200
    assert api.get(path).status == 200
    runtime_env = {"working_dir": "gcs://_ray_pkg_1.zip", "env_vars": {"GO": str(go)}}
    # The two bytes of one character are written apart.
    entrypoint = r"""python main.py; printf '\303'; until [ -e $GO ]; do sleep 0.01; done
        printf '\251"'; exit 3"""
    added = {"_ray_commit": "0", "config": {"eager_install": True, "log_files": []}}
    reply = submit(api, entrypoint, runtime_env=runtime_env | added, metadata={"team": "a"})
    id = reply.json()["submission_id"]

    with tail(api, id, cluster.token) as socket:
        first = socket.recv()
        assert info_once(api, id, "RUNNING")["end_time"] is None
        go.touch()
        assert first + "".join(socket) == 'roost\né"'
    assert api.get(f"/api/jobs/{id}/logs").json() == {"logs": 'roost\né"'}
    job = api.get(f"/api/jobs/{id}").json()
    assert (job["status"], job["driver_exit_code"]) == ("FAILED", 3)
    assert (job["entrypoint"], job["metadata"]) == (entrypoint, {"team": "a"})
    assert job["runtime_env"] == runtime_env | {"config": {}}
    assert job["start_time"] < job["end_time"] <= cluster.status()["time_ms"]
    assert job in api.get("/api/jobs/").json()


def test_a_pending_job_has_its_reason_and_its_id_is_taken_until_it_is_deleted(cluster, api):
    path = "/api/jobs/nightly"
    assert submit(api, "true", submission_id="nightly", entrypoint_num_gpus=8).status == 200
    job = api.get(path).json()
    assert job["status"] == "PENDING" and job["message"].startswith("NO_NODE_TYPE: ")
    assert api.get("/api/jobs/night").status == 404
    assert "stop it before you delete it" in api.get(path, "DELETE").error
    assert [api.get(f"{path}/stop", "POST").json()["stopped"] for _ in range(2)] == [True, False]
    assert api.get(path).json()["status"] == "STOPPED"
    assert "already exists" in submit(api, "true", submission_id="nightly").error

    assert api.get(path, "DELETE").json() == {"deleted": True}
    assert api.get(path).status == api.get(f"/api/jobs/{job['job_id']}").status == 404
    with pytest.raises(InvalidStatus, match="404"):
        tail(api, "nightly", cluster.token)
    control = Control(cluster.address, cluster.token)
    assert job["job_id"] not in [each.id for each in control.GetStatus().jobs]
    submit(api, "echo again", submission_id="nightly")
    again = info_once(api, "nightly", "SUCCEEDED")["job_id"]
    assert next(control.ReadJobOutput(job_id="nightly")).data == b"again\n"
    api.get(path, "DELETE")
    assert [each.data for each in control.ReadJobOutput(job_id=again)] == [b""]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"entrypoint": 1}, "$.entrypoint"),
        ({"entrypoint": " "}, "the entrypoint is empty"),
        ({"num_cpus": 1}, "unknown field `num_cpus`"),
        ({"entrypoint_num_cpus": -1}, "CPU"),
        ({"entrypoint_num_cpus": 1, "entrypoint_resources": {"CPU": 1}}, "CPU is given twice"),
        ({"submission_id": "a/b"}, "no slash"),
        ({"runtime_env": {"container": {}}}, "container"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(api, fields, message):
    reply = submit(api, **{"entrypoint": "true"} | fields)
    assert (reply.status, message in reply.error) == (400, True), reply.text


def test_a_rayjob_runs_once_for_each_id(cluster, control):
    job = control.GetJob(job_id="demo").details.job
    assert job.id == cluster.started["job"]["id"]
    details, output = ended(control, job)
    assert (details.job.state, output) == ("SUCCEEDED", f"007 {cluster.address}\n")
    assert cluster.json("apply", cluster.file)["job"]["id"] == job.id

    tree(cluster.folder, {"manifests/code/word": "uploaded"})
    keys = {"entrypoint": "cat word", "runtimeEnvYAML": "working_dir: code", "backoffLimit": 2}
    file = cluster.write("manifests/job.yaml", ray_job(jobId="other", metadata={"a": "b"}, **keys))
    done = cluster.roost("apply", file)
    assert "Submitted job other" in done.stdout
    assert "shutdownAfterJobFinishes has no effect" in done.stderr
    details, output = ended(control, control.GetJob(job_id="other").details.job)
    assert (output, details.job.retries, details.job.metadata) == ("uploaded", 2, {"a": "b"})


@pytest.mark.parametrize(
    "keys", [{"suspend": True}, {"submissionMode": "InteractiveMode"}, {"entrypoint": ""}]
)
def test_a_rayjob_that_kuberay_would_not_submit_has_no_job(keys):
    assert read_cluster(json.dumps(ray_job(**keys)).encode(), "job.yaml").job is None


def test_a_dashboard_that_stops_does_not_close_a_tail_as_a_jobs_end_does(cluster, api):
    id = submit(api, "echo begun; sleep 600").json()["submission_id"]
    with tail(api, id, cluster.token) as socket:
        assert socket.recv() == "begun\n"
        (dashboard,) = [p for p in cluster.processes() if "roost_dashboard" in p.cmdline()]
        dashboard.terminate()
        with pytest.raises(ConnectionClosedError, match="no close frame received"):
            socket.recv()
