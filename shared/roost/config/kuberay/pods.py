"""Reads what a pod template requests of Kubernetes, and reports mistakes in those amounts."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

from roost.config.amounts import small_bytes_warning
from roost.config.findings import Finding, error_finding, warning
from roost.config.keys import misspelt_keys, rename_to, required, unused_keys
from roost.config.quantity import without_suffix
from roost.config.value import YamlValue
from roost.core.model.quantities import ONE, format_units, to_units
from roost.core.model.spelling import closest

# A cpu of at least this many cores was probably meant as millicores.
_UNLIKELY_CORES = 500
_NATIVE_RESOURCES = ("cpu", "memory", "ephemeral-storage")
_MEANT_RESOURCES = {"mem": "memory", "ram": "memory", "gpu": "nvidia.com/gpu"}
_RAY_RESOURCE_FIX = (
    "Declare it as one of Ray's instead: in the group's own resources if it has those, and "
    "otherwise in the resources start parameter."
)
_MISPLACED_RESOURCES = dict.fromkeys(
    ("cpu", "CPU", "memory", "GPU", "nvidia.com/gpu"), "Move it under limits or requests."
)


class Amount(NamedTuple):
    """An amount of a resource in units, with the value in the file that it was read from."""

    units: int
    written: YamlValue


class Container(NamedTuple):
    """One container of a pod. `section` is its part of the file."""

    section: YamlValue
    limits: dict[str, Amount]
    requests: dict[str, Amount]

    @property
    def effective_requests(self) -> Counter[str]:
        """Each resource's request in units, or its limit where there is no request."""
        return Counter({name: each.units for name, each in (self.limits | self.requests).items()})

    def variable(self, name: str) -> YamlValue:
        """Return an environment variable's value, which is empty if the variable is not set."""
        variables = self.section["env"]
        listed = variables.items() if isinstance(variables.content, list) else []
        for entry in listed:
            if isinstance(entry.content, dict) and entry["name"].content == name:
                return entry["value"]
        return YamlValue(variables.source, variables.line, None)


class Pod(NamedTuple):
    """A pod template, with the resources of its containers parsed."""

    template: YamlValue
    containers: list[Container]
    init_containers: list[Container]

    @property
    def ray(self) -> Container:
        """The first container, which alone determines the node's resources."""
        return self.containers[0]

    @property
    def effective_requests(self) -> Counter[str]:
        """The sum of the containers' requests. Init containers are left out."""
        return total_requests(self.containers)


def total_requests(containers: Iterable[Container]) -> Counter[str]:
    return sum((container.effective_requests for container in containers), Counter())


def read_pod(template: YamlValue) -> Pod:
    spec = required(template, "spec")
    containers = [_container(each) for each in required(spec, "containers").items()]
    if not containers:
        raise spec["containers"].error(f"{spec['containers'].name} lists no container")
    return Pod(template, containers, [_container(each) for each in spec["initContainers"].items()])


def read_amount(value: YamlValue) -> Amount:
    """Read a quantity, rounded up to a thousandth as Kubernetes does."""
    thousandths = Decimal(math.ceil(value.quantity() * 1000))
    with value.locating_errors():
        return Amount(to_units(thousandths / 1000, value.name), value)


def read_amounts(section: YamlValue) -> dict[str, Amount]:
    return {name: read_amount(value) for name, value in sorted(section.amounts().items())}


def rounded_up(units: int) -> int:
    """Round units up to a whole amount of the resource."""
    return -(-units // ONE) * ONE


def _container(section: YamlValue) -> Container:
    resources = section["resources"]
    return Container(
        section, read_amounts(resources["limits"]), read_amounts(resources["requests"])
    )


def pod_findings(pod: Pod, subject: str) -> Iterator[Finding]:
    """Yield findings about a pod's resources. The rest of a template is left to Kubernetes."""
    if (whole_pod := pod.template["spec"]["resources"]).given:
        yield warning(
            whole_pod,
            f"{subject}: resources on the pod itself have no effect on what its node offers",
            "Move them into the first container.",
        )
    names = [each.section["name"].text() for each in pod.containers]
    ray_names = {"ray-head", "ray-worker"}.intersection(names)
    if ray_names and names[0] not in ray_names:
        yield warning(
            pod.ray.section,
            f"{subject}: only the first container counts as Ray's, and that is {names[0]!r}",
            f"Move {min(ray_names)} to the top of containers.",
        )
    for container in (*pod.containers, *pod.init_containers):
        yield from _container_findings(container, subject)


def _container_findings(container: Container, subject: str) -> Iterator[Finding]:
    """Yield the mistakes in one container's requests and limits."""
    section = container.section
    yield from misspelt_keys(section, ("resources",))
    yield from unused_keys(
        section["resources"], ("limits", "requests", "claims"), _MISPLACED_RESOURCES
    )
    for side, amounts in (("limits", container.limits), ("requests", container.requests)):
        if section[side].given:
            message = f"{section[side].name} has no effect"
            yield warning(section[side], message, "Move it under resources.")
        for name, amount in amounts.items():
            what = f"{subject}: {side}.{name}"
            yield from _name_warnings(section["resources"][side], name, what)
            yield from unit_warnings(name, amount.written, what)
            if "/" in name and amount.units % ONE:
                yield error_finding(
                    amount.written,
                    f"{what} is {amount.written.content}, but a pod can have only whole devices",
                    f"Write {format_units(rounded_up(amount.units))}, and share it among tasks.",
                )
    for name, request in container.requests.items():
        if (limit := container.limits.get(name)) and request.units > limit.units:
            yield warning(
                limit.written,
                f"{subject}: requests.{name} ({request.written.content}) is above limits.{name} "
                f"({limit.written.content}), so Kubernetes would refuse the pod",
                f"Set requests.{name} to at most {limit.written.content}.",
            )


def _name_warnings(side: YamlValue, name: str, what: str) -> Iterator[Finding]:
    """Warn about a name under limits or requests that Kubernetes would not take as it was meant."""
    location = side[name]
    if name in _NATIVE_RESOURCES or name.startswith("hugepages-"):
        return
    plain = name.lower().removesuffix("s")
    if "/" not in name:
        meant = _MEANT_RESOURCES.get(plain) or closest(plain, _NATIVE_RESOURCES)
        fix = rename_to(side, meant) if meant else _RAY_RESOURCE_FIX
        yield warning(location, f"{what} is not a resource that Kubernetes knows", fix)
    elif plain.endswith("/gpu") and not name.endswith("gpu"):
        yield warning(location, f"{what} does not count as a GPU", rename_to(side, plain))


def unit_warnings(
    name: str, location: YamlValue, what: str, suffixes: bool = True
) -> Iterator[Finding]:
    """Warn about an amount of memory or CPU whose unit is probably wrong.

    `name` is the resource's, in lower case. `suffixes` says whether Ray takes suffixes here.
    """
    if name in ("memory", "ephemeral-storage"):
        yield from small_bytes_warning(location, what, suffixes)
    elif name == "cpu" and (cores := location.quantity()) >= _UNLIKELY_CORES:
        text = location.text().strip()
        number = without_suffix(text)
        fix = f"Write {number}m, if you mean thousandths of a core."
        if number != text and not text.endswith(("M", "Mi")):
            fix = f"Write {number}, with no suffix."
        elif not suffixes:
            fix = f"Write {math.ceil(Decimal(number) / 1000)}, if you mean thousandths of a core."
        yield warning(location, f"{what} is {text}, which is {int(cores):,} cores", fix)
