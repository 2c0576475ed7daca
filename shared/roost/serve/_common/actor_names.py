"""The names of Serve's actors, groups and import tasks.

A new controller learns which releases and replicas exist by parsing the names of the cluster's
actors. The formats are therefore stored data, and must not change.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from roost._pickled import pickled_as
from roost.serve._common.messages import DeploymentId

_REPLICA = re.compile(r"([^#/]+)/([^#]+)#replica-([0-9a-f]+)-([0-9a-f]+)")
_RELEASE = re.compile(r"([^#/]+)#release-([0-9]{19,})")
_GROUP = re.compile(r"[^#/]+/[^#]+#replica-[0-9a-f]+")
_MAX_CHARACTERS = 200


@pickled_as("ReplicaName")
class ReplicaName(NamedTuple):
    """The parts of a replica's actor name, which `str` gives."""

    deployment: DeploymentId
    version: str
    id: str

    def __str__(self) -> str:
        return f"{self.deployment}#replica-{self.version}-{self.id}"

    @property
    def group(self) -> str:
        """The name of the replica's placement group."""
        return f"{self.deployment}#replica-{self.id}"


@pickled_as("ReleaseName")
class ReleaseName(NamedTuple):
    """The parts of a release's actor name, which `str` gives."""

    app: str
    # A later release has a higher serial.
    serial: int

    def __str__(self) -> str:
        return f"{self.app}#release-{self.serial:019}"


def import_task_name(app: str, deployments: Collection[str]) -> str:
    """Return the name of the task that imports an application.

    It includes the deployments that the manifest lists, so that `roost why` finds the task by their
    names while they have no replicas.
    """
    return f"{app}/{','.join(deployments)}#import" if deployments else f"{app}#import"


def parse(name: str) -> ReplicaName | ReleaseName | None:
    """Return the replica or release that an actor's name stands for, or None for another actor."""
    if found := _REPLICA.fullmatch(name):
        return ReplicaName(DeploymentId(found[1], found[2]), found[3], found[4])
    if found := _RELEASE.fullmatch(name):
        return ReleaseName(found[1], int(found[2]))
    return None


def is_replica_group_name(name: str) -> bool:
    return bool(_GROUP.fullmatch(name))


def checked_name(what: str, name: object) -> str:
    """Return the name of an application or a deployment, if it can be part of an actor's name."""
    if not isinstance(name, str):
        raise TypeError(f"the name of {what} must be a str, not {name!r}")
    if not 0 < len(name) <= _MAX_CHARACTERS or {"#", "/"} & set(name) or not name.isprintable():
        raise ValueError(
            f"{name[:_MAX_CHARACTERS]!r} cannot be the name of {what}: that has 1 to "
            f"{_MAX_CHARACTERS} printable characters, and no '#' or '/'"
        )
    return name
