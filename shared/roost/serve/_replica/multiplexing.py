"""`serve.multiplexed`, with which each replica keeps a few of many models loaded.

A decorated function has a cache of models for each instance, on the user's loop. The replica's
actor reads the ids in them for the controller, which publishes them to routers.
"""

import asyncio
import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from roost._pickled import pickled_as, public
from roost.sdk.api.options import whole_number
from roost.sdk.client.printing import say
from roost.serve._common.tracebacks import describe_error
from roost.serve._replica import request_context
from roost.serve._replica.decorated import SharedFailure, bind_call
from roost.serve.exceptions import RayServeException

# How long a model's `__del__` waits for the tasks that have asked for the model to end. It has a
# limit because a task may last long after its last use, as a WebSocket's does.
_IN_USE_TIMEOUT_S = 5.0


@public("roost.serve")
def multiplexed(func: Callable[..., Any] | None = None, max_num_models_per_replica: int = 3) -> Any:
    """Cache what an async function or method returns for a model's id, which is its one argument.

    A replica keeps `max_num_models_per_replica` models, or any number for -1. To load another, it
    first drops the least recently used one, and calls its `__del__`. Requests that name a model go
    by preference to a replica that has it.
    """
    if max_num_models_per_replica != -1:
        whole_number(1)("max_num_models_per_replica", max_num_models_per_replica)

    def decorate(function: Callable[..., Any]) -> Any:
        if not inspect.iscoroutinefunction(function):
            raise TypeError(f"@serve.multiplexed goes on an `async def`, and not on {function!r}")
        if not inspect.signature(function).parameters:
            raise TypeError(f"{function.__name__}() must take one argument, the model's id")
        multiplexer = Multiplexer(function, max_num_models_per_replica)

        # This is pickled by value with a script's class, so it uses only the multiplexer.
        @functools.wraps(function)
        async def get_model(*args: Any, **kwargs: Any) -> Any:
            return await multiplexer.model_of(args, kwargs)

        return get_model

    return decorate if func is None else decorate(func)


@public("roost.serve")
def get_multiplexed_model_id() -> str:
    """Return the id of the model that the current request or batch names, or "" if it names none.

    A request names one in the header `serve_multiplexed_model_id`, or by a handle's option
    `multiplexed_model_id`.
    """
    return request_context.model_id.get()


@pickled_as("ServeMultiplexer")
class Multiplexer:
    """A function that loads models, with its limit.

    Stored wrappers call `model_of`, so its name and parameters must stay.
    """

    def __init__(self, function: Callable[..., Any], max_models: int) -> None:
        self._function = function
        self._max_models = max_models

    async def model_of(self, args: Any, kwargs: Any) -> Any:
        function = self._function
        bound = bind_call(function, _signature_of(function), args, kwargs)
        if len(bound.args) != 1 or bound.kwargs:
            raise TypeError(f"{function.__name__}() must be given one argument, the model's id")
        if not isinstance(model_id := bound.args[0], str):
            raise TypeError(f"a model's id must be a str, not {model_id!r}")
        if not model_id:
            raise ValueError(
                "the model's id is empty: a request gives it in the header "
                "serve_multiplexed_model_id, or with handle.options(multiplexed_model_id=...)"
            )
        # The cache holds the instance, so no other object takes its id.
        if (cache := caches.by_loader.get(key := (self, bound.receiver_id))) is None:
            load = functools.partial(function, *bound.receiver)
            cache = caches.by_loader[key] = _ModelCache(load, self._max_models)
        return await cache.get(model_id)


_signature_of = functools.cache(inspect.signature)


@dataclass(eq=False)
class _Model:
    """A model, from the first request for it until it is unloaded."""

    id: str
    value: Any = None
    failure: SharedFailure | None = None
    # This is set when it has loaded or has failed to.
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    waiters: int = 0
    # The tasks that have been given it, and have not ended.
    users: set[asyncio.Task[Any]] = field(default_factory=set)


