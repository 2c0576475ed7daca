"""A simulated worker, which follows the SDK's: tickets, inputs, results, generators and cancels.

What a call does was chosen when it was submitted, and is in its record in the ledger.
"""

import asyncio
import fcntl
import os
import signal
import termios

from msgspec import msgpack
from msgspec.structs import replace

from roost import protocol as p
from roost.protocol import tickets
from roost.protocol.wire import END_MARK
from tests.raylet_simulator.process import BeingRemade, Process, Size
from tests.raylet_simulator.program import Program
from tests.raylet_simulator.world import Mailbox


class _Raised(Exception):
    """The user's code raised, or an input had failed."""

    def __init__(self, is_planned=False):
        self.is_planned = is_planned


class Worker(Process):
    """One child of the fork server. It runs tasks in turn, or is one incarnation of an actor."""

    def __init__(self, machine, socket, ticket_pipe, output, on_exit):
        super().__init__(machine, f"w{next(machine.world.numbers)}")
        # The two ends of its stdout.
        self.output = output
        self.pid = None
        self.actor = None
        self.tasks_finished = 0
        self.lends_cpu = True
        # Whether it has been sent a warning, even one that it has yet to read.
        self.was_warned = False
        self.has_crashed = False
        # The actor that it has been sent, even if it has yet to read that.
        self._actor_sent = None
        self._socket = socket
        self._ticket_pipe = ticket_pipe
        self._ticket = 0
        self._on_exit = on_exit
        self._inbox = Mailbox()
        self._cancelled = set()
        self._loaded_code = set()
        # By caller: the input that is being made again, and the calls that wait for it.
        self._set_aside = {}
        self._is_interruptible = False
        # How many items the present call has yielded.
        self._yielded = 0
        # An actor's state: the references that it keeps, each with the number of their call.
        self._kept = []
        self._started_s = self.world.now_s + self.world.pick(0.002, 0.002, 0.03)
        socket.on_data = self._on_data
        self._serving = self.loop.start(self._serve())

    def write(self, data):
        if not self.loop.is_killed:
            self._socket.write(data)

    def die(self, exit_code=-signal.SIGKILL):
        if not self.loop.is_killed:
            self.world.say(f"{self.name} exits with {exit_code}")
            self._socket.write(b"")
            self.loop.kill()
            self.ledger.on_worker_exit(self)
            self._on_exit(exit_code)

    def crash(self):
        """Die by a fault, which an actor's callers may then be told of."""
        self.has_crashed = True
        if self._actor_sent:
            self.ledger.on_actor_crash(self, self._actor_sent)
        if self.actor:
            self.actor.crashes += 1
        elif not self.welcome or not self.tasks_finished:
            self.ledger.unseen_crashes += 1
        self.die(1)

    def on_message(self, message):
        if type(message) is p.Welcome:
            self.welcome = message
        elif type(message) is p.Goodbye:
            raise AssertionError(f"{self.name} was dismissed: {message.detail}")
        elif type(message) is p.Preempt:
            if self.world.chance(0.5):
                self.loop.call_later(self.world.pick(0, 0.005), self._give_way)
        elif type(message) is p.Cancel:
            self._cancelled.add(message.id)
            if self._is_interruptible and self.call.task.id == message.id:
                self._is_interruptible = False
                self._serving.cancel()
            for key, (_, runs) in self._set_aside.items():
                if any(run.task.id == message.id for run in runs):
                    self._inbox.put(key)
        else:
            if type(message) is p.Run:
                self._cancelled.discard(message.task.id)
            self._inbox.put(message)

    def on_value(self, object_id):
        for key, (lost, _) in self._set_aside.items():
            if lost == object_id:
                self._inbox.put(key)

    def _give_way(self):
        """Leave early. Only a task's own code does so, and so a worker that runs none stays."""
        if self.actor or self._is_interruptible:
            self.world.note("states", "gave_way_early", self.name)
            self.send(p.Exiting(p.ExitKind.GAVE_WAY))
            self.die(0)

    def _on_data(self, data):
        if not data:
            self.loop.call_soon(self.die, 1)
            return
        messages = self.decode(data)
        for message in messages:
            if type(message) is p.Run:
                self.ledger.on_sent_to_worker(self.machine.ref, self.ledger.calls[message.task.id])
            elif type(message) in (p.Preempt, p.StartLease):
                self.was_warned = type(message) is p.Preempt
            elif type(message) is p.ConstructActor:
                self._actor_sent = self.ledger.actors[message.constructor.task.id]
        self.loop.call_at(max(self._started_s, self.world.now_s + 5e-5), self.receive, messages)

    async def _serve(self):
        while not self.loop.is_killed:
            message = await self._inbox.get()
            if type(message) is p.StartLease:
                self.send(p.LeaseStarted())
            elif type(message) is p.ConstructActor:
                await self._construct(message)
            elif type(message) is p.RetireActor:
                self.send(p.Exiting(p.ExitKind.EXIT_ACTOR))
                self.die(0)
            elif type(message) is p.Run:
                await self._begin(message)
            elif type(message) is str and message in self._set_aside:
                lost, runs = self._set_aside.pop(message)
                for run in runs:
                    await self._begin(run)
                self.drop([lost])

    async def _begin(self, run):
        earlier = self._set_aside.get(_caller_of(run.task))
        if earlier and run.task.id not in self._cancelled:
            earlier[1].append(run)
        elif self._takes_ticket(run.ticket):
            await self._execute(run)

    def _postpone(self, run, lost):
        """Give back a task whose input is being made again, or set an actor's call aside."""
        self.world.note("states", "call_set_aside" if self.actor else "task_given_back", self.call)
        self.call.tries -= 1
        self.call = None
        if not self.actor:
            self.send(p.InputLost(run.task.id))
            return
        self.add_ref(lost)
        self._set_aside[key := _caller_of(run.task)] = lost, [run]
        if run.task.id in self._cancelled:
            self._inbox.put(key)

    def _takes_ticket(self, ticket):
        if self._ticket < ticket:
            self._ticket = max(tickets.take(self._ticket_pipe, 1), default=self._ticket)
        return ticket in (0, self._ticket)

    async def _construct(self, construct):
        task = construct.constructor.task
        self.actor, self.lends_cpu = self.ledger.actors[task.id], False
        self.ledger.on_constructing(self, construct)
        needed = [construct.copies.get(key, key) for key in (task.code, *task.inputs)]
        try:
            try:
                await self._fetch(needed, await_lost=False)
            except BeingRemade:
                self.world.note("states", "constructor_awaits_lost_input", task.id)
                self.send(p.Blocked(True))
                await self._fetch(needed)
                self.send(p.Blocked(False))
        except _Raised:
            self.actor.constructor_raised = True
            self.send(p.Exiting(p.ExitKind.CONSTRUCTOR_RAISED, "an input failed"))
            self.die(1)
        else:
            self.send(p.ActorConstructed(task.name))

    async def _execute(self, run):
        task, began_s = run.task, self.world.now_s
        call = self.call = self.ledger.calls[task.id]
        call.tries += 1
        program, finished = Program(self, may_wait=not self.actor), p.Finished(task.id, [], 0.0)
        try:
            if task.id not in self._cancelled:
                await self._prepare(run)
                attempt = self.ledger.on_running(self, call, task)
                program.take([*call.nested, *self._kept_for(call)])
                await self._call(call, attempt, program, finished.values)
        except BeingRemade as remade:
            self._postpone(run, remade.object_id)
            return
        except asyncio.CancelledError:
            self._serving.uncancel()
        except _Raised as error:
            call.has_raised = True
            call.has_lacked_an_input |= not error.is_planned
            raised = p.Raised(task.name, f"{task.name}() raised", "", b"")
            finished.values.append(p.Value(msgpack.encode(raised), failure=p.Failure.RAISED))
            finished.retry = error.is_planned and bool(task.retry_on)
        if task.id in self._cancelled:
            self.send(*(p.AbandonBlob(value.blob) for value in finished.values if value.blob))
            finished.values, finished.retry = [p.CANCELLED] * task.num_returns, False
        finished.duration_s = self.world.now_s - began_s
        self.call = None
        self.tasks_finished += 1
        self._end_output(task.id)
        self.send(finished)
        if self.actor and program.objects and self.world.chance(0.5):
            self._kept.append((call.number, program.objects.pop()))
        program.drop_all()

    def _kept_for(self, call):
        """Return the kept references that a call may use, which cannot lead to its own result."""
        is_from_a_driver = not call.parent
        return [key for number, key in self._kept if is_from_a_driver and number < call.number]

    async def _prepare(self, run):
        """Load a call's inputs, fetching those that did not come with it, and then its code."""
        task = run.task
        # The home makes arguments that are past its cap the last input.
        inputs = task.inputs if task.arguments else task.inputs[:-1]
        missing = []
        for key in inputs:
            value = run.values.get(key)
            if value and value.failure:
                self.ledger.on_failure(self, key, value)
                raise _Raised
            if not (value and await self.load(key, value)):
                missing.append(key)
        await self._fetch(missing, await_lost=False)
        if not task.arguments and (key := task.inputs[-1]) not in run.values:
            self.add_ref(key)
            value = await self.wait(key, fetch=True, lend_cpu=False)
            self.drop([key])
            if value.failure:
                raise _Raised
        if task.code and task.code not in self._loaded_code:
            await self._fetch([task.code])
            self._loaded_code.add(task.code)

    async def _fetch(self, ids, await_lost=True):
        for object_id in ids:
            self.add_ref(object_id)
            self.watch(object_id, fetch=True)
        try:
            for object_id in ids:
                if not await self.get(object_id, False, () if await_lost else ids):
                    raise _Raised
        finally:
            self.drop(ids)

    async def _call(self, call, attempt, program, results):
        """Run a call's own code, and append its results."""
        task, world = call.task, self.world
        if task.id in self._cancelled:
            return
        self._is_interruptible, self._yielded = not self.actor, 0
        try:
            if call.duration_s:
                await asyncio.sleep(call.duration_s)
            # A detached actor has a job of its own, which these programs know nothing of.
            if not (self.actor and self.actor.spec.detached):
                await program.run(call.steps)
            if task.yields:
                await self._generate(call, attempt, program)
            await self._fail_as_planned(call, attempt)
        except _Raised:
            if _is_dynamic(task):
                # The error follows the result, and the owner makes it the last item.
                results.append(await self._list_items(task, self._yielded + 1, attempt))
            raise
        finally:
            self._is_interruptible = False
        if world.chance(0.1):
            self._print(f"{self.name} {task.name} {attempt} {p.hex_of(task.id)}")
        if _is_dynamic(task):
            results.append(await self._list_items(task, self._yielded, attempt))
            return
        sizes = [Size.TINY] if task.yields else call.sizes
        for result_id, size in zip(task.result_ids(), sizes, strict=False):
            results.append(await self.store(result_id, size, self._returned(program), attempt))

    async def _list_items(self, task, count, attempt):
        """Return a dynamic generator's result. Its owner adds the references to the items."""
        items = tuple(p.item_id(task.id, index) for index in range(count))
        return replace(await self.store(task.id, Size.TINY, items, attempt), refs=())

    async def _generate(self, call, attempt, program):
        task = call.task
        allowed = p.first_allowance(task.yields)
        for index, size in enumerate(call.sizes):
            if self.world.chance(0.3):
                await self._fail_as_planned(call, attempt)
                await asyncio.sleep(call.duration_s / 2)
            item = p.item_id(task.id, index)
            value = await self.store(item, size, self._returned(program), attempt)
            self.send(p.Yielded(task.id, index, value))
            self._yielded += 1
            if index + 1 >= allowed:
                question = p.AwaitStreamCapacity(task.id, index + 1, task.name, True)
                allowed = (await self.ask(question)).max_items
            if task.id in self._cancelled:
                return

    async def _fail_as_planned(self, call, attempt):
        if attempt <= call.crashes:
            self.world.note("faults", "call_crashes", call)
            self.crash()
            await self.loop.create_future()
        if attempt <= call.raises:
            self.world.note("faults", "call_raises", call)
            raise _Raised(is_planned=True)

    def _returned(self, program):
        """Return the references that a result holds. A call that ran a program always has some."""
        if self.call.steps and program.objects:
            return (program.objects[-1],)
        return program.some_refs()

    def _end_output(self, task_id):
        if not self.loop.is_killed and any(fcntl.ioctl(self.output[1], termios.FIONREAD, bytes(4))):
            os.write(self.output[1], END_MARK.format(task_id).encode())
            self.send(p.Printed(task_id, stdout=True, stderr=False))

    def _print(self, line):
        if not self.loop.is_killed:
            os.write(self.output[1], f"{line}\n".encode())
            self.machine.loop.call_soon(self.machine.loop.on_readable, self.output[0])


def _is_dynamic(task):
    return task.yields and task.yields.returns is p.Returns.DYNAMIC


def _caller_of(task):
    """Return a key that is equal for the calls of an actor that must keep their order."""
    return task.id[:-12] if task.ordered else task.id
