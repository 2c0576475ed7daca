"""Tests runtime environments on a real cluster. No test reaches a package index."""

import importlib.util
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest

import roost
from roost.exceptions import RuntimeEnvSetupError, TaskCancelledError
from roost.runtime_env import RuntimeEnv
from roost.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tests.support.driving import (
    Caller,
    call,
    driving,
    is_all_free,
    is_gone,
    node_id,
    raylet_pid,
    reason_of,
    script,
)
from tests.support.packages import SlowPackage, tree, wheel, zip_of
from tests.support.waiting import wait_until

OFFLINE = {"UV_OFFLINE": "1", "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}
GROWS = {
    "cluster_name": "test",
    "max_workers": 3,
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {"CPU": 0}},
        "worker": {"resources": {"CPU": 4}, "min_workers": 1, "max_workers": 3},
    },
}
# A class sent by value, for work that cannot import this module.
PROBE = """
@roost.remote(num_cpus=1)
class Probe:
    def get(self, module):
        return __import__(module).VALUE
"""


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(GROWS, env=OFFLINE | {"ROOST_ENVIRONMENT_CACHE": "3Mi"})


@pytest.fixture
def job(cluster):
    with driving(cluster):
        yield


@pytest.fixture
def slow(tmp_path):
    return SlowPackage(tmp_path / "slow")


def within(runtime_env, function, *args):
    return roost.get(call.options(runtime_env=runtime_env).remote(function, *args), timeout=60)


def attribute(module, name="VERSION"):
    return getattr(importlib.import_module(module), name)


def files_here():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


def test_variables_merge_and_other_keys_replace_what_is_inherited(cluster, tmp_path, monkeypatch):
    # A job's working_dir takes the place of its script's folder and of the current one.
    monkeypatch.chdir(tree(tmp_path, {"beside.py": ""}))
    monkeypatch.syspath_prepend(tmp_path)
    outer = tree(tmp_path / "outer", {"where.py": "VERSION = 'outer'"})
    inner = tree(tmp_path / "inner", {"where.py": "VERSION = 'inner'"})

    def seen():
        return attribute("where"), os.environ["A"], os.environ["B"]

    def parent():
        assert not importlib.util.find_spec("beside")
        shown = roost.get_runtime_context().runtime_env
        child = {"working_dir": inner, "env_vars": {"B": "child"}}
        return seen(), within(None, seen), within(shown, seen), within(child, seen)

    with driving(cluster, runtime_env=RuntimeEnv(working_dir=outer, env_vars={"A": "a", "B": "b"})):
        found = within({"env_vars": {"A": "task"}}, parent)
    assert found == (*[("outer", "task", "b")] * 3, ("inner", "task", "child"))


def test_a_variable_may_refer_to_one_that_it_inherits(job):
    child = {"env_vars": {"A": "${Z}2$Z$absent${ABSENT}${}"}}
    assert within({"env_vars": {"Z": "1"}}, within, child, os.getenv, "A") == "121$absent${}"


def test_a_working_dir_is_the_current_folder_less_what_is_excluded(job, tmp_path):
    kept = {
        "run.sh": "echo ran",
        "data/é.txt": "",
        "data/.gitignore": "\ufeff*.tmp\r\n",
        "a.tmp": "",
    }
    tree(tmp_path, kept | {"data/b.tmp": "", "big/x": "", ".git/HEAD": "", ".venv/x": ""})
    (tmp_path / "run.sh").chmod(0o755)
    (tmp_path / "data/loop").symlink_to(tmp_path)
    runtime_env = {"working_dir": tmp_path, "excludes": ["/big/"]}
    assert within(runtime_env, files_here) == sorted(kept)
    assert within(runtime_env, subprocess.getoutput, "./run.sh") == "ran"
    (tmp_path / "run.sh").write_text("echo new")
    assert within(runtime_env, subprocess.getoutput, "./run.sh") == "new"


def test_py_modules_takes_folders_files_modules_zips_and_wheels(job, tmp_path, monkeypatch):
    tree(tmp_path, {"pack/__init__.py": "VERSION = 1", "one.py": "VERSION = 2"})
    module = type(sys)("two")
    module.__file__ = str(tree(tmp_path, {"two.py": "VERSION = 3"}) / "two.py")
    zipped = zip_of(tmp_path / "some.zip", {"zipped.py": "VERSION = 4"})
    monkeypatch.chdir(tmp_path)
    modules = ["pack", "one.py", module, zipped, wheel(tmp_path, "built", "5")]
    names = ["pack", "one", "two", "zipped", "built"]
    assert within({"py_modules": modules}, lambda: [*map(attribute, names)]) == [1, 2, 3, 4, "5"]


