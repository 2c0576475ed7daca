"""What a node type offers: what its instance type implies, overridden by what the file writes."""

from collections.abc import Iterator
from functools import reduce

from roost.config.amounts import amount_warnings, read_amounts
from roost.config.findings import Finding
from roost.config.keys import ONLY_FOR_ROOST, misspelt_keys, mistake, warning
from roost.config.launcher.forms import LOCAL_TYPE, Declared
from roost.config.machines import CATALOGUES, gcp
from roost.config.machines.machine import MachineType
from roost.config.value import YamlValue
from roost.core.model.quantities import CPU, MAX_DEVICES, MEMORY, checked_offer
from roost.core.model.spelling import closest

_MACHINE_KEYS = (*(each.path[0] for each in CATALOGUES), "acceleratorConfig", "guestAccelerators")


def read_offer(name: str, declared: Declared, head: bool) -> tuple[dict[str, int], list[Finding]]:
    section, written = declared.resources, read_amounts(declared.resources)
    findings = list(amount_warnings(section, suffixes=False))
    place, instance_type, machine, guess = _look_up(declared.node_config)
    # Attached GPUs are known even where the machine is not.
    fitted = _with_attached_gpus(
        machine or MachineType(0, 0), declared.node_config["guestAccelerators"]
    )
    implied = fitted.offer(head)
    if machine:
        findings += _machine_warnings(declared, place, instance_type, fitted, written)
    findings += misspelt_keys(declared.node_config, _MACHINE_KEYS)
    with section.blamed():
        offer = checked_offer(implied | written)
    if instance_type and not machine:
        findings += _unknown_type(place, instance_type, guess, written, head)
    elif not offer and not (head and section.entries()):
        findings.append(_offers_nothing(name, section, head))
    return offer, findings


def _look_up(node_config: YamlValue) -> tuple[YamlValue, str, MachineType | None, str | None]:
    """Where the instance type is named, its name, and its machine or else a name close to it."""
    for catalogue in CATALOGUES:
        place = reduce(YamlValue.__getitem__, catalogue.path, node_config)
        if name := place.text():
            machine = catalogue.find(name)
            return place, name, machine, None if machine else closest(name, catalogue.names(), 0.85)
    place = node_config["acceleratorConfig"]
    name = gcp.tpu_type(place["type"].text(), place["topology"].text())
    return place, name, gcp.find_tpu(name), None


def _with_attached_gpus(machine: MachineType, attached: YamlValue) -> MachineType:
    for gpus in attached.items():
        machine = machine._replace(
            devices=gpus["acceleratorCount"].count(1, MAX_DEVICES),
            model=gcp.gpu_model(gpus["acceleratorType"].text()),
        )
    return machine


def _machine_warnings(
    declared: Declared, place: YamlValue, name: str, machine: MachineType, written: dict[str, int]
) -> Iterator[Finding]:
    if machine.hosts > 1 and not declared.entry["hosts"].given:
        yield warning(
            place,
            f"{name} is a slice of {machine.hosts} hosts, but counts as one worker with one "
            "host's resources, as it does for Ray's autoscaler",
            f"To plan with every host, add hosts: {machine.hosts}, and multiply min_workers and "
            f"both max_workers by {machine.hosts}, as they then count hosts. {ONLY_FOR_ROOST}",
        )
    real = machine.offer(head=True).get(resource := machine.device_resource, 0)
    if written.get(resource, 0) > real:
        yield warning(
            declared.resources[resource],
            f"{declared.resources[resource].name} is more than {name} has: {machine.devices}",
            f"Remove it, or choose an instance type with more of {resource}.",
        )


def _unknown_type(
    place: YamlValue, name: str, guess: str | None, written: dict[str, int], head: bool
) -> Iterator[Finding]:
    message = f"{place.name} is {name}, which Roost does not know"
    opening = f"If you meant {guess}, write that. Otherwise list" if guess else "List"
    fix = f"{opening} what it has under resources, as in {{CPU: 8, GPU: 1, memory: {32 * 2**30}}}."
    if CPU not in written:
        yield mistake(place, message, fix)
    elif MEMORY not in written and not head:
        yield warning(place, f"{message}, so the type offers no memory", fix)


def _offers_nothing(name: str, section: YamlValue, head: bool) -> Finding:
    message = f"node type {name} offers no resources"
    if name == LOCAL_TYPE:
        return warning(
            section,
            f"{message}: Ray finds them on each machine, which a file cannot show",
            f"In a copy for Roost only, add available_node_types: {{{LOCAL_TYPE}: {{resources: "
            "{CPU: 4}}}, with the amounts of one machine.",
        )
    ending = ", or write {CPU: 0} for a head that runs no work." if head else "."
    return warning(section, message, f"List them under resources, as in {{CPU: 4}}{ending}")
