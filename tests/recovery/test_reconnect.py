"""A remote driver's job outlives its connection, which a relay here breaks in every way."""

import contextlib
import hashlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import psutil
import pytest

import roost
from roost import exceptions
from roost.internal.raylet_pb2 import Frame, StreamStart
from roost.internal.raylet_pb2_grpc import RayletStub
from roost.protocol import resumable
from roost.rpc.channels import open_channel, token_metadata
from roost.sdk.client import link_state, runtime
from roost.system.errors import Unavailable
from roost.util import placement_group, placement_group_table, remove_placement_group
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from roost_cli.control import client
from tests.recovery.relay import DOWN, UP, Relay
from tests.support.certificates import Authority
from tests.support.driving import (
    call,
    cluster_of,
    driving,
    is_all_free,
    script,
    stored_blobs,
    until_exists,
)
from tests.support.waiting import wait_until

MB = 2**20
HOLDS_AN_ACTOR = """
    import sys, time, roost
    from roost.sdk.client import grpc_transport

    # The raylet cannot then tell that this process is on its machine.
    grpc_transport.process_identity = lambda pid: ""
    actor = roost.remote(num_cpus=1)(type("Echo", (), {"echo": lambda self, x: x})).remote()
    roost.get(actor.echo.remote(0))
    print(roost.get_runtime_context().get_job_id())
    for line in sys.stdin:
        print(eval(line))
"""


@roost.remote
class Ledger:
    def __init__(self):
        self.entries = []

    def add(self, entry, padding=b""):
        self.entries.append(entry)

    def say(self, entry):
        print("entry", "." * 300, entry)

    def read(self):
        return self.entries


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 2}))


@pytest.fixture
def relay(cluster):
    with contextlib.closing(Relay(cluster.address)) as relay:
        yield relay


def through(relay, cluster, **options):
    far = SimpleNamespace(address=relay.address, token=cluster.token, folder=cluster.folder)
    return driving(far, by="grpc", **options)


@pytest.fixture
def job(cluster, relay):
    with through(relay, cluster):
        yield
        relay.mend()


def laptop(cluster, relay, **variables):
    """Start a driver that holds an actor, and evaluates each line that it is sent."""
    env = {"ROOST_ADDRESS": relay.address, "TMPDIR": str(cluster.folder), **variables}
    driver = cluster.spawn(*script(cluster, HOLDS_AN_ACTOR), env=env, stdin=-1, bufsize=1)
    driver.job_id = driver.stdout.readline().strip()
    assert driver.job_id, driver.communicate()
    return driver


def job_of(cluster, driver):
    return next(job for job in cluster.status()["jobs"] if job["id"] == driver.job_id)


def evaluate(driver, expression):
    driver.stdin.write(expression + "\n")
    return driver.stdout.readline().strip()


def is_idle(cluster):
    nodes = cluster.status()["nodes"]
    return all(node["available"] == node["total"] for node in nodes) and not stored_blobs(cluster)


def go_away(relay):
    relay.refuse()
    wait_until(lambda: runtime.session().is_quiet)


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_calls_and_output_come_once_and_in_order_through_many_drops(job, relay, direction, capfd):
    ledger = Ledger.remote()
    relay.after(40_001, direction, relay.reset, repeat=True)
    refs = [(ledger.add.remote(n, bytes(300)), ledger.say.remote(n))[1] for n in range(400)]
    roost.get(refs)
    assert roost.get(ledger.read.remote()) == list(range(400))
    assert relay.connections > 2
    printed = []
    wait_until(lambda: printed.append(capfd.readouterr().out) or " 399" in "".join(printed))
    assert [int(line.split()[-1]) for line in "".join(printed).splitlines()] == list(range(400))


