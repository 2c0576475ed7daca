"""Tests that a runtime environment's settings survive expansion and a clean-up of files."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import roost
from roost import protocol as p
from roost_raylet.environments.preparation import Environments
from tests.support.driving import call, cluster_of, driving
from tests.support.packages import tree

HERE = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"


@pytest.fixture(scope="module", autouse=True)
def cluster(start_module_cluster):
    cluster = start_module_cluster(cluster_of({"CPU": 1}))
    with driving(cluster):
        yield cluster


def test_variables_may_name_the_working_dir(tmp_path):
    def look():
        names = ("SOURCES", "PYTHONPATH", "LD_LIBRARY_PATH")
        return os.getcwd(), __import__("tucked_away").VALUE, *map(os.environ.get, names)

    variables = {
        "SOURCES": f"${{{HERE}}}/src",
        "PYTHONPATH": "${SOURCES}",
        "LD_LIBRARY_PATH": f"${HERE}/lib",
    }
    tree(tmp_path, {"src/tucked_away.py": "VALUE = 7"})
    there = call.options(runtime_env={"working_dir": tmp_path, "env_vars": variables})
    cwd, *found = roost.get(there.remote(look))
    assert found == [7, f"{cwd}/src", f"{cwd}:{cwd}/src", f"{cwd}/lib"]


@pytest.mark.parametrize(
    ("runtime_env", "words"),
    [
        ({"env_vars": {"A": f"${{{HERE}}}"}}, "has no working_dir"),
        ({"excludes": ["*.bin"]}, "excludes has no effect"),
    ],
)
def test_a_setting_that_can_have_no_effect_is_named(runtime_env, words):
    with pytest.warns(UserWarning, match=words):
        roost.get(call.options(runtime_env=runtime_env).remote(int))


def test_a_swept_environment_is_built_again(tmp_path):
    def look():
        return os.getcwd(), Path("data.txt").read_text()

    tree(tmp_path, {"data.txt": "whole"})
    there = call.options(runtime_env={"working_dir": tmp_path}, num_cpus=0.5)
    first, _ = roost.get(there.remote(look))
    shutil.rmtree(Path(first).parent)
    # Another class, so that it takes a new lease, to which the first worker may be offered.
    second, text = roost.get(there.options(num_cpus=1).remote(look))
    assert (second != first, text) == (True, "whole")


def test_a_node_with_the_drivers_name_and_current_folder_may_lack_its_script(tmp_path):
    def is_local(script_folder):
        options = p.JobOptions("name", (str(tmp_path),), str(tmp_path), script_folder=script_folder)
        node = SimpleNamespace(_hostname="name")
        return Environments.is_drivers_machine(node, p.JobInfo("job", "", "", options))

    assert is_local(str(tmp_path)) and is_local("")
    assert not is_local(str(tmp_path / "elsewhere"))
