"""Why a demand is not running."""

from enum import StrEnum
from typing import NamedTuple

from roost.internal.events_pb2 import LoggedReason


class Outlook(StrEnum):
    """Worst first."""

    NEVER = "never"
    STUCK = "stuck"
    QUEUED = "queued"
    COMING = "coming"


class Code(StrEnum):
    NO_NODE_TYPE = "NO_NODE_TYPE"
    MAX_WORKERS = "MAX_WORKERS"
    SUSPENDED = "SUSPENDED"
    DEADLOCK = "DEADLOCK"
    LAUNCH_FAILING = "LAUNCH_FAILING"
    AUTOSCALER_DOWN = "AUTOSCALER_DOWN"
    SEARCH_LIMIT = "SEARCH_LIMIT"
    CRASH_LOOP = "CRASH_LOOP"
    NODE_UNREACHABLE = "NODE_UNREACHABLE"
    GCS_DOWN = "GCS_DOWN"
    STORE_AWAY = "STORE_AWAY"
    STORE_FULL = "STORE_FULL"
    BUSY = "BUSY"
    BUNDLE_FULL = "BUNDLE_FULL"
    HELD_FOR_OTHER = "HELD_FOR_OTHER"
    JOB_LIMIT = "JOB_LIMIT"
    BEHIND_CALL = "BEHIND_CALL"
    PLANNING = "PLANNING"
    RATE_LIMITED = "RATE_LIMITED"
    NODE_LAUNCHING = "NODE_LAUNCHING"
    PREPARING_ENV = "PREPARING_ENV"
    STARTING = "STARTING"
    WAITING_FOR_GROUP = "WAITING_FOR_GROUP"
    WAITING_FOR_INPUT = "WAITING_FOR_INPUT"

    @property
    def outlook(self) -> Outlook:
        """The two WAITING_FOR codes take their cause's outlook where it is known."""
        return _OUTLOOKS[self]


_OUTLOOKS = {
    Code.NO_NODE_TYPE: Outlook.NEVER,
    Code.MAX_WORKERS: Outlook.NEVER,
    Code.SUSPENDED: Outlook.NEVER,
    Code.DEADLOCK: Outlook.STUCK,
    Code.LAUNCH_FAILING: Outlook.STUCK,
    Code.AUTOSCALER_DOWN: Outlook.STUCK,
    Code.SEARCH_LIMIT: Outlook.STUCK,
    Code.CRASH_LOOP: Outlook.STUCK,
    Code.NODE_UNREACHABLE: Outlook.STUCK,
    Code.GCS_DOWN: Outlook.STUCK,
    Code.STORE_AWAY: Outlook.STUCK,
    Code.STORE_FULL: Outlook.STUCK,
    Code.BUSY: Outlook.QUEUED,
    Code.BUNDLE_FULL: Outlook.QUEUED,
    Code.HELD_FOR_OTHER: Outlook.QUEUED,
    Code.JOB_LIMIT: Outlook.QUEUED,
    Code.BEHIND_CALL: Outlook.QUEUED,
    Code.WAITING_FOR_GROUP: Outlook.QUEUED,
    Code.WAITING_FOR_INPUT: Outlook.QUEUED,
    Code.PLANNING: Outlook.COMING,
    Code.RATE_LIMITED: Outlook.COMING,
    Code.NODE_LAUNCHING: Outlook.COMING,
    Code.PREPARING_ENV: Outlook.COMING,
    Code.STARTING: Outlook.COMING,
}


def is_outside_queue(reason: LoggedReason) -> bool:
    """Whether it is about work that asks nothing of the scheduler. Older logs lack the field."""
    return reason.outside_queue or reason.code == Code.PREPARING_ENV


class Wording(NamedTuple):
    """Names and numbers, and the smallest change that would make the demand run."""

    detail: str
    fix: str = ""
