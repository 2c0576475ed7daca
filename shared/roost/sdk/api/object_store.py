"""Says how large objects are and where they lie, frees them, and tells when they are freed.

The public functions are those of `roost.experimental` and `roost.internal`. The rest serve Ray
Data, which paces its tasks by them.
"""

import queue
from collections.abc import Callable, Sequence
from typing import Any, cast

from roost import protocol as p
from roost._pickled import public
from roost.core.model.states import NodeState
from roost.exceptions import GetTimeoutError
from roost.internal.calls_pb2 import Call
from roost.sdk.api.objects import check_refs, checked_timeout
from roost.sdk.client import runtime
from roost.sdk.client.fetching import session_of
from roost.sdk.client.refs import ObjectRef
from roost.sdk.client.session import MAX_IDS_PER_MESSAGE, Session

Locations = dict[ObjectRef[Any], dict[str, Any]]


@public("roost.experimental")
def get_object_locations(obj_refs: list[ObjectRef[Any]], timeout_ms: int = -1) -> Locations:
    """Ask the objects' owners for each one's `object_size`, `node_ids` and `did_spill`.

    The size is None until the object has a value. Only a large value is on any node. An object
    whose owner is gone is left out. Raises GetTimeoutError after `timeout_ms`, unless negative.
    """
    timeout_s = None if timeout_ms < 0 else checked_timeout(timeout_ms / 1000)
    return _locations("get_object_locations", obj_refs, True, timeout_s)


@public("roost.experimental")
def get_local_object_locations(obj_refs: list[ObjectRef[Any]]) -> Locations:
    """Do as `get_object_locations`, with only what this node knows already.

    That is everything for the objects that it owns.
    """
    return _locations("get_local_object_locations", obj_refs, False, None)


@public("roost.internal")
def free(object_refs: list[ObjectRef[Any]] | ObjectRef[Any], local_only: bool = False) -> None:
    """Free the objects' values on every node, though references to them remain.

    `get` then raises ObjectFreedError, and tasks that have yet to read them fail. An object with no
    value is freed once it has one. `local_only` changes nothing.
    """
    refs = [object_refs] if isinstance(object_refs, ObjectRef) else object_refs
    if not isinstance(refs, list):
        raise TypeError(f"free takes a list of ObjectRefs, not {type(refs).__name__}")
    check_refs("free", refs)
    for batch in _batches(refs):
        session = session_of(batch[0])
        session.ask(p.FreeObjects(list(map(session.id_of, batch))))


def call_when_freed(ref: ObjectRef[Any], callback: Callable[[], object]) -> None:
    """Call `callback` once an object is freed: no process, task or value refers to it any more.

    It runs on the session's reader thread, so it must neither block nor call Roost. For an object
    that another node owns, only this node's references count.
    """
    session = session_of(ref)
    session.ask_ahead(p.AwaitFreed(session.id_of(ref)), lambda answer: answer and callback())


def reruns() -> list[p.Rerun]:
    """Return this job's tasks that were submitted here, and run again to make lost results."""
    return runtime.session().ask(p.ListReruns()).reruns


def spill_totals() -> p.SpillTotals:
    """Return how much the living nodes have written to disk, as their object memory was full."""
    session = runtime.session()
    listed = session.call(Call(list_nodes=True)).status.nodes
    living = [p.node_ref(node.id, node.address) for node in listed if node.state != NodeState.DEAD]
    return session.ask(p.MeasureSpill(living))


def _locations(function: str, refs: Any, ask_owners: bool, timeout_s: float | None) -> Locations:
    if not isinstance(refs, list | tuple):
        raise TypeError(f"{function} takes a list of ObjectRefs, not {type(refs).__name__}")
    check_refs(function, refs)
    places: dict[p.ObjectId, p.ObjectPlace] = {}
    for batch in _batches(refs):
        session, unknown = session_of(batch[0]), []
        for object_id in map(session.id_of, batch):
            value = session.value_of(object_id, fetch=False)
            if value is None or value.blob or value.failure:
                unknown.append(object_id)
            else:
                places[object_id] = p.ObjectPlace(len(value.data))
        if unknown:
            places |= _ask(session, p.DescribeObjects(unknown, ask_owners), timeout_s)
    return {
        ref: {
            "node_ids": list(place.node_ids),
            "object_size": place.size_bytes,
            "did_spill": place.on_disk,
        }
        for ref in refs
        if (place := places.get(ref._id))
    }


def _ask(
    session: Session, question: p.DescribeObjects, timeout_s: float | None
) -> dict[p.ObjectId, p.ObjectPlace]:
    answers: queue.SimpleQueue[p.Answer | None] = queue.SimpleQueue()
    with session.asking(question, answers.put):
        try:
            answer = session.accepted(answers.get(timeout=timeout_s))
        except queue.Empty:
            raise GetTimeoutError(f"the objects' owners gave no answer in {timeout_s} s") from None
    return cast(p.ObjectPlaces, answer).places


def _batches(refs: Sequence[ObjectRef[Any]]) -> list[Sequence[ObjectRef[Any]]]:
    return [refs[at : at + MAX_IDS_PER_MESSAGE] for at in range(0, len(refs), MAX_IDS_PER_MESSAGE)]
