"""Answers what a process asks about objects, other than their values.

That is how large they are and where they lie, when they are freed, which are being made again, and
how much has gone to disk. Ray Data plans by all of these. It also frees objects on request.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from roost import protocol as p
from roost.protocol import NodeRef, ObjectId
from roost_raylet.background import called_back
from roost_raylet.home.task_state import PendingTask
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.blobs import Blobs
from roost_raylet.objects.freeing import Freeing
from roost_raylet.objects.spill import size_of
from roost_raylet.objects.table import ObjectTable

# The figures of a node that takes longer are left out.
_SPILL_TIMEOUT_S = 2.0


class ObjectQuestions:
    """One node's answers. `describe` and `measure_spill` serve other raylets too."""

    def __init__(self, peers: Peers, objects: ObjectTable, blobs: Blobs, freeing: Freeing) -> None:
        self.freeing = freeing
        self._peers = peers
        self._objects = objects
        self._blobs = blobs

    async def describe(self, question: p.DescribeObjects) -> p.ObjectPlaces:
        """Describe the objects that this node refers to. Those whose owner is gone are left out."""
        places: dict[ObjectId, p.ObjectPlace] = {}
        by_owner: defaultdict[NodeRef, list[ObjectId]] = defaultdict(list)
        for key in filter(self._objects.is_referenced, question.ids):
            if not question.ask_owners or self._objects.owns(key):
                places[key] = self._place_of(key)
            elif owner := self._objects.owners.owner_of(key):
                by_owner[owner].append(key)

        async def ask(owner: NodeRef, ids: list[ObjectId]) -> None:
            with contextlib.suppress(NodeGone):
                places.update((await self._peers.ask(owner, p.DescribeObjects(ids, False))).places)

        await asyncio.gather(*map(ask, by_owner, by_owner.values()))
        return p.ObjectPlaces(places)

    async def free(self, question: p.FreeObjects) -> p.Ack:
        """Answer once the objects' owners have freed them, and have taken their values back."""
        self.freeing.free(question.ids)

        def sync(then: Callable[[p.Ack], None]) -> None:
            self._objects.sync_refs(question.ids, partial(then, p.Ack()))

        return await called_back(sync)

    def list_reruns(self, job_id: str) -> p.Reruns:
        """Count this home's tasks of one job that are running again to make lost objects."""
        producers = dict.fromkeys(map(self._objects.producer_of, self._objects.lost))
        counts = Counter(
            (each.task.name, _labels_of(each.task), each.push is not None)
            for each in producers
            if isinstance(each, PendingTask) and each.is_rerun and each.job.id == job_id
        )
        return p.Reruns(
            [
                p.Rerun(name, dict(labels), is_pushed, count)
                for (name, labels, is_pushed), count in counts.items()
            ]
        )

    async def measure_spill(self, question: p.MeasureSpill) -> p.SpillTotals:
        """Add up what this node, and the others that are named, have written to disk."""
        store = self._blobs.object_store
        total = p.SpillTotals(store.spilled_bytes, store.spilling_s)

        async def add(node: NodeRef) -> None:
            with contextlib.suppress(NodeGone, TimeoutError):
                async with asyncio.timeout(_SPILL_TIMEOUT_S):
                    theirs = await self._peers.ask(node, p.MeasureSpill([]))
                total.size_bytes += theirs.size_bytes
                total.duration_s += theirs.duration_s

        await asyncio.gather(*map(add, set(question.nodes) - {self._peers.me}))
        return total

    def _place_of(self, key: ObjectId) -> p.ObjectPlace:
        """Return what this node knows of an object. Only its owner knows of every copy."""
        if (value := self._objects.value_of(key)) is None:
            return p.ObjectPlace(None)
        if not value.blob:
            return p.ObjectPlace(size_of(value))
        if self._blobs.tracker.tracks(value.blob):
            nodes = self._blobs.tracker.copies_of(value.blob)
        else:
            known = [value.node, self._peers.me] if self._blobs.has(value.blob) else [value.node]
            nodes = [node for node in dict.fromkeys(known) if not self._peers.death_of(node)]
        return p.ObjectPlace(value.blob_bytes, list(map(p.id_of, nodes)), value.on_disk)


def _labels_of(task: p.Task) -> tuple[tuple[str, str], ...]:
    return tuple(task.yields.labels.items()) if task.yields and task.yields.labels else ()
