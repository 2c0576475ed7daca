"""Why a node is in the cluster, as a code with its evidence. `views/node_reasons` has the words."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from roost.core.state.demands import Demand
from roost.core.state.victims import Victim


class StayCode(StrEnum):
    """Why a node stays, or how it is leaving."""

    # It is the head, or was joined by hand.
    NOT_LAUNCHED = "NOT_LAUNCHED"
    MIN_WORKERS = "MIN_WORKERS"
    REQUESTED = "REQUESTED"
    CONSOLIDATION_OFF = "CONSOLIDATION_OFF"
    # Work that was started from it still runs, or it has objects that it failed to hand over.
    HOME_OF_WORK = "HOME_OF_WORK"
    UNMOVABLE_WORK = "UNMOVABLE_WORK"
    WORK_WAITS = "WORK_WAITS"
    RECEIVING = "RECEIVING"
    TOO_RECENT = "TOO_RECENT"
    NO_ROOM = "NO_ROOM"
    SMALL_SAVING = "SMALL_SAVING"
    MOVE_BUDGET = "MOVE_BUDGET"
    LAUNCH_RATE = "LAUNCH_RATE"

    IDLE = "IDLE"
    # Nothing keeps it, so the autoscaler is about to propose a move.
    MOVE_DUE = "MOVE_DUE"
    MOVING = "MOVING"
    DRAINING = "DRAINING"


class Stay(NamedTuple):
    """One reason. Each field's comment names the codes that set it."""

    code: StayCode
    # UNMOVABLE_WORK.
    work: Sequence[Victim] = ()
    # HOME_OF_WORK, WORK_WAITS, and NO_ROOM for what fits no other node.
    demands: Sequence[Demand] = ()
    # TOO_RECENT and IDLE: when that ends.
    until_ms: int = 0
    # SMALL_SAVING and MOVE_DUE: the `node_cost` of the node, and of those that its work would need.
    cost: int = 0
    cost_after: int = 0
