"""Runs one call in a worker: loads its code and arguments, calls it, and sends back the result.

Tasks, actors' constructors and actors' methods all pass through here, on whichever thread `main` or
`async_actor` chose for them.
"""

import contextlib
import inspect
import os
import pickle
import signal
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

from roost import protocol as p
from roost.core.model.escapes import escaped
from roost.sdk.api import calls
from roost.sdk.client import failures, runtime, stored_pickles, values
from roost.sdk.client.fetching import BeingRemade, error_of, get_all
from roost.sdk.client.runtime import RunningTask, process
from roost.sdk.client.session import CountedRef, Session
from roost.sdk.inspection.metric_buffer import metric_buffer
from roost.sdk.worker import task_errors
from roost.sdk.worker.exits import WorkerExit
from roost.sdk.worker.generator_runner import GeneratorRunner
from roost.sdk.worker.hosted_actor import HostedActor
from roost.sdk.worker.output import OutputBoundary, flush_output, print_error
from roost.sdk.worker.postponed import PostponedCalls
from roost.sdk.worker.preemption import KeptCalls

# The cause of an actor's death goes into the log, so its length is limited.
_MAX_DETAIL_CHARACTERS = 8000
_MAX_KEPT_FUNCTIONS = 256

# A function to call, its positional arguments and its keyword arguments.
PreparedCall = tuple[Any, list[Any], dict[str, Any]]


