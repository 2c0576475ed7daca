"""The machines of one run, around one GCS and one network."""

import itertools

from tests.raylet_simulator.gcs import Gcs
from tests.raylet_simulator.ledger import Ledger
from tests.raylet_simulator.machine import Machine
from tests.raylet_simulator.network import Network
from tests.raylet_simulator.style import Style


class Cluster:
    """A head and a few other machines. Each that goes is replaced, so all work can always run."""

    def __init__(self, world, folder):
        self.world = world
        self.folder = folder
        self.ledger = Ledger(world)
        self.network = Network(world)
        self.gcs = Gcs(world, self.network, self.ledger)
        self.style = Style(self)
        # The machines that run, and all that ever did.
        self.machines = []
        self.all_machines = []
        self.drivers = self.ledger.drivers
        # How many machines are about to be started.
        self.starting = 0
        self._node_numbers = itertools.count(1)

    def new_node_id(self):
        return f"n{next(self._node_numbers):02}"

    def start_machine(self, cpus, is_head=False, address=None):
        address = address or f"m{len(self.all_machines) + 1}:1"
        machine = Machine(self, address, cpus, is_head)
        self.machines.append(machine)
        self.all_machines.append(machine)

    def replace(self, machine, address=None):
        """Start another machine like one that is going, unless that has been done."""

        def start():
            self.starting -= 1
            self.start_machine(machine.cpus, machine.is_head, address)

        if not machine.is_replaced:
            machine.is_replaced = True
            self.starting += 1
            self.world.loop.call_later(self.world.pick(0.01, 0.1, 0.3), start)
