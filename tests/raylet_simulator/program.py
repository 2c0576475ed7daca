"""The user's code: a few random steps, which a driver, a task or an actor's method takes.

Tasks run programs of their own, so references pass between all nodes in arguments and values. No
program can deadlock, so a wait that does not end is the raylet's fault. For that an actor never
waits, a task takes no reference out of what an actor returns, and a stream that pauses for its
reader is read at once.
"""

import asyncio

from msgspec import msgpack

from roost import protocol as p
from roost.core.model.quantities import CPU, ONE
from roost.internal import types_pb2 as types
from tests.raylet_simulator.ledger import ActorRecord, CallRecord
from tests.raylet_simulator.process import SLOT, Size

_MAX_DEPTH = 2
_ONE_CPU = types.Shape(amounts={CPU: ONE})
_ONE_SLOT = types.Shape(amounts={SLOT: ONE})
_BUNDLE = types.Shape(amounts={SLOT: 3 * ONE})


class Program:
    """The references that some code has, and the steps that it takes with them."""

    def __init__(self, process, may_wait=True):
        self.process = process
        self.world = process.world
        self.ledger = process.ledger
        self.style = process.machine.cluster.style
        self.objects = []
        self.actors = []
        self.streams = []
        self.groups = []
        self._steps = self.style.steps if may_wait else self.style.steps_without_waits
        self._code = ""

    async def run(self, count):
        for name in self.world.random.choices(*self._steps, k=count):
            await getattr(self, name)()

    def take(self, ids):
        """Add references, as unpickling does."""
        for object_id in ids:
            self.process.add_ref(object_id)
            (self.actors if object_id in self.ledger.actors else self.objects).append(object_id)

    def drop_all(self):
        for stream in self.streams:
            stream.drop()
        while self.groups:
            self.process.remove_group(self.groups.pop())
        self.process.drop([*self.objects, *self.actors, *filter(None, [self._code])])
        self.objects, self.actors, self.streams, self._code = [], [], [], ""

    def some_refs(self, actors=True):
        """Return a few references to put inside a value or among a call's arguments."""
        held = self.objects + self.actors if actors else self.objects
        return self._some(held) if self.world.chance(self.style.nesting_rate) else ()

    async def task(self):
        await self._submit(self._task_class(), self.world.pick(*self.style.retries))

    async def use_group(self):
        """Create a few groups, call a task in the last, and perhaps remove one. Drivers do this."""
        process, world = self.process, self.world
        if process.call:
            return
        job_id = process.welcome.job.id
        for _ in range(world.pick(1, 2, 2)):
            spec = types.GroupSpec(
                id=world.new_id(),
                job_id=job_id,
                creator_id=job_id,
                bundles=[_BUNDLE],
                strategy="PACK",
            )
            await process.create_group(spec)
            self.groups.append(spec.id)
        if world.chance(0.7):
            bundle = types.BundleRef(group_id=spec.id, index=0)
            task_class = types.TaskClass(job_id=job_id, shape=_ONE_SLOT, bundle=bundle)
            call = await self._submit(
                task_class.SerializeToString(), world.pick(*self.style.retries)
            )
            call.group_id = spec.id
        if world.chance(0.6):
            process.remove_group(self.groups.pop(world.pick(0, -1)))

    async def call_actor(self):
        if not self.actors:
            await self.create_actor()
        if not self.actors:
            await self.task()
            return
        actor = self.ledger.actors[self.world.pick(*self.actors)]
        for _ in range(self.world.pick(1, 1, 3)):
            await self._submit(b"", actor.retries, actor)

    async def generate(self):
        world = self.world
        yields = p.Yields(p.Returns.STREAMING, world.pick(0, 0, 1, 2))
        if self.actors and world.chance(0.4):
            actor = self.ledger.actors[world.pick(*self.actors)]
            call = await self._submit(b"", actor.retries, actor, yields)
        else:
            retries = world.pick(*self.style.retries)
            call = await self._submit(self._task_class(), retries, None, yields)
        self.streams.append(stream := _StreamReader(self, call))
        if yields.max_unread:
            await stream.read(world.pick(1, 9, 9))
            stream.drop()
            self.streams.remove(stream)

    async def generate_dynamic(self):
        retries = self.world.pick(*self.style.retries)
        await self._submit(self._task_class(), retries, None, p.Yields(p.Returns.DYNAMIC))

    async def read_stream(self):
        if self.streams:
            await self.world.pick(*self.streams).read(self.world.pick(1, 2, 9))

    async def put(self):
        object_id = await self._put(self.style.size(), self.some_refs())
        self.objects.append(object_id)

    async def drop(self):
        held = self.world.pick(self.objects, self.objects, self.objects, self.actors)
        if held:
            self.process.drop([held.pop(self.world.random.randrange(len(held)))])

    async def get(self):
        if self.objects:
            await self.read(self._recent(self.objects))

    async def read(self, object_id):
        if self.world.chance(0.15):
            await self._ask_why(object_id)
        content = await self.process.get(object_id)
        if content and not (self.process.call and self.ledger.is_from_an_actor(object_id)):
            self.take(ref for ref in content.refs if ref not in self.objects + self.actors)

    async def wait(self):
        """Wait for an object without copying it here, so that its only copy stays elsewhere."""
        if self.objects:
            await self.process.wait(self._recent(self.objects), fetch=False)

    async def sleep(self):
        await asyncio.sleep(self.world.pick(0.001, 0.02, 0.15))

    async def why(self):
        if self.objects:
            await self._ask_why(self._recent(self.objects))

    async def _ask_why(self, object_id):
        if call := self.ledger.call_of(object_id):
            answer = await self.process.ask(p.WhyObject(object_id))
            self.ledger.on_why(self.process, call, answer.reason)

    async def cancel(self):
        if self.objects and (call := self.ledger.call_of(object_id := self._recent(self.objects))):
            await asyncio.sleep(self.world.pick(0, 0.01, 0.04))
            force, recursive = self.world.chance(0.4) and not call.actor, self.world.chance(0.5)
            self.world.note("work", "force_cancel" if force else "cancel", call)
            call.is_cancelled = True
            call.cancels_children |= recursive
            if force:
                await self.process.ask(p.ForceCancel(object_id, recursive))
            else:
                self.process.send(p.Cancel(object_id, False, recursive))

    async def create_actor(self):
        process, world = self.process, self.world
        if not self.style.may_create_actor():
            return
        job, inputs = process.welcome.job, self._some(self.objects) if world.chance(0.3) else ()
        code, actor_id = await self._stored_code(), f"{process.home}/{world.new_id()}"
        task = p.Task(actor_id, "Actor", b"", 0, b"", inputs, inputs, code, code.encode())
        constructor = p.Constructor(task, 1, False, b"", job)
        holder = process.new_id()
        spec = types.ActorSpec(
            id=p.hex_of(actor_id),
            job_id=job.id,
            home_id=p.id_of(process.home),
            class_name="Actor",
            max_restarts=world.pick(0, 1, -1, -1),
            preemptible=self.style.is_preemptible,
            payload=msgpack.encode(p.ActorPayload(holder, b"")),
            preference=self.style.preference(),
        )
        if world.chance(0.25):
            spec.name, spec.detached = spec.id, world.chance(0.5)
        self.ledger.add_actor(ActorRecord(process, task, spec, world.pick(*self.style.retries)))
        world.note("work", "detached_actor" if spec.detached else "actor", actor_id)
        process.add_first_ref(holder)
        process.add_first_ref(actor_id)
        process.send(
            p.Put(holder, p.Value(msgpack.encode(constructor), (code, *inputs))),
            p.CreateActor(actor_id, spec.SerializeToString(), holder, inputs),
        )
        process.drop([holder])
        self.actors.append(actor_id)

    async def kill_actor(self):
        if self.actors:
            actor, restart = (
                self.ledger.actors[self.world.pick(*self.actors)],
                self.world.chance(0.6),
            )
            self.world.note("work", "kill_to_restart" if restart else "kill", actor.id)
            actor.crashes += restart
            actor.is_killed |= not restart
            await self.process.ask(p.KillActor(actor.id, restart))

    async def _submit(self, task_class, retries, actor=None, yields=None):
        process, world, style = self.process, self.world, self.style
        code = "" if actor else await self._stored_code()
        inputs = self._some(self.objects) if world.chance(style.input_rate) else ()
        nested = self.some_refs(actors=not actor)
        task_id = process.new_id()
        task = p.Task(
            task_id,
            f"f{next(self.ledger.names)}",
            task_class,
            1 if yields else world.pick(1, 1, 1, 2),
            bytes(world.pick(1, 1, 1, Size.SMALL.value)),
            inputs,
            tuple(dict.fromkeys(inputs + nested)),
            code,
            code.encode(),
            retries=retries,
            yields=yields,
        )
        if actor:
            task.actor, task.method, task.max_restarts = actor.id, "f", actor.spec.max_restarts
        if parent := process.call:
            task.parent, task.depth = parent.task.id, parent.task.depth + 1
        await process.before_sending(p.Submit(task))
        call = CallRecord(process, task, nested, actor)
        self._plan(call)
        self.ledger.add_call(call)
        kind = yields.returns.value if yields else "call"
        world.note("work", f"actor_{kind}" if actor else kind, call)
        for result_id in task.result_ids():
            process.add_first_ref(result_id)
        if yields and yields.returns is p.Returns.STREAMING:
            process.add_first_ref(p.stream_id(task_id))
        else:
            self.objects += task.result_ids()
        process.send(p.Submit(task))
        return call

    def _plan(self, call):
        """Choose what a call does when it runs."""
        world, style, task = self.world, self.style, call.task
        call.sizes = [style.size() for _ in range(world.pick(0, 1, 3, 4) if task.yields else 2)]
        call.duration_s = world.pick(0, 0, 0, 0.004, 0.03, 0.2)
        if task.depth < _MAX_DEPTH and style.may_nest():
            call.steps = world.pick(1, 2, 4)
        if world.chance(style.raise_rate):
            call.raises = world.pick(1, 2)
            task.retry_on = world.pick(b"", b"Exception")
        elif world.chance(style.crash_rate):
            call.crashes = world.pick(1, 1, 2)

    def _task_class(self):
        job_id = self.process.welcome.job.id
        task_class = types.TaskClass(
            job_id=job_id,
            shape=_ONE_CPU,
            preference=self.style.preference(),
            preemptible=self.style.is_preemptible,
        )
        return task_class.SerializeToString()

    async def _put(self, size, refs=()):
        object_id = self.process.new_id()
        value = await self.process.store(object_id, size, refs)
        self.process.add_first_ref(object_id)
        self.process.send(p.Put(object_id, value))
        return object_id

    async def _stored_code(self):
        self._code = self._code or await self._put(Size.TINY)
        return self._code

    def _recent(self, held):
        """Return one of these, and most often the newest, so that chains form."""
        return held[-1] if self.world.chance(0.5) else self.world.pick(*held)

    def _some(self, held):
        count = self.world.pick(1, 1, 2) if held else 0
        return tuple(dict.fromkeys(self._recent(held) for _ in range(count)))


class _StreamReader:
    """Follows the SDK's `ObjectRefGenerator`, and checks that no item is missing at the end."""

    def __init__(self, program, call):
        self._program = program
        self._process = program.process
        self._call = call
        self._count = 0
        self._is_over = False
        self._process.add_ref(self._next)

    @property
    def _next(self):
        return p.item_id(self._call.task.id, self._count)

    async def read(self, most):
        process, task_id = self._process, self._call.task.id
        while most and not self._is_over:
            most -= 1
            value = await process.wait(item := self._next, fetch=False)
            if value == p.END_OF_STREAM:
                self._is_over = True
                if not (await process.wait(task_id, fetch=False)).failure:
                    process.ledger.on_stream_end(process, self._call, self._count)
                return
            self._count += 1
            self._program.objects.append(item)
            process.add_ref(self._next)
            process.send(p.ItemsRead(task_id, self._count))
            # What a generator raises is its last item.
            self._is_over = bool(value.failure)

    def drop(self):
        task_id = self._call.task.id
        self._process.drop([task_id, p.stream_id(task_id), self._next])
