"""Builds the body of instances.insert from a node_config, as Ray's launcher would read it.

The Compute Engine provider calls these functions. None of them calls Google.
"""

import hashlib
import re
from typing import NamedTuple

from google.cloud.compute_v1 import Instance, InstanceProperties, Items, Scheduling
from google.protobuf import json_format

from roost.config.launcher.gcp import NO_TPU_FIX, tpu_key
from roost.config.machines import gcp
from roost_autoscaler.providers.cloud.calls import Json
from roost_autoscaler.providers.cloud.errors import CONFIG_FIX, quoted
from roost_autoscaler.providers.interface import ProviderError

CLUSTER_LABEL = "roost-cluster"
# A label cannot hold capitals or dots, so the instance's id is in the metadata.
INSTANCE_KEY = "roost-instance"

_TEMPLATE_KEY = "sourceInstanceTemplate"
# Ray adds networkConfig for TPUs, and drops it from other machines.
_NOT_SENT = (_TEMPLATE_KEY, "networkConfig", "name", "zone")
_LIST_OF_FIELDS = re.compile(r"\s*Available Fields.*", re.DOTALL)


class MachineSettings(NamedTuple):
    """A node_config in the API's types, with the content of the instance template that it names."""

    config: Instance
    template_url: str
    template: InstanceProperties

    @property
    def machine_type(self) -> str:
        return last_part(self.config.machine_type or self.template.machine_type)

    @property
    def accelerator_types(self) -> list[str]:
        attached = self.config.guest_accelerators or self.template.guest_accelerators
        return [last_part(each.accelerator_type) for each in attached]

    @property
    def has_network(self) -> bool:
        return bool(self.config.network_interfaces or self.template.network_interfaces)

    @property
    def metadata(self) -> dict[str, str]:
        """The user's own metadata. Roost's replaces the template's list, and so must include it."""
        items = (*self.template.metadata.items, *self.config.metadata.items)
        return {item.key: item.value for item in items}

    @property
    def scheduling(self) -> Scheduling:
        merged = Scheduling(self.template.scheduling)
        Scheduling.pb(merged).MergeFrom(Scheduling.pb(self.config.scheduling))
        return merged

    @property
    def notice_s(self) -> int:
        """How long before its shutdown a spot machine hears of it. Older libraries lack this."""
        duration = getattr(self.scheduling, "preemption_notice_duration", None)
        return int(duration.seconds) if duration else 0


def last_part(url: str) -> str:
    """Return the name of a resource, which may be given as a URL."""
    return url.rpartition("/")[2]


def cluster_label(cluster_id: str) -> str:
    """Return the value of `CLUSTER_LABEL`. It is a digest, as an id may have any characters."""
    return hashlib.sha256(cluster_id.encode()).hexdigest()[:32]


def machine_name(cluster_id: str, instance_id: str) -> str:
    """Return a machine's name, which is also what keeps a zone from launching it twice."""
    digest = hashlib.sha256(f"{cluster_id}/{instance_id}".encode()).hexdigest()[:10]
    return f"roost-{re.sub('[^a-z0-9]', '-', instance_id.lower())[-46:]}-{digest}"


def parse_config(config: Json) -> MachineSettings:
    """Return a node_config in the API's types, with its template still to be read."""
    if key := tpu_key(config):
        raise ProviderError(
            f"node_config.{key} asks for a TPU VM, which Roost cannot launch. {NO_TPU_FIX}"
        )
    body = {key: _merged(key, value) for key, value in config.items() if key not in _NOT_SENT}
    instance = Instance()
    try:
        json_format.ParseDict(body, Instance.pb(instance))
    except json_format.ParseError as error:
        problem = quoted(_LIST_OF_FIELDS.sub("", str(error)))
        fix = f"{CONFIG_FIX}, or upgrade google-cloud-compute if the field is new"
        raise ProviderError(f"node_config is not an instance: {problem}. {fix}") from None
    machine = MachineSettings(instance, str(config.get(_TEMPLATE_KEY) or ""), InstanceProperties())
    if not machine.template_url and not instance.machine_type:
        raise ProviderError(
            f"no machine type is named. Set node_config.machineType or {_TEMPLATE_KEY}"
        )
    if not (machine.template_url or instance.disks or instance.source_machine_image):
        raise ProviderError(f"no boot disk is named. Set node_config.disks or {_TEMPLATE_KEY}")
    return machine


def instance_body(
    machine: MachineSettings, cluster_id: str, instance_id: str, our_metadata: dict[str, str]
) -> Instance:
    """Return the machine to create, except for what depends on its zone."""
    body = Instance(machine.config)
    body.name = machine_name(cluster_id, instance_id)
    ours = {CLUSTER_LABEL: cluster_label(cluster_id)}
    body.labels = {**machine.template.labels, **machine.config.labels, **ours}
    metadata = machine.metadata | our_metadata | {INSTANCE_KEY: instance_id}
    body.metadata.items = [Items(key=key, value=value) for key, value in metadata.items()]
    body.deletion_protection = False
    body.scheduling = _scheduling(machine)
    for disk in body.disks:
        if "initialize_params" in disk:
            # The API refuses labels on a local SSD.
            if disk.type_ != "SCRATCH":
                disk.initialize_params.labels.update(ours)
            # The API would keep a new disk, and its bill, when the machine is deleted.
            if "auto_delete" not in disk:
                disk.auto_delete = True
    return body


def in_zone(body: Instance, zone: str, subnetwork: str) -> Instance:
    """Return the machine with its types as URLs in one zone, and in any subnetwork given."""
    body = Instance(body)
    if body.machine_type:
        body.machine_type = f"zones/{zone}/machineTypes/{last_part(body.machine_type)}"
    for each in body.guest_accelerators:
        each.accelerator_type = f"zones/{zone}/acceleratorTypes/{last_part(each.accelerator_type)}"
    for new in (disk.initialize_params for disk in body.disks):
        if new.disk_type:
            new.disk_type = f"zones/{zone}/diskTypes/{last_part(new.disk_type)}"
    if subnetwork:
        # As under Ray, the machine gets an external address, by which it reaches the internet.
        external = {"name": "External NAT", "type_": "ONE_TO_ONE_NAT"}
        body.network_interfaces = [{"subnetwork": subnetwork, "access_configs": [external]}]  # type: ignore[list-item]
    return body


def _merged(key: str, parts: object) -> object:
    """Return a list of mappings as one, if the API's field holds only one.

    Ray's own examples write `scheduling` as such a list, which the API takes and its library not.
    """
    field = Instance.pb().DESCRIPTOR.fields_by_camelcase_name.get(key)
    holds_one = field and field.message_type and field.has_presence
    if holds_one and isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        return {name: value for part in parts for name, value in part.items()}
    return parts


def _scheduling(machine: MachineSettings) -> Scheduling:
    """Return the machine's scheduling, with the settings that GPUs and spot machines require."""
    scheduling, known = machine.scheduling, gcp.find(machine.machine_type)
    is_spot = scheduling.provisioning_model == "SPOT"
    if is_spot or scheduling.preemptible:
        scheduling.automatic_restart = False
        scheduling.on_host_maintenance = "TERMINATE"
    if machine.accelerator_types or (known and known.devices):
        scheduling.on_host_maintenance = "TERMINATE"
    if is_spot or scheduling.instance_termination_action:
        scheduling.instance_termination_action = "DELETE"
    return scheduling
