"""Tests deployments, handles and the router, on one node."""

import asyncio
import contextlib
import io
import os
import pickle
import signal
import threading
from pathlib import Path

import numpy
import psutil
import pytest

import roost
from roost import serve
from roost.exceptions import ActorDiedError, RayTaskError
from roost.serve._common.actor_names import ReleaseName, ReplicaName
from roost.serve._common.messages import DeploymentId, RequestKind, RequestMetadata
from roost.serve._control.actor_wrappers import ReleaseWrapper, ReplicaWrapper
from roost.serve._control.state import DeploymentReplica, DeploymentState, ReleaseState
from roost.serve._routing import subscriptions
from roost.serve._routing.router import Router
from roost.serve.exceptions import BackPressureError, RayServeException, RequestCancelledError
from tests.serve.deploying import NO_CPU, Probe, answers, app_status, serving, states_of
from tests.support.driving import Caller, call, cluster_of, is_gone, until_exists
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", autouse=True)
def cluster(start_module_cluster):
    cluster = start_module_cluster(cluster_of({"CPU": 4}))
    with serving(cluster):
        yield cluster
        serve.shutdown()


@serve.deployment(ray_actor_options=NO_CPU)
def double(n):
    return 2 * n


@serve.deployment(ray_actor_options=NO_CPU, max_ongoing_requests=2, max_queued_requests=20)
class Worker:
    async def __init__(self, parts, weights):
        await asyncio.sleep(0)
        self.parts, self.weights = parts, weights
        self.name = serve.get_replica_context().deployment
        self.ongoing = self.most = self.cancelled = 0

    async def __call__(self, n):
        return await self.parts["doubles"][1].remote(self.parts["doubles"][0].remote(n))

    async def sibling(self, n):
        return await serve.get_deployment_handle("double").remote(n)

    def describe(self):
        self.weights += 1
        return self.name, self.weights.sum(), self.most, self.cancelled

    def count(self, n):
        yield from range(n)

    async def count_and_fail(self, n):
        for item in range(n):
            yield item
        raise KeyError("no more")

    def fail(self, error):
        raise error

    async def hold(self, began=None, seconds=600):
        self.ongoing += 1
        self.most = max(self.most, self.ongoing)
        try:
            if began:
                Path(began).touch()
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.ongoing -= 1


@pytest.fixture(scope="module")
def worker():
    parts = {"doubles": (double.bind(), double.bind())}
    return serve.run(Worker.bind(parts, numpy.zeros(100_000)), name="work", route_prefix=None)


def test_bound_deployments_arrive_as_handles_at_any_depth(worker):
    assert worker.remote(3).result() == 12
    assert worker.__call__.remote(0).result() == 0
    assert worker.sibling.remote(n=4).result() == 8
    assert worker.describe.remote().result()[0] == "Worker"
    status = app_status("work")
    assert (status.status, status.message) == ("RUNNING", "")
    assert {name: each.status for name, each in status.deployments.items()} == dict.fromkeys(
        ["double", "double_1", "Worker"], "HEALTHY"
    )


def test_handles_are_found_by_name_and_travel(worker):
    assert serve.get_app_handle("work").remote(1).result() == 4
    assert {serve.get_app_handle("work"), worker} == {worker} != {worker.describe}
    handle = pickle.loads(pickle.dumps(serve.get_deployment_handle("double_1", "work")))
    assert roost.get(call.remote(lambda: handle.remote(5).result())) == 10
    assert worker.options(method_name="sibling").remote(roost.put(2)).result() == 4
    assert roost.get(handle.remote(6)._to_object_ref_sync()) == 12
    with pytest.raises(RayServeException, match="'other' does not exist"):
        serve.get_app_handle("other")
    with pytest.raises(KeyError, match="work/other does not exist"):
        serve.get_deployment_handle("other", "work")


