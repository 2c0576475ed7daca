"""Internal. The names of Serve's actors and groups, from which a new controller learns of them."""

import re
from collections.abc import Collection
from typing import NamedTuple

from roost._pickled import pickled_as
from roost.serve._records import DeploymentId

_REPLICA = re.compile(r"([^#/]+)/([^#]+)#replica-([0-9a-f]+)-([0-9a-f]+)")
_RELEASE = re.compile(r"([^#/]+)#release-([0-9]{19,})")
_GROUP = re.compile(r"[^#/]+/[^#]+#replica-[0-9a-f]+")
_MAX_CHARACTERS = 200


@pickled_as("ReplicaName")
class ReplicaName(NamedTuple):
    deployment: DeploymentId
    version: str
    id: str

    def __str__(self) -> str:
        return f"{self.deployment}#replica-{self.version}-{self.id}"

    @property
    def group(self) -> str:
        return f"{self.deployment}#replica-{self.id}"


@pickled_as("ReleaseName")
class ReleaseName(NamedTuple):
    app: str
    # Later releases have higher ones.
    serial: int

    def __str__(self) -> str:
        return f"{self.app}#release-{self.serial:019}"


def import_name(app: str, deployments: Collection[str]) -> str:
    """Until its import ends, `why` finds this task by the deployments that a manifest lists."""
    return f"{app}/{','.join(deployments)}#import" if deployments else f"{app}#import"


def parse(name: str) -> ReplicaName | ReleaseName | None:
    if found := _REPLICA.fullmatch(name):
        return ReplicaName(DeploymentId(found[1], found[2]), found[3], found[4])
    if found := _RELEASE.fullmatch(name):
        return ReleaseName(found[1], int(found[2]))
    return None


def is_replicas_group(name: str) -> bool:
    return bool(_GROUP.fullmatch(name))


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the name of {what} must be a str, not {name!r}")
    if not 0 < len(name) <= _MAX_CHARACTERS or {"#", "/"} & set(name) or not name.isprintable():
        raise ValueError(
            f"{name[:_MAX_CHARACTERS]!r} cannot be the name of {what}: that has 1 to "
            f"{_MAX_CHARACTERS} printable characters, and no '#' or '/'"
        )
    return name
