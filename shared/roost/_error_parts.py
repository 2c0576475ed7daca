"""Takes an exception apart and builds an equal one, without running any code of its class.

Such a class may have a constructor that takes other arguments than `args`, read-only properties,
slots, or a `__getattr__` that raises. All of those defeat `copy` and `pickle`. Workers use this to
send errors, and `RayTaskError` to become an instance of its cause's class.
"""

import contextlib
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, NamedTuple, TypeVar

E = TypeVar("E", bound=BaseException)

_ARGS = vars(BaseException)["args"]
_DICT = vars(BaseException)["__dict__"]


class ErrorParts(NamedTuple):
    """The state of an exception."""

    args: tuple[Any, ...]
    # The attributes in its dict, those in `__slots__`, and built-in ones such as `errno`.
    fields: dict[str, Any]


def args_of(error: BaseException) -> tuple[Any, ...]:
    """Return the real `args`, even if the error's class hides them behind a property."""
    return tuple(_ARGS.__get__(error))


def attributes_of(error: BaseException) -> dict[str, Any]:
    """Return the exception's own dict, which can be written to even if its class is frozen."""
    attributes: dict[str, Any] = _DICT.__get__(error)
    return attributes


def parts_of(error: BaseException) -> ErrorParts:
    fields = dict(attributes_of(error))
    for name, slot in _slots_of(type(error)).items():
        with contextlib.suppress(AttributeError):
            value = slot.__get__(error)
            # A built-in field that was never set reads as None, and setting it would change `str`.
            if value is not None or slot.__objclass__.__module__ != "builtins":
                fields[name] = value
    return ErrorParts(args_of(error), fields)


def allocation_args(error: BaseException) -> tuple[Any, ...]:
    """Return what `allocate` needs in order to make an exception like this one."""
    if issubclass(type(error), BaseExceptionGroup):
        fields = vars(BaseExceptionGroup)
        return fields["message"].__get__(error), fields["exceptions"].__get__(error)
    return args_of(error)


def allocate(kind: type[E], args: tuple[Any, ...]) -> E:
    """Return an instance that no constructor written in Python has touched. Raises TypeError."""
    for base in kind.__mro__:
        if isinstance(new := vars(base).get("__new__"), BuiltinFunctionType):
            # Only the base that decides the instance's layout accepts the class.
            with contextlib.suppress(TypeError):
                error: E = new(kind, *args)
                return error
    raise TypeError(f"cannot make an instance of {kind.__name__}")


def fill(error: BaseException, parts: ErrorParts) -> None:
    """Give an allocated exception its state."""
    _ARGS.__set__(error, parts.args)
    # A class that was pickled by value has a dict where the original has slots.
    slots, attributes = _slots_of(type(error)), attributes_of(error)
    for name, value in parts.fields.items():
        if name not in slots:
            attributes[name] = value
            continue
        # An extension's field may be read-only.
        with contextlib.suppress(AttributeError):
            slots[name].__set__(error, value)


def _slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    """Return the descriptors of the fields that a class stores outside its instances' dicts."""
    return {
        name: slot
        for base in reversed(kind.__mro__)
        if base is not BaseExceptionGroup
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType) and not name.startswith("__")
    }
