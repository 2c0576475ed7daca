"""Waits for objects and returns their values, or raises the errors that stand in their place.

This is `get` without its checks of arguments. Workers use it for a task's inputs and code too.
"""

import contextlib
import pickle
import time
from collections.abc import Sequence
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from roost.core.model.escapes import escaped
from roost.exceptions import GetTimeoutError, ObjectLostError, RayError, RayTaskError
from roost.protocol import Failure, Raised, Value
from roost.sdk.client import failures, runtime, values
from roost.sdk.client.blocking import block
from roost.sdk.client.session import CountedRef, Session
from roost.sdk.client.waiters import WaitCondition

ERROR_CUT_SHORT = "This error is large, and only this much of it is left"

# `wait` calls a failed object ready before its large error is here. So the fetch of that gets at
# least this long, even under `get(timeout=0)`.
_MIN_ERROR_FETCH_TIMEOUT_S = 1.0
_MAX_READS_OF_A_BLOB = 3


class BeingRemade(Exception):
    """An object has been lost, and its caller would rather not wait until it is made again."""

    def __init__(self, ref: CountedRef) -> None:
        self.ref = ref


def get_all(
    refs: Sequence[CountedRef],
    timeout_s: float | None,
    lend_cpu: bool = True,
    await_lost: bool = True,
) -> list[Any]:
    """Wait for the objects, and return their values in order.

    Raises the error of the first that failed, or GetTimeoutError. With `lend_cpu`, a task's CPU may
    go to other work while it waits. Without `await_lost`, a lost object raises BeingRemade.
    """
    if not refs:
        return []
    session = session_of(refs[0])
    ids = [session.id_of(ref) for ref in refs]
    distinct = list(dict.fromkeys(ids))
    if timeout_s != 0:
        session.retry_unstored(distinct)
    condition = WaitCondition(len(distinct), fetch=True, or_failure=True, or_loss=not await_lost)
    began_s, left_s = time.monotonic(), timeout_s
    deadline_s = None if timeout_s is None else began_s + timeout_s
    unreadable: list[str] = []
    # A value may be lost between the wait and its reading, and is then waited for again.
    while True:
        block(session, distinct, condition, left_s, lend_cpu)
        found = [session.value_of(object_id, fetch=True) for object_id in ids]
        if timeout_s is not None:
            left_s = max(began_s + timeout_s - time.monotonic(), 0)
        for value in found:
            if value is not None and value.failure:
                raise failures.read_from(error_of(value, left_s), ids[found.index(value)], value)
        ready = [value for value in found if value is not None]
        if len(ready) == len(ids):
            try:
                return [values.load(session, value, deadline_s) for value in ready]
            except values.FileUnreadable as error:
                _ask_again(session, ids[ready.index(error.value)], error.value, unreadable)
        elif left_s == 0:
            raise GetTimeoutError(
                f"{len(ids) - len(ready)} of {len(ids)} objects were not ready after "
                f"{timeout_s} s; roost.why(ref) says whether a task is waiting to run"
            )
        elif not await_lost:
            for ref in refs:
                if session.is_lost(ref._id):
                    raise BeingRemade(ref)


def _ask_again(session: Session, object_id: str, value: Value, unreadable: list[str]) -> None:
    """Have the home replace a blob that cannot be read. `unreadable` lists the earlier tries."""
    unreadable.append(value.blob)
    if unreadable.count(value.blob) > _MAX_READS_OF_A_BLOB:
        raise ObjectLostError(
            "the object's file on this node cannot be read, though the node's raylet finds it whole"
        ) from None
    session.report_unreadable(object_id, value)


def session_of(ref: CountedRef) -> Session:
    """Return the session in which to use a reference, without ever connecting.

    A reference that outlived `shutdown()` must raise, and not start a new cluster.
    """
    return runtime.process.session or ref._session


def error_of(value: Value, timeout_s: float | None = None) -> BaseException:
    """Return the error that a failed value stands for.

    A large error is an object of its own. Raises GetTimeoutError if that does not come in time.
    """
    if value.needed_by:
        first = error_of(replace(value, needed_by=""), timeout_s)
        text = f"{escaped(value.needed_by)}() did not run, as its input failed: {first}"
        return RayTaskError(value.needed_by, text, first).as_instanceof_cause()
    if value.failure is not Failure.RAISED:
        return failures.cluster_error(value)
    return _task_error(msgpack.decode(value.data, type=Raised), timeout_s)


def _task_error(raised: Raised, timeout_s: float | None) -> RayTaskError:
    """Rebuild what a task raised, from the most complete form of it that can be loaded."""
    text, pickles = raised.traceback, [raised.cause]
    if raised.whole and (session := runtime.process.session):
        if timeout_s is not None:
            timeout_s = max(timeout_s, _MIN_ERROR_FETCH_TIMEOUT_S)
        try:
            text, whole = get_all([CountedRef(raised.whole, session)], timeout_s, lend_cpu=False)[0]
            pickles.insert(0, whole)
        except GetTimeoutError:
            raise GetTimeoutError(
                f"{escaped(raised.function_name)}() failed, but its large error has yet to arrive"
            ) from None
        except RayError as loss:
            text += f"\n{ERROR_CUT_SHORT}: {loss}"
    cause: BaseException = RayError(raised.summary)
    for pickled in pickles:
        # The error's class may be in a module that this process lacks, or that exits when imported.
        with contextlib.suppress(Exception, SystemExit):
            cause = pickle.loads(pickled)
            break
    return RayTaskError(raised.function_name, text, cause).as_instanceof_cause()
