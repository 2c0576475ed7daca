"""Graphs of calls, which `.bind()` builds and `execute` submits. `roost.dag` exports the nodes.

A graph lives only in the process that holds it. Executing one makes the `.remote()` call of each
node in turn, so the cluster sees ordinary tasks and actors.
"""

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

from roost._pickled import public
from roost._unsupported import refusal
from roost.sdk.client import values
from roost.sdk.client.refs import ObjectRef

_PICKLE_PROTOCOL = 5


@public("roost.dag")
class DAGInputData:
    """What an `InputNode` stands for when `execute` gets anything but one positional argument."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self._args, self._kwargs = args, kwargs

    def __getitem__(self, key: int | str) -> Any:
        """Return a positional argument by its index, or a keyword argument by its name."""
        try:
            return self._args[key] if isinstance(key, int) else self._kwargs[key]
        except LookupError as error:
            words = f"the graph uses the input {key!r}, which execute() was not given"
            raise type(error)(words) from None


@public("roost.dag")
class DAGNode:
    """A call that has not been made yet. Its arguments may hold other nodes, at any depth."""

    def __init__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], after: Sequence["DAGNode"] = ()
    ) -> None:
        """Internal: use `.bind()`. The nodes in `after` are submitted before this one."""
        self._bound_args, self._bound_kwargs, self._after = tuple(args), dict(kwargs), after

    def get_args(self) -> tuple[Any, ...]:
        """Return the positional arguments that were bound."""
        return self._bound_args

    def get_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments that were bound."""
        return dict(self._bound_kwargs)

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submit this node and each that it depends on, once, and return what its call returns.

        The arguments take the place of the graph's `InputNode`. Every execution submits all the
        calls anew, and creates new actors for the bound classes.
        """
        steps = _steps_to(self)
        if sum(isinstance(step.node, InputNode) for step in steps) > 1:
            raise ValueError("a graph can have only one InputNode")
        given = args[0] if len(args) == 1 and not kwargs else DAGInputData(*args, **kwargs)
        results: dict[DAGNode, Any] = {}
        for node, positional, keywords in steps:
            if isinstance(node, InputNode):
                results[node] = given
            else:
                results[node] = node._submit(
                    [each.filled(results) for each in positional],
                    {key: each.filled(results) for key, each in keywords.items()},
                )
        return results[self]

    def experimental_compile(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise NotImplementedError, as Roost has no compiled graphs."""
        raise NotImplementedError(refusal("experimental_compile", "compiled graphs"))

    def with_tensor_transport(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise NotImplementedError, as only compiled graphs have transports."""
        raise NotImplementedError(refusal("with_tensor_transport"))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(refusal(f"DAGNode.{name}"))

    def _submit(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Make this node's call, with results in the place of the nodes among its arguments."""
        raise NotImplementedError


@public("roost.dag")
class FunctionNode(DAGNode):
    """A bound call of a remote function."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Internal: use `RemoteFunction.bind`."""
        super().__init__(args, kwargs)
        self._function = function

    def _submit(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self._function.remote(*args, **kwargs)


@public("roost.dag")
class ClassNode(DAGNode):
    """An actor that each execution creates. Bind its calls with `node.method.bind(...)`."""

    def __init__(self, actor_class: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Internal: use `ActorClass.bind`."""
        super().__init__(args, kwargs)
        self._actor_class = actor_class
        # Each bound call comes after the one that was bound before it, since they share state.
        self._last_call: ClassMethodNode | None = None

    def __getattr__(self, name: str) -> "_UnboundMethod":
        if "_actor_class" not in vars(self):  # It is being unpickled.
            raise AttributeError(name)
        if name not in self._actor_class._methods:
            raise AttributeError(f"the actor {self._actor_class.__name__} has no method {name!r}")
        return _UnboundMethod(self, name, {})

    def _submit(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self._actor_class.remote(*args, **kwargs)


class _UnboundMethod(NamedTuple):
    """One method of a `ClassNode`, as `node.method` gives it."""

    actor: ClassNode
    name: str
    chosen: dict[str, Any]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(refusal(f"DAGNode.{name}", f"{name} on a method of a ClassNode"))

    def options(self, **given: Any) -> Self:
        return self._replace(chosen=self.chosen | given)

    def bind(self, /, *args: Any, **kwargs: Any) -> "ClassMethodNode":
        earlier = [self.actor._last_call] if self.actor._last_call else []
        call = ClassMethodNode(self.actor, self.name, self.chosen, args, kwargs, earlier)
        self.actor._last_call = call
        return call


@public("roost.dag")
class ClassMethodNode(DAGNode):
    """A bound call of a method, of a running actor or of a `ClassNode`."""

    def __init__(
        self,
        actor: Any,
        name: str,
        chosen: Mapping[str, Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        after: Sequence[DAGNode] = (),
    ) -> None:
        """Internal: use `actor.method.bind`."""
        # The actor goes first among the arguments, so that a `ClassNode` becomes its handle.
        super().__init__((actor, *args), kwargs, after)
        self._name, self._options = name, chosen

    def get_args(self) -> tuple[Any, ...]:
        return self._bound_args[1:]

    def get_method_name(self) -> str:
        """Return the name of the method that is called."""
        return self._name

    def _submit(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return getattr(args[0], self._name).options(**self._options).remote(*args[1:], **kwargs)


@public("roost.dag")
class InputNode(DAGNode):
    """Stands for the arguments of `execute`, as in `with InputNode() as x: graph = f.bind(x)`.

    `x[0]`, `x["name"]` and `x.name` stand for a part of them.
    """

    def __init__(self, *, input_type: object = None) -> None:
        """`input_type` only informs the reader, as in Ray."""
        super().__init__((), {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __getattr__(self, name: str) -> "InputAttributeNode":
        if name.startswith("__"):  # Python's own protocols, such as pickle, probe for these.
            raise AttributeError(name)
        return InputAttributeNode(self, name, is_attribute=True)

    def __getitem__(self, key: int | str) -> "InputAttributeNode":
        if not isinstance(key, int | str):
            raise TypeError(f"an InputNode is indexed by an int or a str, not by {key!r}")
        return InputAttributeNode(self, key, is_attribute=False)

    def __iter__(self) -> NoReturn:
        # Python would otherwise iterate by index, for ever.
        raise TypeError("an InputNode cannot be iterated: write x[0], x[1] and so on")


@public("roost.dag")
class InputAttributeNode(DAGNode):
    """An item or attribute of the graph's input, or one of the results of a method's call."""

    def __init__(self, whole: DAGNode, key: int | str, is_attribute: bool) -> None:
        """Internal: index an `InputNode`."""
        super().__init__([whole], {})
        self._key, self._is_attribute = key, is_attribute

    def _submit(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_attribute and not isinstance(args[0], DAGInputData):
            return getattr(args[0], str(self._key))
        return args[0][self._key]


@public("roost.dag")
class MultiOutputNode(DAGNode):
    """Joins several nodes into one graph, whose `execute` returns a list of their results."""

    def __init__(self, args: Sequence[DAGNode]) -> None:
        if not isinstance(args, list | tuple):
            raise ValueError(f"MultiOutputNode takes a list of nodes, not {args!r}")
        super().__init__(args, {})

    def _submit(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return args


class _SkippingPickler(values.Pickler):
    """Pickles a value less its nodes and references, which it adds to `left_out`."""

    def __init__(self, file: io.BytesIO, buffers: list[Any], left_out: list[Any]) -> None:
        super().__init__(file, _PICKLE_PROTOCOL, buffers.append)
        self._left_out = left_out

    def persistent_id(self, part: object) -> int | None:
        # A reference that is pickled here would keep its object for ever.
        if not isinstance(part, DAGNode | ObjectRef):
            return None
        self._left_out.append(part)
        return len(self._left_out) - 1


class _FillingUnpickler(pickle.Unpickler):
    """Loads what `_SkippingPickler` has written, with `parts` where it left something out."""

    def __init__(self, file: io.BytesIO, buffers: list[Any], parts: list[Any]) -> None:
        super().__init__(file, buffers=buffers)
        self._parts = parts

    def persistent_load(self, index: int) -> Any:
        return self._parts[index]


class _Argument:
    """A bound argument, and the nodes in it.

    They are found by pickling it, which reaches into any container or object. An argument that has
    none is passed on as it is.
    """

    def __init__(self, value: Any) -> None:
        self._value = value
        # The nodes and references that the pickle leaves out, by their place in this list.
        self._left_out: list[Any] = []
        self._file, self._buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        if isinstance(value, DAGNode):
            self._left_out.append(value)
        elif type(value) not in values.PLAIN_TYPES:
            self._pickle()
        self.nodes = [each for each in self._left_out if isinstance(each, DAGNode)]

    def filled(self, results: Mapping[DAGNode, Any]) -> Any:
        """Return the argument, with each node's result in the node's place."""
        if not self.nodes:
            return self._value
        if isinstance(self._value, DAGNode):
            return results[self._value]
        parts = [results[each] if isinstance(each, DAGNode) else each for each in self._left_out]
        self._file.seek(0)
        return _FillingUnpickler(self._file, self._buffers, parts).load()

    def _pickle(self) -> None:
        try:
            _SkippingPickler(self._file, self._buffers, self._left_out).dump(self._value)
        except (TypeError, pickle.PicklingError) as error:
            what = f"a bound argument of type {type(self._value).__name__}"
            raise TypeError(f"could not serialize {what}: {error}") from None


class _Step(NamedTuple):
    """A node, with its arguments scanned."""

    node: DAGNode
    positional: list[_Argument]
    keywords: dict[str, _Argument]

    @classmethod
    def of(cls, node: DAGNode) -> Self:
        keywords = {key: _Argument(each) for key, each in node._bound_kwargs.items()}
        return cls(node, [_Argument(each) for each in node._bound_args], keywords)

    def dependencies(self) -> Iterator[DAGNode]:
        for argument in (*self.positional, *self.keywords.values()):
            yield from argument.nodes
        yield from self.node._after


def _steps_to(last: DAGNode) -> list[_Step]:
    """Return a step for `last` and for each node that it depends on, dependencies first.

    The search keeps its own stack, as a chain may be longer than Python's limit on recursion.
    """
    steps, seen = [], {last}
    stack = [(first := _Step.of(last), first.dependencies())]
    while stack:
        node = next((each for each in stack[-1][1] if each not in seen), None)
        if node is None:
            steps.append(stack.pop()[0])
        else:
            seen.add(node)
            stack.append((step := _Step.of(node), step.dependencies()))
    return steps
