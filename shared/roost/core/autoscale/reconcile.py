"""Decides what to do about each instance, from its state in the log and what its provider says.

The autoscaler service lists the provider's instances, calls `reconcile`, and takes the steps.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from roost.core.model.causes import provider_says
from roost.core.model.states import InstanceState
from roost.internal.causes_pb2 import Cause


class Presence(Enum):
    """Whether a provider lists an instance, and in what condition."""

    ABSENT = auto()
    # Starting or running.
    UP = auto()
    # The instance has exited, and is still listed.
    EXITED = auto()


class Sighting(NamedTuple):
    """What a provider says of one instance."""

    presence: Presence
    # In the provider's words: why it exited, or what delays its start. The latter is logged
    # each time that it changes, so it must not contain a clock or a counter.
    detail: str = ""
    # Whether its provider ended it, as for lack of memory or to take the machine back.
    evicted: bool = False
    # In place of `detail`, where Roost itself knows why it exited.
    known_cause: Cause | None = None

    @property
    def cause(self) -> Cause | None:
        return self.known_cause or provider_says(self.detail)


class Step(Enum):
    """What the autoscaler does next about one instance."""

    NOTHING = auto()
    LAUNCH = auto()
    TERMINATE = auto()
    REPORT_FAILED = auto()
    REPORT_GONE = auto()


# Every pair has an entry, so no surprise from a provider can stop the loop. Launching again what
# is not listed is safe, as the instance's id is the idempotency key.
STEPS = {
    (InstanceState.LAUNCHING, Presence.ABSENT): Step.LAUNCH,
    (InstanceState.LAUNCHING, Presence.UP): Step.NOTHING,
    (InstanceState.LAUNCHING, Presence.EXITED): Step.REPORT_FAILED,
    (InstanceState.RUNNING, Presence.ABSENT): Step.REPORT_GONE,
    (InstanceState.RUNNING, Presence.UP): Step.NOTHING,
    (InstanceState.RUNNING, Presence.EXITED): Step.REPORT_FAILED,
    (InstanceState.STOPPING, Presence.ABSENT): Step.REPORT_GONE,
    (InstanceState.STOPPING, Presence.UP): Step.TERMINATE,
    (InstanceState.STOPPING, Presence.EXITED): Step.TERMINATE,
    (InstanceState.ENDED, Presence.ABSENT): Step.NOTHING,
    (InstanceState.ENDED, Presence.UP): Step.TERMINATE,
    (InstanceState.ENDED, Presence.EXITED): Step.TERMINATE,
}


def reconcile(
    logged: Mapping[str, InstanceState], listed: Mapping[str, Sighting]
) -> dict[str, Step]:
    """Return the step for each instance that needs one, by its id.

    `logged` must be read before `listed`, or a node that joined in between would seem gone.
    """
    absent = Sighting(Presence.ABSENT)
    steps = {
        id: STEPS[logged.get(id, InstanceState.ENDED), listed.get(id, absent).presence]
        for id in (*logged, *listed)
    }
    return {id: step for id, step in steps.items() if step is not Step.NOTHING}
