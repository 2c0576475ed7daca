"""What a diagnosis of Ray is made of."""

from collections.abc import Hashable
from enum import StrEnum
from typing import NamedTuple, Self

from roost.core.fit.resources import Share
from roost.core.model.reasons import Outlook, ReasonCode, Wording
from roost.core.model.shapes import Shape


class RayCode(StrEnum):
    """The reasons that only a Ray cluster has."""

    RAY_MISSED_PLACEMENT = "RAY_MISSED_PLACEMENT"
    RAY_MISSED_LAUNCH = "RAY_MISSED_LAUNCH"
    NEEDS_NODE = "NEEDS_NODE"
    CANNOT_TELL = "CANNOT_TELL"

    @property
    def outlook(self) -> Outlook:
        return Outlook.STUCK


class RayDemand(NamedTuple):
    """Something that waits, as Ray knows it."""

    id: str
    kind: str
    name: str
    job_id: str = ""
    # 0 where Ray does not say.
    since_ms: int = 0
    # What Ray also goes by in placing it, and Roost cannot.
    doubt: str = ""
    # Ray's autoscaler has found no node that it may launch for it.
    infeasible: bool = False


class RayPlacement(NamedTuple):
    """Where a bundle, or so many leases, would go."""

    node_id: str
    node: str
    shape: Shape
    shares: tuple[Share, ...]
    bundle: int | None
    times: int = 1


class RayFinding(NamedTuple):
    code: ReasonCode | RayCode
    outlook: Outlook
    times: int
    wording: Wording
    assignment: tuple[RayPlacement, ...] = ()

    @classmethod
    def of(cls, code: ReasonCode | RayCode, times: int, wording: Wording) -> Self:
        return cls(code, code.outlook, times, wording)

    def adding(self, sentence: str) -> Self:
        detail, fix = self.wording
        return self._replace(wording=Wording(f"{detail} {sentence}".strip(), fix))


class Diagnosis(NamedTuple):
    time_ms: int
    # Worst outlook first.
    entries: list[tuple[RayDemand, RayFinding]]
    unseen: list[str]
    # Where the cluster file is unlike the cluster.
    mismatches: list[str]
    # What would be Ray's miss if a later reading showed it too, and how many waited.
    suspicions: dict[Hashable, int]
    # Whether one of them is of a launch, which Ray's autoscaler must have had its turn at.
    awaits_autoscaler: bool
