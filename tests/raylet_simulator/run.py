"""One seed's run: programs under faults, the reading of their results, and the cluster at rest."""

import asyncio
import gc
import hashlib
import os
import tempfile
from pathlib import Path

from roost.internal.calls_pb2 import KillActor
from roost.internal.causes_pb2 import Cause
from tests.raylet_simulator.cluster import Cluster
from tests.raylet_simulator.driver import Driver
from tests.raylet_simulator.faults import Faults
from tests.raylet_simulator.leftovers import leftover
from tests.raylet_simulator.remote_driver import RemoteDriver
from tests.raylet_simulator.world import World
from tests.simulator.command_line import Outcome

# Far longer than any fault lasts, or than any timeout that should matter here.
_HANG_TIMEOUT_S = 45.0
_FILES_IN = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def simulate(seed, trace=None):
    """Run one seed, and raise if a check or a raylet fails. `trace` gets each line of the story."""
    # When the collector runs depends on all that the process has done, and it runs finalisers.
    gc.disable()
    try:
        return _simulate(World(seed, trace))
    finally:
        gc.enable()


def _simulate(world):
    with tempfile.TemporaryDirectory(prefix="roost-simulator-", dir=_FILES_IN) as folder:
        cluster = Cluster(world, Path(folder))
        try:
            fingerprint = world.run(_run(cluster))
        finally:
            for machine in cluster.all_machines:
                machine.forks.close_pipes()
    return Outcome(*fingerprint)


async def _run(cluster):
    world = cluster.world
    cluster.network.late_rate = world.pick(0, 0.02, 0.1)
    cluster.start_machine(world.pick(0, 0, 1), is_head=True)
    for _ in range(world.pick(2, 3) if cluster.style.theme == "handover" else world.pick(1, 2)):
        cluster.start_machine(world.pick(1, 1, 2))
    while not all(machine.node for machine in cluster.machines):
        await asyncio.sleep(0.01)
    await _run_programs(cluster)
    await _come_to_rest(cluster)
    # Every message draws its delay, so any difference between two runs shows in the next draw.
    last = world.turns, world.now_s, world.random.random()
    return hashlib.sha256(repr(last).encode()).hexdigest(), world.reached.copy()


async def _run_programs(cluster):
    world, style = cluster.world, cluster.style
    count = world.pick(1, 1, 1, 2)
    for number in range(count):
        home = cluster.machines[0] if world.chance(0.6) else world.pick(*cluster.machines)
        kind = RemoteDriver if world.chance(style.remote_rate) else Driver
        driver = kind(home, f"driver{number}")
        cluster.drivers.append(driver)
        driver.loop.start(driver.run(style.scale * world.pick(4, 8, 8, 12) // count))
    faults = Faults(cluster)
    if style.is_preemptible:
        for _ in range(6):
            world.loop.call_later(world.random.random() * world.pick(0.1, 0.5), faults.warn_work)
    await faults.strike(style.scale * (world.pick(0, 0, 1, 1, 2) + (style.theme == "links")))
    await _wait_for(cluster, [driver.paused for driver in cluster.drivers])
    if world.chance(0.5) or style.theme in ("lineage", "handover"):
        faults.strike_now()
        await asyncio.sleep(world.pick(0, 0.01, 0.1))
    for driver in cluster.drivers:
        driver.resumed.set_result(None)
    more = style.theme in ("handover", "links")
    await faults.strike(style.scale * (world.pick(0, 0, 1, 2) + more))
    await _wait_for(cluster, [driver.finished for driver in cluster.drivers])


async def _wait_for(cluster, futures):
    _, unfinished = await asyncio.wait(futures, timeout=_HANG_TIMEOUT_S)
    ledger = cluster.ledger
    waits = [f"{each.name} for {ledger.call_of(key) or key}" for each, key in ledger.waits.items()]
    assert not unfinished, f"a wait never ends: {', '.join(waits)}"


async def _come_to_rest(cluster):
    """Wait until nothing is left. Some drivers are still attached, with no references."""
    world, ledger = cluster.world, cluster.ledger
    world.say("the programs have ended")
    deadline_s, pause_s = world.now_s + _HANG_TIMEOUT_S, 0.05
    while found := leftover(cluster):
        assert world.now_s < deadline_s, f"something is left: {found}"
        for actor in filter(
            lambda each: _outlasts_its_handles(ledger, each), ledger.actors.values()
        ):
            if actor.spec.id in cluster.gcs.state.actors.live:
                actor.is_killed = True
                kill = KillActor(id=actor.spec.id, cause=Cause(code=Cause.KILLED))
                cluster.gcs.command(kill_actor=kill)
        await asyncio.sleep(pause_s)
        pause_s *= 1.2
    ledger.check_all_ran([driver for driver in cluster.drivers if not driver.loop.is_killed])


def _outlasts_its_handles(ledger, actor):
    """True if an actor has to be killed. Any other must end by itself, as no handle is left."""
    if actor.spec.detached or (actor.spec.name and ledger.excuses.has_lost_its_owner(actor.id)):
        return True
    # What it keeps from a call may hold its own handle.
    return any(
        call.actor is actor and (call.steps or call.nested) for call in ledger.calls.values()
    )