async def test_a_response_can_be_awaited_twice_and_passed_on(worker):
    response = worker.remote(1)
    assert await asyncio.gather(response, worker.remote(n=response)) == [4, 16]
    assert await response == response.result() == 4
    assert [n async for n in worker.count.options(stream=True).remote(3)] == [0, 1, 2]


def test_what_a_replica_prints_reaches_the_driver_that_deployed_it():
    # capsys would lose what another thread writes while it is read.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        serve.run(Probe.bind()).call.remote(lambda _: print("ring")).result()
        wait_until(lambda: "ring" in printed.getvalue())


def test_a_stream_gives_its_items_and_then_its_error(worker):
    streams = worker.options(stream=True)
    assert list(streams.count.remote(3)) == [0, 1, 2]
    items = streams.count_and_fail.remote(2)
    assert (next(items), next(items)) == (0, 1)
    with pytest.raises(KeyError, match="no more"):
        next(items)
    with pytest.raises(TypeError, match="stream=True"):
        worker.count.remote(3).result()
    with pytest.raises(TypeError, match="is not a generator"):
        next(streams.describe.remote())


@pytest.mark.parametrize("error", [ValueError("x"), TimeoutError("x"), ActorDiedError("x")])
def test_a_methods_error_reaches_the_caller_and_whatever_needs_the_result(worker, error):
    failed = worker.fail.remote(error)
    for response in (failed, worker.remote(failed)):
        with pytest.raises(type(error), match="in fail") as raised:
            response.result(timeout_s=60)
        assert isinstance(raised.value, RayTaskError)
        assert "work/Worker.fail() raised" in str(raised.value)
        assert "_user_code.py" not in str(raised.value)


def test_a_bad_call_names_its_fault_and_keeps_no_slot(worker):
    for _ in range(3):
        with pytest.raises(RayServeException, match=r"'nothing' does not exist.*'describe'"):
            worker.nothing.remote().result()
        with pytest.raises(TypeError, match="could not serialize"):
            worker.remote(threading.Lock()).result()
        with pytest.raises(RuntimeError, match="StopIteration"):
            worker.fail.remote(StopIteration()).result()
    with pytest.raises(RayServeException, match="cannot be serialized"):
        worker.remote([worker.remote(1)]).result()
    with pytest.raises(NotImplementedError, match="session_id"):
        worker.options(session_id="a")


def test_the_queue_is_bounded_and_requests_can_be_cancelled(worker, tmp_path):
    running = [worker.hold.remote(tmp_path / str(n)) for n in range(2)]
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    wait_until(lambda: all(each._routing.done() for each in running))
    queued = [worker.hold.remote(tmp_path / "queued") for _ in range(20)]
    with pytest.raises(BackPressureError, match="max_queued_requests=20"):
        worker.remote(1).result()
    with pytest.raises(TimeoutError, match="work/Worker has no replica with room"):
        queued[0].result(timeout_s=0.01)
    for response in queued + running:
        response.cancel()
        with pytest.raises(RequestCancelledError):
            response.result()
    wait_until(lambda: worker.describe.remote().result()[3] == 2)
    assert not (tmp_path / "queued").exists()


def test_max_ongoing_requests_holds_across_callers(worker):
    def send():
        return len([each.result() for each in [worker.hold.remote(None, 0.02) for _ in range(10)]])

    callers = [call.options(max_calls=1).remote(send) for _ in range(3)]
    assert (send(), roost.get(callers)) == (10, [10, 10, 10])
    assert worker.describe.remote().result()[2] == 2


def is_answered(response):
    with contextlib.suppress(TimeoutError):
        return response.result(timeout_s=0)


def test_only_a_request_that_has_begun_is_lost_with_its_replica(tmp_path):
    def hang(self):
        (tmp_path / str(os.getpid())).touch()
        until_exists(tmp_path / "never")

    handle = serve.run(Probe.options(num_replicas=2).bind())
    begun = handle.call.remote(hang)
    busy = int(wait_until(lambda: list(tmp_path.iterdir()))[0].name)
    os.kill(busy, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(busy).status() == psutil.STATUS_STOPPED)
    # With the other at its limit, some of these go to the stopped one, which never reads them.
    unread = [handle.pid.remote() for _ in range(12)]
    wait_until(lambda: any(map(is_answered, unread)))
    os.kill(busy, signal.SIGKILL)
    with pytest.raises(ActorDiedError):
        begun.result()
    assert busy not in {each.result() for each in unread}
    assert busy not in answers(handle.pid, 2)


