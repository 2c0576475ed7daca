"""A pod template: what it asks of Kubernetes, and the slips in that."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

from roost.config.amounts import too_few_bytes
from roost.config.findings import Finding
from roost.config.keys import misspelt_keys, mistake, rename_to, required, unused_keys, warning
from roost.config.quantity import without_suffix
from roost.config.value import YamlValue
from roost.core.model.quantities import ONE, format_units, to_units
from roost.core.model.spelling import closest

# From here on, a bare number is more likely to be millicores.
_MOST_LIKELY_CORES = 500
_NATIVE_RESOURCES = ("cpu", "memory", "ephemeral-storage")
_MEANT_RESOURCES = {"mem": "memory", "ram": "memory", "gpu": "nvidia.com/gpu"}
_AS_RAYS_RESOURCE = (
    "Declare it as one of Ray's instead: in the group's own resources if it has those, and "
    "otherwise in the resources start parameter."
)
_UNDER_A_SIDE = dict.fromkeys(
    ("cpu", "CPU", "memory", "GPU", "nvidia.com/gpu"), "Move it under limits or requests."
)


class Amount(NamedTuple):
    units: int
    place: YamlValue


class Container(NamedTuple):
    section: YamlValue
    limits: dict[str, Amount]
    requests: dict[str, Amount]

    @property
    def reserved(self) -> Counter[str]:
        """Each request, or the limit where there is no request."""
        return Counter({name: each.units for name, each in (self.limits | self.requests).items()})

    def variable(self, name: str) -> YamlValue:
        """The value of one of its environment variables, which is empty if that is not set."""
        variables = self.section["env"]
        listed = variables.items() if isinstance(variables.content, list) else []
        entries = (each for each in listed if isinstance(each.content, dict))
        unset = YamlValue(variables.source, variables.line, None)
        return next((each["value"] for each in entries if each["name"].content == name), unset)


class Pod(NamedTuple):
    template: YamlValue
    containers: list[Container]
    init_containers: list[Container]

    @property
    def ray(self) -> Container:
        """Only the first container determines what a node offers."""
        return self.containers[0]

    @property
    def reserved(self) -> Counter[str]:
        return total(self.containers)


def total(containers: Iterable[Container]) -> Counter[str]:
    return sum((container.reserved for container in containers), Counter())


def read_pod(template: YamlValue) -> Pod:
    spec = required(template, "spec")
    containers = [_container(each) for each in required(spec, "containers").items()]
    if not containers:
        raise spec["containers"].error(f"{spec['containers'].name} lists no container")
    return Pod(template, containers, [_container(each) for each in spec["initContainers"].items()])


def read_amount(value: YamlValue) -> Amount:
    """Kubernetes keeps quantities to a thousandth, and rounds them up."""
    thousandths = Decimal(math.ceil(value.quantity() * 1000))
    with value.blamed():
        return Amount(to_units(thousandths / 1000, value.name), value)


def read_amounts(section: YamlValue) -> dict[str, Amount]:
    return {name: read_amount(value) for name, value in sorted(section.amounts().items())}


def rounded_up(units: int) -> int:
    return -(-units // ONE) * ONE


def _container(section: YamlValue) -> Container:
    resources = section["resources"]
    return Container(
        section, read_amounts(resources["limits"]), read_amounts(resources["requests"])
    )


def pod_findings(pod: Pod, owner: str) -> Iterator[Finding]:
    """Only what bears on resources: the rest of a template is Kubernetes' business."""
    if (whole_pod := pod.template["spec"]["resources"]).given:
        yield warning(
            whole_pod,
            f"{owner}: resources on the pod itself have no effect on what its node offers",
            "Move them into the first container.",
        )
    names = [each.section["name"].text() for each in pod.containers]
    ray_names = {"ray-head", "ray-worker"}.intersection(names)
    if ray_names and names[0] not in ray_names:
        yield warning(
            pod.ray.section,
            f"{owner}: only the first container counts as Ray's, and that is {names[0]!r}",
            f"Move {min(ray_names)} to the top of containers.",
        )
    for container in (*pod.containers, *pod.init_containers):
        yield from _container_findings(container, owner)


def _container_findings(container: Container, owner: str) -> Iterator[Finding]:
    section = container.section
    yield from misspelt_keys(section, ("resources",))
    yield from unused_keys(section["resources"], ("limits", "requests", "claims"), _UNDER_A_SIDE)
    for side, amounts in (("limits", container.limits), ("requests", container.requests)):
        if section[side].given:
            message = f"{section[side].name} has no effect"
            yield warning(section[side], message, "Move it under resources.")
        for name, amount in amounts.items():
            what = f"{owner}: {side}.{name}"
            yield from _name_slips(section["resources"][side], name, what)
            yield from unit_slips(name, amount.place, what)
            if "/" in name and amount.units % ONE:
                yield mistake(
                    amount.place,
                    f"{what} is {amount.place.content}, but a pod can have only whole devices",
                    f"Write {format_units(rounded_up(amount.units))}, and share it among tasks.",
                )
    for name, request in container.requests.items():
        if (limit := container.limits.get(name)) and request.units > limit.units:
            yield warning(
                limit.place,
                f"{owner}: requests.{name} ({request.place.content}) is above limits.{name} "
                f"({limit.place.content}), so Kubernetes would refuse the pod",
                f"Set requests.{name} to at most {limit.place.content}.",
            )


def _name_slips(side: YamlValue, name: str, what: str) -> Iterator[Finding]:
    place = side[name]
    if name in _NATIVE_RESOURCES or name.startswith("hugepages-"):
        return
    plain = name.lower().removesuffix("s")
    if "/" not in name:
        meant = _MEANT_RESOURCES.get(plain) or closest(plain, _NATIVE_RESOURCES)
        fix = rename_to(side, meant) if meant else _AS_RAYS_RESOURCE
        yield warning(place, f"{what} is not a resource that Kubernetes knows", fix)
    elif plain.endswith("/gpu") and not name.endswith("gpu"):
        yield warning(place, f"{what} does not count as a GPU", rename_to(side, plain))


def unit_slips(name: str, place: YamlValue, what: str, suffixes: bool = True) -> Iterator[Finding]:
    """`name` is the resource's, in lower case. `suffixes` says whether Ray takes them here."""
    if name in ("memory", "ephemeral-storage"):
        yield from too_few_bytes(place, what, suffixes)
    elif name == "cpu" and (cores := place.quantity()) >= _MOST_LIKELY_CORES:
        number = without_suffix(text := place.text().strip())
        fix = f"Write {number}m, if you mean thousandths of a core."
        if number != text and not text.endswith(("M", "Mi")):
            fix = f"Write {number}, with no suffix."
        elif not suffixes:
            fix = f"Write {math.ceil(Decimal(number) / 1000)}, if you mean thousandths of a core."
        yield warning(place, f"{what} is {text}, which is {int(cores):,} cores", fix)
