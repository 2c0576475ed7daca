"""Nodes that a test joins to its cluster by hand."""

import functools
import sys

import roost
from tests.support.driving import driving, stored_blobs
from tests.support.waiting import wait_until


def alive():
    return {node["NodeID"] for node in roost.nodes() if node["Alive"]}


def raylet_command(cluster, *flags):
    return sys.executable, "-m", "roost_raylet", "--address", cluster.address, *flags


def join_node(cluster, sandbox, *flags, resources='{"CPU": 2}', **options):
    """Join a raylet that knows only the address and the token. The result has the node's `id`."""
    before = alive()
    command = raylet_command(cluster, "--no-detect", "--resources", resources, *flags)
    raylet = sandbox.spawn(*command, env={"ROOST_TOKEN": cluster.token}, stderr=None, **options)
    (raylet.id,) = wait_until(lambda: alive() - before)
    return raylet


def joining(cluster, sandbox):
    """The body of a `join` fixture: a driver of the head alone, which must leave no blob."""
    with driving(cluster):
        wait_until(lambda: len(alive()) == 1)
        yield functools.partial(join_node, cluster, sandbox)
    wait_until(lambda: not stored_blobs(cluster))


def on(raylet):
    return {"label_selector": {"ray.io/node-id": raylet.id}, "num_cpus": 0}
