"""Joins nodes to a test's cluster by hand, so that no provider knows of them."""

import functools
import sys

import roost
from tests.support.driving import driving, stored_blobs
from tests.support.waiting import wait_until


def alive():
    """Return the ids of the live nodes."""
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
    """Run as the body of a `join` fixture: yield `join_node` for this cluster.

    The test starts as a driver of a cluster that has only its head, and must leave no blob stored.
    """
    with driving(cluster):
        wait_until(lambda: len(alive()) == 1)
        yield functools.partial(join_node, cluster, sandbox)
    wait_until(lambda: not stored_blobs(cluster))


def on(raylet):
    """Return the options that put a task or an actor on this raylet's node."""
    return {"label_selector": {"ray.io/node-id": raylet.id}, "num_cpus": 0}
