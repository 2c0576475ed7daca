"""Makes the test's own process a driver of a cluster from the fixtures."""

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
    """A cluster file in which each of the other types has one node from the start."""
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
    """The command that runs this as a script."""
    return sys.executable, "-u", sandbox.write("script.py", textwrap.dedent(source))


def until_exists(path):
    """For a task to run until the test lets it end."""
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
    tiers = (cluster.temporary.glob(f"roost-*/{tier}/*") for tier in ("memory", "disk"))
    return [path for tier in tiers for path in tier]


def is_all_free():
    return roost.available_resources() == roost.cluster_resources()


def reason_of(demand):
    found = roost.why(demand)
    return found and found.reason


@roost.remote
def call(function, *args, **kwargs):
    return function(*args, **kwargs)


@roost.remote
class Caller:
    def call(self, function, *args):
        return function(*args)
