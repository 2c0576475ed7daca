"""A worker process: it runs one job's tasks one after another, or is one actor."""

import _signal  # type: ignore[import-not-found]
import inspect
import os
import pickle
import queue
import signal
import threading
import time
import traceback
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

from roost import protocol as p
from roost.core.model.escapes import escaped
from roost.protocol import tickets
from roost.ray_compat import as_ray
from roost.sdk.api import calls, objects
from roost.sdk.api.actors import ExitActor
from roost.sdk.client import runtime, stored_pickles, values
from roost.sdk.client.blocking import CALL_THREADS
from roost.sdk.client.runtime import Running, process
from roost.sdk.client.session import Session
from roost.sdk.client.transport import Transport
from roost.sdk.worker import task_errors
from roost.sdk.worker.generator_runner import GeneratorRunner
from roost.sdk.worker.hosted_actor import HostedActor, flush_output, print_error

_MAX_KEPT_FUNCTIONS = 256

# What to call, and with what.
Prepared = tuple[Any, list[Any], dict[str, Any]]


def run_worker(
    transport: Transport, welcome: p.Welcome, messages: Iterator[p.Message], ticket_pipe: int
) -> NoReturn:
    if welcome.job.options.as_ray:
        as_ray.install()
    process.is_worker = True
    process.session = Session(transport, welcome)
    worker = Worker(process.session, ticket_pipe)
    process.session.start(messages, worker.receive)
    try:
        worker.serve()
    except SystemExit as request:
        # From a signal handler of the user's, between two calls.
        worker.exit(request)
    except BaseException:
        worker.crash()


