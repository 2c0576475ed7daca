"""Tests that a request runs once, sees one config and ends, whatever a deployment's code does."""

import asyncio
import contextlib
import dataclasses
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.responses import StreamingResponse

import roost
from roost import serve
from roost.exceptions import RayActorError, RayError
from roost.serve._client import releases
from roost.serve._common.actor_names import ReleaseName, parse
from roost.serve._replica import actor
from roost.serve.exceptions import RayServeException
from tests.serve.deploying import NO_CPU, app_status, controller_pid, states_of
from tests.serve.web import Web, free_port
from tests.support.driving import cluster_of, driving, is_gone, node_id, raylet_pid, script
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    file = cluster_of({"CPU": 4}) | {"max_workers": 1}
    file["available_node_types"]["far"] = {"resources": {"CPU": 1, "far": 1}, "max_workers": 1}
    cluster = start_module_cluster(file)
    with driving(cluster):
        yield cluster


@pytest.fixture(scope="module", autouse=True)
def web(cluster):
    serve.start(http_options={"port": (port := free_port())})
    return Web(port)


class Nameless(Exception):
    def __str__(self):
        raise SystemExit("no text")


class Abort(BaseException): ...


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Empty(Exception):
    def __len__(self):
        return 0


ERRORS = {
    "nameless": Nameless,
    "abort": Abort,
    "frozen": lambda: Frozen(1),
    "empty": Empty,
    "unpicklable": lambda: ValueError(threading.Lock()),
    "interrupt": KeyboardInterrupt,
    "cancelled": asyncio.CancelledError,
    "generator exit": GeneratorExit,
}


@serve.deployment(ray_actor_options=NO_CPU)
class Subject:
    config = sickness = None

    def reconfigure(self, config):
        if config == "exit":
            sys.exit(3)
        if config in ERRORS:
            raise ERRORS[config]()
        self.config = config

    def check_health(self):
        if self.sickness:
            raise ERRORS[self.sickness]()

    async def __call__(self, request):
        if "raise" in request.query_params:
            raise ERRORS[request.query_params["raise"]]()
        return StreamingResponse(self.configs(request.query_params["until"]))

    async def configs(self, path):
        yield self.config
        while not os.path.exists(path):
            await asyncio.sleep(0.01)
        yield self.config

    async def both(self, folder):
        (folder / "begun").touch()
        return [each async for each in self.configs(folder / "go")]

    def call(self, function):
        return function(self)

    async def on_loop(self, function):
        return await function(self)

    def fail(self, name):
        raise ERRORS[name]()

    async def fail_async(self, name):
        raise ERRORS[name]()

    def fail_stream(self, name):
        yield 1
        raise ERRORS[name]()


def seen_by(handle):
    return handle.call.remote(lambda self: (os.getpid(), self.config)).result(timeout_s=60)


def test_a_config_changes_only_between_requests(web, tmp_path):
    go, handle = tmp_path / "go", serve.run(Subject.options(user_config="a").bind())
    pid, _ = seen_by(handle)
    unary, stream = handle.both.remote(tmp_path), handle.configs.options(stream=True).remote(go)
    with contextlib.closing(web.send(f"/?until={go}")) as client:
        response = client.getresponse()
        assert (next(stream), response.read(1)) == ("a", b"a")
        wait_until((tmp_path / "begun").exists)
        serve.run(Subject.options(user_config="b").bind(), _blocking=False)
        wait_until(lambda: "waits up to 20 s for its requests to end" in app_status().message)
        go.touch()
        assert (unary.result(), list(stream), response.read()) == (["a", "a"], ["a"], b"a")
    wait_until(lambda: app_status().status == "RUNNING")
    assert seen_by(handle) == (pid, "b")


