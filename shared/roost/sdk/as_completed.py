"""Results in the order in which they are ready."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from roost.sdk import objects, options
from roost.sdk.refs import ObjectRef


def as_completed(
    refs: Iterable[ObjectRef[Any]],
    *,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> Iterator[Any]:
    """The values, or with `yield_obj_refs` the references, `chunk_size` of them at a time.

    After `timeout` seconds, those that are ready come without waiting for a full chunk.
    """
    return _completed(iter(refs), None, chunk_size, yield_obj_refs, timeout, fetch_local)


def map_unordered(
    fn: Any,
    items: Iterable[Any],
    *,
    backpressure_size: int | None = 100,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> Iterator[Any]:
    """`as_completed` for `fn.remote(item)`, with at most `backpressure_size` calls unread."""
    if backpressure_size is not None:
        options.whole_number(1)("backpressure_size", backpressure_size)
    calls = map(fn.remote, items)
    return _completed(calls, backpressure_size, chunk_size, yield_obj_refs, timeout, fetch_local)


def _completed(
    refs: Iterator[ObjectRef[Any]],
    window: int | None,
    chunk_size: int,
    as_refs: bool,
    timeout_s: float | None,
    fetch_local: bool,
) -> Iterator[Any]:
    options.whole_number(1)("chunk_size", chunk_size)
    pending: list[ObjectRef[Any]] = []
    while pending := [*pending, *itertools.islice(refs, window and window - len(pending))]:
        count = min(chunk_size, len(pending))
        ready, pending = objects.wait(
            pending, num_returns=count, timeout=timeout_s, fetch_local=fetch_local
        )
        yield from ready if as_refs else objects.get(ready)
