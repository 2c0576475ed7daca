"""Makes the test's own process a driver of a cluster, and has small tasks and probes for it.

Workers import this module by name in order to run its functions.
"""

import contextlib
import os
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from unittest import mock

import psutil

import roost
from roost.sdk.client import runtime
from roost.sdk.client.transport import SocketTransport


def cluster_of(head, **node_types):
    """Return a cluster file with this head, and one node of each other type from the start."""
    workers = {
        name: {"resources": resources, "min_workers": 1, "max_workers": 1}
        for name, resources in node_types.items()
    }
    return {
        "cluster_name": "test",
        "max_workers": len(workers),
        "head_node_type": "head",
        "available_node_types": {"head": {"resources": head}, **workers},
    }


@contextlib.contextmanager
def driving(cluster, by="socket", **options):
    """Connect as a driver for the block: `by` the raylet's unix socket, or otherwise by gRPC."""
    # A driver finds the raylet's socket only in the raylet's own temporary folder.
    folder = cluster.temporary if by == "socket" else cluster.folder
    with (
        mock.patch.dict(os.environ, ROOST_TOKEN=cluster.token),
        mock.patch.object(tempfile, "tempdir", str(folder)),
    ):
        context = roost.init(cluster.address, **options)
    with context:
        assert isinstance(runtime.session().transport, SocketTransport) == (by == "socket")
        yield


def script(sandbox, source):
    """Write `source` to a file in the sandbox, and return the command that runs it."""
    return sys.executable, "-u", sandbox.write("script.py", textwrap.dedent(source))


def until_exists(path):
    """Block until the file exists. A task calls this to keep running until the test says."""
    while not Path(path).exists():
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def node_id():
    return roost.get_runtime_context().get_node_id()


def raylet_pid(cluster, node):
    return next(each["pid"] for each in cluster.status()["nodes"] if each["id"] == node)


def stored_blobs(cluster):
    """Return the files in the object stores of the cluster's nodes, in memory or on disk."""
    tiers = (cluster.temporary.glob(f"roost-*/{tier}/*") for tier in ("memory", "disk"))
    return [path for tier in tiers for path in tier]


def free_besides_memory():
    """Return the available resources, without those whose amounts depend on the machine."""
    free = roost.available_resources()
    return {name: amount for name, amount in free.items() if not name.endswith("memory")}


def is_all_free():
    return roost.available_resources() == roost.cluster_resources()


def reason_of(demand):
    """Return the code of the reason why this work waits, or None if it does not wait."""
    found = roost.why(demand)
    return found and found.reason


@roost.remote
def call(function, *args, **kwargs):
    return function(*args, **kwargs)


@roost.remote
class Caller:
    """An actor that runs any function that it is sent."""

    def call(self, function, *args):
        return function(*args)
