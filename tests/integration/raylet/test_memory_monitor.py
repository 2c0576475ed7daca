"""Tests the killing of workers for memory, with a threshold so low that a small task passes it."""

import os
import signal
import subprocess
import sys
import time

import cloudpickle
import psutil
import pytest

import roost
from roost.exceptions import OutOfMemoryError, WorkerCrashedError
from roost_raylet.machine.memory import MemoryReader
from tests.support.driving import Caller, call, cluster_of, driving, is_all_free, until_exists
from tests.support.waiting import wait_until

MIB = 2**20
# The machine is always over this, so a worker is killed once the workers hold a tenth of it.
ALLOWED_BYTES = 1000 * MIB


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    usage = MemoryReader().usage()
    ballast = b"x" * max(ALLOWED_BYTES + 200 * MIB - usage.used_bytes, 0)
    threshold = f"{ALLOWED_BYTES / usage.limit_bytes:f}"
    yield start_module_cluster(cluster_of({"CPU": 2}), env={"ROOST_MEMORY_THRESHOLD": threshold})
    del ballast


@pytest.fixture(autouse=True)
def job(cluster):
    # Send this module by value, or workers would import pytest, which takes more memory than their
    # tasks do.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with driving(cluster):
        yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def hog(size_bytes=200 * MIB):
    held = b"x" * size_bytes
    time.sleep(60)
    return len(held)


def test_a_task_that_is_too_large_alone_fails_at_once_and_others_carry_on():
    bystander = Caller.remote()
    pid = roost.get(bystander.call.remote(os.getpid))
    with pytest.raises(OutOfMemoryError, match=r"lack of memory: it held \d+ MiB"):
        roost.get(call.options(max_retries=-1).remote(hog), timeout=50)
    assert roost.get(bystander.call.remote(os.getpid)) == pid
    wait_until(is_all_free)


def test_what_a_workers_child_holds_counts_as_its_own(cluster):
    command = [sys.executable, "-c", f"import time; held = b'x' * {200 * MIB}; time.sleep(60)"]
    with pytest.raises(OutOfMemoryError):
        roost.get(ref := call.remote(subprocess.run, command), timeout=50)
    (link,) = cluster.json("why", ref.hex())["failure"]
    assert link["cause"] == "OUT_OF_MEMORY" and "it held" in link["error"]


def test_an_actors_calls_name_the_cause():
    actor = Caller.remote()
    for _ in range(2):
        with pytest.raises(OutOfMemoryError, match="lack of memory"):
            roost.get(actor.call.remote(hog), timeout=50)


def test_the_younger_of_two_tasks_makes_room_and_runs_again(tmp_path):
    def older():
        held = b"x" * (55 * MIB)
        (tmp_path / "older").touch()
        until_exists(tmp_path / "younger")
        psutil.Process(int((tmp_path / "younger").read_text())).wait()
        return len(held)

    def younger():
        if (tmp_path / "younger").exists():
            return "again"
        (tmp_path / "draft").write_text(str(os.getpid()))
        (tmp_path / "draft").rename(tmp_path / "younger")
        return hog(55 * MIB)

    first = call.remote(older)
    wait_until((tmp_path / "older").exists)
    assert roost.get(call.remote(younger), timeout=50) == "again"
    assert roost.get(first) == 55 * MIB


def test_a_sigkill_from_outside_is_named_as_a_likely_kill_for_memory():
    ref = call.options(max_retries=0).remote(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(WorkerCrashedError, match=r"SIGKILL, which Roost did not send.*memory"):
        roost.get(ref)
