"""Loading a library from Ray's wheel: versions, a missing wheel, and templates.

The wheels here are tiny stand-ins. `tests/libraries` has the real one.
"""

import os
import sys
import textwrap
import tomllib

import pytest

from roost.ray_compat import versions
from roost_raylet.processes.templates import MAX_TEMPLATES
from tests.support.driving import is_gone, script
from tests.support.isolation import ROOT
from tests.support.packages import tree, wheel
from tests.support.waiting import wait_until

AS_RAY = (sys.executable, "-m", "roost.ray_compat.as_ray")
OFFLINE = {"UV_OFFLINE": "1", "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}
ONE_NODE = {
    "head_node_type": "head",
    "available_node_types": {"head": {"resources": {"CPU": 2}}},
}
TUNE = """
import os, pathlib, threading

if os.environ.get("DRAWS"):
    import numpy.random
if marker := os.environ.get("HANG"):
    pathlib.Path(marker).write_text(str(os.getpid()))
    threading.Event().wait()
IMPORTER = os.getpid()

class Trainable:
    def pids(self):
        return IMPORTER, os.getpid()
"""
PRELUDE = """
import os, pathlib, signal, pytest, ray
from ray import tune
from tests.support.driving import is_gone
from tests.support.waiting import wait_until

@ray.remote(num_cpus=0, max_restarts=1, max_task_retries=1)
class Trial(tune.Trainable):
    def call(self, function):
        return function()

def trial(**variables):
    return Trial.options(runtime_env={"env_vars": variables}).remote()

def importer(actor):
    return ray.get(actor.pids.remote())[0]
"""


def wheel_files(version):
    return {"ray/_version.py": f'version = "{version}"\n', "ray/tune/__init__.py": TUNE}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(ONE_NODE, env=OFFLINE)


@pytest.fixture
def run(cluster, tmp_path):
    """Runs a program under `--as-ray`, in a driver that has a wheel of this version."""

    def run(source, version="2.60.0", prelude=PRELUDE):
        folders = [ROOT, tree(tmp_path / version, wheel_files(version))] if version else [ROOT]
        path = script(cluster, prelude + textwrap.dedent(source))[-1]
        done = cluster.run(*AS_RAY, path, env={"PYTHONPATH": os.pathsep.join(map(str, folders))})
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_a_jobs_trials_share_one_import_but_no_random_numbers(run):
    source = """
        trials = [trial(DRAWS="1") for _ in range(3)]
        (template,) = set(map(importer, trials))
        assert template not in [ray.get(each.pids.remote())[1] for each in trials]
        draw = lambda: __import__("numpy").random.rand()
        assert len(set(ray.get([each.call.remote(draw) for each in trials]))) == 3
        ray.get(trials[0].call.remote(lambda: print("from a trial")))

        assert importer(trial(OTHER="1")) != template
        assert len(set(ray.get(trial(LANG="C").pids.remote()))) == 1
        print(template)
    """
    done = run(source)
    assert "from a trial" in done.stdout and done.stderr == ""
    wait_until(lambda: is_gone(int(done.stdout.split()[-1])))


def test_the_end_of_a_template_is_a_crash_and_a_hung_one_is_ended(run, tmp_path):
    run(f"""
        actor = trial()
        first, worker = ray.get(actor.pids.remote())
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: is_gone(worker))
        assert importer(actor) != first

        marker = pathlib.Path({str(tmp_path / "hung")!r})
        waiting = trial(HANG=str(marker))
        hung = int(wait_until(lambda: marker.exists() and marker.read_text()))
        ray.kill(waiting)
        wait_until(lambda: is_gone(hung))
    """)


def test_a_node_has_a_limited_number_of_templates(run):
    run(f"""
        trials = []
        for n in range({MAX_TEMPLATES}):
            trials.append(trial(N=str(n)))
            importer(trials[-1])
        assert len(set(ray.get(trial(N="more").pids.remote()))) == 1

        idle = importer(trials[0])
        ray.kill(trials[0])
        wait_until(lambda: len(set(ray.get(trial(N="more").pids.remote()))) == 2)
        wait_until(lambda: is_gone(idle))
    """)


def test_a_worker_refuses_a_wheel_that_is_not_its_drivers(run, tmp_path):
    other = tree(tmp_path / "other", wheel_files("2.59.0"))
    done = run(f"""
        variables = {{"PYTHONPATH": {str(other)!r}}}
        with pytest.raises(ray.exceptions.ActorDiedError) as of_actor:
            importer(trial(**variables))
        task = ray.remote(runtime_env={{"env_vars": variables}})
        with pytest.raises(ImportError) as of_task:
            ray.get(task(lambda: __import__("ray.tune")).remote())
        assert ray.get(task(lambda: ray.__version__).remote()) == "2.59.0"
        print(of_actor.value, of_task.value)
    """)
    words = f"has Ray 2.59.0 in {other}/ray, as the driver has Ray 2.60.0: install ray==2.60.0"
    assert done.stdout.count(words) == 2, done.stdout


def test_only_the_driver_warns_of_a_version_that_is_not_supported(run):
    (warning,) = run("importer(trial())", version="2.55.1").stderr.splitlines()
    assert "Ray 2.55.1 is installed" in warning and "2.59 to 2.61" in warning


def test_with_no_wheel_the_error_names_the_extra_and_an_environment_may_bring_one(run, tmp_path):
    built = wheel(tmp_path, "ray", "2.61.0", wheel_files("2.61.0"))
    source = f"""
        import importlib.util, pytest, ray
        for module, extra in (("tune", "[tune]"), ("train.torch", "[train]"), ("util.joblib", "")):
            with pytest.raises(ImportError) as raised:
                importlib.import_module(f"ray.{{module}}")
            assert f"install ray{{extra}}==2.61.*," in str(raised.value)
        assert importlib.util.find_spec("ray.rllib") is None

        @ray.remote(runtime_env={{"pip": ["-f {os.path.dirname(built)}", "ray[tune]"]}})
        def version():
            import ray.tune
            return ray.__version__

        print(ray.get(version.remote()))
    """
    assert run(source, version="", prelude="").stdout.endswith("2.61.0\n")


def test_the_extra_asks_for_the_supported_versions():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    major, last = versions.SUPPORTED[-1].split(".")
    assert extras["ray"] == [f"ray>={versions.SUPPORTED[0]},<{major}.{int(last) + 1}"]
