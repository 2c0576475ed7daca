"""What `batch` and `multiplexed` share: reading a call, and giving one error to many callers."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from roost.serve._common.tracebacks import hide_own_frames
from roost.serve.exceptions import RayServeException


class BoundCall(NamedTuple):
    """The arguments of a call. All that can be given by position are."""

    # A method's `self`, or nothing for a function.
    receiver: tuple[Any, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def receiver_id(self) -> int | None:
        return id(self.receiver[0]) if self.receiver else None


def bind_call(
    function: Callable[..., Any], signature: inspect.Signature, args: Any, kwargs: Any
) -> BoundCall:
    """Match a call's arguments to a decorated function's parameters, or raise TypeError.

    A decorator sees a method before its class exists, so only a call shows that it is one.
    """
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{function.__name__}(): {error}") from None
    args = bound.args
    is_method = bool(args) and (
        next(iter(signature.parameters)) in ("self", "cls")
        or getattr(getattr(type(args[0]), function.__name__, None), "__wrapped__", None) is function
    )
    return BoundCall(args[:is_method], args[is_method:], bound.kwargs)


class SharedFailure:
    """An error that each of several callers raises."""

    def __init__(self, error: BaseException) -> None:
        if isinstance(error, asyncio.CancelledError):
            # A caller would take this for its own cancellation.
            error = RayServeException("work that this request shares with others was cancelled")
        hide_own_frames(error)
        self._error, self._frames = error, error.__traceback__

    def raise_error(self) -> NoReturn:
        """Raise the error, without the frames that it has gathered in other callers."""
        raise BaseException.with_traceback(self._error, self._frames)