def test_packages_go_on_top_of_the_nodes_own(job, tmp_path):
    wheel(tmp_path, "top", requires=["psutil", "below==2"])
    wheel(tmp_path, "below", "2")
    tree(tmp_path, {"more.txt": "top  # the one"})
    (tmp_path / "requirements.txt").write_text("-r more.txt\r\n", encoding="utf-16")

    def seen():
        shown = subprocess.getoutput(
            f"{sys.executable} -c 'import top, psutil; print(top.VERSION)'"
        )
        return attribute("below"), attribute("psutil", "__file__"), shown

    entry = {
        "packages": tmp_path / "requirements.txt",
        "pip_install_options": ["-f", f"{tmp_path}"],
    }
    assert within({"pip": entry}, seen) == ("2", psutil.__file__, "1")
    with pytest.raises(ModuleNotFoundError):
        within(None, attribute, "top")


def test_pip_check_finds_what_is_missing(job, tmp_path):
    entry = {"packages": [wheel(tmp_path, "needy", requires=["absent"])], "pip_check": True}
    with pytest.raises(RuntimeEnvSetupError, match="`needy` requires `absent`") as caught:
        within({"pip": entry | {"pip_install_options": ["--no-deps"]}}, os.getpid)
    assert "broken or incomplete" not in str(caught.value)


def test_requirements_may_name_files_in_the_working_dir(job, tmp_path):
    tree(tmp_path, {"requirements.txt": f"./{Path(wheel(tmp_path, 'near')).name}"})
    packages = ["-r ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/requirements.txt"]
    archive = zip_of(tmp_path / "a.zip", {f.name: f.read_bytes() for f in tmp_path.iterdir()})
    entry = {"packages": packages, "uv_pip_install_options": ["--no-cache"]}
    assert within({"working_dir": archive, "uv": entry}, attribute, "near") == "1"


def test_a_local_package_is_installed_again_only_if_it_has_changed(cluster, tmp_path):
    runtime_env = {"pip": [f"near @ file://{tmp_path}/near-1-py3-none-any.whl"]}

    def in_a_new_job():
        with driving(cluster):
            return within(runtime_env, lambda: (attribute("near"), sys.prefix))

    wheel(tmp_path, "near", files={"near.py": "VERSION = 'old'"})
    assert in_a_new_job() == in_a_new_job()
    wheel(tmp_path, "near", files={"near.py": "VERSION = 'new'"})
    assert in_a_new_job()[0] == "new"


def test_the_same_relative_path_in_two_working_dirs_is_two_packages(job, tmp_path):
    for name in ("one", "two"):
        wheel(tree(tmp_path / name, {"x": ""}), "near", files={"near.py": f"VERSION = {name!r}"})
        runtime_env = {"working_dir": tmp_path / name, "pip": ["near @ ./near-1-py3-none-any.whl"]}
        assert within(runtime_env, attribute, "near") == name


@pytest.mark.parametrize("read_by", ["driver", "node"])
def test_the_options_and_constraints_in_requirements_files_count(job, tmp_path, read_by):
    files = {"needs/all.txt": '--pre\n-c "my limits.txt"\n-f ../wheels\n-f absent\nnear'}
    tree(tmp_path, files | {"needs/my limits.txt": "near<3\nunwanted==1", "wheels/x": ""})
    for version in ("1", "2rc1", "3"):
        wheel(tmp_path / "wheels", "near", version)
    packages = tmp_path / "needs/all.txt" if read_by == "driver" else ["-r needs/all.txt"]
    assert within({"working_dir": tmp_path, "pip": packages}, attribute, "near") == "2rc1"


def test_a_ray_programs_requirements_may_name_ray(cluster, sandbox, tmp_path):
    packages = ["ray[default]>=2.9", wheel(tmp_path, "library", requires=["ray"])]
    source = f"""
        import ray
        ray.init(runtime_env={{"pip": {packages}}})
        print(ray.get(ray.remote(lambda: __import__("library").VERSION).remote()))
    """
    env = {"ROOST_ADDRESS": cluster.address, "ROOST_TOKEN": cluster.token}
    python, _, path = script(sandbox, source)
    assert sandbox.run(python, "-m", "roost.ray_compat.as_ray", path, env=env).stdout.endswith(
        "1\n"
    )


def test_a_package_wins_over_one_that_roost_itself_has_loaded(job, tmp_path):
    wheels = [
        wheel(tmp_path, "msgspec", "99"),
        wheel(tmp_path, "protobuf", "99", {"google/protobuf/__init__.py": "VERSION = '99'"}),
        # cloudpickle is the exception, as its version must match the driver's.
        wheel(tmp_path, "cloudpickle", "2"),
    ]

    def seen():
        names = ("msgspec", "google.protobuf")
        return [__import__(name, fromlist=["_"]).VERSION for name in names], len(roost.nodes())

    assert within({"pip": wheels}, seen) == (["99"] * 2, 2)


