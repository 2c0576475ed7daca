"""Works out a launcher node type's resources: its instance type's, overridden by the file's."""

from collections.abc import Iterator

from roost.config.amounts import amount_warnings, read_amounts
from roost.config.findings import Finding, error_finding, warning
from roost.config.keys import ONLY_FOR_ROOST, misspelt_keys
from roost.config.launcher.forms import LOCAL_TYPE, DeclaredType
from roost.config.machines import CATALOGUES, gcp
from roost.config.machines.machine import MachineType
from roost.config.value import YamlValue
from roost.core.model.quantities import CPU, MAX_DEVICES, MEMORY, checked_offer
from roost.core.model.spelling import closest

_MACHINE_KEYS = (*(each.path[0] for each in CATALOGUES), "acceleratorConfig", "guestAccelerators")


def read_node_resources(
    name: str, declared: DeclaredType, head: bool
) -> tuple[dict[str, int], list[Finding]]:
    """Return a node type's resources in units, and the findings about them."""
    section, written = declared.resources, read_amounts(declared.resources)
    findings = list(amount_warnings(section, suffixes=False))
    location, instance_type, machine, guess = _look_up(declared.node_config)
    # Attached GPUs are known even where the machine is not.
    with_gpus = _with_attached_gpus(
        machine or MachineType(0, 0), declared.node_config["guestAccelerators"]
    )
    implied = with_gpus.resources(head)
    if machine:
        findings += _machine_warnings(declared, location, instance_type, with_gpus, written)
    findings += misspelt_keys(declared.node_config, _MACHINE_KEYS)
    with section.locating_errors():
        resources = checked_offer(implied | written)
    if instance_type and not machine:
        findings += _unknown_type_findings(location, instance_type, guess, written, head)
    elif not resources and not (head and section.entries()):
        findings.append(_no_resources_warning(name, section, head))
    return resources, findings


def _look_up(node_config: YamlValue) -> tuple[YamlValue, str, MachineType | None, str | None]:
    """Find the instance type that a node_config names.

    Return where it is named, its name, its `MachineType` if that is known, and otherwise any known
    name that is close to it.
    """
    for catalogue in CATALOGUES:
        location = node_config
        for key in catalogue.path:
            location = location[key]
        if name := location.text():
            machine = catalogue.find(name)
            guess = None if machine else closest(name, catalogue.names(), 0.85)
            return location, name, machine, guess
    location = node_config["acceleratorConfig"]
    name = gcp.tpu_type(location["type"].text(), location["topology"].text())
    return location, name, gcp.find_tpu(name), None


def _with_attached_gpus(machine: MachineType, attached: YamlValue) -> MachineType:
    """Return the machine with the GPUs that GCP's `guestAccelerators` attaches."""
    for gpus in attached.items():
        machine = machine._replace(
            devices=gpus["acceleratorCount"].count(1, MAX_DEVICES),
            model=gcp.gpu_model(gpus["acceleratorType"].text()),
        )
    return machine


def _machine_warnings(
    declared: DeclaredType,
    location: YamlValue,
    name: str,
    machine: MachineType,
    written: dict[str, int],
) -> Iterator[Finding]:
    """Warn about a TPU slice that counts as one host, and more devices than the machine has."""
    if machine.hosts > 1 and not declared.entry["hosts"].given:
        yield warning(
            location,
            f"{name} is a slice of {machine.hosts} hosts, but counts as one worker with one "
            "host's resources, as it does for Ray's autoscaler",
            f"To plan with every host, add hosts: {machine.hosts}, and multiply min_workers and "
            f"both max_workers by {machine.hosts}, as they then count hosts. {ONLY_FOR_ROOST}",
        )
    resource = machine.device_resource
    actual = machine.resources(head=True).get(resource, 0)
    if written.get(resource, 0) > actual:
        yield warning(
            declared.resources[resource],
            f"{declared.resources[resource].name} is more than {name} has: {machine.devices}",
            f"Remove it, or choose an instance type with more of {resource}.",
        )


def _unknown_type_findings(
    location: YamlValue, name: str, guess: str | None, written: dict[str, int], head: bool
) -> Iterator[Finding]:
    """Report an unknown instance type, if the file leaves its CPU or memory to be implied."""
    message = f"{location.name} is {name}, which Roost does not know"
    opening = f"If you meant {guess}, write that. Otherwise list" if guess else "List"
    fix = f"{opening} what it has under resources, as in {{CPU: 8, GPU: 1, memory: {32 * 2**30}}}."
    if CPU not in written:
        yield error_finding(location, message, fix)
    elif MEMORY not in written and not head:
        yield warning(location, f"{message}, so no plan knows its memory before one runs", fix)


def _no_resources_warning(name: str, section: YamlValue, head: bool) -> Finding:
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
