"""Virtual time, and an asyncio event loop for each simulated process that runs on it.

All the loops share one queue, so nothing runs at once and the seed alone decides the order. A
process that is killed runs no more callbacks, not even its `finally` blocks.
"""

import asyncio
import contextlib
import itertools
import re
import sys
from collections import Counter, deque
from heapq import heappop, heappush
from random import Random

import structlog

# Each turn of the loops takes this long, so that a message can arrive between any two of them.
_TURN_S = 20e-6
# A livelock fails rather than hangs.
_MAX_TURNS = 400_000
# What a trace leaves out: addresses, the zeros in ids, bytes, and fields that are empty.
_NOISE = re.compile(
    r"""@m\d+:1|(?<=\w{3})0{6,}|(, )?\w+=(b'(\\.|[^'])*'|b"[^"]*"|''|\(\)|\{}|None|False)"""
)


class Callback:
    """A call that a loop is to make. It stands for asyncio's Handle and TimerHandle."""

    __slots__ = ("arguments", "due_s", "function", "loop")

    def __init__(self, loop, function, arguments, due_s):
        self.loop = loop
        self.function = function
        self.arguments = arguments
        self.due_s = due_s

    def cancel(self):
        self.function = self.arguments = None

    def when(self):
        return self.due_s


class World:
    """One run's clock, randomness and queue of callbacks, with what it has reached."""

    def __init__(self, seed, trace):
        self.seed = seed
        self.random = Random(seed)
        self.trace = trace
        self.now_s = 0.0
        self.turns = 0
        # By (heading, name): how often the run reached it.
        self.reached = Counter()
        self.ready = deque()
        self.timers = []
        self.numbers = itertools.count(1)
        # Every unfinished task. A killed process's stay here, so that no finaliser runs them on.
        self.tasks = {}
        self._failure = None
        # The loop of all that is no process: the network, the GCS and the faults.
        self.loop = Loop(self)

    def say(self, text):
        if self.trace:
            self.trace(f"{self.now_s:9.4f}  {_NOISE.sub('', text)}")

    def note(self, heading, name, subject=""):
        """Count something that the run has reached, and add it to the trace."""
        self.reached[heading, name] += 1
        if self.trace:
            self.say(f"{'! ' * (heading == 'faults')}{name} {subject}")

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return choices[int(self.random.random() * len(choices))]

    def new_id(self):
        """Return an id as long as a real one. Its order says nothing about its age."""
        return f"{self.random.getrandbits(12):03x}{next(self.numbers):013x}"

    def fail(self, error):
        """End the run with this error, unless it has failed already."""
        self._failure = self._failure or error

    def run(self, main):
        """Run a coroutine to its end, and raise the first failure of anything in the world."""
        with self._isolated():
            task = self.loop.start(main)
            while not (task.done() or self._failure):
                self._turn()
            if failure := self._failure:
                raise failure
            return task.result()

    def _turn(self):
        """Move the clock on, and make the calls that are due."""
        ready, timers = self.ready, self.timers
        self.turns += 1
        assert self.turns < _MAX_TURNS, "the cluster never comes to rest"
        now_s = self.now_s + _TURN_S
        if not ready:
            while timers[0][2].function is None:
                heappop(timers)
            now_s = max(now_s, timers[0][0])
        self.now_s = now_s
        while timers and timers[0][0] <= now_s:
            ready.append(heappop(timers)[2])
        running = None
        for _ in range(len(ready)):
            callback = ready.popleft()
            if callback.function is None:
                continue
            loop = callback.loop
            if loop.is_stopped:
                loop.missed.append(callback)
                continue
            if loop is not running:
                asyncio._set_running_loop(running := loop)
            callback.function(*callback.arguments)

    @contextlib.contextmanager
    def _isolated(self):
        """Keep the run apart from the process: its log, its async generators and its loop."""
        logging, hooks = structlog.get_config(), sys.get_asyncgen_hooks()
        log = _Log(self)
        structlog.configure(
            logger_factory=_nothing,
            wrapper_class=lambda *_, **__: log,
            cache_logger_on_first_use=False,
        )
        sys.set_asyncgen_hooks(firstiter=None, finalizer=self._close_generator)
        try:
            yield
        finally:
            self._end_tasks()
            asyncio._set_running_loop(None)
            sys.set_asyncgen_hooks(*hooks)
            structlog.configure(**logging)

    def _close_generator(self, generator):
        """Close an async generator that was dropped halfway, as asyncio does."""
        if self.tasks:
            asyncio.get_running_loop().create_task(generator.aclose())

    def _end_tasks(self):
        """Unwind every coroutine now, or the garbage collector would do so in a later run."""
        self.trace = None
        asyncio._set_running_loop(self.loop)
        while self.tasks:
            task = next(iter(self.tasks))
            task._log_destroy_pending = False
            coroutine = task.get_coro()
            # A `finally` block that awaits needs to be closed again.
            for _ in range(10):
                with contextlib.suppress(BaseException):
                    coroutine.close()
                    break
            del self.tasks[task]


