"""The steps that calls of remote functions, constructors and methods share.

The caller stores the code, checks and packs the arguments, and submits the task. The worker unpacks
the arguments.
"""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from roost._pickled import pickled_as
from roost.protocol import ObjectId, Returns, Submit, Task, Yields, stream_id
from roost.sdk.api.generators import ObjectRefGenerator
from roost.sdk.api.options import Options
from roost.sdk.client import runtime, values
from roost.sdk.client.refs import ObjectRef, put_pickled
from roost.sdk.client.session import CountedRef, Session


@pickled_as("Code")
class RemoteCode:
    """A user's function or class. It is pickled at its first call, and stored as an object."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self._stored: tuple[ObjectRef[Any], bytes] | None = None

    def stored(self, session: Session) -> tuple[ObjectRef[Any], bytes]:
        """Return the object with the pickled code, and its digest. Each session stores it once."""
        if self._stored is None or self._stored[0]._session is not session:
            try:
                pickled = values.dump(self.target, name_of(self.target))
            except Exception:
                _raise_for_unpicklable_part(_captured_variables(self.target), name_of(self.target))
                raise
            digest = hashlib.blake2b(pickled.data, digest_size=16)
            for buffer in pickled.buffers:
                digest.update(buffer)
            self._stored = put_pickled(session, pickled), digest.digest()
        return self._stored

    def __getstate__(self) -> dict[str, Any]:
        return {"target": self.target, "_stored": None}


@pickled_as("Parameters")
class Parameters:
    """A function's parameters, so that a call's arguments can be checked where it is made.

    It keeps no defaults or annotations, which may not pickle.
    """

    def __init__(self, function: Callable[..., Any], skip_first: bool = False) -> None:
        try:
            found = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            found = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        if skip_first and found and found[0].kind != inspect.Parameter.VAR_POSITIONAL:
            del found[0]
        self._listed = tuple((p.name, int(p.kind), p.default is p.empty) for p in found)

    def check(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Raise TypeError if the function `name` could not be called with these arguments."""
        if problem := _binding_problem(self._listed, len(args), tuple(kwargs)):
            raise TypeError(f"{name}(): {problem}")


@functools.lru_cache(maxsize=4096)
def _binding_problem(
    listed: tuple[tuple[str, Any, bool], ...], positional: int, keywords: tuple[str, ...]
) -> str | None:
    """Return why a call with so many positional arguments and these keywords fails, or None."""
    make = inspect.Parameter
    parameters = [
        make(name, kind, default=make.empty if required else None)
        for name, kind, required in listed
    ]
    try:
        inspect.Signature(parameters).bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


@pickled_as("Input")
class Input(NamedTuple):
    """Takes the place of an `ObjectRef` argument. The worker puts that object's value there."""

    position: int


_PLAIN_OR_INPUT = values.PLAIN_TYPES | {Input}


class Arguments(NamedTuple):
    """A call's arguments, in the form that its task carries."""

    # Empty if the pickle is the last input.
    data: bytes
    # The objects whose values the worker needs before it can begin.
    inputs: tuple[ObjectId, ...]
    # Those, and the objects that are referred to inside the arguments.
    refs: tuple[ObjectId, ...]
    # These references keep those objects alive until the task has been sent.
    alive: Sequence[CountedRef]


