"""Asks Compute Engine for what a node_config only refers to: its template, zones and subnetwork."""

import re

from roost_autoscaler.providers.cloud.calls import Json
from roost_autoscaler.providers.cloud.capacity import zone_list
from roost_autoscaler.providers.cloud.errors import CloudError, ErrorKind
from roost_autoscaler.providers.gce.api import GceApi
from roost_autoscaler.providers.gce.request import MachineSettings, last_part, parse_config
from roost_autoscaler.providers.interface import ProviderError

_PROJECT = r"(?:.*?projects/(?P<project>[^/]+)/)?"
_TEMPLATE = re.compile(
    _PROJECT
    + r"(?:global|regions/(?P<region>[^/]+))/instanceTemplates/(?P<instance_template>[^/]+)"
)
_IMAGE = re.compile(_PROJECT + r"global/images/(?:family/(?P<family>[^/]+)|(?P<image>[^/]+))")
_ZONE_OF_DISK = re.compile(r"zones/([^/]+)/disks/")


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


class Lookups:
    """Looks things up for launches. Only what a zone offers is kept, as the rest may change."""

    def __init__(self, api: GceApi) -> None:
        self._api = api
        # By zone, kind and name: whether the zone offers a machine type or an accelerator type.
        self._offered: dict[tuple[str, str, str], bool] = {}

    async def machine(self, config: Json) -> MachineSettings:
        """Return a node_config together with the content of any template that it names."""
        machine = parse_config(config)
        if not machine.template_url:
            return machine
        if not (fields := _fields(_TEMPLATE, machine.template_url)):
            raise ProviderError(
                f"node_config.sourceInstanceTemplate is {machine.template_url}. Write it as "
                "global/instanceTemplates/NAME, or as a template's URL"
            )
        action = "region_instance_templates.get" if "region" in fields else "instance_templates.get"
        found = await self._api.call(action, retry=True, **fields)
        return machine._replace(template=found.properties)

    async def zones(self, machine: MachineSettings, settings: Json) -> list[str]:
        """Return the zones to try, in order: those of the file that offer this kind of machine."""
        zones = zone_list(settings.get("availability_zone"))
        # An existing disk can be attached only in its own zone.
        for disk in machine.config.disks:
            zones = _ZONE_OF_DISK.findall(disk.source) or zones
        if not zones and not settings.get("region"):
            raise ProviderError("the cluster file names no zone. Set provider.availability_zone")
        if not zones:
            region = await self._api.call("regions.get", region=str(settings["region"]))
            zones = sorted(map(last_part, region.zones))
        wanted = [("machine_type", machine.machine_type)]
        wanted += (("accelerator_type", name) for name in machine.accelerator_types)
        for kind, name in wanted:
            if not (offering := await self._offering(zones, kind, name)):
                words = kind.replace("_", " ")
                raise ProviderError(
                    f"there is no {words} {name} in {' or '.join(zones)}. Correct it, or set "
                    f"provider.availability_zone: `gcloud compute {words.replace(' ', '-')}s list` "
                    "shows what each zone has"
                )
            zones = offering
        return zones

    async def subnetwork(self, machine: MachineSettings, zone: str) -> str:
        """Return the subnetwork for a machine that names no network, and otherwise ""."""
        if machine.has_network:
            return ""
        pages = await self._api.call("subnetworks.list", region=region_of(zone))
        # The others are reserved for proxies and the like.
        usable = [
            each
            for page in pages
            for each in page.items
            if each.purpose in ("", "PRIVATE", "PRIVATE_RFC_1918")
        ]
        if not usable:
            raise ProviderError(
                f"the project has no subnetwork in {region_of(zone)}. Create one, or set "
                "node_config.networkInterfaces"
            )
        return str(min(usable, key=lambda each: last_part(each.network) != "default").self_link)

    async def check_images(self, machine: MachineSettings) -> None:
        """Raise if a disk's image does not exist, or cannot be read."""
        for disk in machine.config.disks or machine.template.disks:
            if fields := _fields(_IMAGE, disk.initialize_params.source_image):
                action = "images.get_from_family" if "family" in fields else "images.get"
                await self._api.call(action, retry=True, **fields)

    async def _offering(self, zones: list[str], kind: str, name: str) -> list[str]:
        """Return the zones that offer a type. One that is down is left out, if another will do."""
        offering, unanswered = [], None
        for zone in zones:
            try:
                if await self._offers(zone, kind, name):
                    offering.append(zone)
            except CloudError as error:
                if error.kind is not ErrorKind.UNANSWERED:
                    raise
                unanswered = error
        if unanswered and not offering:
            raise unanswered
        return offering

    async def _offers(self, zone: str, kind: str, name: str) -> bool:
        if (zone, kind, name) not in self._offered:
            found = await self._api.find(f"{kind}s.get", zone=zone, **{kind: name})
            self._offered[zone, kind, name] = found is not None
        return self._offered[zone, kind, name]


def _fields(pattern: re.Pattern[str], url: str) -> dict[str, str]:
    """Return the fields of the request for a resource's URL, or none if it has another form."""
    match = pattern.fullmatch(url)
    return {key: value for key, value in match.groupdict().items() if value} if match else {}
