"""Tests scripts as users run them: how they start, what they print, and what they leave behind."""

import os
import signal
import sys
import time
from unittest import mock

import pytest

import roost
from roost.autoscaler.sdk import request_resources
from roost.exceptions import RaySystemError
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    is_gone,
    reason_of,
    script,
    stored_blobs,
)
from tests.support.waiting import wait_until

FAR = {"far": 1}
HOLDS_ALL_KINDS = """
    import os, subprocess, time, roost

    @roost.remote(num_cpus=0.5)
    class Holder:
        def pids(self):
            return os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid

    @roost.remote
    def nap():
        time.sleep(600)

    holder, blob = Holder.remote(), roost.put(bytes(10**6))
    group = roost.util.placement_group([{"CPU": 0.5}])
    pids = roost.get(holder.pids.remote())
    naps = [nap.remote() for _ in range(50)]
    print(roost.get_runtime_context().get_job_id(), *pids)
    roost.get(naps)
"""

NO_WORKFLOW = (
    "Roost does not support ray.workflow: build a graph with .bind(), and save its results yourself"
)


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 1}, worker={"CPU": 1, "GPU": 2, "far": 1}))


def is_empty(cluster):
    status = cluster.status()
    free = all(node["available"] == node["total"] for node in status["nodes"])
    return free and not status["waiting"] and not stored_blobs(cluster)


def by_grpc(cluster):
    return {"TMPDIR": str(cluster.folder)}


def test_output_arrives_though_the_script_ends_right_after_get(cluster):
    cluster.write("neighbour.py", "WORD = 'caf\\u00e9'")
    source = """
        import os, sys, roost

        @roost.remote(resources={"far": 1})
        def speak():
            import neighbour
            sys.stdout.reconfigure(encoding="utf-8")
            print("\\n".join(map(str, range(20000))))
            os.system("echo from a child >&2")
            print(neighbour.WORD, end="")
            return os.getpid()

        pid = roost.get(speak.remote())
        print(pid, flush=True)
        os._exit(0)
    """
    done = cluster.run(*script(cluster, source), cwd="/")
    *lines, pid = done.stdout.splitlines()
    assert lines == [f"(speak pid={pid}) {text}" for text in [*range(20000), "café"]]
    assert done.stderr == f"(speak pid={pid}) from a child\n"


def test_log_to_driver_can_be_turned_off(cluster, capsys):
    with driving(cluster, log_to_driver=False):
        roost.get(call.remote(print, "hush"))
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("number", "grpc"), [(signal.SIGINT, False), (signal.SIGKILL, False), (signal.SIGKILL, True)]
)
def test_nothing_of_a_job_is_left_after_its_driver_is_stopped(cluster, number, grpc):
    driver = cluster.spawn(*script(cluster, HOLDS_ALL_KINDS), env=by_grpc(cluster) if grpc else {})
    _, *pids = driver.stdout.readline().split()
    assert len(pids) == 2
    driver.send_signal(number)
    driver.wait()
    wait_until(lambda: is_empty(cluster) and all(is_gone(int(pid)) for pid in pids))


def test_a_driver_whose_job_is_cancelled_gets_an_error(cluster):
    driver = cluster.spawn(*script(cluster, HOLDS_ALL_KINDS))
    assert cluster.roost("cancel", driver.stdout.readline().split()[0]).returncode == 0
    assert "RaySystemError: this job has ended: it was cancelled" in driver.communicate()[1]
    wait_until(lambda: is_empty(cluster))


def test_drivers_whose_cluster_goes_away_get_an_error(start_cluster):
    cluster = start_cluster(cluster_of({"CPU": 4}))
    command = script(
        cluster, HOLDS_ALL_KINDS.replace("@roost.remote\n", "@roost.remote(num_gpus=1)\n")
    )
    drivers = [cluster.spawn(*command, env=env) for env in ({}, by_grpc(cluster))]
    assert all(driver.stdout.readline() for driver in drivers)
    cluster.roost("down")
    for driver in drivers:
        assert "RaySystemError: the cluster" in driver.communicate()[1]