def pack_arguments(
    session: Session, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Arguments:
    """Pickle the arguments of a call of `name`. Raises TypeError if one cannot be pickled.

    Each `ObjectRef` argument becomes an input. A large pickle is stored as an object, and becomes
    the last input.
    """
    inputs: list[ObjectRef[Any]] = []

    def replaced(argument: object) -> object:
        if not isinstance(argument, ObjectRef):
            return argument
        inputs.append(argument)
        return Input(len(inputs) - 1)

    plain = values.PLAIN_TYPES.issuperset(map(type, (*args, *kwargs.values())))
    if not plain:
        args = [replaced(argument) for argument in args]
        kwargs = {key: replaced(argument) for key, argument in kwargs.items()}
        plain = _PLAIN_OR_INPUT.issuperset(map(type, (*args, *kwargs.values())))
    try:
        pickled = values.dump((args, kwargs), f"an argument of {name}()", plain)
    except Exception:
        named = {f"argument {number}": each for number, each in enumerate(args, 1)}
        _raise_for_unpicklable_part(
            named | {f"argument {key!r}": kwargs[key] for key in kwargs}, name
        )
        raise
    alive: Sequence[CountedRef]
    if pickled.is_small:
        if plain and not inputs:
            return Arguments(pickled.data, (), (), [])
        data, alive = pickled.data, inputs + pickled.refs
    else:
        inputs.append(put_pickled(session, pickled))
        data, alive = b"", inputs
    refs = tuple({session.id_of(ref) for ref in alive})
    return Arguments(data, tuple(ref._id for ref in inputs), refs, alive)


def _raise_for_unpicklable_part(parts: Mapping[str, object], name: str) -> None:
    """Raise an error that names the first of these parts that cannot be pickled, if any."""
    for part, value in parts.items():
        what = f"{part} of {name}(), of type {type(value).__name__}"
        try:
            values.dump(value, what)
        except TypeError as error:
            raise error from None
        except Exception as error:
            error.add_note(f"could not serialize {what}")
            raise error from None


def _captured_variables(target: object) -> dict[str, object]:
    """Return the global and enclosing variables that a function or a class's methods use."""
    captured: dict[str, object] = {}
    for member in vars(target).values() if inspect.isclass(target) else [target]:
        if inspect.isfunction(member):
            # A variable of an enclosing function may have no value yet.
            with contextlib.suppress(ValueError):
                found = inspect.getclosurevars(member)
                captured |= {**found.globals, **found.nonlocals}
    return {f"the captured variable {key!r}": value for key, value in captured.items()}


def unpack_arguments(packed: Any, inputs: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return a call's arguments, with the value of each input in the place of its `Input`."""
    args, kwargs = packed
    if not inputs:
        return args, kwargs
    return (
        [inputs[a.position] if type(a) is Input else a for a in args],
        {key: inputs[a.position] if type(a) is Input else a for key, a in kwargs.items()},
    )


def submit(session: Session, task: Task) -> Any:
    """Send a task, and return what `.remote()` does: one reference, several, or a generator."""
    if parent := runtime.current():
        task.parent, task.depth = parent.task.id, parent.task.depth + 1
    if task.environment:
        task.refs += task.environment.refs()
    refs: list[ObjectRef[Any]] = [
        ObjectRef(result_id, session, is_new=True) for result_id in task.result_ids()
    ]
    stream: ObjectRef[None] | None = None
    if task.yields and task.yields.returns is Returns.STREAMING:
        stream = ObjectRef(stream_id(task.id), session, is_new=True)
    session.send(Submit(task))
    if stream:
        return ObjectRefGenerator(refs[0], stream)
    if len(refs) == 1:
        return refs[0]
    return refs or None


def retry_on(options: Options) -> bytes:
    """Return the pickled exception classes for which a call is retried, or b"" for none."""
    kinds = options.get("retry_exceptions")
    if not kinds:
        return b""
    return values.dump((Exception,) if kinds is True else tuple(kinds), "retry_exceptions").data


def returns_of(
    name: str, is_generator: bool, options: Options, actor_labels: dict[str, str] | None = None
) -> tuple[int, Yields | None]:
    """Return the `num_returns` and `yields` of a task with these options."""
    count = options.get("num_returns", Returns.STREAMING if is_generator else 1)
    if not isinstance(count, str):
        return count, Yields(Returns.COUNTED) if is_generator else None
    if not is_generator:
        raise ValueError(f"num_returns={count!r} needs a generator, and {name}() has no yield")
    max_unread = max(options.get("_generator_backpressure_num_objects", 0), 0)
    labels = (actor_labels or {}) | options.get("_labels", {})
    return 1, Yields(Returns(count), max_unread, labels or None)


def is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def name_of(target: object) -> str:
    return getattr(target, "__name__", type(target).__name__)
