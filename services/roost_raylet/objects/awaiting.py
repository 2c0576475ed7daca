"""Lets a coroutine wait for what the object table gives only through callbacks."""

from collections.abc import Callable, Iterable

from roost.protocol import ObjectId, Value
from roost_raylet.background import called_back
from roost_raylet.objects.spill import load
from roost_raylet.objects.table import ObjectTable


async def ready(objects: ObjectTable, object_id: ObjectId) -> Value:
    """Wait for an object's value, with its data loaded.

    This adds a reference while it waits, so something else must have one at the start.
    """

    def start(then: Callable[[Value], None]) -> None:
        objects.when_ready(object_id, lambda _, value: then(value))

    objects.add_refs([object_id])
    try:
        return (await load([await called_back(start)]))[0]
    finally:
        objects.remove_refs([object_id])


async def refs_synced(objects: ObjectTable, refs: Iterable[ObjectId]) -> None:
    """Return when the owners of these objects have handled all that this node has sent them."""

    def start(then: Callable[[None], None]) -> None:
        objects.sync_refs(refs, lambda: then(None))

    await called_back(start)
