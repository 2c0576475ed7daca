"""Actor classes, and the functions that create, find and end actors.

A new actor's constructor is stored as an object, and the home raylet asks the GCS to place it.
Calls go through `actor_handles`.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NoReturn, Self, TypeVar, overload

from msgspec import msgpack

from roost import protocol as p
from roost._pickled import pickled_by_value, public
from roost.core.model.escapes import escaped
from roost.exceptions import (
    ActorAlreadyExistsError,
    ObjectLostError,
    OwnerDiedError,
)
from roost.internal.calls_pb2 import Call, Name, StopQuestion
from roost.internal.types_pb2 import ActorSpec, TaskClass
from roost.protocol.wire import printable
from roost.sdk.api import calls, options, scheduling
from roost.sdk.api.actor_handles import ActorHandle, HandleInfo, MethodInfo, handle_from
from roost.sdk.api.graphs import ClassNode
from roost.sdk.api.options import Options
from roost.sdk.client import runtime, values
from roost.sdk.client.fetching import get_all
from roost.sdk.client.refs import ObjectRef, put_value
from roost.sdk.client.session import Session
from roost.system.ids import new_id

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
pickled_by_value(F, T)

DEFAULT_ASYNC_CONCURRENCY = 1000


def _terminate(self: object) -> NoReturn:
    exit_actor()


# The methods that every actor has.
BUILT_IN_METHODS: dict[str, Callable[..., Any]] = {
    "__ray_ready__": lambda self: True,
    "__ray_call__": lambda self, fn, *args, **kwargs: fn(self, *args, **kwargs),
    "__ray_terminate__": _terminate,
}
_GET_IF_EXISTS_TRIES = 100
_METHOD_OPTIONS = "__roost_options__"
# These start many actors, and their import starts nothing that a fork would break.
_PRELOADED_LIBRARIES = ("ray.data", "ray.train", "ray.tune")


class ExitActor(SystemExit):
    """Raised by `exit_actor`, so that the caller's `finally` blocks run before the actor ends."""


# `exit_actor` calls these. The worker adds one, since the exception may never reach it.
exit_listeners: list[Callable[[ExitActor], None]] = []


