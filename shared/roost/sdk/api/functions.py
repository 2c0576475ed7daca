"""The `remote` decorator, and remote functions."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, Self

from roost._pickled import public
from roost.core.model.escapes import escaped
from roost.core.model.quantities import GPU
from roost.protocol import Task
from roost.sdk.api import calls, options
from roost.sdk.api.actors import ActorClass
from roost.sdk.api.options import Options, Placing
from roost.sdk.client import runtime

DEFAULT_MAX_RETRIES = 3


@public("roost")
def remote(*args: Any, **kwargs: Any) -> Any:
    """Make a function into a remote function, or a class into an actor class.

    Write `@remote`, or `@remote(num_cpus=2)` with options.
    """

    def decorate(target: Any) -> RemoteFunction | ActorClass[Any]:
        if isinstance(target, RemoteFunction | ActorClass) or not callable(target):
            raise TypeError(f"remote takes a plain function or class, not {target!r}")
        return (
            ActorClass(target, kwargs)
            if inspect.isclass(target)
            else RemoteFunction(target, kwargs)
        )

    if not args:
        return decorate
    if len(args) > 1 or kwargs:
        raise TypeError("write @remote, or @remote(option=value, ...) with keywords alone")
    return decorate(args[0])


@public("roost.remote_function")
class RemoteFunction:
    """Each `.remote(...)` submits a task."""

    def __init__(self, function: Callable[..., Any], given: Options) -> None:
        """Internal: use `remote`."""
        self._name = calls.name_of(function)
        if inspect.iscoroutinefunction(function):
            raise ValueError(
                f"{self._name}() is async, which only an actor's methods can be: "
                "call it with asyncio.run from a plain function"
            )
        functools.update_wrapper(self, function, updated=())
        # Ray's name for it, by which programs' own tests call it directly.
        self._function = function
        self._code = calls.Code(function)
        self._parameters = calls.Parameters(function)
        self._is_generator = calls.is_generator(function)
        self._configure({}, given)

    def options(self, **given: Any) -> Self:
        """The same function with other options."""
        other = copy.copy(self)
        other._configure(self._options, given)
        return other

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submit a task. Returns a reference to its result, a list of them, or a generator."""
        chosen = self._options
        self._parameters.check(self._name, args, kwargs)
        session = runtime.session()
        placing = self._placing(session.job.id)
        code, digest = self._code.stored(session)
        arguments = calls.pack_arguments(session, self._name, args, kwargs)
        task = Task(
            session.new_id(),
            chosen.get("name") or self._name,
            placing.task_class,
            self._num_returns,
            arguments.data,
            arguments.inputs,
            arguments.refs,
            code._id,
            digest,
            retries=chosen.get("max_retries", DEFAULT_MAX_RETRIES),
            retry_on=self._retry_on,
            max_calls=self._max_calls,
            capture_children=placing.capture_children,
            environment=placing.environment,
            yields=self._yields,
        )
        return calls.submit(session, task)

    def __call__(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"a remote function is not called directly: use {escaped(self._name)}.remote()"
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_placed": None}

    def _configure(self, base: Options, given: Options) -> None:
        self._options = options.merged(base, given, options.TASK)
        self._shape = options.shape_of(self._options, default_cpus=1)
        self._num_returns, self._yields = calls.returns_of(
            self._name, self._is_generator, self._options
        )
        self._retry_on = calls.retry_on(self._options)
        # Only the end of a process gives back the GPU memory that libraries keep.
        self._max_calls = self._options.get("max_calls", 1 if self._shape.amount(GPU) else 0)
        self._placed: tuple[tuple[str, str], Placing] | None = None

    def _placing(self, job_id: str) -> Placing:
        context = job_id, options.captured_by()
        if self._placed is None or self._placed[0] != context:
            placing = options.placing_of(self._options, job_id, self._shape, self._shape)
            self._placed = context, placing
        return self._placed[1]
