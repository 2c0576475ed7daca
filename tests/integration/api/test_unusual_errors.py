"""Tests that an error reaches its caller with its class, however odd or large it is."""

import asyncio
import dataclasses
import errno
import json
import os
import signal
import sys
import threading
import types

import psutil
import pytest

import roost
from roost.exceptions import GetTimeoutError, RayTaskError
from roost.sdk.client import runtime
from roost.sdk.worker import task_errors
from tests.support.driving import call, cluster_of, driving, raylet_pid, stored_blobs
from tests.support.waiting import wait_until

FAR = {"resources": {"far": 0.01}, "num_cpus": 0}


@pytest.fixture(scope="module", autouse=True)
def cluster(start_module_cluster):
    cluster = start_module_cluster(cluster_of({"CPU": 2}, worker={"CPU": 0, "far": 1}))
    with driving(cluster, log_to_driver=False):
        yield cluster


@roost.remote(max_retries=0)
def throw(make):
    raise make()


def error_from(ref):
    """Return the task's error. Some of these errors would break `pytest.raises`."""
    try:
        roost.get(ref, timeout=60)
    except RayTaskError as error:
        return error
    raise AssertionError("it did not fail")


def odd_classes():
    """Give unusual error classes, each with the arguments that make an error whose `code` is 7."""

    class Coded(Exception):
        def __init__(self, code=0):
            super().__init__("failed")
            self.code = code

    class ReadOnly(Coded):
        args = property(lambda self: (1, 2))
        cause = property(lambda self: "mine")

    class Slotted(Exception):
        __slots__ = ("code", "function_name")

        def __init__(self, code=0):
            super().__init__()
            self.code = code

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    class OwnNew(Coded):
        def __new__(cls, code):
            assert code == 7
            return super().__new__(cls)

    class Final(Coded):
        def __init_subclass__(cls):
            raise TypeError("it is final")

    class Sealing(type):
        def __new__(cls, name, bases, members):
            if any(isinstance(base, Sealing) for base in bases):
                raise TypeError("it is sealed")
            return super().__new__(cls, name, bases, members)

    class Sealed(Coded, metaclass=Sealing):
        pass

    class Proxy(Coded):
        def __getattr__(self, name):
            raise KeyError(name)

    class Mute(Coded):
        def __str__(self):
            sys.exit(3)

        __repr__ = __str__

    class BadReduce(Coded):
        def __reduce__(self):
            raise KeyboardInterrupt

    class BadState(Coded):
        def __setstate__(self, state):
            sys.exit(3)

    class Locked(Coded):
        def __init__(self, code):
            super().__init__(code)
            self.lock = threading.Lock()

    class Empty(Coded):
        def __len__(self):
            return 0

    class Cyclic(Coded):
        def __init__(self, code):
            super().__init__(code)
            self.itself = self

    class Json(json.JSONDecodeError):
        def __init__(self, code):
            super().__init__("bad", "", 0)
            self.code = code

    class Mixed(KeyError, OSError):
        code = 7

    class Group(ExceptionGroup):
        def __new__(cls, code):
            group = super().__new__(cls, "several", [Frozen(code), Locked(code)])
            group.code = code
            return group

    return {name: kind for name, kind in locals().items() if name != "Sealing"}


@pytest.mark.parametrize("name", odd_classes())
def test_an_error_keeps_its_class_and_fields(name):
    kind = odd_classes()[name]
    ref = throw.remote(lambda: kind(7))
    nested = call.remote(lambda refs: roost.get(refs), [ref])
    for error in (error_from(ref), error_from(nested), ref.future().exception(60)):
        assert (isinstance(error, kind), error.code, bool(error)) == (True, 7, True)
        assert (type(error.cause), error.cause.code) == (kind, 7)
        assert name in str(error)


def test_the_members_of_a_group_keep_their_classes():
    classes = odd_classes()
    caught = []
    try:
        roost.get(throw.remote(lambda: classes["Group"](7)))
    except* classes["Frozen"] as group:
        caught += group.exceptions
    except* classes["Locked"] as group:
        caught += group.exceptions
    assert [error.code for error in caught] == [7, 7]


def test_a_subclass_of_a_built_in_error_keeps_the_built_in_fields():
    class Missing(OSError):
        def __init__(self):
            super().__init__(errno.ENOENT, "gone", "a.txt")

    error = error_from(throw.remote(Missing))
    assert (error.errno, error.filename) == (errno.ENOENT, "a.txt")
    assert str(error.cause) == str(Missing())


@pytest.mark.parametrize("kind", [KeyboardInterrupt, GeneratorExit, asyncio.CancelledError])
def test_what_is_no_exception_arrives_only_as_the_cause(kind):
    error = error_from(throw.remote(kind))
    assert (type(error), type(error.cause)) == (RayTaskError, kind)


def test_retry_exceptions_that_a_worker_cannot_load_leave_the_error_as_it_is(monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    module.Local = type("Local", (Exception,), {"__module__": "only_here"})
    retried = throw.options(max_retries=1, retry_exceptions=[module.Local])
    assert isinstance(error_from(retried.remote(KeyError)), KeyError)


def bad_json(size_bytes):
    return json.JSONDecodeError("cut off", "1" * size_bytes, 0)


@pytest.mark.parametrize("size_bytes", [50_000, 5_000_000])
def test_a_large_error_is_stored_once_and_freed_with_the_last_result(cluster, size_bytes):
    head = psutil.Process(raylet_pid(cluster, roost.get_runtime_context().get_node_id()))
    before_bytes = head.memory_info().rss
    refs = throw.options(num_returns=100, **FAR).remote(lambda: bad_json(size_bytes))
    refs += [call.remote(abs, refs[0]) for _ in range(100)]
    roost.wait(refs, num_returns=len(refs))
    values = [runtime.session().value_of(ref._id, fetch=True) for ref in refs]
    assert max(len(value.data) for value in values) < task_errors.MAX_INLINE_BYTES
    assert head.memory_info().rss - before_bytes < 100 * 2**20
    del refs[:-1]
    assert len(error_from(refs[0]).doc) == len(refs[0].future().exception(60).doc) == size_bytes
    del refs
    wait_until(lambda: not stored_blobs(cluster))


def test_a_large_error_keeps_its_text_and_its_references():
    error = error_from(throw.remote(lambda: ValueError("x" * 10**6, roost.put("kept"))))
    assert "x" * 10**6 in str(error)
    assert roost.get(error.args[1]) == "kept"


def test_the_fetch_of_a_large_error_keeps_to_the_timeout(cluster):
    node = roost.get(call.options(**FAR).remote(lambda: roost.get_runtime_context().get_node_id()))
    ref = throw.options(**FAR).remote(lambda: bad_json(10**6))
    roost.wait([ref])
    raylet = psutil.Process(raylet_pid(cluster, node))
    raylet.suspend()
    try:
        with pytest.raises(GetTimeoutError, match="large error"):
            roost.get(ref, timeout=0)
    finally:
        raylet.resume()
    assert len(error_from(ref).doc) >= 10**6


def test_a_large_error_whose_node_has_crashed_keeps_its_class(cluster):
    node = roost.get(call.options(**FAR).remote(lambda: roost.get_runtime_context().get_node_id()))
    ref = throw.options(**FAR).remote(lambda: bad_json(10**6))
    roost.wait([ref])
    os.kill(raylet_pid(cluster, node), signal.SIGKILL)
    error = error_from(ref)
    assert isinstance(error, json.JSONDecodeError)
    assert "cut off" in str(error)
    assert "only this much of it is left" in str(error)