def test_variables_that_only_a_new_process_reads_take_effect(job):
    variables = {"PYTHONHASHSEED": "7", "LD_LIBRARY_PATH": "/nowhere"}
    command = [sys.executable, "-c", "print(hash('a'))"]
    expected = int(subprocess.check_output(command, env=os.environ | variables))

    def seen(large):
        return hash("a"), psutil.Process().environ()["LD_LIBRARY_PATH"], len(large)

    # This value is too large for the environment of a new process.
    variables["LARGE"] = "x" * 200_000
    assert within({"env_vars": variables}, seen, bytes(90_000)) == (expected, "/nowhere", 90_000)


def test_a_burst_that_is_being_set_up_buys_no_node_and_builds_once(cluster, job, slow):
    """Reported to Ray as ray#46588."""
    refs = [call.options(runtime_env=slow.runtime_env).remote(attribute, "slow") for _ in range(4)]
    wait_until(lambda: all(reason_of(ref) == "PREPARING_ENV" for ref in refs) and slow.builds())
    assert "CPU" not in roost.available_resources()
    slow.finish()
    assert roost.get(refs) == ["1"] * 4
    assert len(slow.builds()) == 1
    assert len(cluster.status()["instances"]) == 1
    with pytest.raises(ModuleNotFoundError):
        within(None, attribute, "slow")
    assert within(slow.runtime_env | {"env_vars": {"OTHER": "1"}}, attribute, "slow") == "1"
    assert len(slow.builds()) == 1


def test_work_behind_a_setup_reads_its_own_reason_and_names_the_holder(job, slow):
    alone = NodeAffinitySchedulingStrategy(roost.get(call.remote(node_id)), soft=False)
    options = {"runtime_env": slow.runtime_env, "num_cpus": 4, "scheduling_strategy": alone}
    first, queued = (call.options(name=name, **options).remote(int) for name in ("ahead", "behind"))
    wait_until(lambda: reason_of(first) == "PREPARING_ENV" and slow.builds())
    wait_until(lambda: reason_of(queued) == "BUSY" and "ahead" in roost.why(queued).detail)
    slow.finish()
    assert roost.get([first, queued]) == [0, 0]


def test_a_slow_setup_is_named_as_such_and_has_a_deadline(cluster, job, slow):
    """The case is from Ray's pull request 26911."""
    actor = Caller.options(num_cpus=1, runtime_env=slow.runtime_env).remote()
    wait_until(lambda: (why := roost.why(actor)) and "Building" in why.detail)
    (waiting,) = cluster.json("why")["waiting"]
    assert waiting["reason"] == "PREPARING_ENV"
    assert re.search(r"on node \S+, .* for \d+ s: installing", waiting["detail"])

    hasty = slow.runtime_env | {"config": {"setup_timeout_seconds": 1}}
    with pytest.raises(RuntimeEnvSetupError, match=r"(?s)took over 1 s.*Building"):
        within(hasty, os.getpid)
    slow.finish()
    assert roost.get(actor.call.remote(attribute, "slow")) == "1"


def test_a_failed_build_fails_all_that_waits_with_its_log_and_frees_the_resources(job, slow):
    task = call.options(runtime_env=slow.runtime_env, num_cpus=0.01, max_retries=-1)
    actor = Caller.options(runtime_env=slow.runtime_env, max_restarts=-1).remote()
    refs = [task.remote(os.getpid) for _ in range(100)]
    wait_until(lambda: reason_of(actor) == reason_of(refs[-1]) == "PREPARING_ENV")
    slow.finish("no compiler at https://user:hunter2@host/x?token=hunter2")
    for ref in [*refs, actor.call.remote(os.getpid)]:
        with pytest.raises(RuntimeEnvSetupError, match="no compiler") as caught:
            roost.get(ref, timeout=60)
        assert "hunter2" not in str(caught.value)
    assert len(slow.builds()) == 1
    wait_until(is_all_free)


def test_a_missing_package_is_named_and_may_be_tried_again(job, tmp_path):
    runtime_env = {"pip": ["absent"], "env_vars": {"PIP_FIND_LINKS": str(tmp_path)}}
    with pytest.raises(RuntimeEnvSetupError, match="absent was not found"):
        within(runtime_env, os.getpid)
    wheel(tmp_path, "absent")
    assert within(runtime_env, attribute, "absent") == "1"


