"""Tests the bad arguments that the Python API refuses before it looks for a cluster."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

import roost
from roost.autoscaler.sdk import request_resources
from roost.ray_compat.public_modules import PUBLIC_MODULES
from roost.util import placement_group
from roost.util import scheduling_strategies as strategies


@pytest.fixture(autouse=True)
def no_cluster():
    with mock.patch(
        "roost.sdk.driver.lifecycle._find_or_start", side_effect=AssertionError("connected")
    ):
        yield


@roost.remote
def task(x):
    return x


@roost.remote
class Actor:
    def __init__(self, x):
        pass


@pytest.mark.parametrize("target", [task, Actor])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_cpus": -1}, ValueError, "num_cpus cannot be negative"),
        ({"num_cpus": "1"}, TypeError, "num_cpus must be a number"),
        ({"memory": float("inf")}, ValueError, "memory must be finite"),
        ({"num_gpus": float("nan")}, ValueError, "num_gpus must be finite"),
        ({"num_gpus": 1.5}, ValueError, "GPU is 1.5"),
        ({"resources": {"x": 1e-6}}, ValueError, "smallest amount"),
        ({"resources": {"CPU": 1}}, ValueError, "use the option num_cpus"),
        ({"label_selector": {"zone": "in(a"}}, ValueError, "selector for label zone"),
        ({"num_cpu": 1}, ValueError, "did you mean num_cpus"),
        ({"priority": 2**31}, ValueError, "priority is"),
        ({"scheduling_strategy": "PACK"}, ValueError, "unknown scheduling_strategy 'PACK'"),
        ({"fallback_strategy": {}}, TypeError, "fallback_strategy must be a list"),
        ({"fallback_strategy": [{"num_cpus": 1}]}, ValueError, r"strategy\[0\] must be"),
        ({"fallback_strategy": [{"label_selector": {"a": "?"}}]}, ValueError, r"strategy\[0\]: "),
        ({"runtime_env": {"conda": "x"}}, NotImplementedError, "conda"),
        ({"runtime_env": {"env_vars": {"A": 1}}}, TypeError, "str to str"),
        ({"object_store_memory": 1}, NotImplementedError, "object_store_memory"),
    ],
)
def test_options(target, options, error, message):
    with pytest.raises(error, match=message) as raised:
        target.options(**options)
    assert raised.type is error


@pytest.mark.parametrize("target", [task, Actor])
def test_an_unsupported_option_may_be_left_off_and_a_flag_may_count_gpus(target):
    given = target.options(object_store_memory=None, enable_tensor_transport=False, num_gpus=True)
    assert given._options == {"num_gpus": 1}
    assert given._shape == target.options(num_gpus=1)._shape


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: task(1), TypeError, r"task.remote\(\)"),
        (lambda: Actor(1), TypeError, r"Actor.remote\(\)"),
        (lambda: task.remote(), TypeError, "missing a required argument: 'x'"),
        (lambda: Actor.remote(1, y=2), TypeError, "unexpected keyword argument 'y'"),
        (lambda: task.options(max_restarts=1), ValueError, "unknown option max_restarts"),
        (lambda: task.options(max_retries=-2), ValueError, "max_retries is -2"),
        (lambda: task.options(num_returns="many"), TypeError, "num_returns must be an int"),
        (lambda: Actor.options(lifetime="long"), ValueError, "lifetime is 'long'"),
        (lambda: Actor.options(get_if_exists=True).remote(1), ValueError, "needs the option name"),
        (lambda: roost.remote(coroutine), ValueError, "is async"),
        (lambda: roost.remote(task), TypeError, "plain function or class"),
        (lambda: roost.get(1), ValueError, "not int"),
        (lambda: roost.get([1]), TypeError, "given int"),
        (lambda: roost.get([], timeout=-1), ValueError, "timeout is -1"),
        (lambda: roost.kill(1), ValueError, "actor's handle"),
        (lambda: roost.why(1), TypeError, "why takes"),
        (lambda: placement_group([]), ValueError, "at least one bundle"),
        (lambda: placement_group([{"CPU": 1}, {"CPU": 0}]), ValueError, "bundle 1 is empty"),
        (lambda: placement_group([{"GPU": 1.5}]), ValueError, "bundle 0: GPU is 1.5"),
        (lambda: placement_group([{"CPU": 1}], "TIGHT"), ValueError, "unknown strategy 'TIGHT'"),
        (
            lambda: placement_group([{"CPU": 1}], bundle_label_selector=[{}, {}]),
            ValueError,
            "list of 1",
        ),
        (lambda: request_resources(num_cpus=1.5), TypeError, "num_cpus must be an int"),
        (lambda: roost.init(num_cpus=-1), ValueError, "num_cpus cannot be negative"),
        (lambda: roost.init(num_cpu=1), TypeError, "did you mean num_cpus"),
        (lambda: roost.init(local_mode=True), NotImplementedError, "local_mode"),
        (lambda: roost.init(_system_config={"a": 1}), NotImplementedError, "_system_config"),
        (lambda: roost.init(_node_ip_address="192.0.2.1"), NotImplementedError, "_node_ip_address"),
        (lambda: roost.init(_temp_dir="/dev/null/x"), ValueError, "_temp_dir: cannot make"),
        (lambda: roost.init(object_store_memory="1"), TypeError, "object_store_memory must be"),
        (lambda: roost.init(priority=0.5), TypeError, "priority must be an int"),
        (lambda: roost.init(max_resources={"GPU": -1}), ValueError, "cannot be negative"),
        (lambda: strategies.NodeAffinitySchedulingStrategy("head", False), ValueError, "node's id"),
        (
            lambda: strategies.NodeLabelSchedulingStrategy({"a": "b"}),
            ValueError,
            "In, NotIn, Exists",
        ),
        (
            lambda: strategies.NodeLabelSchedulingStrategy({"a": strategies.NotIn("")}),
            ValueError,
            "empty value",
        ),
        (lambda: request_resources(bundles=[{"CPU": -1}]), ValueError, "cannot be negative"),
        (lambda: strategies.NodeLabelSchedulingStrategy({}, soft={}), ValueError, "both be empty"),
        (lambda: roost.util.pdb, AttributeError, "does not support ray.util.pdb"),
        (lambda: roost.WorkerID, AttributeError, "ray.WorkerID: use the ids"),
        (lambda: roost.runtime_env.RuntimeEnv().has_pip, AttributeError, "has_pip: it is a dict"),
        (lambda: roost.runtime_context.RuntimeContext().get, AttributeError, "use get_job_id"),
        (
            lambda: roost.util.placement_group([], topology_strategy={"a": "PACK"}),
            NotImplementedError,
            "bundle_label_selector",
        ),
        (lambda: roost.util.state.list_objects, AttributeError, "list_objects: use list_tasks"),
        (lambda: roost.util.state.list_tasks(filters=[("state", ">", 1)]), ValueError, "a filter"),
        (lambda: roost.tune, AttributeError, "ray.tune: run the program with `roost run --as-ray`"),
        (lambda: roost.client, AttributeError, r"ray.client: connect with init\("),
        (lambda: task.options(runtime_env={"conda": "x"}), NotImplementedError, "'conda'.*'pip'"),
        (lambda: Actor.options(enable_tensor_transport=True), NotImplementedError, "collective"),
        (lambda: roost.init(logging_level="LOUD"), ValueError, "logging_level is 'LOUD'"),
        (lambda: roost.init(logging_format="%(name"), ValueError, "logging_format is"),
        (lambda: next(roost.util.as_completed([], chunk_size=0)), ValueError, "chunk_size is 0"),
        (lambda: roost.util.map_unordered(task, [], backpressure_size=0), ValueError, "size is 0"),
    ],
)
def test_calls(action, error, message):
    with pytest.raises(error, match=message) as raised:
        action()
    assert raised.type is error


def test_every_public_name_exists_and_importing_the_package_loads_none_of_them():
    assert all(getattr(roost, name) for name in dir(roost))
    code = "import sys, roost; print([m for m in sys.modules if m.startswith('roost.')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_manual_has_every_public_name():
    page = (Path(__file__).parents[3] / "docs/reference/python-api.md").read_text()
    summarised = {"roost.cloudpickle", "roost.util.accelerators"}
    modules = [import_module(name) for name in PUBLIC_MODULES if name not in summarised]
    names = {name for module in modules for name in module.__all__}
    assert names - set(re.findall(r"\w+", page)) == set()
