"""Tests a node that reaches the GCS while its peers cannot reach it."""

import contextlib
import socket
import sys

import roost
from tests.chaos.proxy import Proxy
from tests.support.driving import call, cluster_of, driving, node_id, reason_of
from tests.support.joining import alive
from tests.support.waiting import wait_until

# A raylet that tells its peers to connect through a proxy.
_BEHIND_A_PROXY = """
import runpy, sys, roost.rpc.server
address = sys.argv.pop(1)
roost.rpc.server.advertised_address = lambda host, port: address
runpy.run_module("roost_raylet", run_name="__main__")
"""


def test_it_loses_its_work_with_a_reason_and_joins_again_only_once_it_can_be_reached(
    start_cluster, sandbox
):
    cluster = start_cluster(cluster_of({"CPU": 0}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.closing(Proxy(port)) as proxy, driving(cluster):
        proxy.cut()
        head = alive()
        raylet = sandbox.spawn(
            *(sys.executable, "-c", _BEHIND_A_PROXY, proxy.address, "--port", port),
            *("--address", cluster.address, "--no-detect", "--resources", '{"CPU": 1}'),
            env={"ROOST_TOKEN": cluster.token},
            stderr=None,
        )
        (first,) = wait_until(lambda: alive() - head)
        # It never reached the node, so it needs no retry.
        ref = call.options(max_retries=0).remote(node_id)
        wait_until(lambda: reason_of(ref) == "NODE_UNREACHABLE")
        wait_until(lambda: reason_of(ref) == "NO_NODE_TYPE")
        assert f"the head cannot reach it at {proxy.address}" in roost.why(ref).detail
        assert alive() == head

        proxy.mend()
        assert roost.get(ref, timeout=30) not in {first, *head}

        # This time the connection stays open, and nothing comes back over it.
        proxy.loses_replies = True
        roost.get(call.remote(int))
        wait_until(lambda: alive() == head)
        raylet.kill()
