"""A machine with a real raylet on it, and the operating system as that raylet sees it.

The nodes and their servicer are the product's, and so are the files of blobs and the pipes of
tickets and output. The fork server and the unix sockets are models.
"""

import functools
import os
import signal

from roost import protocol as p
from roost.core.model.quantities import CPU, ONE
from roost.internal.types_pb2 import NodeInfo
from roost.protocol.blob_files import DISK
from roost.protocol.wire import VERSIONS
from roost_raylet.links.client_links import SocketLink
from roost_raylet.machine.devices import NodeDevices
from roost_raylet.machine.memory import MemoryUsage
from roost_raylet.node import MachineParts, RayletNode
from roost_raylet.processes.forks import ChildProcess
from roost_raylet.servicer import Servicer
from roost_raylet.surroundings import Surroundings
from tests.raylet_simulator.gcs import BackupLink, LeaderLink, StoreLink
from tests.raylet_simulator.network import Channel
from tests.raylet_simulator.process import BLOB_BYTES, SLOT, TOKEN, Socket
from tests.raylet_simulator.worker import Worker
from tests.raylet_simulator.world import Loop


class Machine:
    """One raylet process, which runs one node after another until it exits or crashes."""

    def __init__(self, cluster, address, cpus, is_head):
        self.cluster = cluster
        self.world = world = cluster.world
        self.address = address
        self.cpus = cpus
        self.is_head = is_head
        self.loop = Loop(world)
        self.servicer = Servicer()
        self.folder = cluster.folder / str(next(world.numbers))
        self.forks = Forks(self)
        # The node, from when it has joined until it begins to stop.
        self.node = None
        self.node_id = ""
        # True once it has been told to go, and another has been started in its place.
        self.is_replaced = False
        # The drivers that are attached to it by its unix socket.
        self.local_drivers = []
        self._leader = LeaderLink(cluster.gcs, address)
        os.makedirs(self.folder / DISK)
        cluster.network.machines[address] = self
        self.loop.start(self._serve())

    @property
    def ref(self):
        """The name of its present node."""
        return p.node_ref(self.node_id, self.address)

    def __str__(self):
        return f"{self.node_id} at {self.address}"

    def stop(self):
        """End the raylet and its processes at once, and close their connections."""
        network = self.cluster.network
        self.loop.kill()
        self.node = None
        self.cluster.machines.remove(self)
        self.cluster.ledger.on_stopped(self.ref)
        del network.machines[self.address]
        self._leader.close()
        for call in network.calls_of(self.address):
            call.reset()
        for process in [*self.forks.workers.values(), *self.local_drivers]:
            process.die()

    async def _serve(self):
        world, gcs = self.world, self.cluster.gcs
        surroundings = Surroundings(
            now_us=lambda: int(world.now_s * 1e6) + 1,
            cpu_s=float,
            new_id=world.new_id,
            random=world.random,
            open_channel=functools.partial(Channel, gcs.network, self.address),
        )
        parts = MachineParts(
            cluster_store=StoreLink(gcs, self.address),
            backup_store=BackupLink(gcs, self.address),
            write_task_batch=gcs.store_task_batch,
            leader=self._leader,
            forks=self.forks,
            logs=_CheckedLogs(),
            folder=self.folder,
            token=TOKEN,
            devices=NodeDevices(),
            # No blob fits in memory, as that would depend on the real machine's free space.
            store_cap_bytes=world.pick(0, BLOB_BYTES - 1),
            memory=_AmpleMemory(),
            surroundings=surroundings,
        )
        while True:
            self.node_id = self.cluster.new_node_id()
            node = RayletNode(self._info(), parts)
            await node.run(functools.partial(self._on_joined, node), self._on_leaving)
            if node.departure.is_final:
                self.stop()
                return
            self.world.note("states", "joined_again")

    def _info(self):
        return NodeInfo(
            id=self.node_id,
            address=self.address,
            head=self.is_head,
            resources={CPU: self.cpus * ONE, SLOT: 100 * ONE} if self.cpus else {SLOT: 100 * ONE},
            versions=VERSIONS,
        )

    def _on_joined(self, node):
        self.node = node
        self.servicer.serve_for(node)

    def _on_leaving(self):
        self.node = None
        self.servicer.serve_for(None)
        self.cluster.ledger.on_stopped(self.ref)


class Forks:
    """Stands for the `ForkClient`. Each child is a `Worker`."""

    def __init__(self, machine):
        self.folder = machine.folder
        # By child, until its exit has been reported.
        self.workers = {}
        self._machine = machine
        self._none_left = None

    def fork(self):
        machine, world = self._machine, self._machine.world
        output, tickets = os.pipe2(os.O_NONBLOCK), os.pipe2(os.O_NONBLOCK)
        socket = Socket(machine.loop)
        child = ChildProcess(SocketLink(socket), output[0], os.dup(output[0]), tickets)
        on_exit = functools.partial(self._report_exit, child)
        worker = Worker(machine, socket, tickets[0], output, on_exit)
        self.workers[child] = worker
        machine.loop.call_later(world.pick(1e-3, 5e-3), self._forked, child)
        return child

    def signal(self, child, signal_number=signal.SIGKILL):
        if worker := self.workers.get(child):
            world = self._machine.world
            world.loop.call_later(world.pick(1e-4, 1e-3, 5e-3), worker.die, -signal_number)

    def is_dying(self, child):
        return child not in self.workers or self.workers[child].loop.is_killed

    async def end_children(self):
        for child in self.workers:
            self.signal(child)
        if self.workers:
            self._none_left = self._machine.loop.create_future()
            await self._none_left

    def close_pipes(self):
        """Close the descriptors that the raylet has had no chance to."""
        for child, worker in self.workers.items():
            for descriptor in (child.stdout, child.stderr, child.tickets_read, child.tickets_write):
                os.close(descriptor)
            os.close(worker.output[1])
        self.workers.clear()

    def _forked(self, child):
        if child in self.workers:
            child.pid = self.workers[child].pid = next(self._machine.world.numbers)
            child.on_forked()

    def _report_exit(self, child, exit_code):
        delay_s = self._machine.world.pick(1e-4, 1e-3, 0.02)
        self._machine.loop.call_later(delay_s, self._exited, child, exit_code)

    def _exited(self, child, exit_code):
        os.close(self.workers.pop(child).output[1])
        if not self.workers and self._none_left and not self._none_left.done():
            self._none_left.set_result(None)
        child.link.drain()
        child.link.close()
        child.on_exit(exit_code)


class _CheckedLogs:
    """Stands for the `LogKeeper`. A simulated task prints its id, which must be the host's."""

    def add(self, log, piece):
        # A call that is set aside for a lost input is taken for the one that runs.
        for line in () if log.actor_id else piece.data.decode().splitlines():
            assert line.endswith(f" {piece.task_id}"), f"{line} is put down to {piece.task_id!r}"

    def hurry(self):
        pass

    async def flush(self):
        pass


class _AmpleMemory:
    """Stands for the `MemoryReader` of a machine that is never short."""

    def usage(self):
        return MemoryUsage(0, 1)

    def kernel_kills(self):
        return 0
