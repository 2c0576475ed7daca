"""Tests tasks on a real cluster: arguments, results, errors, cancellation, `get` and `wait`."""

import asyncio
import errno
import gc
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import roost
from roost import exceptions
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    is_all_free,
    is_gone,
    node_id,
    reason_of,
    script,
    until_exists,
)
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    file = cluster_of({"CPU": 1, "head": 1}, worker={"CPU": 1, "GPU": 2, "far": 1})
    return start_module_cluster(file, env={"CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"})


@pytest.fixture(autouse=True)
def job(cluster):
    with driving(cluster):
        wait_until(lambda: roost.available_resources().get("CPU") == 2)
        yield


def attempt(counter, fail, times):
    with counter.open("a") as file:
        file.write("x")
    if counter.stat().st_size <= times:
        fail()
    return "done"


def crash():
    os._exit(3)


def test_references_as_arguments_are_resolved_and_those_in_containers_are_not():
    one = roost.put(1)
    two = call.remote(lambda a, b: a + b, one, b=one)
    assert roost.get([two, one, two]) == [2, 1, 2]
    assert roost.get(call.remote(lambda refs: refs == [one], [one])) is True


def test_a_parameter_may_be_named_self_and_the_plain_function_is_at_hand():
    double = roost.remote(lambda self: 2 * self)
    assert roost.get(double.remote(self=2)) == double._function(2) == 4


def test_num_returns():
    assert roost.get(call.options(num_returns=2).remote(divmod, 7, 2)) == [3, 1]
    assert call.options(num_returns=0).remote(int) is None
    with pytest.raises(ValueError, match="num_returns=3, but returned 2"):
        roost.get(call.options(num_returns=3).remote(divmod, 7, 2))


def test_many_short_tasks_each_run_once_and_give_their_leases_back(tmp_path):
    def note(n):
        with (tmp_path / "ran").open("a") as file:
            file.write(f"{n}\n")
        return n

    note = roost.remote(note)
    assert roost.get([note.remote(n) for n in range(3000)]) == list(range(3000))
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(3000))
    wait_until(is_all_free)


def test_threads_share_one_connection():
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda n: roost.get(call.remote(abs, -n)), range(400))
        assert list(found) == list(range(400))


def test_an_error_has_the_remote_traceback_and_is_an_instance_of_its_cause():
    def deep_inside():
        open("/no/such/file")  # noqa: SIM115

    failed = call.remote(deep_inside)
    for ref in (failed, call.remote(str, failed), call.remote(lambda: roost.get(failed))):
        with pytest.raises(FileNotFoundError, match="in deep_inside") as caught:
            roost.get(ref)
        assert isinstance(caught.value, exceptions.RayTaskError)
        assert caught.value.errno == errno.ENOENT
        assert type(caught.value.cause) is FileNotFoundError