@pytest.mark.parametrize("ending", ["cancel", "kill", "shutdown"])
def test_a_build_that_nobody_waits_for_is_stopped(job, slow, ending):
    if ending == "kill":
        work = Caller.options(runtime_env=slow.runtime_env).remote()
    else:
        work = call.options(runtime_env=slow.runtime_env).remote(os.getpid)
    wait_until(slow.builds)
    if ending == "shutdown":
        roost.shutdown()
    else:
        getattr(roost, ending)(work)
    if ending == "cancel":
        with pytest.raises(TaskCancelledError):
            roost.get(work, timeout=30)
    wait_until(lambda: is_gone(slow.builds()[0]))


def test_the_cache_drops_what_was_used_longest_ago_but_nothing_in_use(job, tmp_path):
    def start(name):
        folder = tree(tmp_path / name, {"data": name * 1_200_000})
        actor = Caller.options(runtime_env={"working_dir": folder}).remote()
        return actor, Path(roost.get(actor.call.remote(os.getcwd)))

    kept, in_use = start("a")
    folders = []
    for name in "bc":
        actor, folder = start(name)
        folders.append(folder)
        pid = roost.get(actor.call.remote(os.getpid))
        roost.kill(actor)
        wait_until(lambda pid=pid: is_gone(pid))
    wait_until(lambda: not folders[0].exists())
    assert folders[1].exists()
    assert in_use.exists()
    assert roost.get(kept.call.remote(files_here)) == ["data"]


def test_an_archive_that_skips_the_drivers_check_still_cannot_escape(cluster, job, tmp_path):
    archive = zip_of(tmp_path / "bad.zip", {"../../escaped": ""})
    with (
        mock.patch("roost.sdk.runtime_env.archives.check"),
        pytest.raises(RuntimeEnvSetupError, match="outside its folder"),
    ):
        within({"working_dir": archive}, os.getpid)
    assert not list(cluster.folder.rglob("escaped"))


def test_script_modules_import_on_another_machine(cluster, sandbox):
    tree(
        sandbox.folder,
        {
            "beside.py": "from deep.er import VALUE",
            "deep/__init__.py": "",
            "deep/er.py": "VALUE = 7",
            "notes.txt": "",
            "projects/other.py": "",
        },
    )
    source = f"""
import os, socket, roost
socket.gethostname = lambda: "laptop"
{PROBE}
def sent():
    import beside
    return beside.VALUE, sorted(os.listdir(os.path.dirname(beside.__file__)))
print(roost.get(roost.remote(sent).remote()))
Probe.options(name="probe", namespace="n", lifetime="detached", max_restarts=1).remote()
"""
    env = {"ROOST_ADDRESS": cluster.address, "ROOST_TOKEN": cluster.token}
    done = sandbox.run(*script(sandbox, source), env=env | {"PYTHONDONTWRITEBYTECODE": "1"})
    assert "(7, ['beside.py', 'deep', 'script.py'])" in done.stdout.replace("'__pycache__', ", "")
    with driving(cluster, namespace="n"):
        probe = roost.get_actor("probe")
        assert roost.get(probe.get.remote("beside"), timeout=60) == 7
        roost.kill(probe)


def test_a_detached_actors_working_dir_outlives_its_driver_and_its_node(cluster, tmp_path, slow):
    folder = tree(tmp_path / "code", {"mine.py": "VALUE = 8", "large": "x" * 200_000})
    exec(PROBE, scope := {"roost": roost, "__name__": "__main__"})
    with (
        mock.patch.object(socket, "gethostname", lambda: "laptop"),
        driving(cluster, by="grpc", namespace="n", runtime_env={"working_dir": folder}),
    ):
        options = {"name": "lasting", "lifetime": "detached", "max_restarts": 1}
        assert roost.get(scope["Probe"].options(**options).remote().get.remote("mine")) == 8
    with driving(cluster, namespace="n"):
        node = roost.get(call.remote(node_id))
        building = call.options(runtime_env=slow.runtime_env, max_retries=0).remote(os.getpid)
        wait_until(slow.builds)
        psutil.Process(raylet_pid(cluster, node)).kill()
        # No installer outlives its raylet.
        wait_until(lambda: is_gone(slow.builds()[0]))
        roost.wait([building])
        probe = roost.get_actor("lasting")
        assert roost.get(probe.get.options(max_task_retries=1).remote("mine"), timeout=60) == 8
        roost.kill(probe)


def test_a_submitted_command_is_told_its_job(cluster):
    command = "echo $ROOST_JOB_ID $ROOST_JOB_PRIORITY"
    done = cluster.roost("submit", "--priority", "3", "--", "sh", "-c", command)
    job_id, priority = done.stdout.split()
    assert priority == "3"
    assert cluster.roost("logs", job_id).stdout == done.stdout
