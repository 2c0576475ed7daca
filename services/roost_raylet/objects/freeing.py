"""Frees the values of objects that still have references, when a program asks for that.

The owner takes such a value back as it does a lost one, and puts a failure in its place. So
borrowers, processes and queued tasks learn of it as they do of any loss. This is a state machine,
whose state is the object table.

A freed result is made again only if a lost result that was made from it has to be.
"""

from collections.abc import Callable, Iterable, Sequence

from roost import protocol as p
from roost.protocol import Failure, ObjectId, Value, failed
from roost_raylet.objects.lineage import TaskRecord
from roost_raylet.objects.losses import Losses
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import Loop

_FREED = failed(Failure.FREED, "the program freed the object, with internal.free()")


class Freeing:
    """Frees the objects that this node owns, and passes on requests for the others."""

    def __init__(self, objects: ObjectTable, losses: Losses, loop: Loop) -> None:
        self._objects = objects
        self._losses = losses
        self._loop = loop

    def free(self, ids: Iterable[ObjectId]) -> None:
        """Free these objects' values. One that has none yet is freed when it comes."""
        objects, ready = self._objects, []
        for object_id in filter(objects.is_referenced, dict.fromkeys(ids)):
            if not objects.owns(object_id):
                objects.owners.send(object_id, p.FreeValue(object_id))
            elif (value := objects.value_of(object_id)) is None:
                objects.when_ready(object_id, self._free_soon)
            elif not value.failure:
                ready.append(object_id)
        self._free_owned(ready)

    def when_freed(self, object_id: ObjectId, then: Callable[[], None]) -> None:
        """Call `then` once an object's value is freed, or nothing here refers to it any more.

        At its owner, that counts the unfinished tasks that take it, and every other node.
        """
        objects = self._objects
        if objects.is_referenced(object_id) and not _is_freed(objects.value_of(object_id)):
            objects.free_watchers.setdefault(object_id, []).append(then)
        else:
            then()

    def remake(self, ids: Iterable[ObjectId], cause: str) -> None:
        """Treat as lost those of a rerun's inputs that were freed, and that a task can remake."""
        origin_of = self._objects.lineage.origin_of
        freed = [key for key in ids if _is_freed(self._objects.value_of(key))]
        if remade := [key for key in freed if isinstance(origin_of(key), TaskRecord)]:
            self._losses.take_back_owned(remade, cause)

    def _free_soon(self, object_id: ObjectId, _: Value) -> None:
        """Free a value that has just come, once its other waiters have had it."""
        self._loop.soon(self.free, [object_id])

    def _free_owned(self, ids: Sequence[ObjectId]) -> None:
        objects, lineage = self._objects, self._objects.lineage
        self._losses.take_back_owned(list(ids), "")
        for object_id in ids:
            # A record that no other needs would only keep its task's inputs.
            if (tracked := lineage.tracked.get(object_id)) and not tracked.needed_by:
                lineage.disown(object_id)
            objects.fulfil(object_id, _FREED)
            objects.announce_freed(object_id)
        objects.free_released()


def _is_freed(value: Value | None) -> bool:
    return value is not None and value.failure is Failure.FREED and not value.needed_by