def test_init_twice_and_again_after_shutdown(cluster):
    with driving(cluster, runtime_env={"env_vars": {"STEP": "1"}}):
        old, first_pid = (
            roost.put(1),
            roost.get(call.options(resources={"far": 1}).remote(os.getpid)),
        )
        assert roost.get(call.remote(os.getenv, "STEP")) == "1"
        with pytest.raises(RuntimeError, match="called twice"):
            roost.init()
        assert roost.init(ignore_reinit_error=True)["address"] == cluster.address
    assert not roost.is_initialized()
    with pytest.raises(RaySystemError, match="shutdown"):
        roost.get(old)
    with driving(cluster):
        assert roost.get(call.remote(os.getenv, "STEP")) is None
        with pytest.raises(ValueError, match="before the last shutdown"):
            call.remote(abs, old)
        wait_until(lambda: is_gone(first_pid))


def test_init_names_what_is_wrong(cluster, sandbox):
    with mock.patch.dict(os.environ, ROOST_HOME=str(sandbox.state_dir), ROOST_TOKEN="wrong"):
        with pytest.raises(ConnectionError, match="refused the token"):
            roost.init(cluster.address)
        with pytest.raises(ConnectionError, match="no cluster was found"):
            roost.init("auto")
        with pytest.raises(ValueError, match="is not HOST:PORT"):
            roost.init(f"http://{cluster.address}")
    with mock.patch.dict(os.environ, ROOST_HOME=str(cluster.state_dir)):
        with pytest.raises(ValueError, match="num_cpus: these are for a new cluster"):
            roost.init(num_cpus=1)
        with (
            mock.patch("roost.sdk.driver.lifecycle.VERSIONS", "Roost 0 on Python 2.7"),
            pytest.raises(ConnectionError, match=r"Python 2\.7, but the cluster runs Roost"),
        ):
            roost.init()
    assert not roost.is_initialized()


def test_init_starts_a_cluster_that_ends_even_if_its_driver_is_killed(sandbox):
    source = """
        import os, time, roost

        roost.init(num_cpus=3, num_gpus=0, resources={"licence": 0.5})
        found = roost.cluster_resources()
        assert found.pop("memory") > found.pop("object_store_memory") > 0
        assert found == {"CPU": 3, "licence": 0.5}, found
        if (child := os.fork()) == 0:
            time.sleep(600)
        print(roost.get(roost.remote(os.getpid).remote()) and child)
        time.sleep(600)
    """
    driver = sandbox.spawn(*script(sandbox, source))
    child = int(driver.stdout.readline() or pytest.fail(driver.stderr.read()))
    driver.kill()
    wait_until(lambda: [process.pid for process in sandbox.processes()] == [child])
    os.kill(child, signal.SIGKILL)
    assert not list(sandbox.temporary.iterdir())


def test_as_ray_holds_in_workers_and_names_what_is_missing(cluster):
    source = """
        import sys
        import ray.util.placement_group
        from ray.util.placement_group import placement_group

        @ray.remote
        def inside():
            import ray.util
            try:
                import ray.workflow
            except ImportError as error:
                return ray.__name__, callable(ray.util.placement_group), str(error)

        print(__name__, sys.argv[1:], ray.get(inside.remote()))
        raise KeyError("last")
    """
    path = script(cluster, source)[-1]
    done = cluster.run(sys.executable, "-m", "roost.ray_compat.as_ray", path, "-x")
    found = ("ray", True, NO_WORKFLOW)
    assert (done.returncode, done.stdout) == (1, f"__main__ ['-x'] {found}\n")
    assert done.stderr.count("File ") == 1
    assert done.stderr.endswith("KeyError: 'last'\n")


def test_as_ray_has_rays_logger_and_other_paths_and_reaches_a_workers_subprocess(cluster):
    source = """
        import logging, subprocess, sys, ray
        from ray._raylet import ObjectRefGenerator
        from ray.util.serialization import register_serializer

        @ray.remote
        def inside():
            logging.getLogger("ray").info("from the worker")
            yield subprocess.check_output([sys.executable, "-c", "import ray; print(ray.__name__)"])

        ray.init(logging_level="warning", logging_format="[%(message)s]")
        logging.getLogger("ray.app").info("hidden")
        logging.getLogger("ray.app").warning("shown")
        found = inside.remote()
        print(isinstance(found, ObjectRefGenerator), ray.get(list(found)))
    """
    done = cluster.run(sys.executable, "-m", "roost.ray_compat.as_ray", script(cluster, source)[-1])
    assert done.stdout == "True [b'ray\\n']\n", done.stderr
    shown, forwarded = done.stderr.splitlines()
    assert shown == "[shown]"
    assert forwarded.endswith("from the worker")