class Loop(asyncio.AbstractEventLoop):
    """The event loop of one process."""

    def __init__(self, world):
        self.world = world
        # True while the process is paused, and for good once it is killed.
        self.is_stopped = False
        self.is_killed = False
        # The calls that came due while it was stopped.
        self.missed = []
        self._readers = {}

    def kill(self):
        self.is_stopped = self.is_killed = True

    def pause(self, duration_s):
        self.is_stopped = True
        self.world.loop.call_later(duration_s, self._resume)

    def start(self, coroutine):
        """Run a coroutine of the simulator's own. If it raises, the run fails."""
        task = self.create_task(coroutine)
        task.add_done_callback(self._check)
        return task

    def on_readable(self, descriptor):
        """Call the reader of a descriptor, if it has one."""
        if reader := self._readers.get(descriptor):
            reader()

    def time(self):
        return self.world.now_s

    def call_soon(self, function, *arguments, context=None):
        callback = Callback(self, function, arguments, 0.0)
        self.world.ready.append(callback)
        return callback

    call_soon_threadsafe = call_soon

    def call_at(self, due_s, function, *arguments, context=None):
        callback = Callback(self, function, arguments, due_s)
        heappush(self.world.timers, (due_s, next(self.world.numbers), callback))
        return callback

    def call_later(self, delay_s, function, *arguments, context=None):
        return self.call_at(self.world.now_s + delay_s, function, *arguments)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        task = asyncio.Task(coroutine, loop=self)
        self.world.tasks[task] = None
        task.add_done_callback(self.world.tasks.pop)
        return task

    def run_in_executor(self, executor, function, *arguments):
        """Run a thread's work all at once, a little later."""
        future = self.create_future()
        delay_s = self.world.pick(1e-4, 1e-4, 1e-3, 5e-3)
        self.call_later(delay_s, _run_for, future, function, arguments)
        return future

    def add_reader(self, descriptor, reader):
        self._readers[descriptor] = reader

    def remove_reader(self, descriptor):
        self._readers.pop(descriptor, None)

    def remove_writer(self, descriptor):
        pass

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        self.world.fail(AssertionError(f"{context['message']}: {context.get('exception')!r}"))

    def _check(self, task):
        if not task.cancelled() and (error := task.exception()):
            self.world.fail(error)

    def _resume(self):
        if not self.is_killed:
            self.is_stopped = False
            self.world.ready.extend(self.missed)
            self.missed.clear()


class Mailbox:
    """A queue that one coroutine reads. An exception in it is raised, and stays at its front."""

    def __init__(self):
        self._items = deque()
        self._waiter = None

    def put(self, item):
        self._items.append(item)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def get(self):
        if not self._items:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if isinstance(self._items[0], BaseException):
            raise self._items[0]
        return self._items.popleft()


class _Log:
    """Takes what the raylets log. An error is a handler that raised, which fails the run."""

    def __init__(self, world):
        self._world = world

    def error(self, event, exc_info=None, **fields):
        failure = AssertionError(f"a raylet logged an error: {event} {fields or ''}")
        failure.__cause__ = exc_info if isinstance(exc_info, BaseException) else sys.exception()
        self._world.fail(failure)

    exception = error

    def warning(self, event, exc_info=None, **fields):
        if exc_info:
            self.error(event, exc_info, **fields)
        elif self._world.trace:
            self._world.say(f"log: {event} {fields}")

    info = debug = warning


def _run_for(future, function, arguments):
    try:
        result = function(*arguments)
    except Exception as error:
        if not future.done():
            future.set_exception(error)
    else:
        if not future.done():
            future.set_result(result)


def _nothing(*arguments):
    return None
