"""Describes the outages in which nothing can be decided: no GCS leads, or Redis is away or full.

The GCS explains every other reason to wait, but cannot explain these. Their words are written once
here, for `roost.why`, drivers, commands, gRPC and the dashboard.
"""

from roost.core.model.reasons import ReasonCode
from roost.system.errors import Unavailable


class Outage(Unavailable):
    """A failure of the GCS or of Redis, with a reason's code, detail and fix.

    Its message contains all three, for callers that pass on only text.
    """

    def __init__(self, code: ReasonCode, detail: str, fix: str) -> None:
        super().__init__(code, detail, fix)
        self.code, self.detail, self.fix = code, detail, fix

    def __str__(self) -> str:
        stop = "" if self.detail.endswith((".", "?")) else "."
        return f"{self.code}: {self.detail}{stop} Fix: {self.fix}"


class NoLeader(Outage):
    """No GCS leads, though Redis works, so a GCS may take over at any moment."""


class MemoryFull(Outage):
    """Redis is at its `maxmemory`."""


def gcs_down(detail: str = "the GCS does not answer") -> NoLeader:
    fix = "start a GCS with `roost gcs`. If one runs, see its log, and that it can be reached"
    return NoLeader(ReasonCode.GCS_DOWN, detail, fix)


def store_away(detail: str) -> Outage:
    fix = "start Redis again, or restore the connection to it"
    return Outage(ReasonCode.STORE_AWAY, detail, fix)


def store_lost_data(detail: str) -> Outage:
    fix = "restore Redis, or start again with `roost down` and `roost up`"
    return Outage(ReasonCode.STORE_AWAY, detail, fix)


def memory_full(redis: str) -> MemoryFull:
    fix = (
        "raise its maxmemory, delete other programs' keys, or kill detached actors that are not "
        "needed, whose backups it holds. Waiting work then goes on"
    )
    return MemoryFull(ReasonCode.STORE_FULL, f"{redis} is full", fix)


def disk_full(redis: str, folder: str = "") -> Outage:
    where = f" ({folder})" if folder else ""
    fix = "free some space on that disk. Waiting work then goes on"
    return Outage(ReasonCode.STORE_FULL, f"the disk of {redis} is full{where}", fix)
