"""A simulated driver: it attaches, runs a program, gets all that it still refers to, and ends."""

import math
import socket

from roost import protocol as p
from roost.internal.calls_pb2 import Call
from roost.protocol.wire import VERSIONS
from roost.sdk.client.group_order import GroupOrder, SentCall
from roost_raylet.links.client_links import SocketLink
from tests.raylet_simulator.process import TOKEN, Process, Socket
from tests.raylet_simulator.program import Program
from tests.raylet_simulator.world import Mailbox

# With the raylet's own hostname, no node asks the driver for its script's modules.
_OPTIONS = p.JobOptions(hostname=socket.gethostname())


class Driver(Process):
    """A driver on its home's machine, which it reaches by a unix socket."""

    def __init__(self, machine, name):
        super().__init__(machine, name)
        # Done once its program has ended, or it has died.
        self.finished = self.world.loop.create_future()
        # The same for the first half of its program. The second begins when `resumed` is done.
        self.paused = self.world.loop.create_future()
        self.resumed = self.loop.create_future()
        self._welcomed = self.loop.create_future()
        self._lines = set()
        self.groups = GroupOrder()
        self._group_answers = Mailbox()
        # How long it may be out of reach. Only a remote driver can be.
        self.grace_s = math.inf
        self.connect()
        self.send(p.Attach(TOKEN, VERSIONS, name, "", _OPTIONS))

    def connect(self):
        machine = self.machine
        self._socket = Socket(machine.loop)
        self._socket.on_data = lambda data: self.loop.call_later(5e-5, self._on_data, data)
        machine.local_drivers.append(self)
        drivers = machine.node.drivers
        machine.loop.call_soon(lambda: drivers.accept(SocketLink(self._socket)))

    def write(self, data):
        self._socket.write(data)

    def disconnect(self):
        self._socket.write(b"")

    def die(self):
        if not self.loop.is_killed:
            self.world.say(f"{self.name} exits")
            self.disconnect()
            self.loop.kill()
            self.ledger.on_driver_exit(self)
            for future in (self.paused, self.finished):
                if not future.done():
                    future.set_result(None)

    def on_message(self, message):
        if type(message) is p.Welcome:
            assert not self.welcome, f"{self.name} was welcomed twice"
            self.welcome = message
            self.ledger.on_welcomed(self)
            self._welcomed.set_result(None)
        elif type(message) is p.Goodbye:
            self.on_dismissed(message.detail)
        elif type(message) is p.Output and message.source != "roost":
            for line in message.text.splitlines():
                assert line not in self._lines, f"{self.name} was sent a line twice: {line}"
                self._lines.add(line)
        elif type(message) is p.ShowReason:
            self.ledger.on_reason(self, message.reason)

    async def create_group(self, spec):
        """Ask for a group, and wait for the answer unless the SDK would send this call ahead."""
        ahead = self.groups.may_create_ahead(spec, "equal")
        self.groups.on_creating(spec)
        sent = self._send_group_call(spec.id, "equal", Call(create_group=spec), ahead)
        if not ahead:
            await self._until_answered(sent)
        self.groups.on_created(spec, sent)

    def remove_group(self, group_id):
        self.ledger.removed_groups.add(group_id)
        ahead = self.groups.begin_removal(group_id)
        self._send_group_call(group_id, None, Call(remove_group=group_id), ahead)

    async def before_sending(self, message):
        for sent, _ in self.groups.holds_on(message, self):
            await self._until_answered(sent)

    def _send_group_call(self, group_id, request, call, ahead):
        sent = SentCall(group_id, request, self, self.world.now_s)
        self.world.note("work", call.WhichOneof("kind") + "_ahead" * ahead, group_id)

        def on_answer(answer):
            # A removal that overtook its creation would be refused.
            assert type(answer) is p.GcsAnswer or not self.ledger.counts(self), f"{call}: {answer}"
            self.groups.on_answer(sent, answer, self.world.now_s)
            self._group_answers.put(sent)

        self.ask_ahead(p.CallGcs(call.SerializeToString()), on_answer)
        if ahead:
            self.groups.on_sent_ahead(sent)
        return sent

    async def _until_answered(self, sent):
        while not sent.done:
            await self._group_answers.get()

    def on_dismissed(self, detail):
        self.ledger.on_dismissed(self, detail)
        self.die()

    async def run(self, steps):
        """Run a program in two halves. Between them, a fault can strike finished results."""
        await self._welcomed
        program, world = Program(self), self.world
        await program.run(steps)
        for object_id in program.objects if world.chance(0.6) else ():
            await self.wait(object_id, fetch=False)
        self.paused.set_result(None)
        await self.resumed
        await program.run(world.pick(0, steps // 2))
        if world.chance(0.1):
            world.note("work", "exit_with_work_unfinished", self.name)
            self.die()
            return
        for stream in program.streams:
            await stream.read(9)
        # The list grows by the references that are found inside values.
        for object_id in program.objects:
            await program.read(object_id)
        if world.chance(0.5):
            self.die()
        else:
            program.drop_all()
            # A cluster that has yet to get the last calls would seem to be at rest.
            await self.ask(p.Ping())
            self.finished.set_result(None)

    def _on_data(self, data):
        if data:
            self.receive(self.decode(data))
        else:
            self.on_dismissed("its link closed")