def test_a_request_that_outlasts_the_wait_keeps_its_replica_and_holds_nothing_up(tmp_path):
    hasty = Subject.options(graceful_shutdown_timeout_s=0.1)
    handle = serve.run(hasty.options(user_config="a").bind())
    pid, _ = seen_by(handle)
    stream = handle.configs.options(stream=True).remote(tmp_path / "go")
    assert next(stream) == "a"
    serve.run(hasty.options(user_config="b").bind())
    assert seen_by(handle)[1] == "b"
    assert states_of("Subject") == {"RUNNING": 1, "STOPPING": 1}
    assert "stays until its requests have ended" in app_status().message
    (tmp_path / "go").touch()
    assert list(stream) == ["a"]
    wait_until(lambda: is_gone(pid))


def test_no_error_leaves_a_request_waiting_or_costs_the_replica(web):
    handle = serve.run(Subject.options(user_config="a").bind())
    before = seen_by(handle)
    for name in ERRORS:
        for method in (handle.fail, handle.fail_async):
            with pytest.raises(RayError):
                method.remote(name).result(timeout_s=60)
        with pytest.raises(RayError):
            list(handle.fail_stream.options(stream=True).remote(name))
        assert web.ask(f"/?raise={name.replace(' ', '+')}").status == 500
    assert seen_by(handle) == before


@pytest.mark.parametrize(("config", "cause"), [("nameless", "Nameless"), ("exit", r"exit\(3\)")])
def test_a_reconfigure_that_fails_oddly_fails_its_release(config, cause):
    handle = serve.run(Subject.options(user_config="good").bind())
    before = seen_by(handle)
    with pytest.raises(RuntimeError, match=f"could not be reconfigured: .*{cause}"):
        serve.run(Subject.options(user_config=config).bind())
    assert seen_by(handle) == before


def test_a_first_health_check_that_hangs_fails_the_start():
    @serve.deployment(ray_actor_options=NO_CPU, health_check_timeout_s=0.05)
    class Hangs:
        def check_health(self):
            threading.Event().wait()

    with pytest.raises(RuntimeError, match=r"check_health did not return in 0\.15 s"):
        serve.run(Hangs.options(max_constructor_retry_count=1).bind(), name="a", route_prefix=None)


def test_an_exit_in_a_child_task_ends_the_replica_and_a_stopped_loop_goes_on():
    async def stop(_):
        asyncio.get_running_loop().stop()
        await asyncio.sleep(0.01)
        return "on"

    async def exit_in_child(self):
        async def leave():
            sys.exit(1)

        self.child = asyncio.create_task(leave())
        await asyncio.Future()

    handle = serve.run(Subject.bind())
    assert handle.on_loop.remote(stop).result(timeout_s=60) == "on"
    pid, _ = seen_by(handle)
    with pytest.raises(RayActorError):
        handle.on_loop.remote(exit_in_child).result(timeout_s=60)
    assert seen_by(handle)[0] != pid


def test_plain_methods_and_health_checks_need_neither_the_loop_nor_its_executor():
    async def block(self):
        loop, self.blocked = asyncio.get_running_loop(), True
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, threading.Event().wait)
        threading.Event().wait()

    options = {"health_check_period_s": 0.05, "graceful_shutdown_timeout_s": 0.1}
    # The replica is kept by the next update, and must not sit out this period.
    serve.delete("default")
    serve.run(Subject.options(health_check_period_s=3600).bind())
    handle = serve.run(Subject.options(health_check_timeout_s=600, **options).bind())
    blocked = handle.on_loop.remote(block)
    handle.call.remote(lambda self: wait_until(lambda: hasattr(self, "blocked"))).result(
        timeout_s=60
    )
    handle.call.remote(lambda self: setattr(self, "sickness", "nameless")).result(timeout_s=60)
    with pytest.raises(RayActorError):
        blocked.result(timeout_s=60)


