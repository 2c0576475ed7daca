"""Tests that oversized or malformed input is refused clearly, and that the cluster carries on."""

import asyncio
import contextlib
import sys

import grpc
import pytest
import redis

from roost.core.model.spec import NO_FILE
from roost.internal.calls_pb2 import Answer, Call
from roost.internal.reports_pb2 import Report
from roost.rpc.call_errors import to_cluster_error
from roost.rpc.channels import open_aio_channel, token_metadata
from roost.rpc.discovery import discover_store
from roost.rpc.leader_client import LeaderClient
from roost.rpc.message_limits import MAX_MESSAGE_BYTES, in_batches
from roost.rpc.server import Server
from roost.store.cluster_store import ClusterStore
from roost.store.malformed_reports import REPORTS_KEPT, count_set_aside
from roost_gcs.call_streams import refusal_if_too_large
from roost_gcs.refusals import abort_on_refusal
from roost_gcs.report_intake import ReportIntake
from roost_gcs.stream_limits import MAX_OPEN_STREAMS, StreamLimiter
from tests.support.control_client import Control, cluster_file, shape
from tests.support.waiting import wait_until
from tests.virtual.cluster import VirtualCluster

HUGE = "x" * MAX_MESSAGE_BYTES
LOWER_LIMIT = """
import sys
if "roost_gcs" in sys.orig_argv:
    from roost.core.decide import demand_limits
    demand_limits.MAX_PENDING = 5
"""


@pytest.fixture(scope="module")
def cluster(start_module_cluster, tmp_path_factory):
    # The real limit would take many seconds to reach.
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(LOWER_LIMIT)
    file = cluster_file({"resources": {"CPU": 1}}, max_workers=0)
    return start_module_cluster(file, env={"PYTHONPATH": str(folder)})


@pytest.fixture(autouse=True)
def _no_tls_from_the_users_state_dir(monkeypatch, tmp_path):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path))


@pytest.fixture
def control(cluster):
    control = Control(cluster.address, cluster.token)
    with control.channel:
        yield control


@pytest.fixture
async def leader(cluster):
    """Give a running client of the leader, such as a raylet has."""
    store = await discover_store(cluster.address, cluster.token)
    client = LeaderClient(store, cluster.token)
    running = asyncio.ensure_future(client.run())
    yield client
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    await store.close()


def test_an_oversized_request_is_refused(cluster, control):
    with pytest.raises(grpc.RpcError, match="at most 1,048,576"):
        control.SubmitJob(command=["x" * 2**20])
    with pytest.raises(grpc.RpcError) as raised:
        control.SubmitJob(command=[HUGE])
    assert raised.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "a message is at most 64 MiB" in str(to_cluster_error(raised.value, cluster.address))
    assert not control.GetStatus().jobs


async def test_an_oversized_call_does_not_hold_up_its_neighbours(leader):
    calls = Call(list_nodes=True), Call(why=HUGE), Call(why=HUGE[1000:]), Call(list_nodes=True)
    answers = await asyncio.gather(*map(leader.call, calls), return_exceptions=True)
    assert [len(answer.status.nodes) for answer in answers[::3]] == [1, 1]
    assert "a message is at most 64 MiB" in str(answers[1])
    assert "at most 1,048,576" in str(answers[2])


def test_an_oversized_answer_becomes_a_refusal():
    small, large = Answer(number=1), Answer(number=2, job={"name": HUGE})
    assert refusal_if_too_large(small) is small
    assert (refusal_if_too_large(large).number, refusal_if_too_large(large).refusal.code) == (
        2,
        "RESOURCE_EXHAUSTED",
    )
    assert [len(batch) for batch in in_batches([small, small, large, small])] == [2, 1, 1]


def test_too_many_watchers_are_refused(control):
    watchers = [control.WatchEvents() for _ in range(MAX_OPEN_STREAMS)]
    try:
        assert all(next(watcher).sequence == 1 for watcher in watchers)
        with pytest.raises(grpc.RpcError, match="256 streams are open already") as raised:
            next(control.WatchEvents())
        assert raised.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert control.GetStatus().nodes
    finally:
        for watcher in watchers:
            watcher.cancel()


