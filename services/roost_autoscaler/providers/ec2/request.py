"""Builds the parameters of RunInstances from a node_config, as Ray's launcher would read it.

The EC2 provider calls these functions. None of them calls AWS.
"""

import base64
import re
from typing import Any, NamedTuple

from roost_autoscaler.providers.cloud.calls import Json
from roost_autoscaler.providers.interface import ProviderError

CLUSTER_TAG = "roost:cluster"
INSTANCE_TAG = "roost:instance"

_LISTS = {
    "SubnetIds": str,
    "SecurityGroupIds": str,
    "NetworkInterfaces": dict,
    "TagSpecifications": dict,
}
_MAPPINGS = ("LaunchTemplate", "InstanceMarketOptions", "Placement", "MetadataOptions")
_SET_BY_ROOST = ("SubnetIds", "SubnetId", "UserData", "DryRun", "ClientToken")
# AWS's latest Deep Learning image, by architecture. EC2 looks it up at each launch.
_DEFAULT_IMAGE = (
    "resolve:ssm:/aws/service/deeplearning/ami/{}/base-oss-nvidia-driver-gpu-ubuntu-24.04"
    "/latest/ami-id"
)
_ARM_TYPE = re.compile(r"a1\.|[a-z]+\d+g|\w+-gb\d")


class MachineConfig(NamedTuple):
    """A node_config, with the content of the launch template that it names."""

    config: Json
    template: Json

    def get(self, key: str) -> Any:
        """Return the value that EC2 would use: the request's own, or else its template's."""
        return self.config.get(key, self.template.get(key))

    @property
    def interfaces(self) -> list[Json]:
        return self.get("NetworkInterfaces") or []

    @property
    def subnet_ids(self) -> list[str]:
        named = self.config.get("SubnetIds") or [self.config.get("SubnetId")]
        return [str(id) for id in named if id]

    @property
    def is_pinned(self) -> bool:
        """True if the network interfaces fix the subnet, so that there is no other to try."""
        if self.subnet_ids and "NetworkInterfaces" not in self.config:
            return False
        return any(each.keys() & {"SubnetId", "NetworkInterfaceId"} for each in self.interfaces)

    @property
    def group_ids(self) -> list[str]:
        of_interfaces = [id for each in self.interfaces for id in each.get("Groups", [])]
        return of_interfaces or self.get("SecurityGroupIds") or []

    @property
    def own_user_data(self) -> bytes:
        """The user's own user data. Roost's replaces it in the request, and so must include it."""
        if "UserData" in self.config:
            return str(self.config["UserData"]).encode()
        return base64.b64decode(self.template.get("UserData", ""))


def checked(config: Json) -> Json:
    """Return a node_config without empty values, after checking the parts that are read here.

    botocore checks the rest.
    """
    config = dict(_without_empty(config))
    for key, kind in _LISTS.items():
        if not _is_list_of(config.get(key, []), kind):
            raise ProviderError(f"node_config.{key} is not a list as EC2 takes it. Correct it")
    for key in _MAPPINGS:
        if not isinstance(config.get(key, {}), dict):
            raise ProviderError(f"node_config.{key} is not a mapping. Correct it")
    if not all(_is_list_of(s.get("Tags", []), dict) for s in config.get("TagSpecifications", [])):
        raise ProviderError("node_config.TagSpecifications needs Tags as a list of Key and Value")
    if not isinstance(config.get("UserData", ""), str):
        raise ProviderError("node_config.UserData is not text. Write it as a `|` block")
    return config


def run_parameters(
    machine: MachineConfig, tags: dict[str, str], name: str, user_data: bytes
) -> Json:
    """Return the parameters of RunInstances, except for the subnet and the client token.

    `name` becomes the Name tag, unless the node_config or its template sets one.
    """
    if not machine.get("InstanceType"):
        raise ProviderError("no instance type is named. Set node_config.InstanceType")
    parameters = {key: value for key, value in machine.config.items() if key not in _SET_BY_ROOST}
    parameters |= {
        "MinCount": 1,
        "MaxCount": 1,
        "UserData": user_data,
        "InstanceInitiatedShutdownBehavior": "terminate",
        "TagSpecifications": _tag_specifications(machine, tags, name),
    }
    if machine.get("ImageId") in (None, "latest_dlami"):
        is_arm = _ARM_TYPE.match(str(machine.get("InstanceType")))
        parameters["ImageId"] = _DEFAULT_IMAGE.format("arm64" if is_arm else "x86_64")
    if "HttpTokens" not in machine.template.get("MetadataOptions", {}):
        # The metadata service gives out the user data, and the credentials of any role.
        own = parameters.get("MetadataOptions", {})
        parameters["MetadataOptions"] = {"HttpTokens": "required"} | own
    if machine.get("DisableApiTermination"):
        parameters["DisableApiTermination"] = False
    market = machine.get("InstanceMarketOptions") or {}
    if isinstance(spot := market.get("SpotOptions"), dict):
        # A persistent request would bring an instance back after Roost has ended it.
        once = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        kept = {key: value for key, value in spot.items() if key != "ValidUntil"}
        parameters["InstanceMarketOptions"] = market | {"SpotOptions": kept | once}
    return parameters


def in_subnet(machine: MachineConfig, parameters: Json, subnet_id: str) -> Json:
    """Return the parameters with the subnet added. `subnet_id` is empty if the machine is pinned.

    When a request has network interfaces, EC2 takes subnets and security groups only inside them.
    """
    if not machine.interfaces:
        return parameters | {"SubnetId": subnet_id}
    rest = dict(parameters)
    groups = {"Groups": rest.pop("SecurityGroupIds")} if "SecurityGroupIds" in rest else {}
    subnet = {"SubnetId": subnet_id} if subnet_id else {}
    interfaces = [
        each if "NetworkInterfaceId" in each else groups | each | subnet
        for each in machine.interfaces
    ]
    return rest | {"NetworkInterfaces": interfaces}


def _tag_specifications(machine: MachineConfig, ours: dict[str, str], name: str) -> list[Json]:
    """Merge the template's, the node_config's and our tags into one entry per resource type."""
    by_kind: dict[Any, dict[Any, Any]] = {"instance": {"Name": name}, "volume": {}}
    for source in (machine.template, machine.config):
        for each in source.get("TagSpecifications", []):
            tags = by_kind.setdefault(each.get("ResourceType"), {})
            tags |= {tag.get("Key"): tag.get("Value", "") for tag in each.get("Tags", [])}
    return [
        {"ResourceType": kind, "Tags": [{"Key": k, "Value": v} for k, v in (tags | ours).items()]}
        for kind, tags in by_kind.items()
    ]


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _without_empty(value: Any) -> Any:
    """Remove null values at every depth: in a cluster file, they mean that a key is left out."""
    if isinstance(value, dict):
        return {key: _without_empty(each) for key, each in value.items() if each is not None}
    return [_without_empty(each) for each in value] if isinstance(value, list) else value
