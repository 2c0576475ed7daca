"""The faults that strike a cluster's machines, processes, network and GCS, and when they do."""

import asyncio
import os

from roost.internal.calls_pb2 import DrainNode
from roost.protocol.blob_files import DISK
from roost.system.concurrency import wait_for_event
from tests.raylet_simulator.gcs import GCS_HOST
from tests.raylet_simulator.process import id_in_blob
from tests.raylet_simulator.remote_driver import RemoteDriver


class Faults:
    """Each method is one fault. It returns what it struck, or None if there was nothing to."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._world = cluster.world
        # The two ends of the message at which the next fault strikes, if it does at one.
        self._ends = ()

    def strike_now(self):
        (name,) = self._world.random.choices(*self._cluster.style.faults)
        if (struck := getattr(self, name)()) is not None:
            self._world.note("faults", name, struck)
            self._cluster.ledger.disturbed_s = self._world.now_s
        self._ends = ()

    async def strike(self, count):
        """Let some faults strike, each at a random time or just as some message is sent."""
        world = self._world
        for _ in range(count):
            if world.chance(0.6):
                await self._until_a_message()
            else:
                await asyncio.sleep(world.random.random() * world.pick(0.02, 0.1, 0.3))
            self.strike_now()

    async def _until_a_message(self):
        """Wait a while for a message of a few kinds. Rare kinds are as likely as common ones."""
        network, sent, is_chosen = self._cluster.network, asyncio.Event(), {}

        def on_message(kind, ends):
            if is_chosen.setdefault(kind, self._world.chance(0.2)):
                self._ends = ends
                sent.set()

        network.on_message = on_message
        await wait_for_event(sent, 0.25)
        network.on_message = None

    def crash_node(self):
        return self._crash(self._worker_machine())

    def crash_head(self):
        return self._crash(next((each for each in self._joined() if each.is_head), None))

    def declare_live_node_dead(self):
        """Cut a node off from the GCS, which gives up on it. It works on until it hears."""
        if machine := self._worker_machine():
            self._cluster.ledger.struck.add(machine.ref)
            self._cut(machine.address, GCS_HOST, self._world.pick(0.05, 0.4))
            self._world.loop.call_later(0.02, self._cluster.gcs.time_out, machine.node_id)
        return machine

    def drain(self, deadline_in_ms=None):
        if machine := self._worker_machine():
            drain = DrainNode(id=machine.node_id, deadline_in_ms=deadline_in_ms)
            self._cluster.gcs.command(drain_node=drain)
            self._replace(machine)
        return machine

    def drain_and_call_off(self):
        if machine := self.drain():
            call_off = self._cluster.gcs.call_off_drain
            self._world.loop.call_later(self._world.pick(0.01, 0.04), call_off, machine.node_id)
        return machine

    def drain_by_deadline(self):
        return self._evicts(self.drain(self._world.pick(0, 50, 300)))

    def preempt(self):
        if machine := self._worker_machine():
            machine.loop.call_soon(machine.node.departure.preempt, self._world.pick(0.02, 0.2, 0.8))
            self._replace(machine)
        return self._evicts(machine)

    def kill_worker(self):
        workers = [each for machine in self._joined() for each in machine.forks.workers.values()]
        if worker := self._any([each for each in workers if not each.loop.is_killed]):
            worker.crash()
            return worker.name
        return None

    def warn_work(self):
        """Warn a preemptible lease, and perhaps call that off. Its seeds have this on a timer."""
        gcs, world = self._cluster.gcs, self._world
        if (id := self._any(sorted(gcs.state.preemptible))) and gcs.warn(id, world.pick(0, 50)):
            world.note("faults", "warn_work", id)
            self._cluster.ledger.disturbed_s = world.now_s
            if world.chance(0.3):
                world.loop.call_later(world.pick(0.001, 0.02), gcs.spare, id)

    def kill_driver(self):
        if driver := self._any([each for each in self._cluster.drivers if not each.loop.is_killed]):
            driver.die()
            return driver.name
        return None

    def drop_link(self, duration_s=None):
        """Break a remote driver's connections, and perhaps keep it from making new ones."""
        remote = [each for each in self._cluster.drivers if isinstance(each, RemoteDriver)]
        if driver := self._any([each for each in remote if not each.loop.is_killed]):
            if duration_s := duration_s or self._world.pick(0, 0, 0.05, 0.3):
                self._cut(driver.name, None, duration_s)
            for call in self._cluster.network.calls_of(driver.name):
                call.reset(driver.name)
            return driver.name
        return None

    def lose_link_for_long(self):
        return self.drop_link(duration_s=2.0)

    def remove_file(self):
        """Remove a blob's file behind its raylet's back, as a sweep of old files would."""
        folders = [machine.folder / DISK for machine in self._joined()]
        paths = [each / name for each in folders for name in sorted(os.listdir(each))]
        path = self._any([each for each in paths if each.name.isalnum()])
        if object_id := path and id_in_blob(path.read_bytes()):
            self._cluster.ledger.lost_files.add(object_id)
            path.unlink()
            return path.name
        return None

    def pause_raylet(self):
        if machine := self._any([each for each in self._joined() if not each.loop.is_stopped]):
            duration_s = self._world.pick(0.02, 0.3)
            self._cluster.ledger.outage_s += duration_s
            machine.loop.pause(duration_s)
        return machine

    def reset_connections(self):
        if machine := self._any(self._joined()):
            for call in self._cluster.network.calls_of(machine.address):
                call.reset()
        return machine

    def partition(self, duration_s=None):
        if len(joined := self._joined()) < 2:
            return None
        pair = [machine.address for machine in self._world.random.sample(joined, 2)]
        self._cut(*pair, duration_s or self._world.pick(0.05, 0.3, 0.7))
        return pair

    def isolate(self):
        if machine := self._any(self._joined()):
            self._cut(machine.address, None, self._world.pick(0.05, 0.5))
        return machine

    def long_partition(self):
        """Keep two nodes apart for so long that the GCS declares one of them dead."""
        return self.partition(duration_s=9.0)

    def gcs_failover(self):
        return "" if self._cluster.gcs.fail_over(self._world.pick(0.01, 0.3)) else None

    def _crash(self, machine):
        if machine:
            cluster, world = self._cluster, self._world
            cluster.ledger.struck.add(machine.ref)
            machine.stop()
            cluster.replace(machine, machine.address if world.chance(0.3) else None)
            world.loop.call_later(
                world.pick(0.002, 0.05, 0.2), cluster.gcs.time_out, machine.node_id
            )
        return machine

    def _cut(self, host, other, duration_s):
        ledger, until_s = self._cluster.ledger, self._world.now_s + duration_s
        ledger.outage_s += duration_s
        if other != GCS_HOST:
            for address in filter(None, (host, other)):
                ledger.cut_until_s[address] = max(ledger.cut_until_s.get(address, 0), until_s)
        self._cluster.network.partition(host, other, duration_s)

    def _replace(self, leaving):
        self._cluster.ledger.leaving.add(leaving.ref)
        self._cluster.replace(leaving)

    def _evicts(self, machine):
        if machine:
            self._cluster.ledger.evicting.add(machine.ref)
        return machine

    def _worker_machine(self):
        """Return a machine other than the head: most often one that others depend on."""
        homes = [driver.machine for driver in self._cluster.drivers]
        machines = [each for each in self._joined() if not each.is_head]
        used = [each for each in machines if each.forks.workers and each not in homes]
        lenders = [each for each in used if each.ref in self._cluster.ledger.lenders]
        if lenders and self._world.chance(0.7):
            return self._any(lenders)
        return self._any(used if used and self._world.chance(0.85) else machines)

    def _joined(self):
        """Return the machines that have joined: those at the message's ends, if there was one."""
        joined = [machine for machine in self._cluster.machines if machine.node]
        return [machine for machine in joined if machine.address in self._ends] or joined

    def _any(self, choices):
        return self._world.pick(*choices) if choices else None