def test_as_ray_reads_rays_address_and_names_what_cannot_be_imported(cluster, sandbox):
    source = """
        import ray
        print(ray.init(local_mode=False, logging_level="ERROR")["gcs_address"])
        from ray import workflow
    """
    env = {"RAY_ADDRESS": f"ray://{cluster.address}", "ROOST_TOKEN": cluster.token}
    done = sandbox.roost("run", "--as-ray", script(sandbox, source)[-1], env=env)
    assert done.stdout == f"{cluster.address}\n"
    assert done.stderr.endswith(f"ImportError: {NO_WORKFLOW}\n")


def test_a_driver_elsewhere_needs_only_the_address_and_the_token(cluster, sandbox):
    """The driver fakes another hostname, so workers get its files only by upload."""
    sandbox.write("beside.py", "def twice(data): return data * 2")
    (sandbox.folder / "project").mkdir()
    sandbox.write("project/notes.txt", "shipped")
    source = """
        import pathlib, socket, beside, roost

        socket.gethostname = lambda: "laptop"
        twice = roost.remote(resources={"far": 1})(lambda data: beside.twice(data))
        print(roost.get(twice.remote(roost.put(b"x" * 3_000_000))) == b"x" * 6_000_000)

        @roost.remote(runtime_env={"working_dir": "project"})
        def read():
            yield pathlib.Path("notes.txt").read_text()

        print(roost.get(next(read.remote())))
    """
    env = {"ROOST_ADDRESS": cluster.address, "ROOST_TOKEN": cluster.token}
    done = sandbox.run(*script(sandbox, source), env=env)
    assert done.stdout == "True\nshipped\n", done.stderr


def test_a_raylet_of_another_version_is_refused_by_name(cluster, sandbox):
    source = """
        from roost import _version
        _version.__version__ = "0.0.1"
        from roost_raylet.command_line import main
        main()
    """
    env = {"ROOST_TOKEN": cluster.token}
    done = sandbox.run(*script(sandbox, source), "--address", cluster.address, env=env)
    assert done.returncode != 0
    assert "it runs Roost 0.0.1 " in done.stderr
    assert f"the head runs Roost {roost.__version__} " in done.stderr


def test_init_passes_on_what_it_is_told_of_a_new_node(sandbox):
    source = """
        import os, roost
        from roost.sdk.client import runtime

        context = roost.init(
            object_store_memory=0, object_spilling_directory="spill", _temp_dir="t", _memory=10**9
        )
        ref = roost.put(bytes(10**6))
        spilled = [name for _, _, names in os.walk("spill") for name in names]
        link = type(runtime.session().transport).__name__
        print(bool(spilled), link, roost.cluster_resources()["memory"])
        context.disconnect()
        print(roost.is_initialized(), os.listdir("t"))
    """
    done = sandbox.run(*script(sandbox, source))
    assert done.stdout == "True SocketTransport 1000000000.0\nFalse []\n", done.stderr


def test_the_subprocesses_of_a_ray_script_import_roost_and_find_its_cluster(sandbox):
    source = """
        import multiprocessing, subprocess, sys
        import ray.util.queue

        def send(address):
            ray.init(address, namespace="family")
            ray.get(ray.get_actor("inbox").put.remote(address == "auto", None))

        if sys.argv[1:]:
            send(sys.argv[1])
        elif __name__ == "__main__":
            address = ray.init(num_cpus=1, namespace="family").address_info["address"]
            inbox = ray.util.queue.Queue(actor_options={"name": "inbox"})
            subprocess.run([sys.executable, __file__, address])
            child = multiprocessing.get_context("spawn").Process(target=send, args=["auto"])
            child.start()
            child.join()
            print(inbox.get_nowait_batch(2))
    """
    done = sandbox.roost("run", "--as-ray", script(sandbox, source)[-1])
    assert done.stdout == "[False, True]\n", done.stderr