class Worker:
    def __init__(self, session: Session, ticket_pipe: int) -> None:
        self._session = session
        self._ticket_pipe = ticket_pipe
        self._ticket = 0
        self._inbox: queue.SimpleQueue[p.Message] = queue.SimpleQueue()
        # What has been received and has not finished, for Interrupt to find.
        self._unfinished: dict[p.ObjectId, Running] = {}
        self._code: OrderedDict[bytes, Any] = OrderedDict()
        self._call_counts: Counter[bytes] = Counter()
        self._actor = HostedActor(self, session)
        self._interruptible: Running | None = None
        self._begin: Callable[[p.Run, Running], object] = self.execute
        self._on_cancel: Callable[[Running], object] = self._interrupt

    @property
    def is_forked_child(self) -> bool:
        return self._session.is_inherited

    def receive(self, message: p.Message) -> None:
        """On the thread that reads."""
        if isinstance(message, p.Goodbye):
            os._exit(1)
        if isinstance(message, p.Cancel):
            if running := self._unfinished.get(message.id):
                running.cancelled = True
                self._on_cancel(running)
            return
        if isinstance(message, p.Run):
            self._unfinished[message.task.id] = Running(message.task)
        self._inbox.put(message)

    def serve(self) -> NoReturn:
        signal.signal(signal.SIGINT, self._on_sigint)
        while True:
            message = self._inbox.get()
            if isinstance(message, p.Run):
                self._take(message)
            elif isinstance(message, p.Assign):
                process.assigned = message
                self._session.send(p.Started())
            elif isinstance(message, p.Construct):
                self._construct(message)
            elif isinstance(message, p.Exiting) or (
                # An actor that is exiting by itself first lets its last call unwind.
                isinstance(message, p.RetireActor) and not self._actor.is_exiting
            ):
                self.exit(ExitActor())
            # Its arguments must not stay alive while the worker idles.
            del message

    def execute(self, run: p.Run, running: Running) -> None:
        if self._actor.is_exiting:
            return
        began_s, result, error = time.perf_counter(), None, None
        self.enter(running)
        try:
            if not running.cancelled:
                function, args, kwargs = self.prepare(run)
                # An actor's state must not be left half changed.
                self._interruptible = None if process.actor else running
                try:
                    if not running.cancelled:
                        began_s = time.perf_counter()
                        result = function(*args, **kwargs)
                        if run.task.yields:
                            generator, result = result, self.runner(running, run.task.yields)
                            result.run(generator)
                        elif not process.actor:
                            # It may have caught the KeyboardInterrupt, and its result then counts.
                            running.cancelled = False
                finally:
                    self._interruptible = None
        except BaseException as caught:
            error = caught
        self.finish(running, result, error, time.perf_counter() - began_s)
        # Its traceback refers to this frame, and the cycle would keep the arguments alive.
        del error

    def enter(self, running: Running) -> None:
        runtime.running.set(running)
        process.latest = running
        if not process.actor:
            process.environment = running.task.environment

    def runner(self, running: Running, yields: p.Yields) -> GeneratorRunner:
        """It stands for the result of a generator."""
        return GeneratorRunner(self._session, running, yields)

    def prepare(self, run: p.Run) -> Prepared:
        """Load a task's code and arguments. It blocks if an input was not at hand."""
        task = run.task
        inputs = self._inputs(task, run.values) if task.inputs else []
        try:
            packed = pickle.loads(task.arguments) if task.arguments else inputs.pop()
        except stored_pickles.NOT_FOUND:
            if not stored_pickles.may_be_older(task.arguments):
                raise
            packed = stored_pickles.load_older(task.arguments)
        function = self._actor.method(task.method) if task.method else self._load_code(task)
        return function, *calls.unpack_arguments(packed, inputs)

    def finish(
        self, running: Running, result: Any, error: BaseException | None, duration_s: float
    ) -> None:
        """Answer a call, or else end the process, so that its caller never waits in vain."""
        try:
            self.exit_if_due(running, error)
            self._answer(running, result, error, duration_s)
        except BaseException:
            self.crash()

    def exit_if_due(self, running: Running, error: BaseException | None) -> None:
        """End the process if the user's code that has just returned or raised calls for that."""
        if error is not None and issubclass(type(error), SystemExit):
            self.exit(cast(SystemExit, error))
        if self.is_forked_child:
            # It returned into its copy of the worker, and only the parent may answer.
            if error is not None:
                print_error(task_errors.describe(running.task.name, error))
            self.exit(SystemExit(error is not None))
        if running is self._actor.last_call:
            self.exit(ExitActor())

    def exit(self, request: SystemExit) -> NoReturn:
        exit_code = 1
        try:
            code = request.code
            exit_code = code & 0xFF if isinstance(code, int) else int(bool(code))
            if not isinstance(code, int | None):
                print_error(str(code))
            if process.actor and not (code or self.is_forked_child):
                called = "exit_actor()" if isinstance(request, ExitActor) else "sys.exit()"
                self._actor.leave(called)
            flush_output()
        finally:
            os._exit(exit_code)

    def exit_on_main_thread(self) -> None:
        """Have the main thread end the actor, once it has finished what it is running."""
        self._inbox.put(p.Exiting(""))

    def crash(self) -> NoReturn:
        """End the process for the error that is being handled. Its host then fails its calls."""
        try:
            print_error(traceback.format_exc())
        finally:
            os._exit(1)

    def _answer(
        self, running: Running, result: Any, error: BaseException | None, duration_s: float
    ) -> None:
        task = running.task
        # The last references to the objects inside a result must outlive its message.
        alive: list[Any] = []
        finished = p.Finished(task.id, [], duration_s)
        try:
            if type(result) is GeneratorRunner:
                finished.values = result.results
                if not running.cancelled:
                    result.end(error)
            elif error is None and not running.cancelled:
                what, owner = f"the result of {task.name}()", p.owner_of(task.id)
                alive = [values.dump(each, what) for each in _split(task, result)]
                message_bytes = 0
                for pickled in alive:
                    value = values.store(self._session, pickled, owner, message_bytes)
                    finished.values.append(value)
                    message_bytes += len(value.data)
        except BaseException as caught:
            error = caught
        if running.cancelled:
            values.discard(self._session, finished.values)
            finished.values = [p.CANCELLED] * task.num_returns
        elif error is not None:
            value, refs = task_errors.to_value(self._session, task.name, error)
            alive.append(refs)
            if len(finished.values) < task.num_returns:
                finished.values.append(value)
            finished.retry = bool(task.retry_on) and _is_retried(task, error)
        flush_output()
        self._forget(running)
        # An actor that is being taken apart gives no more answers.
        if not self._actor.cleaning_up.locked():
            self._session.send(finished)
        del alive, error
        if task.max_calls:
            self._call_counts[task.digest] += 1
            if self._call_counts[task.digest] >= task.max_calls:
                os._exit(0)

    def _take(self, run: p.Run) -> None:
        running = self._unfinished.get(run.task.id)
        # A task that was taken back may come again, and `running` is then that later one's.
        if running is None or running.task is not run.task or self._actor.is_exiting:
            return
        if self._ticket < run.ticket:
            self._ticket = max(tickets.take(self._ticket_pipe, 1), default=self._ticket)
        if not process.actor:
            # An earlier task may have set its own. The wrapper in `signal` is slow for each task.
            _signal.signal(signal.SIGINT, self._on_sigint)
        if run.ticket in (0, self._ticket):
            self._begin(run, running)
        else:
            self._forget(running)

    def _forget(self, running: Running) -> None:
        if self._unfinished.get(running.task.id) is running:
            del self._unfinished[running.task.id]
        if process.latest is running:
            process.latest = None

    def _inputs(self, task: p.Task, at_hand: dict[p.ObjectId, p.Value]) -> list[Any]:
        found = {key: values.load(self._session, value) for key, value in at_hand.items()}
        missing = [key for key in dict.fromkeys(task.inputs) if key not in found]
        refs = [self._session.hold(key) for key in missing]
        found.update(zip(missing, objects.get_all(refs, None, lend=False), strict=True))
        return [found[key] for key in task.inputs]

    def _load_code(self, task: p.Task) -> Any:
        if task.digest not in self._code:
            ref = self._session.hold(task.code)
            (self._code[task.digest],) = objects.get_all([ref], None, lend=False)
            if len(self._code) > _MAX_KEPT_FUNCTIONS:
                self._code.popitem(last=False)
        self._code.move_to_end(task.digest)
        return self._code[task.digest]

    def _construct(self, construct: p.Construct) -> None:
        constructor, self._session.copies = construct.constructor, construct.copies
        process.actor, process.environment = construct, constructor.task.environment
        limits = constructor.limits()
        if constructor.is_async:
            from roost.sdk.worker.async_actor import AsyncActor

            actor = AsyncActor(self, limits, self._actor.build_async(constructor.task))
            self._begin, self._on_cancel = actor.begin, actor.cancel
            return
        self._actor.build(constructor.task)
        if sum(limits.values()) > 1:
            from concurrent.futures import ThreadPoolExecutor, thread

            # Otherwise a `multiprocessing` child of a call fails at its exit, as it tries to join
            # its own thread. Later versions of Python do this themselves.
            os.register_at_fork(after_in_child=cast(Any, thread._threads_queues).clear)
            pools = {name: ThreadPoolExecutor(most, CALL_THREADS) for name, most in limits.items()}
            self._begin = lambda run, running: pools[run.task.concurrency_group].submit(
                self.execute, run, running
            )

    def _interrupt(self, running: Running) -> None:
        if self._interruptible is running:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _on_sigint(self, number: int, frame: object) -> None:
        """The task may have ended since the signal was sent."""
        if self._interruptible and self._interruptible.cancelled:
            self._interruptible = None
            raise KeyboardInterrupt


def _is_retried(task: p.Task, error: BaseException) -> bool:
    try:
        return issubclass(type(error), stored_pickles.loads(task.retry_on))
    except BaseException as problem:
        cause = task_errors.describe("retry_exceptions", problem)
        name = escaped(task.name)
        print_error(f"{name}() is not retried, as its retry_exceptions are unusable: {cause}")
        return False


def _split(task: p.Task, result: Any) -> list[Any]:
    if task.num_returns < 2:
        return [result] * task.num_returns
    if not (hasattr(result, "__len__") or inspect.isgenerator(result)):
        raise ValueError(
            f"{escaped(task.name)}() has num_returns={task.num_returns}, but returned one value"
        )
    results = list(result)
    if len(results) != task.num_returns:
        raise ValueError(
            f"{escaped(task.name)}() has num_returns={task.num_returns}, "
            f"but returned {len(results)} values"
        )
    return results