class TaskExecutor:
    """Runs this worker's calls. A threaded actor has several threads in it at once."""

    def __init__(
        self,
        session: Session,
        actor: HostedActor,
        exits: WorkerExit,
        postponed: PostponedCalls,
        kept: KeptCalls,
    ) -> None:
        self._session = session
        self._actor = actor
        self._exits = exits
        self._postponed = postponed
        self.kept = kept
        self._pid = os.getpid()
        self.output = OutputBoundary(session)
        # The calls that have been received and have not finished, for a Cancel to find.
        self.unfinished: dict[p.ObjectId, RunningTask] = {}
        # Loaded functions by their digests, the least recently used first.
        self._code: OrderedDict[bytes, Any] = OrderedDict()
        process.code = self._code
        self._call_counts: Counter[bytes] = Counter()
        # The task whose own code is running on the main thread, where a signal may stop it.
        self._interruptible: RunningTask | None = None

    def execute(self, run: p.Run, running: RunningTask) -> None:
        """Run a task or a plain actor's method on this thread, and answer it."""
        if self._actor.is_exiting or (process.actor and self.kept.keeps(run)):
            return
        began_s, result, error = time.perf_counter(), None, None
        self.enter(running)
        try:
            if not running.cancelled:
                function, args, kwargs = self.prepare(run)
                # An actor's method is never interrupted, as its state must not be left half
                # changed.
                self._interruptible = None if process.actor else running
                try:
                    if not running.cancelled:
                        began_s = time.perf_counter()
                        result = function(*args, **kwargs)
                        if run.task.yields:
                            generator = result
                            result = GeneratorRunner(self._session, running, run.task.yields)
                            result.run(generator)
                        elif not process.actor:
                            # The task may have caught the KeyboardInterrupt, and then its result
                            # counts.
                            running.cancelled = False
                finally:
                    self._interruptible = None
        except BeingRemade as remade:
            self.postpone(run, running, remade.ref)
            return
        except BaseException as caught:
            error = caught
        self.finish(running, result, error, time.perf_counter() - began_s)
        # The error's traceback refers to this frame, and that cycle would keep the arguments alive.
        del error

    def enter(self, running: RunningTask) -> None:
        """Make this the task that the runtime context, and the work that it submits, see."""
        runtime.running.set(running)
        process.latest = running
        if not process.actor:
            process.environment = running.task.environment

    def postpone(self, run: p.Run, running: RunningTask, lost: CountedRef) -> None:
        """Give back a task whose input is being made again, or set an actor's call aside."""
        if not process.actor:
            self.forget(running)
            self._session.send(p.InputLost(run.task.id))
            return
        self.kept.on_stopped(run.task)
        self._postponed.add(run, lost)
        if running.cancelled:
            # The Cancel came before the call was set aside, and so woke nothing.
            self._postponed.on_cancelled(run.task)

    def prepare(self, run: p.Run, await_lost: bool = False) -> PreparedCall:
        """Load a task's code and arguments. Blocks if an input did not come with the task.

        Without `await_lost`, an input that has to be made again raises BeingRemade.
        """
        task = run.task
        inputs = self._inputs(task, run.values, await_lost) if task.inputs else []
        try:
            packed = pickle.loads(task.arguments) if task.arguments else inputs.pop()
        except stored_pickles.NOT_FOUND:
            if not stored_pickles.may_be_older(task.arguments):
                raise
            packed = stored_pickles.load_older(task.arguments)
        function = self._actor.method(task.method) if task.method else self._load_code(task)
        return function, *calls.unpack_arguments(packed, inputs)

    def finish(
        self, running: RunningTask, result: Any, error: BaseException | None, duration_s: float
    ) -> None:
        """Answer a call, or else end the process, so that its caller never waits in vain."""
        try:
            self._exits.exit_if_due(running, error)
            self._send_result(running, result, error, duration_s)
        except BaseException:
            self._exits.crash()

    def build_actor(self, task: p.Task) -> None:
        """Run an actor's constructor on this thread."""
        with self._building(task):
            cls, args, kwargs = self._prepare_constructor(task)
            self._actor.instance = cls(*args, **kwargs)

    async def build_actor_async(self, task: p.Task) -> None:
        """Run an async actor's constructor, which may itself be async, on its event loop."""
        with self._building(task):
            cls, args, kwargs = self._prepare_constructor(task)
            if inspect.iscoroutinefunction(cls.__init__):
                self._actor.instance = cls.__new__(cls)
                await self._actor.instance.__init__(*args, **kwargs)
            else:
                self._actor.instance = cls(*args, **kwargs)

    def forget(self, running: RunningTask) -> None:
        """Drop the records of a task that has finished, or that the host took back."""
        if self.unfinished.get(running.task.id) is running:
            del self.unfinished[running.task.id]
        if process.latest is running:
            process.latest = None

    def interrupt(self, running: RunningTask) -> None:
        """Signal the main thread if it is running this cancelled task's own code."""
        if self._interruptible is running:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def on_sigint(self, number: int, frame: object) -> None:
        """Raise KeyboardInterrupt in a cancelled task, unless it has ended since the signal."""
        if self._interruptible and self._interruptible.cancelled:
            self._interruptible = None
            raise KeyboardInterrupt

    def _prepare_constructor(self, task: p.Task) -> PreparedCall:
        """Load a constructor's arguments. While one is made again, the actor lends out its CPUs."""
        run = p.Run(task, {}, 0)
        with contextlib.suppress(BeingRemade):
            return self.prepare(run)
        self._session.send(p.Blocked(True))
        try:
            return self.prepare(run, await_lost=True)
        finally:
            self._session.send(p.Blocked(False))

    @contextlib.contextmanager
    def _building(self, task: p.Task) -> Iterator[None]:
        """Tell the host how the constructor in the block went. If that raises, the process ends."""
        running = RunningTask(task)
        self.enter(running)
        try:
            yield
        except BaseException as error:
            self._exits.exit_if_due(running, error)
            try:
                text = task_errors.describe(f"{task.name}.__init__", error)
                # The error is printed too, as nobody may ever call the actor and so see it.
                print_error(text)
                detail = task_errors.shortened(text, _MAX_DETAIL_CHARACTERS)
                failed_ids = failures.failed_ids(error)
                self._session.send(p.Exiting(p.ExitKind.CONSTRUCTOR_RAISED, detail, failed_ids))
                flush_output()
            finally:
                os._exit(1)
        self._exits.exit_if_due(running, None)
        self.output.end_task(task.id)
        self._session.send(p.ActorConstructed(self._actor.title(task.name)))

    def _send_result(
        self, running: RunningTask, result: Any, error: BaseException | None, duration_s: float
    ) -> None:
        """Store a call's results or its error, and send them. Exit if `max_calls` is reached."""
        task = running.task
        # The last references to the objects inside a result must outlive its message.
        alive: list[Any] = []
        finished = p.Finished(task.id, [], duration_s, False, self._pid, time.time())
        try:
            if type(result) is GeneratorRunner:
                finished.values = result.results
                if not running.cancelled:
                    result.end(error)
            elif error is None and not running.cancelled:
                what, owner = f"the result of {task.name}()", p.owner_of(task.id)
                alive = [values.dump(each, what) for each in _split_result(task, result)]
                message_bytes = 0
                for pickled in alive:
                    value = values.store(self._session, pickled, owner, message_bytes)
                    finished.values.append(value)
                    message_bytes += len(value.data)
        except BaseException as caught:
            error = caught
        if running.cancelled:
            values.discard(self._session, finished.values)
            finished.values, finished.unreturned = [p.CANCELLED] * task.num_returns, p.CANCELLED
        elif error is not None:
            value, refs = task_errors.to_value(self._session, task.name, error)
            alive.append(refs)
            is_dynamic = task.yields and task.yields.returns is p.Returns.DYNAMIC
            if is_dynamic or len(finished.values) < task.num_returns:
                finished.values.append(value)
            elif not finished.values:
                finished.unreturned = p.Value(value.data, failure=value.failure)
            finished.failed_ids = failures.failed_ids(error)
            finished.retry = bool(task.retry_on) and _is_retried(task, error)
        self.output.end_task(task.id)
        if metric_buffer.is_due:
            metric_buffer.flush()
        self.forget(running)
        # An actor whose clean-up has begun gives no more answers.
        if not self._actor.cleaning_up.locked():
            self._session.send(finished)
        if process.actor:
            self.kept.on_stopped(task)
        del alive, error
        if task.max_calls:
            self._call_counts[task.digest] += 1
            if self._call_counts[task.digest] >= task.max_calls:
                os._exit(0)

    def _inputs(
        self, task: p.Task, at_hand: dict[p.ObjectId, p.Value], await_lost: bool
    ) -> list[Any]:
        """Return the values of a task's inputs in order, fetching those that are not at hand."""
        found = {}
        for key, value in at_hand.items():
            if value.failure:
                raise failures.read_from(error_of(value), key, value)
            try:
                found[key] = values.load(self._session, value)
            except values.FileUnreadable:
                self._session.send(p.BlobUnreadable(value.blob))
        missing = [key for key in dict.fromkeys(task.inputs) if key not in found]
        refs = [CountedRef(key, self._session) for key in missing]
        # A wait for a lost input counts as blocking, so that a deadlock with its rerun is found.
        fetched = get_all(refs, None, lend_cpu=await_lost, await_lost=await_lost)
        found.update(zip(missing, fetched, strict=True))
        return [found[key] for key in task.inputs]

    def _load_code(self, task: p.Task) -> Any:
        if task.digest not in self._code:
            ref = CountedRef(task.code, self._session)
            (self._code[task.digest],) = get_all([ref], None, lend_cpu=False)
            if len(self._code) > _MAX_KEPT_FUNCTIONS:
                self._code.popitem(last=False)
        self._code.move_to_end(task.digest)
        return self._code[task.digest]


def _is_retried(task: p.Task, error: BaseException) -> bool:
    """True if the error is one of the task's `retry_exceptions`."""
    try:
        return issubclass(type(error), stored_pickles.loads(task.retry_on))
    except BaseException as problem:
        cause = task_errors.describe("retry_exceptions", problem)
        name = escaped(task.name)
        print_error(f"{name}() is not retried, as its retry_exceptions are unusable: {cause}")
        return False


def _split_result(task: p.Task, result: Any) -> list[Any]:
    """Return one value for each of the task's `num_returns`."""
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
