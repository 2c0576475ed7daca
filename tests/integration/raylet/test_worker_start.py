"""Tests `py_executable`, `worker_process_setup_hook` and `job_config`."""

import os
import shlex
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest
import uv

import roost
from roost.exceptions import RuntimeEnvSetupError
from roost.job_config import JobConfig
from tests.support.driving import Caller, call, cluster_of, driving, is_all_free, is_gone
from tests.support.packages import tree
from tests.support.waiting import wait_until

HOOK = "worker_process_setup_hook"


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 1}))


@pytest.fixture
def job(cluster):
    with driving(cluster):
        yield


def run(function, *args, **runtime_env):
    return roost.get(call.options(runtime_env=runtime_env).remote(function, *args))


def test_a_py_executable_needs_no_roost_and_its_packages_come_first(job, tmp_path):
    def look():
        import msgspec

        return sys.prefix, msgspec.OWN, roost.get(call.options(num_cpus=0).remote(abs, -3))

    venv.create(tmp_path, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(tmp_path)}))
    tree(site, {"msgspec.py": "OWN = True"})
    assert run(look, py_executable=tmp_path / "bin/python") == (str(tmp_path), True, 3)


def test_a_wrapper_in_the_working_dir_starts_an_actor_and_ends_with_it(job, tmp_path):
    def look():
        return os.environ["WHO"], sys.flags.dev_mode, os.getppid(), os.getpid()

    tree(tmp_path, {"wrap.sh": 'export WHO="wrapped $WHO"\n"$@"\nsleep 600\n'})
    runtime_env = {
        "working_dir": tmp_path,
        "env_vars": {"WHO": "actor"},
        "py_executable": f"sh wrap.sh {shlex.quote(sys.executable)} -X dev",
    }
    actor = Caller.options(runtime_env=runtime_env).remote()
    who, dev_mode, *pids = roost.get(actor.call.remote(look))
    assert (who, dev_mode) == ("wrapped actor", True)
    roost.kill(actor)
    wait_until(lambda: all(map(is_gone, pids)))


def test_uv_run_uses_the_project_in_the_working_dir(job, tmp_path):
    def look():
        return os.path.relpath(sys.prefix), os.environ.get("UV_PROJECT")

    project = '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.11"\n'
    tree(tmp_path, {"code/pyproject.toml": project})
    command = [uv.find_uv_bin(), "run", "--offline", "--no-cache", "--python", sys.executable]
    found = run(look, working_dir=tmp_path / "code", py_executable=shlex.join(command))
    assert found == (".venv", None)


def test_a_hook_runs_once_in_each_worker_and_is_inherited(job, tmp_path):
    def hook():
        os.environ["HOOKED"] = os.environ.get("HOOKED", "") + "x"

    def look(nested=False):
        shown = roost.get_runtime_context().runtime_env
        below = nested and roost.get(call.options(runtime_env=shown).remote(look))
        return os.environ["HOOKED"], shown[HOOK].rpartition(".")[2], below

    assert run(look, True, **{HOOK: hook}) == ("x", "hook", ("x", "hook", False))
    assert run(look, **{HOOK: hook}) == ("x", "hook", False)
    tree(tmp_path, {"hooks.py": "import os\ndef named(): os.environ['HOOKED'] = 'by name'"})
    assert run(look, working_dir=tmp_path, **{HOOK: "hooks.named"})[0] == "by name"


def raises():
    raise OSError(f"no licence for {os.environ['A_TOKEN']}")


def hangs():
    time.sleep(600)


async def is_async():
    pass