class _ModelCache:
    """The models of one function on one instance. It loads or unloads one at a time."""

    def __init__(self, load: Callable[[str], Awaitable[Any]], max_models: int) -> None:
        self._load_value = load
        self._max_models = max_models
        # The least recently used comes first.
        self.loaded: OrderedDict[str, _Model] = OrderedDict()
        self.loading: dict[str, _Model] = {}
        self._lock = asyncio.Lock()
        self._lock_holder: asyncio.Task[Any] | None = None
        self._waiting_tasks: set[asyncio.Task[Any] | None] = set()

    async def get(self, model_id: str) -> Any:
        """Return a model, once it has loaded. All who ask meanwhile share that one load."""
        task = asyncio.current_task()
        if model := self.loaded.get(model_id):
            self.loaded.move_to_end(model_id)
        else:
            model = await self._wait_for_load(model_id, task)
        if task and task not in model.users:
            model.users.add(task)
            task.add_done_callback(model.users.discard)
        return model.value

    async def unload_all(self) -> None:
        while self.loaded:
            await _unload(self.loaded.popitem(last=False)[1])

    async def _wait_for_load(self, model_id: str, task: asyncio.Task[Any] | None) -> _Model:
        if task is self._lock_holder:
            raise RayServeException(
                f"a multiplexed function asked itself for {model_id!r}, which would wait for ever: "
                "load that model with another function"
            )
        if (model := self.loading.get(model_id)) is None:
            model = self.loading[model_id] = _Model(model_id)
            request_context.start_shared(self._load(model), request_context.model_id.get())
            caches.note_change()
        model.waiters += 1
        self._waiting_tasks.add(task)
        try:
            await model.settled.wait()
        finally:
            model.waiters -= 1
            self._waiting_tasks.discard(task)
        if model.failure:
            model.failure.raise_error()
        return model

    async def _load(self, model: _Model) -> None:
        """Make room for a model and load it, unless all who asked have left before its turn."""
        async with self._lock:
            self._lock_holder = asyncio.current_task()
            try:
                if model.waiters:
                    if len(self.loaded) == self._max_models:
                        await self._evict()
                    model.value = await self._load_value(model.id)
                    self.loaded[model.id] = model
            except BaseException as error:
                model.failure = SharedFailure(error)
            self._lock_holder = None
            del self.loading[model.id]
            model.settled.set()
            caches.note_change()
            # The waiters wake and become users here, before the next load can evict the model.
            await asyncio.sleep(0)

    async def _evict(self) -> None:
        """Drop the least recently used model. Its `__del__` waits briefly for its requests."""
        _, model = self.loaded.popitem(last=False)
        caches.note_change()
        # A task that is itself waiting for a model could not end before this load has.
        if hasattr(model.value, "__del__") and (busy := model.users - self._waiting_tasks):
            await asyncio.wait(busy, timeout=_IN_USE_TIMEOUT_S)
        # A task that lives on would otherwise gather a callback for each load.
        for task in model.users:
            task.remove_done_callback(model.users.discard)
        await _unload(model)


class _ModelCaches:
    """All the caches of this process."""

    def __init__(self) -> None:
        self.by_loader: dict[object, _ModelCache] = {}
        # The models that are loaded or on their way. Any thread may read this.
        self.model_ids: frozenset[str] = frozenset()
        self.on_change: Callable[[], object] = lambda: None

    def note_change(self) -> None:
        every = self.by_loader.values()
        self.model_ids = frozenset(key for each in every for key in (*each.loaded, *each.loading))
        self.on_change()

    async def unload_all(self) -> None:
        for cache in list(self.by_loader.values()):
            await cache.unload_all()


caches = _ModelCaches()


async def _unload(model: _Model) -> None:
    """Call a model's `__del__`, if it has one. An error there fails no request."""
    value = model.value
    if (finalise := getattr(value, "__del__", None)) is None or inspect.isclass(value):
        return
    try:
        if inspect.iscoroutinefunction(finalise):
            await finalise()
        else:
            await asyncio.to_thread(finalise)
    except Exception as error:
        say(f"the model {model.id!r} did not clean up: {describe_error(error)}")
    # Python would call `__del__` again when it frees the object. Some classes refuse this change.
    with contextlib.suppress(Exception):
        value.__class__ = _without_finaliser(value.__class__)


@functools.lru_cache(maxsize=32)
def _without_finaliser(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__slots__": (), "__del__": lambda self: None})