def test_a_sick_replica_is_replaced_and_a_busy_one_is_not(cluster, tmp_path):
    @serve.deployment(ray_actor_options=NO_CPU, health_check_period_s=0.05)
    class Patient(Probe.func_or_class):
        sick, checks = False, 0

        def check_health(self):
            self.checks += 1
            if self.sick:
                raise OSError("the database has gone")

        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    def until_checked(self):
        enough = self.checks + 5
        return wait_until(lambda: self.checks > enough) and os.getpid()

    handle = serve.run(Patient.bind())
    first = handle.call.remote(until_checked).result()
    handle.call.remote(lambda self: setattr(self, "sick", True)).result()
    wait_until(lambda: handle.pid.remote().result() != first)
    wait_until(lambda: is_gone(first))
    assert (tmp_path / str(first)).exists()
    (sick,) = [
        each
        for each in cluster.status()["actors"]
        if "/Patient#replica" in each["name"] and each["failed"]
    ]
    assert sick["cause"] == "UNHEALTHY" and "OSError: the database has gone" in sick["error"]
    polls = [
        each for each in cluster.json("tasks", sick["id"])["summary"] if "models" in each["name"]
    ]
    assert [(each["failed"], each["cancelled"]) for each in polls] == [(0, 1)]


def test_reconfiguring_and_scaling_restart_nothing_but_a_plain_rerun_does():
    def seen(self):
        return os.getpid(), self.config

    handle = serve.run(Probe.options(user_config={"k": 1}).bind())
    pid, config = handle.call.remote(seen).result()
    assert config == {"k": 1}
    reconfigured = Probe.options(user_config={"k": 2}, num_replicas=2, max_ongoing_requests=9)
    serve.run(reconfigured.bind())
    assert str(states_of()) == "{'RUNNING': 2}"
    assert pid in (pids := answers(handle.pid, 2))
    assert handle.call.remote(seen).result()[1] == {"k": 2}
    with pytest.raises(RuntimeError, match="no such threshold"):
        serve.run(reconfigured.options(user_config="broken").bind())
    wait_until(lambda: states_of() == {"RUNNING": 2})
    assert answers(handle.pid, 2) == pids
    serve.run(reconfigured.bind())
    serve.run(reconfigured.bind())
    assert answers(handle.pid, 2).isdisjoint(pids)


def test_it_scales_up_from_zero_and_back(tmp_path):
    scaling = {"min_replicas": 0, "max_replicas": 3, "target_ongoing_requests": 1}
    scaling |= {"upscale_delay_s": 0, "downscale_delay_s": 0.2, "look_back_period_s": 0.5}
    probe = Probe.options(autoscaling_config=scaling | {"metrics_interval_s": 0.1})
    handle = serve.run(probe.options(max_ongoing_requests=1).bind(), name="a", route_prefix=None)
    assert states_of(app="a") == {}
    held = [handle.call.remote(lambda _: until_exists(tmp_path / "go")) for _ in range(5)]
    wait_until(lambda: states_of(app="a") == {"RUNNING": 3})
    (tmp_path / "go").touch()
    assert [each.result() for each in held] == [None] * 5
    wait_until(lambda: states_of(app="a") == {})
    assert handle.remote().result() == "v1"


