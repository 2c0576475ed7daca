"""Reads the Docker provider's settings from the spec, and their defaults from the environment."""

import json
import os
import sys
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from roost.config.launcher.setup import DEFAULT_GIVE_UP_S, give_up_after_s
from roost.core.model.spec import NodeType
from roost_autoscaler.providers.interface import ProviderError

# These variables are internal. The compose override sets them to its project's image and network.
IMAGE_VARIABLE = "ROOST_DOCKER_IMAGE"
NETWORK_VARIABLE = "ROOST_DOCKER_NETWORK"
HOST_NETWORK = "host"

_Name = Annotated[str, msgspec.Meta(min_length=1)]


class _NodeConfig(msgspec.Struct, forbid_unknown_fields=True):
    """The keys that a node type's node_config may have."""

    image: _Name | None = None
    # Each volume is written as for `docker run --volume`.
    volumes: list[_Name] = []


class _ProviderSection(_NodeConfig):
    """The keys that the cluster file's `provider` section may have."""

    network: _Name | None = None
    gpus: list[Annotated[int, msgspec.Meta(ge=0)] | _Name] | None = None
    give_up_after_s: int | None = None


class ContainerSettings(NamedTuple):
    """The settings for the containers of one node type."""

    image: str
    volumes: list[str]
    network: str
    # The indexes or UUIDs that nodes may have. Without a list, any index.
    gpus: list[int | str] | None
    give_up_after_s: int = DEFAULT_GIVE_UP_S


S = TypeVar("S", bound=_NodeConfig)


def settings_for(node_type: NodeType, provider: dict[str, Any]) -> ContainerSettings:
    """Merge a type's settings with the provider's: its image wins, and its volumes are added."""
    shared = _read(provider, _ProviderSection, "provider")
    path = f"node type {node_type.name}: node_config"
    own = _read(json.loads(node_type.node_config_json or "{}"), _NodeConfig, path)
    image = own.image or shared.image or os.environ.get(IMAGE_VARIABLE)
    if not image:
        raise ProviderError(
            f"node type {node_type.name} has no image: set provider.image to one that has the "
            f"head's minor version of Python, such as python:3.{sys.version_info.minor}"
        )
    network = shared.network or os.environ.get(NETWORK_VARIABLE) or HOST_NETWORK
    return ContainerSettings(
        image, shared.volumes + own.volumes, network, shared.gpus, give_up_after_s(provider)
    )


def _read(section: object, schema: type[S], path: str) -> S:
    try:
        return msgspec.convert(section, schema)
    except msgspec.ValidationError as error:
        keys = ", ".join(schema.__struct_fields__)
        raise ProviderError(f"{path}: {error}. For Docker it takes {keys}") from None
