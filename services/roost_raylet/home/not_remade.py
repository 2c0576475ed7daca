"""Words the failure of an object that was lost and cannot be made again.

`tasks` and `reconstruction` call it. Each message says how the object was lost, and then why it is
not made again.
"""

from msgspec.structs import replace

from roost.protocol import Failure, Value, failed
from roost_raylet.objects.lineage import FinalResult, NotRemade

_WORDS = {
    NotRemade.NO_RETRIES: "{name}() has max_retries=0",
    NotRemade.RETRIES_USED: "{name}() has used all its max_retries",
    NotRemade.NO_CALL_RETRIES: "{name}() is an actor's method with max_task_retries=0",
    NotRemade.CALL_RETRIES_USED: "{name}() has used all its max_task_retries",
    NotRemade.PUT: "it came from put(), or is a large argument, so no task makes it",
    NotRemade.HANDED_OVER: "its first owner has left the cluster, and its lineage with that",
    NotRemade.EVICTED: "its lineage was evicted, as its owner had reached the cap on lineage",
    NotRemade.CANCELLED: "{name}() was cancelled",
    NotRemade.JOB_ENDED: "the job of {name}() has ended",
}
# These outcomes of a rerun have errors of their own, which programs catch.
_PASSED_ON = frozenset({Failure.RAISED, Failure.CANCELLED, Failure.IMPOSSIBLE})


def not_remade(cause: str, final: FinalResult) -> Value:
    """Return the failure of a lost object whose task may not run again."""
    return _failure(cause, _WORDS[final.why].format(name=final.name))


def too_few_items(cause: str, name: str, count: int) -> Value:
    """Return the failure of a lost item that its generator did not yield again."""
    return _failure(cause, f"{name}() ran again, but yielded only {count:,} items")


def rerun_failed(cause: str, failure: Value) -> Value:
    """Return the failure of a lost object whose task was to run again, and failed."""
    if failure.failure in _PASSED_ON:
        return failure
    if failure.failure is Failure.NOT_REMADE:
        # An earlier stage cannot be made again. Its words would pile up along a chain.
        return failure
    return replace(_failure(cause, failure.data.decode()), needed_by=failure.needed_by)


def _failure(cause: str, why: str) -> Value:
    gone = f"the object's last copy is gone: {cause}" if cause else "the object has been freed"
    return failed(Failure.NOT_REMADE, f"{gone}. It cannot be made again: {why}")
