"""`get`, `put`, `wait` and `cancel`: the public functions on objects, and their argument checks."""

import itertools
import math
import operator
import threading
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, TypeVar, overload

from roost import protocol as p
from roost._pickled import pickled_by_value, public
from roost.sdk.api.generators import ObjectRefGenerator, awaited_ref
from roost.sdk.client import runtime, values
from roost.sdk.client.blocking import LONGEST_WAIT_S, block
from roost.sdk.client.fetching import get_all, session_of
from roost.sdk.client.refs import ObjectRef, put_pickled
from roost.sdk.client.session import Session
from roost.sdk.client.waiters import WaitCondition

T = TypeVar("T")
W = TypeVar("W", bound=ObjectRef[Any] | ObjectRefGenerator[Any])
pickled_by_value(T, W)

_get_id = operator.attrgetter("_id")


@overload
def get(object_refs: ObjectRef[T], *, timeout: float | None = None) -> T: ...
@overload
def get(object_refs: Sequence[ObjectRef[T]], *, timeout: float | None = None) -> list[T]: ...
@public("roost")
def get(object_refs: Any, *, timeout: float | None = None) -> Any:
    """Wait for an object, or a list of them, and return the value or the list of values.

    Raises the error of the first one that failed. After `timeout` seconds it raises
    GetTimeoutError, and the tasks carry on. A task that waits here lends its CPU to other work.
    """
    if isinstance(object_refs, ObjectRef):
        return get_all([object_refs], checked_timeout(timeout))[0]
    if isinstance(object_refs, ObjectRefGenerator):
        return object_refs
    if not isinstance(object_refs, list):
        raise ValueError(
            f"get takes an ObjectRef or a list of them, not {type(object_refs).__name__}"
        )
    check_refs("get", object_refs)
    return get_all(object_refs, checked_timeout(timeout))


@public("roost")
def put(value: T) -> ObjectRef[T]:
    """Store a value in the cluster, and return a reference to it.

    Passing that reference to many tasks pickles the value only once.
    """
    if isinstance(value, ObjectRef):
        raise TypeError("put does not take an ObjectRef; to store one, put it in a list")
    return put_pickled(runtime.session(), values.dump(value, "the value to put"))


@public("roost")
def wait(
    ray_waitables: list[W],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[W], list[W]]:
    """Wait until `num_returns` of the objects are ready, or for at most `timeout` seconds.

    Returns two lists, each in the given order: up to `num_returns` ready references, and the rest.
    An object that failed counts as ready. With `fetch_local`, a large object is ready only once it
    has been copied to this node. A generator is ready when its next item is, or when it has no
    more.
    """
    if not isinstance(ray_waitables, list):
        raise TypeError(f"wait takes a list of ObjectRefs, not {type(ray_waitables).__name__}")
    timeout_s = checked_timeout(timeout)
    if not ray_waitables:
        return [], []
    watched = _last_wait.recognise(ray_waitables, fetch_local)
    session, ids = watched or awaited_ids(ray_waitables)
    if not isinstance(num_returns, Integral) or not 1 <= num_returns <= len(ids):
        raise ValueError(f"num_returns is {num_returns!r}; it must be from 1 to {len(ids)}")
    indices = _first_ready(session, ids, num_returns, fetch_local) if watched else []
    # An object that ended the wait may be lost before it is looked at. An untimed wait goes on.
    while len(indices) < num_returns:
        block(session, ids, WaitCondition(num_returns, fetch_local), timeout_s, lend_cpu=True)
        indices = _first_ready(session, ids, num_returns, fetch_local)
        if timeout_s is not None:
            break
    _last_wait.rest = _without(ids, indices), fetch_local
    return [ray_waitables[index] for index in indices], _without(ray_waitables, indices)


def awaited_ids(waitables: list[Any]) -> tuple[Session, list[p.ObjectId]]:
    """Check a list that is not empty. Return its session, and the id to wait for in each item."""
    refs = list(map(awaited_ref, waitables))
    check_refs("wait", refs)
    session = session_of(refs[0])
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
        """Return the list's session and ids if it is what was left over, or else None."""
        try:
            ids, session = list(map(_get_id, waitables)), waitables[0]._session
        except AttributeError:
            return None
        return (session, ids) if (ids, fetch) == self.rest and session.ended is None else None


_last_wait = _LastWait()


def _first_ready(session: Session, ids: list[p.ObjectId], most: int, fetch: bool) -> list[int]:
    """Return the indices of the first ids that are ready, up to `most` of them."""
    indices = (n for n, key in enumerate(ids) if session.value_of(key, fetch) is not None)
    return list(itertools.islice(indices, most))


def _without(items: list[T], indices: list[int]) -> list[T]:
    """Return the items but for those at these ascending indices."""
    rest: list[T] = []
    for before, after in itertools.pairwise([-1, *indices, len(items)]):
        rest += items[before + 1 : after]
    return rest


@public("roost")
def cancel(
    ray_waitable: ObjectRef[Any] | ObjectRefGenerator[Any],
    *,
    force: bool = False,
    recursive: bool = True,
) -> None:
    """Cancel the task that produces this object, and with `recursive` those that it submitted.

    A running task gets a KeyboardInterrupt, or with `force` its worker is killed. A method that has
    begun is interrupted only in an async actor, and `force` raises ValueError for its call. `get`
    of a cancelled task's result raises TaskCancelledError.
    """
    if isinstance(ray_waitable, ObjectRefGenerator):
        ray_waitable = ray_waitable._cancel()
    check_refs("cancel", [ray_waitable])
    session = session_of(ray_waitable)
    if force:
        session.ask(p.ForceCancel(session.id_of(ray_waitable), bool(recursive)))
    else:
        session.send(p.Cancel(session.id_of(ray_waitable), False, bool(recursive)))


def check_refs(function: str, refs: Sequence[Any]) -> None:
    for ref in refs:
        if not isinstance(ref, ObjectRef):
            raise TypeError(f"{function} takes ObjectRefs, but was given {type(ref).__name__}")


def checked_timeout(timeout: float | None) -> float | None:
    """Return a user's timeout in seconds, capped at what a lock accepts. Raises ValueError."""
    if timeout is None:
        return None
    if not isinstance(timeout, Real) or math.isnan(timeout) or timeout < 0:
        raise ValueError(f"timeout is {timeout!r}; it must be None, or seconds from 0 up")
    return min(float(timeout), LONGEST_WAIT_S)