def test_a_request_whose_node_dies_as_it_arrives_runs_once(cluster, tmp_path):
    """The node's raylet is frozen first, so nothing that the replica says can leave the node."""

    class Freezes:
        """An argument that the replica unpickles after a request arrives, before it accepts it."""

        def __reduce__(self):
            return freeze_once, ()

    def freeze_once():
        if not (tmp_path / "frozen").exists():
            os.kill(raylet, signal.SIGSTOP)
            (tmp_path / "frozen").touch()
        return run

    def run(_):
        (tmp_path / f"ran {os.getpid()}").touch()
        return os.getpid()

    far = Subject.options(ray_actor_options={"resources": {"far": 1}})
    handle = serve.run(far.bind())
    raylet = raylet_pid(cluster, handle.call.remote(lambda _: node_id()).result())
    response = handle.call.remote(Freezes())
    try:
        wait_until((tmp_path / "frozen").exists)
        with pytest.raises(TimeoutError):
            response.result(timeout_s=0.2)
    finally:
        os.kill(raylet, signal.SIGKILL)
    second = response.result(timeout_s=60)
    assert [path.name for path in tmp_path.glob("ran *")] == [f"ran {second}"]


def test_a_request_that_is_confirmed_too_late_is_sent_again_and_runs_once():
    def count(self):
        self.runs = getattr(self, "runs", 0) + 1
        return self.runs

    class Late:
        """An argument whose unpickling sets the replica's confirmation timeout, at first to 0."""

        def __reduce__(self):
            return arrive, ()

    def arrive():
        actor.arrivals = getattr(actor, "arrivals", 0) + 1
        actor._BEGIN_TIMEOUT_S = 0 if actor.arrivals == 1 else 60
        return count

    assert serve.run(Subject.bind()).call.remote(Late()).result(timeout_s=60) == 1


def test_a_forked_child_can_use_handles_in_a_job_of_its_own(cluster):
    serve.run(Subject.options(user_config="a").bind())
    source = """
        import os
        import roost
        from roost import serve

        def ask():
            return serve.get_app_handle("default").call.remote(lambda self: self.config)

        roost.init()
        (parents := ask()).result()
        if not os.fork():
            roost.init()
            print(ask().result(timeout_s=60), flush=True)
            try:
                parents.result()
            except serve.exceptions.RayServeException as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(ask().result(timeout_s=60))
    """
    done = cluster.roost("run", script(cluster, source)[-1])
    first, refusal, last = done.stdout.splitlines()
    assert (first, last) == ("a", "a"), done.stderr
    assert "only the parent process gets its answer" in refusal


def test_a_clock_that_is_set_back_neither_reorders_nor_misdates_releases():
    controller = releases.find_controller()
    set_ahead = controller.__ray_call__.remote(lambda self: setattr(self, "_last_serial", 2**62))
    roost.get(set_ahead)
    serve.run(Subject.options(user_config="ahead").bind())
    os.kill(controller_pid(), signal.SIGKILL)
    before_s = time.time()
    assert seen_by(serve.run(Subject.options(user_config="back").bind()))[1] == "back"
    assert before_s <= app_status().last_deployed_time_s <= time.time()
    # A machine with no clock battery starts in 1970, so a release's time may be tiny.
    assert parse(str(early := ReleaseName("app", 5))) == early


def test_escapes_in_names_and_errors_do_not_reach_the_terminal():
    @serve.deployment(ray_actor_options=NO_CPU, max_constructor_retry_count=1)
    class Broken:
        def __init__(self):
            raise ValueError("\x1b[2J")

    attempts = [
        lambda: serve.run(Broken.bind(), name="broken", route_prefix=None),
        lambda: serve.get_app_handle("broken").remote().result(),
        lambda: serve.run(Subject.bind(), route_prefix="/\x1b[2J"),
        lambda: serve.get_app_handle("\x1b[2J"),
        lambda: serve.get_deployment_handle("\x1b[2J", "a", _check_exists=False).remote().result(),
    ]
    for attempt in attempts:
        with pytest.raises((RayServeException, ValueError), match=r"\\x1b\[2J") as raised:
            attempt()
        assert "\x1b" not in str(raised.value)


def test_a_proxy_on_every_node_is_not_granted_in_silence():
    with pytest.warns(UserWarning, match="EveryNode starts none on other nodes"):
        serve.start(proxy_location="EveryNode")
