"""The records that a diagnosis of Ray is made of. The CLI shows them as a page or as JSON."""

from collections.abc import Hashable
from enum import StrEnum
from typing import NamedTuple, Self

from roost.core.fit.resources import Share
from roost.core.model.quantities import format_units
from roost.core.model.reasons import Outlook, ReasonCode, Wording
from roost.core.model.shapes import Shape
from roost.core.model.states import DemandKind


class RayCode(StrEnum):
    """The reason codes that only a Ray cluster has."""

    RAY_MISSED_PLACEMENT = "RAY_MISSED_PLACEMENT"
    RAY_MISSED_LAUNCH = "RAY_MISSED_LAUNCH"
    NEEDS_NODE = "NEEDS_NODE"
    CANNOT_TELL = "CANNOT_TELL"

    @property
    def outlook(self) -> Outlook:
        return Outlook.STUCK


class RayDemand(NamedTuple):
    """An actor, a group, a request for resources or some equal tasks that wait in Ray."""

    id: str
    kind: DemandKind
    name: str
    job_id: str = ""
    # When it began to wait, or 0 where Ray does not say.
    since_ms: int = 0
    # Names a constraint that Ray also places it by, and that Roost cannot model.
    unmodelled: str = ""
    # Ray's autoscaler has found no node that it may launch for it.
    infeasible: bool = False


class RayPlacement(NamedTuple):
    """Where one bundle, or `times` equal leases, would go."""

    node_id: str
    node: str
    shape: Shape
    shares: tuple[Share, ...]
    bundle: int | None
    times: int = 1

    @property
    def devices(self) -> str:
        """The shares of devices that are held, in words, as in "0.3 of GPU 1"."""
        return ", ".join(f"{format_units(units)} of {name} {i}" for name, i, units in self.shares)


class RayFinding(NamedTuple):
    """Why `times` of a demand wait."""

    code: ReasonCode | RayCode
    outlook: Outlook
    times: int
    wording: Wording
    # Where it would fit, for a placement that Ray has missed.
    assignment: tuple[RayPlacement, ...] = ()

    @classmethod
    def of(cls, code: ReasonCode | RayCode, times: int, wording: Wording) -> Self:
        """Return a finding with the usual outlook of its code."""
        return cls(code, code.outlook, times, wording)

    def adding(self, sentence: str) -> Self:
        """Return the finding with this sentence added to its detail."""
        detail, fix = self.wording
        return self._replace(wording=Wording(f"{detail} {sentence}".strip(), fix))


class Diagnosis(NamedTuple):
    """All that was found in one reading."""

    time_ms: int
    # Worst outlook first.
    entries: list[tuple[RayDemand, RayFinding]]
    # Sentences on what could not be read from Ray.
    unseen: list[str]
    # Where the cluster file is unlike the cluster.
    mismatches: list[str]
    # What would count as Ray's miss if a later reading showed it too, with how many waited.
    suspicions: dict[Hashable, int]
    # Whether a suspicion is about a launch, so that Ray's autoscaler must run before it counts.
    awaits_autoscaler: bool
