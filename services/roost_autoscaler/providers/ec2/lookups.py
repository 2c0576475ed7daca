"""Asks EC2 for what a node_config only refers to: its launch template, and its subnets."""

from roost_autoscaler.providers.cloud.calls import Json
from roost_autoscaler.providers.cloud.capacity import zone_list
from roost_autoscaler.providers.ec2.api import Ec2Api, filters
from roost_autoscaler.providers.ec2.request import MachineConfig
from roost_autoscaler.providers.interface import ProviderError


async def find_machine(api: Ec2Api, config: Json) -> MachineConfig:
    """Return a node_config together with the content of any launch template that it names."""
    if not (named := dict(config.get("LaunchTemplate", {}))):
        return MachineConfig(config, {})
    version = named.pop("Version", "$Default")
    answer = await api.call("DescribeLaunchTemplateVersions", named | {"Versions": [version]})
    if not answer["LaunchTemplateVersions"]:
        raise ProviderError(f"the launch template has no version {version}. Name one that it has")
    found = answer["LaunchTemplateVersions"][0]
    # The version is pinned by number, so that what launches is what was read here.
    pinned = named | {"Version": str(found["VersionNumber"])}
    return MachineConfig(config | {"LaunchTemplate": pinned}, found["LaunchTemplateData"])


async def find_subnets(api: Ec2Api, machine: MachineConfig, settings: Json) -> list[str]:
    """Return the subnets to try, in order, or [""] if the network interfaces name their own."""
    if machine.is_pinned:
        return [""]
    subnets, source = await _candidates(api, machine)
    if zones := _zones(machine, settings):
        subnets = [each for each in subnets if each["AvailabilityZone"] in zones]
        source += f" in {' or '.join(zones)}"
    if not subnets:
        raise ProviderError(
            f"there is no subnet {source}. Set node_config.SubnetIds, or correct "
            "provider.availability_zone"
        )
    if machine.subnet_ids:
        return sorted((each["SubnetId"] for each in subnets), key=machine.subnet_ids.index)
    public = not settings.get("use_internal_ips")
    subnets = [each for each in subnets if each.get("MapPublicIpOnLaunch") == public] or subnets
    rank = {zone: index for index, zone in enumerate(zones)}
    subnets.sort(key=lambda each: (rank.get(each["AvailabilityZone"], 0), each["SubnetId"]))
    return [each["SubnetId"] for each in subnets]


async def _candidates(api: Ec2Api, machine: MachineConfig) -> tuple[list[Json], str]:
    """Return the subnets that a machine could use, and a phrase for where they were sought."""
    wanted: Json
    if machine.subnet_ids:
        wanted, source = {"SubnetIds": machine.subnet_ids}, "among node_config.SubnetIds"
    elif machine.group_ids:
        groups = await api.call("DescribeSecurityGroups", {"GroupIds": machine.group_ids})
        vpc = groups["SecurityGroups"][0]["VpcId"]
        wanted, source = filters({"vpc-id": vpc}), f"of {vpc}, the security groups' VPC,"
    else:
        wanted, source = filters({"default-for-az": "true"}), "of a default VPC"
    return await api.list_all("DescribeSubnets", "Subnets", wanted), source


def _zones(machine: MachineConfig, settings: Json) -> list[str]:
    """Return the zones that the node_config or else the provider names. Empty means any zone."""
    own = (machine.get("Placement") or {}).get("AvailabilityZone")
    return zone_list(own or settings.get("availability_zone"))
