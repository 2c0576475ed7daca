"""The codes that say why a demand is not running, and the outlook that each implies.

`feasibility` chooses a demand's code, and `explain` puts it into words.
"""

from enum import StrEnum
from typing import NamedTuple


class Outlook(StrEnum):
    """Whether waiting work will run if nobody acts. The members are in order, worst first."""

    NEVER = "never"
    STUCK = "stuck"
    QUEUED = "queued"
    COMING = "coming"


class ReasonCode(StrEnum):
    """Why something waits. The codes are public, and the manual describes each."""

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
    QUEUE_LIMIT = "QUEUE_LIMIT"
    QUEUE_SHARE = "QUEUE_SHARE"
    GAVE_WAY = "GAVE_WAY"
    GUARANTEE_BLOCKED = "GUARANTEE_BLOCKED"
    BEHIND_CALL = "BEHIND_CALL"
    PREEMPTING = "PREEMPTING"
    PLANNING = "PLANNING"
    RATE_LIMITED = "RATE_LIMITED"
    NODE_LAUNCHING = "NODE_LAUNCHING"
    PREPARING_ENV = "PREPARING_ENV"
    STARTING = "STARTING"
    WAITING_FOR_GROUP = "WAITING_FOR_GROUP"
    WAITING_FOR_INPUT = "WAITING_FOR_INPUT"
    RECONSTRUCTING = "RECONSTRUCTING"

    @property
    def outlook(self) -> Outlook:
        """The code's usual outlook. One that waits for other work takes that work's, if known."""
        return _OUTLOOKS[self]


_OUTLOOKS = {
    ReasonCode.NO_NODE_TYPE: Outlook.NEVER,
    ReasonCode.MAX_WORKERS: Outlook.NEVER,
    ReasonCode.SUSPENDED: Outlook.NEVER,
    ReasonCode.DEADLOCK: Outlook.STUCK,
    ReasonCode.LAUNCH_FAILING: Outlook.STUCK,
    ReasonCode.AUTOSCALER_DOWN: Outlook.STUCK,
    ReasonCode.SEARCH_LIMIT: Outlook.STUCK,
    ReasonCode.CRASH_LOOP: Outlook.STUCK,
    ReasonCode.NODE_UNREACHABLE: Outlook.STUCK,
    ReasonCode.GCS_DOWN: Outlook.STUCK,
    ReasonCode.STORE_AWAY: Outlook.STUCK,
    ReasonCode.STORE_FULL: Outlook.STUCK,
    ReasonCode.BUSY: Outlook.QUEUED,
    ReasonCode.BUNDLE_FULL: Outlook.QUEUED,
    ReasonCode.HELD_FOR_OTHER: Outlook.QUEUED,
    ReasonCode.JOB_LIMIT: Outlook.QUEUED,
    ReasonCode.QUEUE_LIMIT: Outlook.QUEUED,
    ReasonCode.QUEUE_SHARE: Outlook.QUEUED,
    ReasonCode.GAVE_WAY: Outlook.QUEUED,
    ReasonCode.GUARANTEE_BLOCKED: Outlook.QUEUED,
    ReasonCode.BEHIND_CALL: Outlook.QUEUED,
    ReasonCode.WAITING_FOR_GROUP: Outlook.QUEUED,
    ReasonCode.WAITING_FOR_INPUT: Outlook.QUEUED,
    ReasonCode.PREEMPTING: Outlook.COMING,
    ReasonCode.PLANNING: Outlook.COMING,
    ReasonCode.RATE_LIMITED: Outlook.COMING,
    ReasonCode.NODE_LAUNCHING: Outlook.COMING,
    ReasonCode.PREPARING_ENV: Outlook.COMING,
    ReasonCode.STARTING: Outlook.COMING,
    ReasonCode.RECONSTRUCTING: Outlook.COMING,
}


class Wording(NamedTuple):
    """A reason in words: the detail, and the smallest change that would make the demand run."""

    detail: str
    fix: str = ""