@public("roost.actor")
class ActorClass(Generic[T]):
    """A class under `@remote`. Each call of `.remote(...)` creates an actor of it."""

    # The fields of its actors' specs that no option sets. See `with_spec_fields`.
    _spec_fields: ActorSpec | None = None

    def __init__(self, cls: type[T], given: Options) -> None:
        """Internal: use `remote`."""
        self.__name__, self.__doc__ = cls.__name__, cls.__doc__
        # The plain class, to inherit from or to test without a cluster.
        self.__ray_actor_class__ = cls
        self._code = calls.RemoteCode(cls)
        self._parameters = calls.Parameters(cls)
        self._methods = _methods_of(cls)
        self._is_async = any(
            inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
            for function in (getattr(cls, name, None) for name in self._methods)
        )
        self._configure({}, given)

    def options(self, **given: Any) -> Self:
        """Return the same class with these options on top of its own.

        The value None restores an option's default.
        """
        other = copy.copy(self)
        other._configure(self._options, given)
        return other

    def remote(self, /, *args: Any, **kwargs: Any) -> ActorHandle[T]:
        """Create an actor with these constructor arguments, and return its handle.

        The handle takes calls at once, which wait until the actor runs. Raises
        ActorAlreadyExistsError if the actor's `name` is taken, unless `get_if_exists` is set.
        """
        if not self._options.get("get_if_exists"):
            return self._create(args, kwargs)
        if "name" not in self._options:
            raise ValueError("get_if_exists needs the option name")
        # Between two steps another caller may take the name, or its actor may end and free it.
        for _ in range(_GET_IF_EXISTS_TRIES):
            with contextlib.suppress(ValueError):
                return get_actor(self._options["name"], self._options.get("namespace"))
            with contextlib.suppress(ActorAlreadyExistsError):
                return self._create(args, kwargs)
        return self._create(args, kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> ClassNode:
        """Return a graph's node for an actor, which is created when the graph is executed."""
        return ClassNode(self, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"an actor class is not called directly: use {escaped(self.__name__)}.remote()"
        )

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise TypeError(
            f"cannot inherit from the actor class {self.__name__}: inherit from the plain class, "
            f"{self.__name__}.__ray_actor_class__, and put @remote on the subclass"
        )

    def __getattr__(self, name: str) -> Any:
        """Pass on constants and static methods, which the class's code reaches by its name."""
        if name.startswith("__") or "_code" not in vars(self):
            raise AttributeError(name)
        return getattr(self._code.target, name)

    def _configure(self, base: Options, given: Options) -> None:
        self._options = options.merged(base, given, options.ACTOR)
        self._holds_cpu = scheduling.states_resources(self._options)
        self._shape = scheduling.shape_of(self._options, default_cpus=int(self._holds_cpu))

    def _create(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ActorHandle[T]:
        """Send the home a new actor. Only a named one waits for the GCS's answer."""
        self._parameters.check(self.__name__, args, kwargs)
        session, chosen = runtime.session(), self._options
        if session.job.options.detaches_actors:
            chosen = {"lifetime": "detached"} | chosen
        if "name" in chosen:
            # The name is free if its actor's last handle has just been dropped.
            session.flush_removed_refs()
        to_place = self._shape if self._holds_cpu else self._shape.with_placement_cpu()
        scheduled = scheduling.spec_of(chosen, session.job.id, self._shape, to_place)
        code, digest = self._code.stored(session)
        arguments = calls.pack_arguments(session, self.__name__, args, kwargs)
        actor = f"{session.home}/{new_id()}"
        task = p.Task(
            actor,
            self.__name__,
            scheduled.task_class,
            0,
            arguments.data,
            arguments.inputs,
            arguments.refs,
            code._id,
            digest,
            capture_children=scheduled.capture_children,
            environment=scheduled.environment,
        )
        default_concurrency = DEFAULT_ASYNC_CONCURRENCY if self._is_async else 1
        concurrency = chosen.get("max_concurrency", default_concurrency)
        info = self._handle_info(scheduled.task_class, concurrent=concurrency > 1 or self._is_async)
        # This handle has the actor's id and no reference, or the actor would keep itself alive.
        handle = values.dump((actor, info), "a handle").data
        groups = {name: int(most) for name, most in chosen.get("concurrency_groups", {}).items()}
        creator, library = _creator(session), _library_of(self.__ray_actor_class__)
        encoded = msgpack.encode(
            p.Constructor(task, concurrency, self._is_async, handle, creator, groups, library)
        )
        archives = scheduled.environment.refs() if scheduled.environment else ()
        needed = (code._id, *arguments.refs, *archives)
        constructor = put_value(session, p.Value(encoded, needed))
        payload = p.ActorPayload(constructor._id, handle if "name" in chosen else b"")
        spec = self._spec(session, chosen, task, payload)
        if self._spec_fields is not None:
            spec.MergeFrom(self._spec_fields)
        ref: ObjectRef[Any] = ObjectRef(actor, session, is_new=True)
        session.send(p.CreateActor(actor, spec.SerializeToString(), constructor._id, task.inputs))
        if spec.name:
            # This raises if the name is taken.
            get_all([ref], None, lend_cpu=False)
        return ActorHandle(ref, info)

    def _handle_info(self, task_class: bytes, concurrent: bool) -> HandleInfo:
        """Return what a handle needs to know of this class and its options."""
        chosen = self._options
        out_of_order = chosen.get("allow_out_of_order_execution", concurrent)
        if concurrent and not out_of_order:
            raise ValueError("an async or threaded actor needs allow_out_of_order_execution=True")
        return HandleInfo(
            self.__name__,
            self._methods,
            task_class,
            chosen.get("max_restarts", 0),
            chosen.get("max_task_retries", 0),
            not out_of_order,
            chosen.get("max_pending_calls", -1),
            tuple(chosen.get("concurrency_groups", ())),
            chosen.get("_labels"),
        )

    def _spec(
        self, session: Session, chosen: Options, task: p.Task, payload: p.ActorPayload
    ) -> ActorSpec:
        """Return what the GCS stores of the actor."""
        task_class = TaskClass.FromString(task.task_class)
        return ActorSpec(
            id=p.hex_of(task.id),
            job_id=session.job.id,
            home_id=p.id_of(session.home),
            class_name=self.__name__,
            name=chosen.get("name", ""),
            namespace=chosen.get("namespace", session.job.namespace),
            detached=chosen.get("lifetime") == "detached",
            shape=task_class.shape,
            needs_cpu_to_place=not self._holds_cpu,
            bundle=task_class.bundle if task_class.HasField("bundle") else None,
            priority=task_class.priority,
            preemptible=task_class.preemptible,
            preference=task_class.preference if task_class.HasField("preference") else None,
            max_restarts=chosen.get("max_restarts", 0),
            payload=msgpack.encode(payload),
        )


@overload
def method(function: F, /) -> F: ...
@overload
def method(**given: Any) -> Callable[[F], F]: ...
@public("roost")
def method(function: Any = None, /, **given: Any) -> Any:
    """Give one method of an actor its own options, as in `@method(num_returns=2)`.

    A bare `@method` gives it none.
    """
    if function is not None and not callable(function):
        raise TypeError("write @method, or @method(option=value, ...) with keywords alone")
    chosen = options.merged({}, given, options.METHOD)

    def decorate(function: F) -> F:
        setattr(function, _METHOD_OPTIONS, chosen)
        return function

    return decorate if function is None else decorate(function)


@public("roost")
def get_actor(name: str, namespace: str | None = None) -> ActorHandle[Any]:
    """Return a handle to the actor of that name, in `namespace` or else in this job's.

    Raises ValueError if there is none.
    """
    options.merged({}, {"name": name or "", "namespace": namespace}, options.ACTOR)
    session = runtime.session()
    # Without this, an actor whose last handle has just been dropped could be found, and then die.
    session.flush_removed_refs()
    wanted = Name(name=name, namespace=namespace or session.job.namespace)
    spec = session.call(Call(find_actor=wanted)).actor.spec
    payload = msgpack.decode(spec.payload, type=p.ActorPayload)
    if problem := payload.why_unreadable():
        raise ValueError(f"the actor named {name!r} cannot be used, as {problem}")
    handle = handle_from(payload.handle)
    if not spec.detached and _was_already_freed(handle):
        raise ValueError(f"no actor is named {name!r} any more: its last handle has gone")
    return handle


@public("roost.util")
def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    """Return the names of the live actors in this job's namespace.

    With `all_namespaces`, return a dict of `name` and `namespace` for every named actor.
    """
    session = runtime.session()
    names = session.call(Call(list_named_actors=True)).names.names
    if all_namespaces:
        return [{"name": each.name, "namespace": each.namespace} for each in names]
    return [each.name for each in names if each.namespace == session.job.namespace]


@public("roost")
def kill(actor: ActorHandle[Any], *, no_restart: bool = True) -> None:
    """End an actor at once, without its clean-up. Its unfinished calls fail.

    With `no_restart=False` this counts as a crash, so the actor restarts if `max_restarts` allows.
    """
    if not isinstance(actor, ActorHandle):
        raise ValueError(f"kill takes an actor's handle, not {actor!r}; for a task, use cancel")
    session = runtime.session()
    session.ask(p.KillActor(session.id_of(actor._roost_ref), restart=not no_restart))


def with_spec_fields(actor_class: ActorClass[T], fields: ActorSpec) -> ActorClass[T]:
    """Return a class whose actors' specs also have these fields, which only Serve sets."""
    other = copy.copy(actor_class)
    other._spec_fields = fields
    return other


def actors_to_stop(
    waiting: Iterable[ActorHandle[Any]],
    stoppable: Sequence[ActorHandle[Any]],
    draining_node_ids: Iterable[str],
) -> list[int]:
    """Return the positions of the `stoppable` actors whose end would let one of `waiting` start.

    Earlier ones are preferred. The list is empty if ending them would not help. It may be all on
    one of the draining nodes, if a launch needs that node's place.
    """
    ids = [each._actor_id.hex() for each in stoppable]
    question = StopQuestion(
        waiting_ids=[x._actor_id.hex() for x in waiting],
        stoppable_ids=ids,
        draining_node_ids=draining_node_ids,
    )
    chosen = set(runtime.session().call(Call(actors_to_stop=question)).actor_ids.ids)
    return [at for at, id in enumerate(ids) if id in chosen]


def kill_unhealthy(actor: ActorHandle[Any], sickness: str) -> None:
    """Kill a Serve replica so that it counts as failed, given how its health checks failed."""
    session = runtime.session()
    session.ask(p.KillActor(session.id_of(actor._roost_ref), False, printable(sickness)))


@public("roost.actor")
def exit_actor() -> NoReturn:
    """End the actor that calls this, for good. Any of its threads or asyncio tasks may call it."""
    if runtime.process.actor is None:
        raise TypeError("exit_actor can be called only inside an actor")
    # The exception is not put in a variable, which would keep it alive. The worker takes its being
    # freed as the sign that it was caught.
    raise _announced(ExitActor())


def _announced(request: ExitActor) -> ExitActor:
    """Pass the exception to the worker's listeners, and return it."""
    for listener in exit_listeners:
        listener(request)
    return request


def _creator(session: Session) -> p.JobInfo:
    """Return the job that counts as a new actor's creator, and so gets its output.

    A detached actor's job has no driver, so the actors that it creates take its own creator.
    """
    own = runtime.process.actor
    return own.constructor.creator if own and not session.job.home else session.job


def _library_of(cls: type) -> str:
    """Return the preloaded library that defines this class or a base of it, or ""."""
    if not runtime.process.as_ray:
        return ""
    packages = (".".join(str(base.__module__).split(".")[:2]) for base in cls.__mro__)
    return next((each for each in packages if each in _PRELOADED_LIBRARIES), "")


def _was_already_freed(handle: ActorHandle[Any]) -> bool:
    """True if the owner freed the actor before it heard of this handle."""
    try:
        get_all([handle._roost_ref], None, lend_cpu=False)
    except ObjectLostError as error:
        return not isinstance(error, OwnerDiedError)
    return False


def _methods_of(cls: type) -> dict[str, MethodInfo]:
    """Return what a handle needs to know of each method of a class, and of the built-in ones."""
    methods = {
        name: MethodInfo(calls.Parameters(function, skip_first=True), {}, False)
        for name, function in BUILT_IN_METHODS.items()
    }
    for name in dir(cls):
        function = getattr(cls, name, None)
        if inspect.isroutine(function) and hasattr(inspect.unwrap(function), "__code__"):
            unbound = not inspect.ismethod(function) and not isinstance(
                inspect.getattr_static(cls, name), staticmethod
            )
            methods[name] = MethodInfo(
                calls.Parameters(function, skip_first=unbound),
                getattr(function, _METHOD_OPTIONS, {}),
                calls.is_generator(inspect.unwrap(function)),
            )
    return methods