def test_ctrl_c_while_the_script_exits_prints_nothing(cluster):
    source = """
        import os, signal, roost
        from roost.sdk.client import runtime

        roost.init()
        runtime.session().call = lambda *request: os.kill(os.getpid(), signal.SIGINT)
    """
    assert cluster.run(*script(cluster, source)).stderr == ""
    wait_until(lambda: is_empty(cluster))


def test_a_jobs_priority_is_the_default_of_all_its_work(cluster):
    """Work that states a priority just below the job's is older, and still goes last."""

    def overtakes(make):
        holder = Caller.options(resources=FAR, num_cpus=0).remote()
        roost.get(holder.call.remote(int))
        older = Caller.options(resources=FAR, num_cpus=0, priority=4).remote()
        wait_until(lambda: reason_of(older) == "BUSY")
        urgent = make()
        wait_until(lambda: reason_of(urgent) == "BUSY")
        roost.kill(holder)
        wait_until(lambda: reason_of(urgent) is None)
        assert reason_of(older)
        roost.kill(older)
        return urgent

    def make_actor():
        return Caller.options(resources=FAR, num_cpus=0).remote()

    with driving(cluster, priority=5):
        roost.kill(overtakes(lambda: roost.get(call.remote(make_actor))))
        roost.util.remove_placement_group(overtakes(lambda: roost.util.placement_group([FAR])))
        overtakes(lambda: call.options(resources=FAR).remote(time.sleep, 600))


def test_a_jobs_cap_holds_its_work_back(cluster):
    with driving(cluster, max_resources={"GPU": 1}):
        first = Caller.options(num_cpus=0, num_gpus=1).remote()
        roost.get(first.call.remote(int))
        second = call.options(num_gpus=1).remote(int)
        wait_until(lambda: reason_of(second) == "JOB_LIMIT")
        roost.kill(first)
        assert roost.get(second) == 0


def test_a_submitted_jobs_driver_has_its_priority_and_is_under_its_cap(cluster):
    source = """
        import roost
        from roost.sdk.client import runtime

        ref = roost.remote(num_gpus=1)(lambda: 0).remote()
        while (found := roost.why(ref)) and found.outlook == "coming":
            pass
        print(runtime.session().job.options.priority, found.reason)
    """
    limits = "--priority", "3", "--gpu", "1", "--cpu", "0", "--max-resource", "GPU=1"
    done = cluster.roost("submit", *limits, "--", *script(cluster, source))
    assert done.stdout == "3 JOB_LIMIT\n", done.stderr


def test_request_resources_is_the_jobs_and_each_call_replaces_the_last(cluster, capsys):
    def requests():
        return [
            entry["reason"] for entry in cluster.status()["waiting"] if entry["kind"] == "request"
        ]

    with driving(cluster):
        request_resources(bundles=[{"GPU": 3}])
        assert requests() == ["NO_NODE_TYPE"]
        wait_until(lambda: "roost: request_resources is waiting" in capsys.readouterr().err)
        request_resources(num_cpus=50)
        assert requests() == ["MAX_WORKERS"]
    assert not requests()


def test_a_submitted_command_gets_its_environment_and_can_attach(cluster):
    source = """
        import os, sys, roost
        print(os.getcwd(), os.getpgid(0) == os.getpid(), sys.argv[1])
        print(os.environ["CUDA_VISIBLE_DEVICES"])
        print(roost.get_runtime_context().get_node_id(), file=sys.stderr)
        sys.exit(5)
    """
    worker = next(node["id"] for node in cluster.status()["nodes"] if node["type"] == "worker")
    done = cluster.roost("submit", "--gpu", "2", "--", *script(cluster, source), "$HOME *")
    assert (done.returncode, done.stdout) == (5, f"{cluster.folder} True $HOME *\n0,1\n")
    assert worker in done.stderr.splitlines()


@pytest.mark.parametrize(
    ("program", "code", "cause"),
    [("no-such-program", 127, "No such file"), ("/dev/null", 126, "Permission denied")],
)
def test_a_command_that_cannot_start_says_why(cluster, program, code, cause):
    done = cluster.roost("submit", "--", program)
    assert done.returncode == code
    assert f"cannot run '{program}': {cause}" in done.stderr
