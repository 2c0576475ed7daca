"""Tests two raylets' messaging over real gRPC, through a loopback proxy that cuts connections."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest

from roost import protocol as p
from roost.internal.calls_pb2 import Answer
from roost.internal.raylet_pb2_grpc import add_RayletServicer_to_server
from roost.rpc.server import Server
from roost_raylet.background import Background
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.servicer import RAYLET, Servicer

TOKEN = "token"
BLOBS = SimpleNamespace(object_store=SimpleNamespace(is_behind=False))
CUT_AFTER_BYTES = 1_500_000


class SilentLeader:
    def call(self, call):
        return asyncio.get_running_loop().create_future()


class ForgetfulLeader:
    async def call(self, call):
        return Answer()


@contextlib.asynccontextmanager
async def cutting_proxy(target, cuts):
    async def copy(reader, writer):
        copied = 0
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while copied < CUT_AFTER_BYTES and (data := await reader.read(2**16)):
                writer.write(data)
                copied += len(data)
        if copied >= CUT_AFTER_BYTES:
            cuts.append(copied)

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*target.split(":"))
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as proxy:
        yield f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"


@pytest.fixture
async def pair():
    background, cuts, nodes = Background(), [], []
    async with contextlib.AsyncExitStack() as stack:
        for name in "ab":
            server, servicer = Server(TOKEN), Servicer()
            add_RayletServicer_to_server(servicer, server.grpc)
            await server.start(RAYLET)
            stack.push_async_callback(server.stop)
            address = await stack.enter_async_context(cutting_proxy(server.address, cuts))
            nodes.append(Peers(p.node_ref(name, address), TOKEN, SilentLeader(), background))
            servicer.serve_for(SimpleNamespace(peers=nodes[-1], blobs=BLOBS))
        stack.push_async_callback(background.stop)
        yield *nodes, cuts


async def test_messages_arrive_once_and_in_order_across_cut_connections(pair):
    a, b, cuts = pair
    received = []
    b.routing.handlers[p.Put] = lambda sender, put: received.append(int(put.id))
    for n in range(600):
        a.send(b.me, p.Put(str(n), p.Value(bytes(10_000))))
        if n % 7 == 0:
            await asyncio.sleep(0)
    await a.ask(b.me, p.Ping())
    assert received == list(range(600))
    assert len(cuts) >= 3


async def test_a_later_node_at_the_same_address_gets_nothing_meant_for_an_earlier_one(pair):
    a, b, _ = pair
    earlier, received = p.node_ref("earlier", p.address_of(b.me)), []
    b.routing.handlers[p.Borrow] = lambda sender, borrow: received.append(borrow)
    a.send(earlier, p.Borrow("x"))
    asked = asyncio.ensure_future(a.ask(earlier, p.Ping()))
    for _ in range(5):
        await a.ask(b.me, p.Ping())
    a.record_death(earlier, "it was silent")
    with pytest.raises(NodeGone, match="node earlier died: it was silent"):
        await asked
    assert not received


async def test_a_node_that_stops_without_answering_is_found_dead_though_its_process_lives(pair):
    a, b, _ = pair
    a._leader, heard = ForgetfulLeader(), asyncio.Event()

    async def never_answer(question):
        heard.set()
        await asyncio.Event().wait()

    b.routing.answerers[p.Ping] = never_answer
    asked = asyncio.ensure_future(a.ask(b.me, p.Ping()))
    await heard.wait()
    b.stop()
    with pytest.raises(NodeGone, match="no longer in the cluster"):
        await asked


@pytest.mark.parametrize("has_ended_its_work", [False, True])
async def test_a_dead_node_may_have_begun_a_task_unless_it_said_that_its_work_had_ended(
    pair, has_ended_its_work
):
    home, host, _ = pair
    await home.ask(host.me, p.Ping())
    if has_ended_its_work:
        host.announce_work_ended()
    await host.flush()
    home.record_death(host.me, "it was drained")
    assert home.may_have_begun(host.me) != has_ended_its_work


async def test_unreachable_nodes_share_a_listing_but_none_that_began_before_they_were_missed():
    listings = asyncio.Queue()

    class SlowLeader:
        async def call(self, call):
            listings.put_nowait(answered := asyncio.get_running_loop().create_future())
            return await answered

    background = Background()
    peers = Peers(p.node_ref("a", "127.0.0.1:1"), TOKEN, SlowLeader(), background)
    early, late = ([p.node_ref(f"{when}{n}", "127.0.0.1:1") for n in range(50)] for when in "el")
    for node in early:
        peers._suspect(node)
    first = await listings.get()
    for node in late:
        peers._suspect(node)
    first.set_result(Answer())
    await listings.get()
    assert [node for node in early + late if peers.death_of(node)] == early
    await background.stop()


async def test_a_node_that_left_before_this_one_joined_is_found_dead_though_it_is_silent():
    background = Background()
    peers = Peers(p.node_ref("a", "127.0.0.1:1"), TOKEN, ForgetfulLeader(), background)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        gone = p.node_ref("b", f"127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(NodeGone, match="no longer in the cluster"):
            # gRPC itself gives up after 20 s.
            await asyncio.wait_for(peers.ask(gone, p.Ping()), 10)
    await background.stop()