@pytest.mark.parametrize("fault", ["half_open", "black_hole"])
def test_a_driver_comes_back_while_the_raylet_believes_in_its_last_stream(
    job, relay, fault, monkeypatch
):
    monkeypatch.setattr(link_state, "SILENCE_TIMEOUT_S", 2)
    ledger = Ledger.remote()
    roost.get(ledger.add.remote(0))
    getattr(relay, fault)()
    relay.mend()
    for n in range(1, 50):
        ledger.add.remote(n)
    assert roost.get(ledger.read.remote(), timeout=20) == list(range(50))


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_large_value_gets_through_though_no_connection_lasts_for_all_of_it(
    cluster, job, relay, direction
):
    data = os.urandom(40 * MB)
    relay.after(9 * MB + 7, direction, relay.reset, repeat=True)
    ref = roost.put(data)
    digest = call.remote(lambda data: hashlib.sha256(data).digest(), ref)
    assert roost.get(digest) == hashlib.sha256(data).digest()
    assert roost.get(ref) == data
    assert relay.connections > 4
    del ref
    wait_until(lambda: not stored_blobs(cluster))


def test_a_drop_at_any_point_of_init_starts_one_job(cluster, relay):
    with through(relay, cluster):
        carried = dict(relay.carried_bytes)
    points = [(way, size * n // 5) for way, size in carried.items() for n in range(1, 5)]
    known = {job["id"] for job in cluster.status()["jobs"]}
    for direction, size_bytes in points:
        dropped = relay.after(size_bytes, direction, relay.reset)
        with through(relay, cluster):
            assert roost.get(roost.put(7)) == 7
        assert dropped.is_set()
    jobs = [job for job in cluster.status()["jobs"] if job["id"] not in known]
    assert len(jobs) == len(points)


def test_an_upload_of_an_environment_a_generator_and_questions_resume(cluster, relay, tmp_path):
    (tmp_path / "data").write_bytes(data := os.urandom(3 * MB))

    @roost.remote
    def pieces():
        with open("data", "rb") as file:
            yield from iter(lambda: file.read(10_000), b"")

    dropped = relay.after(2 * MB, UP, relay.reset)
    with through(relay, cluster, runtime_env={"working_dir": str(tmp_path)}):
        assert dropped.is_set()
        relay.after(700_001, DOWN, relay.reset, repeat=True)
        assert b"".join(roost.get(item) for item in pieces.remote()) == data
        for n, direction in enumerate((UP, DOWN)):
            dropped = relay.after(40, direction, relay.reset)
            # A second effect of this call would be refused, as the name is taken by then.
            assert placement_group([{"CPU": 0.1}], name=f"once-{n}").wait(30)
            assert dropped.is_set()


def test_group_calls_that_are_sent_ahead_keep_their_order(job, relay):
    bundles = [{"CPU": 0.01}]
    wait_until(is_all_free)
    remove_placement_group(placement_group(bundles))
    go_away(relay)
    groups = [placement_group(bundles) for _ in range(20)]
    for group in groups[:10]:
        remove_placement_group(group)
    assert not groups[-1].wait(0.1)
    relay.mend()
    relay.after(1500, UP, relay.reset)
    inside = PlacementGroupSchedulingStrategy(groups[-1])
    assert roost.get(call.options(num_cpus=0.01, scheduling_strategy=inside).remote(int)) == 0
    states = [placement_group_table(group)["state"] for group in groups]
    assert states == ["REMOVED"] * 10 + ["CREATED"] * 10


@pytest.mark.parametrize("fault", ["refuse", "black_hole"])
def test_timeouts_hold_while_the_link_is_lost(job, relay, fault, tmp_path):
    large, unfinished = roost.put(bytes(8 * MB)), call.remote(until_exists, tmp_path / "go")
    relay.after(2 * MB, DOWN, getattr(relay, fault))
    for ref in (large, unfinished):
        with pytest.raises(exceptions.GetTimeoutError):
            roost.get(ref, timeout=0.2)
    assert roost.wait([call.remote(int)], timeout=0)[0] == []
    (tmp_path / "go").touch()
    relay.mend()
    relay.reset()
    assert roost.get([large, unfinished]) == [bytes(8 * MB), None]


def test_calls_wait_once_the_queue_is_full_and_timed_waits_do_not(job, relay, monkeypatch):
    monkeypatch.setattr(link_state, "_MAX_UNSENT_BYTES_WHILE_QUIET", MB)
    monkeypatch.setattr(resumable, "WINDOW_BYTES", MB)
    ledger, refs = Ledger.remote(), []
    roost.get(ledger.read.remote())
    go_away(relay)
    with ThreadPoolExecutor() as pool:
        calls = (ledger.add.remote(n, bytes(50_000)) for n in range(100))
        sending = pool.submit(lambda: [refs.append(ref) for ref in calls])
        try:
            wait_until(lambda: runtime.session().transport._state.is_full)
            with pytest.raises(exceptions.GetTimeoutError):
                roost.get(refs[0], timeout=0.2)
            assert not sending.done()
        finally:
            relay.mend()
    assert roost.get(ledger.read.remote()) == list(range(100))


def test_shutdown_delivers_the_calls_that_were_made_while_away(cluster, relay):
    with through(relay, cluster, namespace="kept"):
        ledger = Ledger.options(name="ledger", lifetime="detached").remote()
        roost.get(ledger.read.remote())
        go_away(relay)
        ledger.add.remote("last")
        threading.Timer(0.5, relay.mend).start()
    with driving(cluster, namespace="kept"):
        ledger = roost.get_actor("ledger")
        assert wait_until(lambda: roost.get(ledger.read.remote())) == ["last"]
        roost.kill(ledger)


@pytest.mark.parametrize("last_line", ["sys.exit()", "1 / 0"])
def test_a_driver_that_exits_frees_everything_though_its_link_drops_then(cluster, relay, last_line):
    driver = laptop(cluster, relay, ROOST_RECONNECT_GRACE_S="600")
    dropped = relay.after(60, UP, relay.reset)
    driver.communicate(last_line + "\n")
    assert dropped.is_set()
    wait_until(lambda: is_idle(cluster))
    job = job_of(cluster, driver)
    assert (job["state"], job["error"][:17]) == {
        "sys.exit()": ("ENDED", ""),
        "1 / 0": ("FAILED", "ZeroDivisionError"),
    }[last_line]


def test_ctrl_c_works_while_away_and_status_shows_that_the_driver_is(cluster, relay):
    driver = laptop(cluster, relay, RAY_CLIENT_RECONNECT_GRACE_PERIOD="600")
    relay.refuse()
    assert evaluate(driver, "(ref := actor.echo.remote(1)) and 'sent'") == "sent"
    assert "trying to reconnect for 600 s" in driver.stderr.readline()
    driver.stdin.write("print('waiting') or roost.get(ref)\n")
    assert driver.stdout.readline() == "waiting\n"
    driver.send_signal(signal.SIGINT)
    assert driver.wait(30) == -signal.SIGINT
    wait_until(lambda: job_of(cluster, driver)["driver_away"])
    assert "RUNNING, driver away" in cluster.roost("status").stdout
    assert f"The driver is away from job {driver.job_id}" in cluster.roost("why").stdout
    assert cluster.roost("cancel", driver.job_id).returncode == 0


def test_a_silent_driver_is_shown_as_away_but_keeps_a_connection_that_works(cluster, relay):
    driver = laptop(cluster, relay, ROOST_RECONNECT_GRACE_S="0")
    # A call through PyDLL holds the GIL, and this one returns when a line comes.
    driver.stdin.write("print('held') or __import__('ctypes').PyDLL(None).read(0, bytes(9), 9)\n")
    assert driver.stdout.readline() == "held\n"
    wait_until(lambda: job_of(cluster, driver)["driver_away"])
    assert evaluate(driver, "") == "1"
    wait_until(lambda: not job_of(cluster, driver)["driver_away"])
    assert driver.communicate("roost.get(actor.echo.remote(7))\n")[0] == "7\n"


def test_a_script_that_ends_with_calls_undelivered_says_so(cluster, relay):
    driver = laptop(cluster, relay, ROOST_RECONNECT_GRACE_S="4")
    relay.refuse()
    said = driver.communicate("actor.echo.remote(1)\n")[1]
    assert "the last calls may not have been made: the cluster at" in said
    wait_until(lambda: is_idle(cluster))


def test_a_driver_that_stays_away_loses_its_job_and_is_told(cluster, relay):
    driver = laptop(cluster, relay, ROOST_RECONNECT_GRACE_S="1")
    relay.refuse()
    said = driver.communicate("roost.get(actor.echo.remote(1))\n")[1]
    assert "DriverConnectionError: the cluster at 127.0.0.1" in said
    assert "was out of reach for 1 s, so this job has ended" in said
    wait_until(lambda: is_idle(cluster))
    assert job_of(cluster, driver)["detail"] == "its driver's connection was lost for 1 s"


def test_a_paused_driver_resumes_or_hears_that_it_was_away_too_long(cluster, relay):
    drivers = [laptop(cluster, relay, ROOST_RECONNECT_GRACE_S=grace) for grace in ("600", "1")]
    in_time, late = drivers
    for driver in drivers:
        driver.send_signal(signal.SIGSTOP)
    try:
        relay.reset()
        wait_until(lambda: job_of(cluster, late)["state"] == "ENDED")
    finally:
        for driver in drivers:
            driver.send_signal(signal.SIGCONT)
    assert in_time.communicate("roost.get(actor.echo.remote(7))\n")[0] == "7\n"
    assert "DriverConnectionError" in late.communicate("roost.get(actor.echo.remote(7))\n")[1]


def test_a_job_that_was_cancelled_meanwhile_says_so(cluster, job, relay):
    large = roost.put(bytes(MB))
    go_away(relay)
    assert cluster.roost("cancel", roost.get_runtime_context().get_job_id()).returncode == 0
    wait_until(lambda: not stored_blobs(cluster))
    relay.mend()
    with pytest.raises(exceptions.RaySystemError, match="this job has ended: it was cancelled"):
        roost.get(large)


def test_a_session_is_resumed_only_with_its_key_and_the_token(cluster, job):
    key = runtime.session().transport._state._start.session_key
    for token, given, status in (
        ("wrong", key, "UNAUTHENTICATED"),
        (cluster.token, roost.get_runtime_context().get_job_id(), "NOT_FOUND"),
        (cluster.token, "", "INVALID_ARGUMENT"),
    ):
        first = Frame(start=StreamStart(session_key=given, resumes=True))
        with open_channel(cluster.address) as channel, pytest.raises(grpc.RpcError) as raised:
            next(RayletStub(channel).Attach(iter([first]), metadata=token_metadata(token)))
        assert raised.value.code().name == status
    assert roost.get(call.remote(int)) == 0


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_bad_grace_period_is_named(cluster, relay, monkeypatch, text):
    monkeypatch.setenv("ROOST_RECONNECT_GRACE_S", text)
    with pytest.raises(ValueError, match="ROOST_RECONNECT_GRACE_S must be a number of seconds"):
        through(relay, cluster).__enter__()


def test_submit_shows_each_line_once_through_drops(cluster, relay):
    relay.after(50_001, DOWN, relay.reset, repeat=True)
    env = {"ROOST_ADDRESS": relay.address}
    done = cluster.roost("submit", "--", "seq", "40000", env=env)
    assert done.stdout.split() == [str(n + 1) for n in range(40_000)], done.stderr
    assert relay.connections > 4


def test_following_a_job_keeps_trying_for_the_grace_period(cluster, relay, monkeypatch):
    monkeypatch.setattr(client, "RETRY_TIMEOUT_S", 0)
    control = client.ControlClient(relay.address, cluster.token)
    with contextlib.closing(control):
        control.status()
        relay.refuse()
        with pytest.raises(Unavailable):
            control.status()
        threading.Timer(0.5, relay.mend).start()
        with control.following():
            assert control.status().nodes


def test_under_tls_a_driver_resumes_and_hears_at_once_of_a_raylet_that_restarted(
    start_cluster, tmp_path
):
    issued = Authority(tmp_path).issue("node")
    cluster = start_cluster(cluster_of({"CPU": 1}), env=issued.env)
    with contextlib.closing(Relay(cluster.address)) as relay:
        driver = laptop(cluster, relay, ROOST_RECONNECT_GRACE_S="600")
        # A later connection has the settings of the first.
        assert evaluate(driver, "__import__('os').environ.clear()") == "None"
        relay.reset()
        assert evaluate(driver, "roost.get(actor.echo.remote(7))") == "7"
        psutil.Process(cluster.status()["nodes"][0]["pid"]).kill()
        said = driver.communicate("roost.get(actor.echo.remote(7))\n", timeout=60)[1]
    assert "has gone away: its raylet has started again, and this job has ended" in said
