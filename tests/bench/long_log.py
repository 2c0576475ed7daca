"""Writes a made-up log to a real Redis, and starts a real GCS from it, for other benchmarks."""

import asyncio
import subprocess
import sys

from roost.core.fold.turn import Turn
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Batch
from roost.store.leadership import leader_address, resign, take_leadership
from roost.store.log import LOG_FORMAT, Log
from roost.system.clock import cluster_clock
from roost_gcs.snapshotter import Snapshotter
from tests.support.control_client import Control

_TOKEN = "bench"


async def write_log(store, steps, events, retention):
    """Append each step's events as a batch, as a leader would, and yield the count so far."""
    leadership, state, log, count = await take_leadership(store, "bench"), State(), Log(store), 0
    snapshots = Snapshotter(log, leadership.epoch, retention)
    while count < events:
        step, turn = next(steps), Turn(state, cluster_clock.now_ms())
        for event in step:
            turn.emit(event)
        stamps = {"sequence": state.sequence, "epoch": leadership.epoch, "time_ms": state.time_ms}
        batch = Batch(format=LOG_FORMAT, events=step, **stamps)
        await snapshots.after_append(state, await log.append(batch, {}))
        yield (count := count + len(step))
    await resign(store, leadership)


async def start_gcs(store, url, sandbox):
    """Start a GCS, and return a client of it as soon as it has become the leader."""
    env = {"ROOST_REDIS_URL": url, "ROOST_TOKEN": _TOKEN}
    sandbox.spawn(sys.executable, "-m", "roost_gcs", env=env, stderr=subprocess.DEVNULL)
    while not await store.redis.command("EXISTS", store.key("leader")):
        await asyncio.sleep(0.01)
    return Control(await leader_address(store), _TOKEN)