def test_a_start_that_fails_is_an_error_with_its_cause(job, tmp_path):
    older = "import runpy, sys; sys.version_info = (3, 2); del sys.argv[0]; "
    older += "runpy.run_path(sys.argv[0], run_name='__main__')"
    failures = [
        ({"py_executable": "no-such-python"}, "py_executable failed.*127\n.*no-such-python"),
        ({"py_executable": "true"}, "exited with code 0"),
        ({"py_executable": shlex.join([sys.executable, "-c", older])}, r"is Python 3\.2, but"),
        ({HOOK: "no_such_module.hook"}, "(?s)no_such_module.hook failed.*ModuleNotFoundError"),
        ({HOOK: is_async}, "nothing would await it"),
        ({HOOK: hangs, "config": {"setup_timeout_seconds": 1}}, "hangs took over 1 s"),
    ]
    for runtime_env, words in failures:
        with pytest.raises(RuntimeEnvSetupError, match=words):
            run(int, **runtime_env)
    runtime_env = {HOOK: raises, "env_vars": {"A_TOKEN": "hunter22"}}
    actor = Caller.options(runtime_env=runtime_env, max_restarts=-1).remote()
    with pytest.raises(RuntimeEnvSetupError, match=r"OSError: no licence for \*\*\*\*"):
        roost.get(actor.call.remote(int))
    wait_until(is_all_free)


def test_a_hook_that_could_not_travel_is_refused(job):
    for captured, words in [(roost.put(1), "an ObjectRef"), (bytes(2**20), "over 100 KiB")]:
        with pytest.raises(ValueError, match=f"captures {words}"):
            run(int, **{HOOK: lambda captured=captured: None})


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: call.options(runtime_env={HOOK: "setup"}), ValueError, "module.function"),
        (lambda: call.options(runtime_env={HOOK: 1}), TypeError, "must be a function"),
        (lambda: call.options(runtime_env={"py_executable": "'"}), ValueError, "no shell command"),
        (lambda: call.options(runtime_env={"py_executable": ["a"]}), TypeError, "must be a str"),
        (lambda: JobConfig(code_search_path="/code"), TypeError, "list of folders"),
        (lambda: JobConfig(default_actor_lifetime="long"), ValueError, "'detached' or"),
        (lambda: JobConfig(jvm_options=["-Xmx1g"]), NotImplementedError, "only Python"),
        (lambda: roost.init(job_config={}), TypeError, "must be a JobConfig"),
        (lambda: roost.init(job_config=JobConfig(metadata={"a": 1})), TypeError, "str to str"),
    ],
)
def test_bad_settings_are_refused_where_they_are_given(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_a_job_config_applies_to_the_whole_job(cluster, tmp_path):
    def make_actors():
        for name, lifetime in [("kept", None), ("brief", "non_detached")]:
            actor = Caller.options(name=name, lifetime=lifetime, num_cpus=0).remote()
            found = roost.get(actor.call.remote(lambda: __import__("on_the_nodes").VALUE))
        return found, os.environ["MODE"], roost.get_runtime_context().namespace

    tree(tmp_path, {"on_the_nodes.py": "VALUE = 7"})
    config = JobConfig(
        runtime_env={"env_vars": {"MODE": "config"}},
        ray_namespace="team",
        code_search_path=[str(tmp_path)],
        default_actor_lifetime="detached",
    )
    config.set_metadata("owner", "ada")
    with driving(cluster, job_config=config):
        assert roost.get(call.remote(make_actors)) == (7, "config", "team")
        job_id = roost.get_runtime_context().get_job_id()
        (listed,) = (job for job in cluster.status()["jobs"] if job["id"] == job_id)
        assert listed["metadata"] == {"owner": "ada"}
    with driving(cluster, job_config=config, namespace="other", runtime_env={"env_vars": {}}):
        assert roost.get_runtime_context().namespace == "other"
        kept = roost.get_actor("kept", "team")
        assert roost.get(kept.call.remote(os.getenv, "MODE")) == "config"
        assert roost.get(call.remote(os.getenv, "MODE")) is None
        roost.kill(kept)
        wait_until(lambda: roost.util.list_named_actors(all_namespaces=True) == [])


def test_a_job_with_too_much_metadata_is_refused(cluster):
    config = JobConfig.from_json({"metadata": {"notes": "x" * 2**20}})
    with (
        pytest.raises(ValueError, match="at most 1,048,576"),
        driving(cluster, job_config=config),
    ):
        pass
