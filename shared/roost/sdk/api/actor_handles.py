"""Handles to actors, and the calls that are made through them.

A handle is a reference to the object that stands for its actor, plus all that a call needs to know.
So any process can call through it without the actor's class.
"""

from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from roost import protocol as p
from roost._pickled import pickled_as, pickled_by_value, public
from roost.core.model.escapes import escaped
from roost.exceptions import PendingCallsLimitExceeded
from roost.sdk.api import calls, objects, options
from roost.sdk.api.graphs import ClassMethodNode, InputAttributeNode
from roost.sdk.api.ids import ActorID
from roost.sdk.api.options import Options
from roost.sdk.client import runtime, stored_pickles
from roost.sdk.client.refs import ObjectRef
from roost.sdk.cluster_state.actors import RayActorState, local_state

T = TypeVar("T")
pickled_by_value(T)


@pickled_as("MethodInfo")
class MethodInfo(NamedTuple):
    """What a caller needs to know of one method."""

    parameters: calls.Parameters
    options: Options
    is_generator: bool


@pickled_as("HandleInfo")
class HandleInfo(NamedTuple):
    """What every handle to one actor knows of it."""

    class_name: str
    methods: dict[str, MethodInfo]
    task_class: bytes
    max_restarts: int
    max_task_retries: int
    ordered: bool
    # The limit on unfinished calls through one handle. Unless it is above 0, there is none.
    max_pending_calls: int
    concurrency_groups: tuple[str, ...]
    # The actor's `_labels`, which its calls have too.
    labels: dict[str, str] | None = None


@public("roost.actor")
class ActorHandle(Generic[T]):
    """A handle to an actor. Call a method with `handle.method.remote(...)`.

    A handle can be passed to tasks and to other actors. An actor that is not detached ends when its
    last handle and call are gone.
    """

    def __init__(self, ref: ObjectRef[Any], info: HandleInfo) -> None:
        """Internal: use `ActorClass.remote` or `get_actor`."""
        self._roost_ref = ref
        self._roost_info = info
        # The results of unfinished calls. They are kept only under `max_pending_calls`.
        self._roost_pending: list[ObjectRef[Any]] = []

    @property
    def _actor_id(self) -> ActorID:
        return ActorID(self._roost_ref.hex())

    def _get_local_state(self) -> RayActorState:
        """Return the actor's last known state. Ray Data reads it for each actor at each step."""
        return local_state(self._roost_ref)

    def __getattr__(self, name: str) -> "ActorMethod":
        if name not in self._roost_info.methods:
            class_name = escaped(self._roost_info.class_name)
            raise AttributeError(f"the actor {class_name} has no method {name!r}")
        return ActorMethod(self, name, self._roost_info.methods[name].options)

    def __dir__(self) -> list[str]:
        return list(self._roost_info.methods)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_handle, (self._roost_ref, self._roost_info)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and other._roost_ref == self._roost_ref

    def __hash__(self) -> int:
        return hash(self._roost_ref)

    def __repr__(self) -> str:
        return f"Actor({escaped(self._roost_info.class_name)}, {self._roost_ref.hex()})"


@public("roost.actor")
class ActorMethod:
    """One method of one actor, as `handle.method` gives it. `.remote(...)` calls it."""

    def __init__(self, handle: ActorHandle[Any], name: str, chosen: Options) -> None:
        """Internal."""
        self._handle = handle
        self._name = name
        self._options = chosen

    def options(self, **given: Any) -> "ActorMethod":
        """Return the same method with these options on top of its own."""
        chosen = options.merged(self._options, given, options.METHOD)
        return ActorMethod(self._handle, self._name, chosen)

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submit a call with these arguments, and return a reference to its result at once.

        As for a task, that may be a list of references or a generator. One caller's calls run in
        the order in which it made them, unless the actor is async, is threaded, or has
        `allow_out_of_order_execution`.
        """
        info, chosen = self._handle._roost_info, self._options
        method, name = info.methods[self._name], f"{info.class_name}.{self._name}"
        method.parameters.check(name, args, kwargs)
        num_returns, yields = calls.returns_of(name, method.is_generator, chosen, info.labels)
        group = chosen.get("concurrency_group", "")
        if group and group not in info.concurrency_groups:
            raise ValueError(f"{name}(): {group!r} is not among the actor's concurrency_groups")
        if info.max_pending_calls > 0:
            _check_pending(self._handle)
        session = runtime.session()
        arguments = calls.pack_arguments(session, name, args, kwargs)
        task = p.Task(
            session.new_id(),
            chosen.get("name") or name,
            info.task_class,
            num_returns,
            arguments.data,
            arguments.inputs,
            arguments.refs,
            actor=session.id_of(self._handle._roost_ref),
            method=self._name,
            ordered=info.ordered,
            max_restarts=info.max_restarts,
            retries=chosen.get("max_task_retries", info.max_task_retries),
            retry_on=calls.retry_on(chosen),
            yields=yields,
            concurrency_group=group,
        )
        returned = calls.submit(session, task)
        if info.max_pending_calls > 0 and task.num_returns:
            self._handle._roost_pending.append(ObjectRef(task.id, session))
        return returned

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return a graph's node for this call, or with several results a tuple of one for each."""
        info = self._handle._roost_info
        info.methods[self._name].parameters.check(f"{info.class_name}.{self._name}", args, kwargs)
        call = ClassMethodNode(self._handle, self._name, self._options, args, kwargs)
        count = self._options.get("num_returns", 1)
        if isinstance(count, str) or count < 2:
            return call
        return tuple(InputAttributeNode(call, index, is_attribute=False) for index in range(count))

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = escaped(self._name)
        raise TypeError(f"an actor's method is not called directly: use .{name}.remote()")


@pickled_as("actor_handle_v1")
def _restore_handle(ref: ObjectRef[Any], info: HandleInfo) -> ActorHandle[Any]:
    return ActorHandle(ref, info)


def handle_from(pickled: bytes) -> ActorHandle[Any]:
    """Return a handle for the pickled id and `HandleInfo` that an actor is created with."""
    actor, info = stored_pickles.loads(pickled)
    return ActorHandle(ObjectRef(actor, runtime.session()), info)


def _check_pending(handle: ActorHandle[Any]) -> None:
    """Raise if the handle has as many unfinished calls as `max_pending_calls` allows."""
    pending, limit = handle._roost_pending, handle._roost_info.max_pending_calls
    if len(pending) >= limit:
        _, pending[:] = objects.wait(pending, num_returns=limit, timeout=0, fetch_local=False)
    if len(pending) >= limit:
        raise PendingCallsLimitExceeded(
            f"{handle} has {len(pending)} unfinished calls, and its max_pending_calls is {limit}"
        )
