"""get, put, wait and cancel."""

import itertools
import math
import operator
import threading
import time
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, TypeVar, overload

from roost import protocol as p
from roost._pickled import public
from roost.exceptions import GetTimeoutError
from roost.sdk.api.generators import ObjectRefGenerator, awaited_ref
from roost.sdk.client import runtime, values
from roost.sdk.client.blocking import LONGEST_WAIT_S, block
from roost.sdk.client.refs import ObjectRef
from roost.sdk.client.session import Need, Session

T = TypeVar("T")
W = TypeVar("W", bound=ObjectRef[Any] | ObjectRefGenerator[Any])

_ID = operator.attrgetter("_id")


@overload
def get(object_refs: ObjectRef[T], *, timeout: float | None = None) -> T: ...
@overload
def get(object_refs: Sequence[ObjectRef[T]], *, timeout: float | None = None) -> list[T]: ...
@public("roost")
def get(object_refs: Any, *, timeout: float | None = None) -> Any:
    """Wait for an object, or a list of them, and return the value or values.

    Raises the error of the first one that failed, or GetTimeoutError after `timeout` seconds.
    """
    if isinstance(object_refs, ObjectRef):
        return get_all([object_refs], checked_timeout(timeout))[0]
    if isinstance(object_refs, ObjectRefGenerator):
        return object_refs
    if not isinstance(object_refs, list):
        raise ValueError(
            f"get takes an ObjectRef or a list of them, not {type(object_refs).__name__}"
        )
    _check_refs("get", object_refs)
    return get_all(object_refs, checked_timeout(timeout))


def get_all(refs: list[ObjectRef[Any]], timeout_s: float | None, lend: bool = True) -> list[Any]:
    if not refs:
        return []
    session = _session_of(refs[0])
    ids = [session.id_of(ref) for ref in refs]
    distinct = list(dict.fromkeys(ids))
    if timeout_s != 0:
        session.retry_unstored(distinct)
    began_s = time.monotonic()
    block(session, distinct, Need(len(distinct), fetch=True, or_failure=True), timeout_s, lend)
    found = [session.value_of(object_id, fetch=True) for object_id in ids]
    for value in found:
        if value is not None and value.failure:
            left_s = None if timeout_s is None else began_s + timeout_s - time.monotonic()
            raise values.error_of(value, left_s)
    if missing := sum(value is None for value in found):
        raise GetTimeoutError(
            f"{missing} of {len(ids)} objects were not ready after {timeout_s} s; "
            "roost.why(ref) says whether a task is waiting to run"
        )
    return [values.load(session, value) for value in found if value is not None]


@public("roost")
def put(value: T) -> ObjectRef[T]:
    """Store a value in the cluster."""
    if isinstance(value, ObjectRef):
        raise TypeError("put does not take an ObjectRef; to store one, put it in a list")
    return put_pickled(runtime.session(), values.dump(value, "the value to put"))


def put_pickled(session: Session, pickled: values.Pickled) -> ObjectRef[Any]:
    return put_value(session, values.store(session, pickled, session.home))


def put_value(session: Session, value: p.Value) -> ObjectRef[Any]:
    ref = session.new_ref(session.new_id())
    session.send(p.Put(ref._id, value))
    return ref


@public("roost")
def wait(
    ray_waitables: list[W],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[W], list[W]]:
    """Wait until `num_returns` objects are ready. Returns those and the rest, each in order.

    With `fetch_local`, a large object is ready only once it has been copied to this node.
    A generator is ready when its next item is, or when it has no more.
    """
    if not isinstance(ray_waitables, list):
        raise TypeError(f"wait takes a list of ObjectRefs, not {type(ray_waitables).__name__}")
    timeout_s = checked_timeout(timeout)
    if not ray_waitables:
        return [], []
    session, ids = _last_wait.recognise(ray_waitables, fetch_local) or (None, [])
    is_watched = session is not None
    if session is None:
        session, ids = awaited_ids(ray_waitables)
    if not isinstance(num_returns, Integral) or not 1 <= num_returns <= len(ids):
        raise ValueError(f"num_returns is {num_returns!r}; it must be from 1 to {len(ids)}")
    places = _first_ready(session, ids, num_returns, fetch_local) if is_watched else []
    if len(places) < num_returns:
        block(session, ids, Need(num_returns, fetch_local), timeout_s, lend=True)
        places = _first_ready(session, ids, num_returns, fetch_local)
    _last_wait.rest = _without(ids, places), fetch_local
    return [ray_waitables[place] for place in places], _without(ray_waitables, places)


def awaited_ids(waitables: list[Any]) -> tuple[Session, list[p.ObjectId]]:
    """Check a list that is not empty, and return the id of what to wait for in each item."""
    refs = list(map(awaited_ref, waitables))
    _check_refs("wait", refs)
    session = _session_of(refs[0])
    ids = [session.id_of(ref) for ref in refs]
    if len(set(ids)) != len(ids):
        raise ValueError("wait takes a list in which no ObjectRef is repeated")
    return session, ids


class _LastWait(threading.local):
    """What this thread's last `wait` left over, which a loop passes straight back.

    That list has been checked and is being watched, so a loop does neither again for each result.
    """

    rest: tuple[Sequence[p.ObjectId], bool] = (), False

    def recognise(
        self, waitables: list[Any], fetch: bool
    ) -> tuple[Session, list[p.ObjectId]] | None:
        try:
            ids, session = list(map(_ID, waitables)), waitables[0]._session
        except AttributeError:
            return None
        return (session, ids) if (ids, fetch) == self.rest and session.ended is None else None


_last_wait = _LastWait()


def _first_ready(session: Session, ids: list[p.ObjectId], most: int, fetch: bool) -> list[int]:
    places = (n for n, key in enumerate(ids) if session.value_of(key, fetch) is not None)
    return list(itertools.islice(places, most))


def _without(items: list[T], places: list[int]) -> list[T]:
    rest: list[T] = []
    for before, after in itertools.pairwise([-1, *places, len(items)]):
        rest += items[before + 1 : after]
    return rest


@public("roost")
def cancel(
    ray_waitable: ObjectRef[Any] | ObjectRefGenerator[Any],
    *,
    force: bool = False,
    recursive: bool = True,
) -> None:
    """Cancel the task that makes this object, and with `recursive` those that it submitted.

    A running task gets a KeyboardInterrupt, or with `force` its worker is killed. A method that
    has begun is interrupted only in an async actor, and `force` raises ValueError for its call.
    """
    if isinstance(ray_waitable, ObjectRefGenerator):
        ray_waitable = ray_waitable._cancel()
    _check_refs("cancel", [ray_waitable])
    session = _session_of(ray_waitable)
    if force:
        session.ask(p.ForceCancel(session.id_of(ray_waitable), bool(recursive)))
    else:
        session.send(p.Cancel(session.id_of(ray_waitable), False, bool(recursive)))


def _session_of(ref: ObjectRef[Any]) -> Session:
    """A reference that outlived `shutdown()` must raise, and not start a new cluster."""
    return runtime.process.session or ref._session


def _check_refs(function: str, refs: list[Any]) -> None:
    for ref in refs:
        if not isinstance(ref, ObjectRef):
            raise TypeError(f"{function} takes ObjectRefs, but was given {type(ref).__name__}")


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, Real) or math.isnan(timeout) or timeout < 0:
        raise ValueError(f"timeout is {timeout!r}; it must be None, or seconds from 0 up")
    return min(float(timeout), LONGEST_WAIT_S)