async def test_a_watcher_that_stops_reading_is_dropped():
    stream_limiter, dropped = StreamLimiter(max_open=1, stall_timeout_s=0.2), asyncio.Event()

    async def watch(request, context):
        async with abort_on_refusal(context):
            try:
                with stream_limiter.open(context) as send:
                    while True:
                        await send(b"x" * 2**16)
            finally:
                dropped.set()

    server, handlers = Server("t"), {"Watch": grpc.unary_stream_rpc_method_handler(watch)}
    server.grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", handlers)])
    await server.start()
    try:
        async with open_aio_channel(server.address) as one, open_aio_channel(server.address) as two:
            slow = one.unary_stream("/t/Watch")(b"", metadata=token_metadata("t"))
            await dropped.wait()
            # The stream stops counting at once, and its client learns why after the replies in
            # flight.
            assert await two.unary_stream("/t/Watch")(b"", metadata=token_metadata("t")).read()
            with pytest.raises(grpc.RpcError, match=r"not read for 0\.2 s") as raised:
                async for _ in slow:
                    pass
            assert raised.value.code() is grpc.StatusCode.ABORTED
    finally:
        await server.stop()


def test_malformed_reports_are_set_aside_and_counted(cluster, control):
    nonsense = [
        Report(node={"info": {"id": "n" * 10**5}}),
        Report(node={"info": {"id": "n", "resources": {"CPU": 2**63 - 1}}}),
        Report(node={"info": {"id": "never-joined"}, "number": 1, "applied_sequence": 10**6}),
    ]
    bodies = [b"\xff"] * 2000 + [b""] + [each.SerializeToString() for each in nonsense]
    prefix = f"roost:{{{(cluster.state_dir / 'cluster-id').read_text()}}}:"
    with redis.Redis.from_url((cluster.state_dir / "redis-url").read_text()) as client:
        with client.pipeline() as pipeline:
            for body in bodies:
                pipeline.xadd(f"{prefix}reports", {"b": body})
            pipeline.execute()
        wait_until(lambda: control.GetStatus().malformed_reports == len(bodies))
        kept = [fields for _, fields in client.xrange(f"{prefix}set-aside")]
        # The next leader will not meet them again.
        assert not {fields[b"b"] for _, fields in client.xrange(f"{prefix}reports")} & set(bodies)
    assert len(kept) == REPORTS_KEPT
    assert b"never joined" in kept[-1][b"problem"]
    assert f"{len(bodies):,} malformed reports set aside" in cluster.roost("status").stdout
    assert control.CreateGroup(bundles=[shape(CPU=1)]).group.state == "PENDING"
    assert [node.state for node in control.GetStatus().nodes] == ["ALIVE"]


DRIVER = """
import roost
roost.init()

@roost.remote
class Actor:
    def ping(self): pass

waiting = [roost.util.placement_group([{"GPU": 1}]) for _ in range(5)]
for attempt in (
    lambda: roost.get(roost.remote(lambda: 1).remote()),
    lambda: roost.get(Actor.remote().ping.remote()),
    lambda: roost.get(roost.util.placement_group([{"CPU": 1}]).ready()),
):
    try:
        attempt()
    except Exception as error:
        print(type(error).__name__, error)
"""


def test_a_driver_is_told_that_too_much_waits(cluster):
    errors = cluster.spawn(sys.executable, "-c", DRIVER).communicate(timeout=60)[0].splitlines()
    kinds = [line.split()[0] for line in errors if "5 actors, groups and classes" in line]
    assert kinds == ["TaskUnschedulableError", "ActorDiedError", "ValueError"]


async def test_a_replaced_leader_sets_nothing_aside(redis_url):
    store, state = await ClusterStore.connect(redis_url, "c"), VirtualCluster(NO_FILE).state
    later = state.sequence + 1
    await store.redis.command("XADD", store.key("log"), f"{later}-0", "b", "")
    member = Report(node={"info": {"id": "head"}})
    await store.send_report(member)
    await store.send_report(Report(node={"info": {"id": "newer"}, "applied_sequence": later}))
    async with contextlib.aclosing(ReportIntake(store, state).reports()) as reports:
        assert await anext(reports) == [member]
        await store.send_report(member)
        assert await anext(reports) == [member]
        assert await count_set_aside(store) == 0
    await store.close()