def test_a_remote_traceback_shows_files_and_source_lines():
    with pytest.raises(ZeroDivisionError) as caught:
        roost.get(call.remote(lambda: 41 // 0))
    assert f'File "{__file__}"' in str(caught.value)
    assert "41 // 0" in str(caught.value)


def test_an_error_that_carries_an_array_keeps_its_class():
    class Array:
        def __init__(self, data):
            self.data = data

        def __eq__(self, other):
            raise ValueError("ambiguous")

        def __reduce__(self):
            return Array, (pickle.PickleBuffer(self.data),)

    class Diverged(Exception):
        def __init__(self, weights, step):
            super().__init__(weights)
            self.step = step

    def train():
        raise Diverged(Array(bytes(10**6)), 3)

    with pytest.raises(Diverged) as caught:
        roost.get(call.remote(train))
    assert (len(caught.value.args[0].data), caught.value.step) == (10**6, 3)


def test_errors_that_pickle_badly_still_arrive():
    class Picky(Exception):
        def __init__(self, code, *, hint):
            super().__init__(f"code {code}")
            self.hint = hint

    def throw(make):
        raise make()

    with pytest.raises(Picky, match="code 4") as caught:
        roost.get(call.remote(throw, lambda: Picky(4, hint="h")))
    assert caught.value.hint == "h"
    with pytest.raises(exceptions.RayTaskError, match="KeyError"):
        roost.get(call.remote(throw, lambda: KeyError(threading.Lock())))
    with pytest.raises(TypeError, match="could not serialize the result"):
        roost.get(call.remote(threading.Lock))
    with pytest.raises(TypeError, match=r"serialize argument 2 of call\(\), of type lock"):
        call.remote(str, threading.Lock())
    with pytest.raises(TypeError, match="serialize argument 'guard' of call"):
        call.remote(dict, size=1, guard=[threading.Lock()])
    lock = threading.Lock()
    with pytest.raises(TypeError, match="serialize the captured variable 'lock' of <lambda>"):
        roost.remote(lambda: lock.locked()).remote()


def test_a_failure_runs_down_a_long_chain(tmp_path):
    ref = call.remote(lambda: until_exists(tmp_path / "go") or 1 / 0)
    for _ in range(3000):
        ref = call.remote(abs, ref)
    assert "in turn needs" in roost.why(ref).detail
    (tmp_path / "go").touch()
    with pytest.raises(ZeroDivisionError):
        roost.get(ref)


def test_a_task_whose_input_crashed_or_was_cancelled_raises_a_task_error_of_that_kind():
    roost.cancel(cancelled := call.options(resources={"absent": 1}).remote(int))
    crashed = call.options(max_retries=0).remote(crash)
    kinds = {cancelled: exceptions.TaskCancelledError, crashed: exceptions.WorkerCrashedError}
    for failed, kind in kinds.items():
        second = call.options(name="second").remote(abs, failed)
        for ref in (second, call.remote(abs, second), Caller.remote().call.remote(abs, second)):
            with pytest.raises(exceptions.RayTaskError, match=r"^second\(\) did not run") as caught:
                roost.get(ref, timeout=30)
            assert isinstance(caught.value, kind)
            assert type(caught.value.cause) is kind


def test_get_raises_a_failure_without_waiting_for_the_rest(tmp_path):
    with pytest.raises(ZeroDivisionError):
        roost.get([call.remote(until_exists, tmp_path / "never"), call.remote(divmod, 1, 0)])


def test_timeouts_and_wait(tmp_path):
    slow, ready = call.remote(until_exists, tmp_path / "go"), [roost.put(n) for n in range(2)]
    with pytest.raises(exceptions.GetTimeoutError):
        roost.get(slow, timeout=0.05)
    assert roost.wait([slow, *ready], timeout=0) == ([ready[0]], [slow, ready[1]])
    assert roost.wait([slow, *ready], num_returns=3, timeout=0.05) == (ready, [slow])
    assert roost.get(roost.put(5), timeout=0) == 5
    (tmp_path / "go").touch()
    assert roost.wait([slow, *ready], num_returns=3) == ([slow, *ready], [])


@pytest.mark.parametrize("fail", [crash, sys.exit])
def test_a_crash_is_retried_three_times(tmp_path, fail):
    assert roost.get(call.remote(attempt, tmp_path / "a", fail, 3)) == "done"
    with pytest.raises(exceptions.WorkerCrashedError, match=r"in 4 tries.*exited with code"):
        roost.get(call.remote(attempt, tmp_path / "b", fail, 4))
    assert (tmp_path / "b").read_text() == "xxxx"


def test_tasks_queued_behind_a_crash_lose_no_retry():
    once = call.options(max_retries=0, resources={"far": 1})
    roost.get([once.remote(int) for _ in range(200)])
    crashed, *behind = [once.remote(crash), *(once.remote(abs, n) for n in range(50))]
    assert roost.get(behind) == list(range(50))
    with pytest.raises(exceptions.WorkerCrashedError):
        roost.get(crashed)


def test_retry_exceptions(tmp_path):
    def fail():
        raise KeyError

    assert roost.get(call.options(retry_exceptions=True).remote(attempt, tmp_path / "a", fail, 3))
    for name, kinds in (("b", False), ("c", [OSError])):
        with pytest.raises(KeyError):
            roost.get(
                call.options(retry_exceptions=kinds).remote(attempt, tmp_path / name, fail, 1)
            )


def test_nesting_goes_deeper_and_wider_than_the_cpus():
    @roost.remote
    def fib(n):
        return n if n < 2 else sum(roost.get([fib.remote(n - 1), fib.remote(n - 2)]))

    assert roost.get(fib.remote(6)) == 8
    wait_until(is_all_free)


def test_a_blocked_task_lends_its_cpu_and_keeps_its_gpu(tmp_path):
    gate = call.options(num_cpus=0).remote(until_exists, tmp_path / "go")
    blocked = call.options(num_gpus=1).remote(roost.get, [gate])
    wait_until(lambda: [roost.available_resources().get(n) for n in ("CPU", "GPU")] == [2, 1])
    (tmp_path / "go").touch()
    assert roost.get(blocked) == [None]


def test_an_overdraft_ends_with_the_tasks_that_caused_it(tmp_path):
    def wait_for(refs, n):
        (tmp_path / str(n)).touch()
        roost.get(refs)

    def span():
        began = time.monotonic()
        time.sleep(0.05)
        return began, time.monotonic()

    gate = call.options(num_cpus=0).remote(until_exists, tmp_path / "go")
    parents = [call.remote(wait_for, [gate], n) for n in range(6)]
    wait_until(lambda: len(list(tmp_path.iterdir())) == 6)
    wait_until(lambda: roost.available_resources().get("CPU") == 2)
    (tmp_path / "go").touch()
    roost.get(parents)
    spans = roost.get([call.remote(span) for _ in range(12)])
    assert max(sum(a <= began < b for a, b in spans) for began, _ in spans) <= 2


def test_short_tasks_never_wait_behind_one_that_holds_the_interpreter():
    def spin_in_c():
        return sum(range(10**13))

    for _ in range(3):
        roost.get([call.remote(int) for _ in range(300)])
    stuck, *short = [call.remote(spin_in_c), *(call.remote(abs, n) for n in range(100))]
    assert roost.get(short, timeout=30) == list(range(100))
    roost.cancel(stuck, force=True)
    with pytest.raises(exceptions.TaskCancelledError):
        roost.get(stuck)


def test_cancel_reaches_queued_running_and_child_tasks(tmp_path):
    def child():
        (tmp_path / "began").touch()
        until_exists(tmp_path / "never")

    parent = call.remote(lambda: roost.get(call.remote(child)))
    queued, dependent = call.options(num_cpus=99).remote(int), call.remote(str, parent)
    wait_until((tmp_path / "began").exists)
    roost.cancel(queued)
    roost.cancel(parent)
    for ref in (queued, parent, dependent):
        with pytest.raises(exceptions.TaskCancelledError):
            roost.get(ref)
    wait_until(is_all_free)


def test_gpus_map_to_the_raylets_visible_devices(tmp_path):
    def devices(name):
        (tmp_path / name).touch()
        until_exists(tmp_path / "a"), until_exists(tmp_path / "b")
        return roost.get_gpu_ids(), os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()

    found = sorted(
        roost.get([call.options(num_cpus=0, num_gpus=1).remote(devices, n) for n in "ab"])
    )
    assert [each[:2] for each in found] == [(["GPU-aa"], "GPU-aa"), (["GPU-bb"], "GPU-bb")]
    wait_until(lambda: is_gone(found[0][2]))
    assert roost.get(call.remote(roost.get_gpu_ids)) == []


def test_other_accelerators_are_confined_too(start_cluster):
    cluster = start_cluster(cluster_of({"CPU": 2, "neuron_cores": 2, "TPU": 4}))
    program = """
        import os, roost

        @roost.remote(resources={"neuron_cores": 1, "TPU": 2})
        class Model:
            def devices(self):
                return os.environ["NEURON_RT_VISIBLE_CORES"], os.environ["TPU_VISIBLE_CHIPS"]

        models = [Model.remote(), Model.remote()]
        print(sorted(roost.get([model.devices.remote() for model in models])))
    """
    done = cluster.run(*script(cluster, program))
    assert done.stdout == "[('0', '0,1'), ('1', '2,3')]\n", done.stderr


def test_each_gpu_task_has_a_new_worker_and_loses_no_retry_by_it():
    on_gpus = call.options(num_gpus=2, max_retries=0)
    assert len(set(roost.get([on_gpus.remote(os.getpid) for _ in range(8)]))) == 8


def test_a_worker_is_reused_within_its_environment_only():
    here = call.options(resources={"head": 1})
    first = roost.get(here.remote(os.getpid))
    wait_until(is_all_free)
    assert roost.get(here.remote(os.getpid)) == first

    def nested():
        inner = call.options(runtime_env={"env_vars": {"B": "2"}})
        return os.getpid(), roost.get(inner.remote(lambda: os.environ["A"] + os.environ["B"]))

    pid, text = roost.get(here.options(runtime_env={"env_vars": {"A": "1"}}).remote(nested))
    assert (pid != first, text) == (True, "12")
    assert roost.get(here.remote(os.getenv, "A")) is None


def test_the_runtime_context_and_label_selectors():
    def context():
        found = roost.get_runtime_context()
        labels = found.get_node_labels()
        return found.get_job_id(), found.get_task_id(), found.get_assigned_resources(), labels

    worker = next(node for node in roost.nodes() if node["NodeType"] == "worker")
    there = call.options(label_selector={"ray.io/node-group": "worker"}, num_cpus=0.5)
    ref, job_id = there.remote(context), roost.get_runtime_context().get_job_id()
    assert roost.get(ref) == (job_id, ref.hex(), {"CPU": 0.5}, worker["Labels"])
    assert roost.get(there.remote(node_id)) == worker["NodeID"] != node_id()


def test_the_runtime_context_names_the_function_and_the_session():
    def look():
        found = roost.get_runtime_context()
        has_folder = os.path.isdir(found.get_temp_dir())
        return found.get_task_function_name(), found.get_session_name(), has_folder

    class Looker:
        def __init__(self):
            self.first = look()[0]

        def names(self):
            return self.first, look()[0]

    outside, session, has_folder = look()
    assert (outside, has_folder) == (None, True)
    there = roost.remote(look).options(name="other", label_selector={"ray.io/node-group": "worker"})
    assert roost.get(there.remote()) == (f"{__name__}.look", session, True)
    names = roost.get(roost.remote(Looker).remote().names.remote())
    assert names == (f"{__name__}.Looker.__init__", f"{__name__}.Looker.names")


def test_higher_priority_goes_first(tmp_path):
    one_at_a_time = call.options(resources={"head": 1})
    blocker = one_at_a_time.remote(until_exists, tmp_path / "go")
    wait_until(lambda: roost.why(blocker) is None)
    low, high = (one_at_a_time.options(priority=n).remote(time.monotonic) for n in (1, 2))
    wait_until(lambda: reason_of(low) == reason_of(high) == "BUSY")
    (tmp_path / "go").touch()
    assert roost.get(high) < roost.get(low)


def test_references_can_be_awaited():
    async def both():
        refs = call.remote(abs, -1), call.remote(divmod, 1, 0)
        return await asyncio.gather(*refs, return_exceptions=True)

    one, error = asyncio.run(both())
    assert one == 1
    assert isinstance(error, ZeroDivisionError)


def test_awaiting_a_task_that_raised_stop_iteration_raises():
    async def first_of_nothing():
        return await call.remote(lambda: next(iter([])))

    with pytest.raises(exceptions.RayTaskError, match="StopIteration"):
        asyncio.run(first_of_nothing())


def test_cancel_ends_a_task_that_is_busy_talking_to_its_raylet(tmp_path):
    def put_for_ever(begun):
        begun.touch()
        while True:
            roost.put(bytes(99_000))

    for n in range(10):
        putting = call.remote(put_for_ever, tmp_path / str(n))
        wait_until((tmp_path / str(n)).exists)
        roost.cancel(putting)
        with pytest.raises(exceptions.TaskCancelledError):
            roost.get(putting, timeout=30)


def test_env_vars_can_extend_the_nodes_variables_and_the_import_path(tmp_path):
    (tmp_path / "found_by_path.py").write_text("answer = 42")
    variables = {"PYTHONPATH": str(tmp_path), "GPUS": "${CUDA_VISIBLE_DEVICES},${NOT_SET}x"}
    found = call.options(runtime_env={"env_vars": variables}).remote(
        lambda: (__import__("found_by_path").answer, os.environ["GPUS"])
    )
    assert roost.get(found) == (42, "GPU-aa,GPU-bb,x")


def test_an_error_that_nobody_reads_is_shown_at_the_driver(capsys):
    def throw(text):
        raise LookupError(text)

    with pytest.raises(LookupError):
        roost.get(call.remote(str, call.remote(throw, "was read")))
    kept = call.remote(throw, "was dropped later")
    call.remote(throw, "was dropped at once")
    call.options(max_retries=0).remote(crash)
    shown = []

    def is_shown(text):
        shown.append(capsys.readouterr().err)
        return text in "".join(shown)

    wait_until(lambda: is_shown("LookupError: was dropped at once") and is_shown("with code 3"))
    wait_until(is_all_free)
    assert not is_shown("LookupError: was dropped later")
    del kept
    wait_until(lambda: is_shown("LookupError: was dropped later"))
    assert "".join(shown).count("Unhandled error") == 3


def test_cancel_works_after_an_earlier_task_took_over_sigint(tmp_path):
    here = call.options(resources={"head": 1})
    roost.get(here.remote(lambda: signal.signal(signal.SIGINT, signal.SIG_IGN) and None))
    running = here.remote(lambda: (tmp_path / "begun").touch() or until_exists(tmp_path / "never"))
    wait_until((tmp_path / "begun").exists)
    roost.cancel(running)
    with pytest.raises(exceptions.TaskCancelledError):
        roost.get(running, timeout=30)


def test_a_future_that_is_cancelled_is_not_kept(tmp_path):
    running = call.remote(until_exists, tmp_path / "never")
    future = running.future()
    future.cancel()
    future = weakref.ref(future)
    gc.collect()
    assert future() is None


def test_tasks_that_take_no_resources_share_workers_yet_can_all_run_at_once(tmp_path):
    free = call.options(num_cpus=0)
    assert len(set(roost.get([free.remote(os.getpid) for _ in range(2000)]))) < 200

    def meet(number):
        (tmp_path / str(number)).touch()
        while len(os.listdir(tmp_path)) < 30:
            time.sleep(0.02)
        return number

    assert roost.get([free.remote(meet, n) for n in range(30)], timeout=60) == list(range(30))


def test_a_task_that_catches_its_cancellation_returns_its_result(tmp_path):
    def tidy():
        try:
            (tmp_path / "begun").touch()
            until_exists(tmp_path / "never")
        except KeyboardInterrupt:
            return "so far"

    ref = call.remote(tidy)
    wait_until((tmp_path / "begun").exists)
    roost.cancel(ref)
    assert roost.get(ref, timeout=30) == "so far"
