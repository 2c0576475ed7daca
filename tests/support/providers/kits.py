"""Runs a real kit server on loopback with no autoscaler around it, and the bootstrap against it."""

import asyncio
import contextlib
import os
import subprocess
import threading

from roost.core.model.spec import NodeType
from roost.core.state.cluster import State
from roost.core.state.nodes import Instance
from roost.kit.script import SCRIPT
from roost.state_dir.folder import LOOPBACK
from roost.store.cluster_store import ClusterStore
from roost_autoscaler.kits.listener import open_kit_port
from roost_autoscaler.kits.server import KitServer
from roost_autoscaler.kits.tickets import Tickets


def launching(*instance_ids):
    """Return a state in which these instances are launching, since time 0."""
    state = State()
    for id in instance_ids:
        state.instances.live[id] = Instance(id, NodeType("w"), id, launched_ms=0)
    return state


@contextlib.contextmanager
def serving_kits(state_dir, redis_url="redis://none", state=launching, head="", host=LOOPBACK):
    """Serve in a thread, and store the address in the state directory, as an autoscaler does.

    Only tickets need Redis, and `state`, which returns the cluster's. `head` is its versions.
    """
    listener, loop = open_kit_port(state_dir, host), asyncio.new_event_loop()

    async def current_state():
        return state()

    async def serve():
        store = ClusterStore(redis_url, "default")
        server = KitServer(state_dir, Tickets(state_dir, store, current_state), lambda: head)
        with contextlib.suppress(asyncio.CancelledError):
            await server.run_on(listener)
        await store.close()

    task = loop.create_task(serve())
    thread = threading.Thread(target=loop.run_until_complete, args=[task])
    with listener, contextlib.closing(loop):
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()


def bootstrap(*words, python_folder, **variables):
    """Run the script to its end, with this folder as its PATH and only these other variables."""
    return subprocess.run(
        ["/bin/sh", "-c", SCRIPT, "roost", *map(str, words)],
        env={"PATH": os.fspath(python_folder), **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=100,
    )