def test_a_request_that_no_replica_can_ever_answer_says_so():
    huge = Probe.options(autoscaling_config={"min_replicas": 0}, ray_actor_options={"num_cpus": 64})
    told = "requests to huge/Probe cannot be answered, as its replicas wait: NO_NODE_TYPE"
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        response = serve.run(huge.bind(), name="huge", route_prefix=None).remote()
        wait_until(lambda: told in printed.getvalue())
    with pytest.raises(TimeoutError, match="NO_NODE_TYPE"):
        response.result(timeout_s=0)
    serve.delete("huge")
    with pytest.raises(RayServeException, match="does not exist"):
        response.result()


def test_a_constructor_that_exits_keeps_its_words():
    probe = Probe.options(max_constructor_retry_count=1)
    with pytest.raises(RuntimeError, match=r"sys\.exit\('no such file'\)"):
        serve.run(probe.bind("exits"), name="exits", route_prefix=None)


def test_a_replica_lingers_for_the_wait_that_it_is_given():
    probe = Probe.options(graceful_shutdown_wait_loop_s=600, graceful_shutdown_timeout_s=1200)
    pid = serve.run(probe.bind(), name="lingers", route_prefix=None).pid.remote().result()
    serve.delete("lingers", _blocking=False)
    serve.run(Probe.bind(), name="prompt", route_prefix=None)
    serve.delete("prompt")
    assert states_of(app="lingers") == {"STOPPING": 1}
    os.kill(pid, signal.SIGKILL)
    serve.delete("lingers")


async def test_requests_that_wait_for_the_first_targets_are_bounded(monkeypatch):
    async def silent(key):
        yield await asyncio.Future()

    monkeypatch.setattr(subscriptions, "subscribe", silent)
    router = Router(DeploymentId("app", "D"), max_queued=1)
    sent = [
        asyncio.create_task(router.send(RequestMetadata(RequestKind.UNARY), (), {}))
        for _ in range(1001)
    ]
    with pytest.raises(BackPressureError, match="num_queued_requests=1000"):
        await sent.pop()
    router.close()
    errors = await asyncio.gather(*sent, return_exceptions=True)
    assert {str(error) for error in errors} == {"the deployment app/D does not exist"}


async def test_a_replica_is_stopped_even_if_its_release_died_before_handing_it_over():
    async def creation():
        raise ActorDiedError("the release was retired")

    # No controller takes this for a replica's name, so only the wrapper can end the actor.
    name = ReplicaName(DeploymentId("app", "D"), "version", "id")
    actor = Caller.options(name=str(name), namespace="other", num_cpus=0).remote()
    pid = await actor.call.remote(os.getpid)
    ReplicaWrapper(
        DeploymentState(name.deployment), DeploymentReplica(name), creation(), lambda: None
    ).stop()
    await asyncio.to_thread(wait_until, lambda: is_gone(pid))


async def test_specs_that_the_controller_cannot_unpickle_fail_their_release():
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    @roost.remote(num_cpus=0)
    class FakeRelease:
        def plans(self):
            return Unreadable()

        def why(self):
            return None

    release = ReleaseState(ReleaseName("app", 1), None)
    wrapper = ReleaseWrapper(release, FakeRelease.remote(), lambda: None)
    assert "no number" in await asyncio.to_thread(wait_until, lambda: release.failure)
    await wrapper.retire()


def test_a_deleted_application_finishes_its_requests_and_takes_no_more(tmp_path):
    def slow(self):
        (tmp_path / "began").touch()
        until_exists(tmp_path / "go")
        return "done"

    handle = serve.run(Probe.bind(), name="gone", route_prefix=None)
    response = handle.call.remote(slow)
    wait_until((tmp_path / "began").exists)
    serve.delete("gone", _blocking=False)
    assert (app_status("gone").status, states_of(app="gone")) == ("DELETING", {"STOPPING": 1})
    (tmp_path / "go").touch()
    assert response.result() == "done"
    serve.delete("gone")
    assert "gone" not in serve.status().applications
    with pytest.raises(RayServeException, match="gone/Probe does not exist"):
        handle.remote().result()
    serve.run(Probe.bind("again"), name="gone", route_prefix=None)
    assert handle.remote().result() == "again"
