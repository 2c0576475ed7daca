"""Starts a cluster, and uses each call of Ray's job clients on it."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.control_client import cluster_file
from tests.support.packages import tree, wheel
from tests.support.sandbox import ROOST
from tests.support.waiting import wait_until

MAIN = """
    import os, ray

    @ray.remote
    def answer():
        import brought, lib
        return int(open("data.txt").read()) * int(os.environ["FACTOR"]), lib.NAME, brought.VERSION

    print("answer", *ray.get(answer.remote()))
    """

Path("cluster.yaml").write_text(json.dumps(cluster_file({"resources": {"CPU": 1}})))
started = json.loads(subprocess.check_output([*ROOST, "up", "cluster.yaml", "--json"]))
address = started["dashboard"]["url"]
os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": Path("home/token").read_text()}
tree(Path(), {"project/main.py": MAIN, "project/data.txt": "21", "lib/__init__.py": "NAME = 'lib'"})
runtime_env = {
    "env_vars": {"FACTOR": "2"},
    "py_modules": ["lib", wheel(Path(), "brought")],
    "pip": [wheel(Path.cwd(), "installed")],
    "config": {"setup_timeout_seconds": 200},
}
ray_job = [sys.executable, "-m", "ray.scripts.scripts", "job"]
options = ["--working-dir", "project", "--runtime-env-json", json.dumps(runtime_env)]
submit = [*ray_job, "submit", "--address", address, *options, "--", "python", "main.py"]
done = subprocess.run(submit, text=True, capture_output=True)
assert done.returncode == 0 and "answer 42 lib 1\n" in done.stdout, done.stdout + done.stderr

from ray.job_submission import JobStatus, JobSubmissionClient  # noqa: E402

jobs = JobSubmissionClient(address)


async def tail(id):
    return "".join([text async for text in jobs.tail_job_logs(id)])


failing = jobs.submit_job(entrypoint="echo one; exit 3", submission_id="a b", metadata={"a": "b"})
assert asyncio.run(tail(failing)) == jobs.get_job_logs(failing) == "one\n"
info = jobs.get_job_info("a b")
assert (info.status, info.driver_exit_code, info.metadata) == (JobStatus.FAILED, 3, {"a": "b"})
assert jobs.delete_job(failing)

never = jobs.submit_job(entrypoint="true", entrypoint_num_gpus=8)
assert "NO_NODE_TYPE" in jobs.get_job_info(never).message
assert [each.status for each in jobs.list_jobs()] == [JobStatus.PENDING, JobStatus.SUCCEEDED]
assert jobs.stop_job(never)
wait_until(lambda: jobs.get_job_status(never) == JobStatus.STOPPED)
