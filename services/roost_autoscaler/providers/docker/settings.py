"""What the cluster file says about a node's container."""

import json
import os
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from roost.core.model.spec import NodeType
from roost_autoscaler.providers.interface import ProviderError

# Internal: for the compose override, which knows the names of its project's image and network.
IMAGE_VARIABLE = "ROOST_DOCKER_IMAGE"
NETWORK_VARIABLE = "ROOST_DOCKER_NETWORK"
HOST_NETWORK = "host"

_Name = Annotated[str, msgspec.Meta(min_length=1)]


class _NodeConfig(msgspec.Struct, forbid_unknown_fields=True):
    image: _Name | None = None
    # As for `docker run --volume`.
    volumes: list[_Name] = []


class _ProviderSection(_NodeConfig):
    network: _Name | None = None
    gpus: list[Annotated[int, msgspec.Meta(ge=0)] | _Name] | None = None


class ContainerSettings(NamedTuple):
    image: str
    volumes: list[str]
    network: str
    # The indexes or UUIDs that nodes may have. Without a list, any index.
    gpus: list[int | str] | None


S = TypeVar("S", bound=_NodeConfig)


def settings_for(node_type: NodeType, provider: dict[str, Any]) -> ContainerSettings:
    """A type's image replaces the provider's, and its volumes are added."""
    shared = _read(provider, _ProviderSection, "provider")
    place = f"node type {node_type.name}: node_config"
    own = _read(json.loads(node_type.node_config_json or "{}"), _NodeConfig, place)
    image = own.image or shared.image or os.environ.get(IMAGE_VARIABLE)
    if not image:
        raise ProviderError(
            f"node type {node_type.name} has no image: set provider.image to one that has Roost, "
            "such as what `docker build -f deploy/Dockerfile -t roost .` makes"
        )
    network = shared.network or os.environ.get(NETWORK_VARIABLE) or HOST_NETWORK
    return ContainerSettings(image, shared.volumes + own.volumes, network, shared.gpus)


def _read(section: object, form: type[S], place: str) -> S:
    try:
        return msgspec.convert(section, form)
    except msgspec.ValidationError as error:
        keys = ", ".join(form.__struct_fields__)
        raise ProviderError(f"{place}: {error}. For Docker it takes {keys}") from None
