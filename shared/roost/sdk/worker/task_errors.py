"""Turns what the user's code raised in a worker into a value for its caller.

Describing or pickling an exception runs the user's code, which may raise anything. Each step here
therefore has a fallback, so that the call always gets an answer.
"""

import contextlib
import os
import pickle
import socket
import traceback
from typing import Any

from msgspec import msgpack

from roost import _error_parts
from roost._error_parts import ErrorParts
from roost.core.model.escapes import escaped
from roost.exceptions import RayError, RayTaskError
from roost.protocol import Failure, Raised, Value
from roost.protocol.wire import printable
from roost.sdk.client import failures, values
from roost.sdk.client.fetching import ERROR_CUT_SHORT
from roost.sdk.client.refs import put_pickled
from roost.sdk.client.session import CountedRef, Session
from roost.sdk.client.values import Pickled

# A failure is copied to each task that depends on it, so a larger one is stored once, as an object.
MAX_INLINE_BYTES = 8 * 1024

_BRIEF_TRACEBACK_CHARACTERS = 1500
_BRIEF_PART_BYTES = 200
_BRIEF_CAUSE_BYTES = 4 * 1024
_SUMMARY_CHARACTERS = 500
# A traceback starts with the worker's own frames, whose files are in `roost/sdk`.
_SDK_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PICKLING_METHODS = ("__reduce__", "__reduce_ex__", "__setstate__")
_NOTHING = Pickled(b"", [], [])


def to_value(session: Session, name: str, error: BaseException) -> tuple[Value, list[CountedRef]]:
    """Return the value of a task that raised, and the references to keep until it is sent."""
    cause, text = failures.original_of(error), describe(name, error)
    summary = shortened(printable(failures.last_line(cause)), _SUMMARY_CHARACTERS)
    pickled, whole_id = _dump(cause), ""
    refs = pickled.refs
    if len(text) + len(pickled.data) > MAX_INLINE_BYTES:
        whole = values.dump((text, pickle.PickleBuffer(pickled.data)), "an error")
        refs = []
        try:
            refs.append(put_pickled(session, whole._replace(refs=pickled.refs)))
            whole_id, loss = refs[0]._id, ""
        except RayError as refusal:
            loss = f"\n{ERROR_CUT_SHORT}: {refusal}"
        text = shortened(text, _BRIEF_TRACEBACK_CHARACTERS) + loss
        pickled = _dump_trimmed(cause, _BRIEF_PART_BYTES)
        if len(pickled.data) > _BRIEF_CAUSE_BYTES:
            pickled = _NOTHING
        refs += pickled.refs
    data = msgpack.encode(Raised(printable(name), text, summary, pickled.data, whole_id))
    return Value(data, tuple({ref._id for ref in refs}), Failure.RAISED), refs


def describe(name: str, error: BaseException) -> str:
    """Return the traceback from the user's first frame on, under a line that says where it ran."""
    frames = vars(BaseException)["__traceback__"].__get__(error)
    while frames and frames.tb_frame.f_code.co_filename.startswith(_SDK_FOLDER):
        frames = frames.tb_next
    try:
        lines = traceback.format_exception(type(error), error, frames)
    except BaseException:
        lines = ["Traceback (most recent call last):\n"]
        with contextlib.suppress(BaseException):
            lines += traceback.format_tb(frames)
        lines.append(failures.last_line(error))
    where = f"pid={os.getpid()}, host={socket.gethostname()}"
    return printable(f"{escaped(name)}() raised ({where})\n{''.join(lines).rstrip()}")


def shortened(text: str, max_characters: int) -> str:
    """Return the text, or its start and its end if it is too long."""
    half = max_characters // 2
    return text if len(text) <= max_characters else f"{text[:half]}\n...\n{text[-half:]}"


class _ErrorPickler(values.Pickler):
    """Sends an exception as its parts, unless its class says how it is to be pickled.

    Pickle would call the class with `args`, which many constructors do not take, and drop slots.
    """

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if not issubclass(kind, BaseException) or self.leaves_to_class(kind):
            return super().reducer_override(value)
        parts = _error_parts.parts_of(value)
        if issubclass(kind, AttributeError):
            # This is the object that lacks the attribute, which may be a whole actor.
            parts.fields.pop("obj", None)
        allocation = kind, _error_parts.allocation_args(value)
        return _error_parts.allocate, allocation, parts, None, None, _error_parts.fill

    def leaves_to_class(self, kind: type) -> bool:
        """True if exceptions of this class are pickled in the class's own way."""
        own = (vars(base) for base in kind.__mro__ if base.__module__ != "builtins")
        return kind in self.dispatch_table or any(
            method in members for members in own for method in _PICKLING_METHODS
        )


class _PartsPickler(_ErrorPickler):
    """Sends an exception as its parts even if its class has a way, which may not work.

    An inherited `__reduce__` often does not.
    """

    def leaves_to_class(self, kind: type) -> bool:
        return issubclass(kind, RayTaskError)


def _dump(error: BaseException) -> Pickled:
    """Pickle an error in the most faithful form that can be loaded.

    If no form can, the pickle is empty and the caller gets the traceback alone.
    """
    loadable = None
    for pickler in (_ErrorPickler, _PartsPickler):
        # Comparing may raise too, as it does for arrays.
        with contextlib.suppress(BaseException):
            pickled = values.dump(error, "an error", in_one_piece=True, pickler=pickler)
            copy = pickle.loads(pickled.data)
            args = _error_parts.args_of(copy)
            loadable = loadable or pickled
            if type(copy) is type(error) and args == _error_parts.args_of(error):
                return pickled
    return loadable or _dump_trimmed(error, None)


def _dump_trimmed(error: BaseException, max_part_bytes: int | None) -> Pickled:
    """Pickle a trimmed copy of the error. The pickle is empty if even that cannot be loaded."""
    with contextlib.suppress(BaseException):
        trimmed = _trimmed(error, max_part_bytes)
        pickled = values.dump(trimmed, "an error", in_one_piece=True, pickler=_PartsPickler)
        pickle.loads(pickled.data)
        return pickled
    return _NOTHING


def _trimmed(error: BaseException, max_part_bytes: int | None) -> BaseException:
    """Return a copy in which words stand for each part that cannot be pickled, or is too large."""

    def trim(part: Any) -> Any:
        if type(part) in (str, bytes):
            return part[:max_part_bytes]
        with contextlib.suppress(BaseException):
            data = values.dump(part, "a part", in_one_piece=True, pickler=_ErrorPickler).data
            if max_part_bytes is None or len(data) <= max_part_bytes:
                pickle.loads(data)
                return part
        return f"<a {type(part).__name__} that was not sent>"

    parts, kind = _error_parts.parts_of(error), type(error)
    if issubclass(kind, BaseExceptionGroup):
        message, members = _error_parts.allocation_args(error)
        args = trim(message), [_trimmed(member, max_part_bytes) for member in members]
    else:
        args = tuple(map(trim, parts.args))
    fields = {name: trim(part) for name, part in parts.fields.items()}
    copy = _error_parts.allocate(kind, args)
    _error_parts.fill(copy, ErrorParts(args, fields))
    return copy
