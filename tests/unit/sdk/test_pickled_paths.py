"""Tests the paths by which pickles name Roost's classes and functions, today and in format 1."""

import functools
import hashlib
import importlib
import inspect
import io
import pickle
import subprocess
import sys
import typing

import cloudpickle
import pytest

import roost
from roost import _pickled
from roost.ray_compat.public_modules import ALL_MODULES
from roost.sdk.client import stored_pickles

PUBLIC = ALL_MODULES
OLD_PATHS = [
    (module, name, path)
    for module, paths in stored_pickles.FORMAT_1_PATHS.items()
    for name, path in paths.items()
]


def public_objects():
    modules = map(importlib.import_module, PUBLIC)
    found = [getattr(module, name) for module in modules for name in dir(module) if name[0] != "_"]
    return [each for each in found if callable(each) and each.__module__.startswith("roost")]


def methods_of(target):
    members = inspect.getmembers(target, inspect.isfunction) if inspect.isclass(target) else []
    return [method for name, method in members if not name.startswith("_")]


def pickle_of(module, name):
    """Return a pickle of the class or function at this path, whether or not that exists."""
    texts = [
        pickle.SHORT_BINUNICODE + bytes([len(text)]) + text.encode() for text in (module, name)
    ]
    return pickle.PROTO + b"\5" + b"".join(texts) + pickle.STACK_GLOBAL + pickle.STOP


def run_alone(source):
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_public_object_and_method_is_pickled_by_a_path_that_never_moves():
    for target in public_objects():
        assert target.__module__ in PUBLIC, target
        for each in [target, *methods_of(target)]:
            if each.__module__.startswith("roost"):
                assert each.__module__ in (*PUBLIC, _pickled.__name__), each
                assert cloudpickle.dumps(each) == pickle.dumps(each, 5), each
                assert pickle.loads(pickle.dumps(each)) is each


def test_public_functions_and_methods_keep_their_source_and_type_hints():
    assert "def wait(" in inspect.getsource(roost.wait)
    assert "def remote(" in inspect.getsource(roost.actor.ActorMethod.remote)
    assert typing.get_type_hints(roost.ObjectRef.hex) == {"return": str}
    for target in filter(inspect.isclass, public_objects()):
        typing.get_type_hints(target)


def test_the_classes_that_roost_returns_are_named_even_if_no_program_imports_their_modules():
    run_alone(
        "import sys, roost; roost.remote\n"
        "loaded = [module for name, module in sys.modules.items() if name.startswith('roost.')]\n"
        "kinds = [k for module in loaded for k in vars(module).values() if type(k) is type]\n"
        # Only `roost.util`, or a pickle that names it, makes groups and strategies.
        "missing = {kind.__module__ for kind in kinds} - sys.modules.keys()\n"
        "assert all(name.startswith('roost.util.') for name in missing if 'roost' in name), missing"
    )


def test_each_internal_name_is_defined_where_it_is_listed():
    public_objects()
    for module, names in _pickled._DEFINED_IN.items():
        defined = vars(importlib.import_module(module)).values()
        for name in names:
            target = getattr(_pickled, name)
            assert any(each is target for each in defined), name
            assert pickle.loads(pickle.dumps(target)) is target
    helpers = {"T", "public", "pickled_as", "pickled_by_value", "_set_path", "__getattr__"}
    given = {name for name, each in vars(_pickled).items() if "_pickled" in _module_of(each)}
    listed = {name for names in _pickled._DEFINED_IN.values() for name in names}
    assert given - listed == helpers


def _module_of(target):
    return getattr(target, "__module__", None) or ""


def test_no_search_and_replace_has_changed_the_paths_of_format_1():
    assert hashlib.sha256(repr(sorted(OLD_PATHS)).encode()).hexdigest()[:16] == "8b1e7c0fa5dc4763"


