"""The `remote` decorator, and the remote functions that it makes."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, Self

from roost._pickled import public
from roost.core.model.escapes import escaped
from roost.core.model.quantities import GPU
from roost.protocol import Task
from roost.sdk.api import calls, options, scheduling
from roost.sdk.api.actors import ActorClass
from roost.sdk.api.graphs import FunctionNode
from roost.sdk.api.options import Options
from roost.sdk.api.scheduling import SchedulingSpec
from roost.sdk.client import runtime

DEFAULT_MAX_RETRIES = 3


@public("roost")
def remote(*args: Any, **kwargs: Any) -> Any:
    """Make a function into a remote function, or a class into an actor class.

    Write `@remote`, or give options, as in `@remote(num_cpus=2, max_retries=0)`. Then
    `function.remote(...)` submits a task, and `Class.remote(...)` creates an actor. The options are
    checked at once, and `.options(...)` changes them for some calls.
    """

    def decorate(target: Any) -> RemoteFunction | ActorClass[Any]:
        if isinstance(target, RemoteFunction | ActorClass) or not callable(target):
            raise TypeError(f"remote takes a plain function or class, not {target!r}")
        if inspect.isclass(target):
            return ActorClass(target, kwargs)
        return RemoteFunction(target, kwargs)

    if not args:
        return decorate
    if len(args) > 1 or kwargs:
        raise TypeError("write @remote, or @remote(option=value, ...) with keywords alone")
    return decorate(args[0])


@public("roost.remote_function")
class RemoteFunction:
    """A function under `@remote`. Each call of `.remote(...)` submits a task that runs it."""

    def __init__(self, function: Callable[..., Any], given: Options) -> None:
        """Internal: use `remote`."""
        self._name = calls.name_of(function)
        if inspect.iscoroutinefunction(function):
            raise ValueError(
                f"{self._name}() is async, which only an actor's methods can be: "
                "call it with asyncio.run from a plain function"
            )
        functools.update_wrapper(self, function, updated=())
        # This is Ray's name for the plain function, by which programs' own tests call it.
        self._function = function
        self._code = calls.RemoteCode(function)
        self._parameters = calls.Parameters(function)
        self._is_generator = calls.is_generator(function)
        self._configure({}, given)

    def options(self, **given: Any) -> Self:
        """Return the same function with these options on top of its own.

        The value None restores an option's default.
        """
        other = copy.copy(self)
        other._configure(self._options, given)
        return other

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submit a task that calls the function with these arguments, and return at once.

        Returns a reference to the result, a list of references if `num_returns` is above 1, or an
        `ObjectRefGenerator` for a generator. The task gets the value of each argument that is an
        `ObjectRef`.
        """
        chosen = self._options
        self._parameters.check(self._name, args, kwargs)
        session = runtime.session()
        scheduled = self._scheduling_spec(session.job.id)
        code, digest = self._code.stored(session)
        arguments = calls.pack_arguments(session, self._name, args, kwargs)
        task = Task(
            session.new_id(),
            chosen.get("name") or self._name,
            scheduled.task_class,
            self._num_returns,
            arguments.data,
            arguments.inputs,
            arguments.refs,
            code._id,
            digest,
            retries=chosen.get("max_retries", DEFAULT_MAX_RETRIES),
            retry_on=self._retry_on,
            max_calls=self._max_calls,
            capture_children=scheduled.capture_children,
            environment=scheduled.environment,
            yields=self._yields,
        )
        return calls.submit(session, task)

    def bind(self, /, *args: Any, **kwargs: Any) -> FunctionNode:
        """Return a graph's node for this call, which is submitted when the graph is executed."""
        return FunctionNode(self, args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"a remote function is not called directly: use {escaped(self._name)}.remote()"
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_placed": None}

    def _configure(self, base: Options, given: Options) -> None:
        """Set the options, and work out once what every call with them needs."""
        self._options = options.merged(base, given, options.TASK)
        self._shape = scheduling.shape_of(self._options, default_cpus=1)
        self._num_returns, self._yields = calls.returns_of(
            self._name, self._is_generator, self._options
        )
        self._retry_on = calls.retry_on(self._options)
        # Only the end of a process gives back the GPU memory that libraries keep.
        self._max_calls = self._options.get("max_calls", 1 if self._shape.amount(GPU) else 0)
        self._placed: tuple[tuple[str, str], SchedulingSpec] | None = None

    def _scheduling_spec(self, job_id: str) -> SchedulingSpec:
        """Return the scheduling spec, cached until the job or the capturing group changes."""
        context = job_id, scheduling.capturing_group_id()
        if self._placed is None or self._placed[0] != context:
            scheduled = scheduling.spec_of(self._options, job_id, self._shape, self._shape)
            self._placed = context, scheduled
        return self._placed[1]
