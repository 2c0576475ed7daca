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
from roost.exceptions import GetTimeoutError, RayError, RayTaskError
from roost.protocol import Failure, Raised, Value
from roost.sdk.client import failures, runtime, values
from roost.sdk.client.blocking import block
from roost.sdk.client.session import CountedRef, Session
from roost.sdk.client.waiters import WaitCondition

ERROR_CUT_SHORT = "This error is large, and only this much of it is left"

# `wait` calls a failed object ready before its large error is here. So the fetch of that gets at
# least this long, even under `get(timeout=0)`.
_MIN_ERROR_FETCH_TIMEOUT_S = 1.0


def get_all(
    refs: Sequence[CountedRef], timeout_s: float | None, lend_cpu: bool = True
) -> list[Any]:
    """Wait for the objects, and return their values in order.

    Raises the error of the first that failed, or GetTimeoutError. With `lend_cpu`, a task's CPU may
    go to other work while it waits.
    """
    if not refs:
        return []
    session = session_of(refs[0])
    ids = [session.id_of(ref) for ref in refs]
    distinct = list(dict.fromkeys(ids))
    if timeout_s != 0:
        session.retry_unstored(distinct)
    began_s = time.monotonic()
    block(
        session,
        distinct,
        WaitCondition(len(distinct), fetch=True, or_failure=True),
        timeout_s,
        lend_cpu,
    )
    found = [session.value_of(object_id, fetch=True) for object_id in ids]
    for value in found:
        if value is not None and value.failure:
            left_s = None if timeout_s is None else began_s + timeout_s - time.monotonic()
            raise error_of(value, left_s)
    if missing := sum(value is None for value in found):
        raise GetTimeoutError(
            f"{missing} of {len(ids)} objects were not ready after {timeout_s} s; "
            "roost.why(ref) says whether a task is waiting to run"
        )
    return [values.load(session, value) for value in found if value is not None]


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