@pytest.mark.parametrize(("module", "name", "path"), OLD_PATHS)
def test_every_path_of_format_1_loads_as_what_it_named(module, name, path):
    """`loads` asks the table last, so this also fails if an old path names something else."""
    target = pickle.loads(pickle_of(*path.rsplit(".", 1)))
    assert f"{target.__module__}.{target.__qualname__}" == path
    assert stored_pickles.loads(pickle_of(module, name)) is target
    for method in methods_of(target):
        assert stored_pickles.loads(pickle_of(module, f"{name}.{method.__name__}")) is method


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("roost.exceptions", "_actor_error"),
        ("roost.exceptions", "_task_error"),
        ("roost.util.actor_pool", "_Call"),
        ("roost.util.queue", "_QueueActor"),
    ],
)
def test_the_private_names_that_pickles_take_from_public_modules_stay(module, name):
    assert pickle.loads(pickle_of(module, name)).__name__ == name


class Reduced:
    """An object whose pickle loads as the result of a call."""

    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def test_a_nested_pickle_and_a_lost_module_of_roosts_load():
    nested = Reduced(pickle.loads, pickle_of("roost.sdk.objects", "get"))
    lost = Reduced(cloudpickle.cloudpickle.subimport, "roost.bus.log")
    first, _, last = stored_pickles.loads(pickle.dumps([nested, lost, "end"]))
    assert (first, last) == (roost.get, "end")


@pytest.mark.parametrize(
    ("module", "name"),
    [("actor_handles", "T"), ("actors", "F"), ("generators", "T"), ("objects", "W"), ("refs", "T")],
)
def test_a_type_variable_of_format_1_loads(module, name):
    lost = Reduced(cloudpickle.cloudpickle.subimport, f"roost.sdk.{module}")
    variable = stored_pickles.loads(pickle.dumps(Reduced(getattr, lost, name)))
    assert isinstance(variable, typing.TypeVar)
    assert variable.__name__ == name


def test_a_program_reads_its_own_pickles_of_format_1_with_roosts_cloudpickle():
    old = pickle_of("roost.sdk.objects", "get")
    assert roost.cloudpickle.loads(old, encoding="bytes") is roost.get
    file = io.BytesIO(old + pickle.dumps("next"))
    assert [roost.cloudpickle.load(file), roost.cloudpickle.load(file)] == [roost.get, "next"]
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        roost.cloudpickle.loads(pickle_of("not_installed", "name"))


def test_a_stored_program_that_holds_pickles_loads_may_still_give_it_options():
    old = Reduced(cloudpickle.cloudpickle.subimport, "roost.bus.log")
    _, loads, load = stored_pickles.loads(pickle.dumps([old, pickle.loads, pickle.load]))
    data = pickle_of("roost.sdk.objects", "get")
    assert loads(data, encoding="latin1") is load(io.BytesIO(data), encoding="latin1") is roost.get


def test_wrappers_of_public_functions_and_decorators_not_yet_applied_name_no_path_that_moves():
    functions = [each for target in public_objects() for each in [target, *methods_of(target)]]
    values = [functools.wraps(each)(lambda: 0) for each in filter(inspect.isfunction, functions)]
    values += [getattr(target, "__parameters__", ()) for target in public_objects()]
    values += [roost.remote(num_cpus=1), roost.method(num_returns=1)]
    values += [roost.serve.deployment(name="a"), roost.serve.ingress()]

    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            if name == "subimport":
                return lambda module: named.add(module) or importlib.import_module(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(cloudpickle.dumps(values))).load()
    assert {name for name in named if name.startswith("roost")} <= {*PUBLIC, _pickled.__name__}


@pytest.mark.parametrize(
    "before", [None, Reduced(pickle.loads, pickle_of("roost.sdk.ids", "JobID"))]
)
def test_a_users_missing_module_is_still_an_error(before):
    missing = Reduced(cloudpickle.cloudpickle.subimport, "not_installed")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        stored_pickles.loads(pickle.dumps([before, missing]))
