"""What a group's nodes offer: whatever KubeRay's operator or Ray's autoscaler finds.

The operator decides what nodes get and the autoscaler what to expect of them. They read the same
group by different rules, and the operator's answer comes first. Each difference is a warning,
unless autoscaling is off, as that autoscaler then never runs.
"""

import math
import re
from collections.abc import Callable, Iterator

from roost.config.findings import Finding
from roost.config.keys import meant_resource, mistake, rename_to, warning
from roost.config.kuberay import start_params
from roost.config.kuberay.groups import NodeGroup
from roost.config.kuberay.pods import Amount, read_amounts, rounded_up, unit_slips
from roost.core.model.quantities import CPU, GPU, MEMORY, ONE, format_amount, format_units

_TPU = "TPU"
_NEURON = "neuron_cores"
_OWN = {name.lower(): name for name in (CPU, GPU, MEMORY)}
_MIG = re.compile(r"nvidia\.com/mig-[0-9]+g\.[0-9]+gb")

_Matcher = Callable[[str], bool]
# Which of a container's keys the operator, and then the autoscaler, takes for each accelerator.
_ACCELERATORS: dict[str, tuple[_Matcher, _Matcher]] = {
    GPU: (
        lambda key: key.endswith("gpu") or bool(_MIG.fullmatch(key)),
        lambda key: key.endswith("gpu"),
    ),
    _TPU: (lambda key: key == "google.com/tpu", lambda key: key == "google.com/tpu"),
    _NEURON: (lambda key: key == "aws.amazon.com/neuroncore", lambda _: False),
}

_TPU_MODEL = "cloud.google.com/gke-tpu-accelerator"
_TPU_TOPOLOGY = "cloud.google.com/gke-tpu-topology"
_TOPOLOGY = re.compile(r"[0-9]{1,4}(?:x[0-9]{1,4}){0,3}")
# Each model's generation, and its cores on one chip.
_TPU_GENERATIONS = {
    "tpu-v4-podslice": ("v4", 2),
    "tpu-v5-lite-device": ("v5litepod", 1),
    "tpu-v5-lite-podslice": ("v5litepod", 1),
    "tpu-v5p-slice": ("v5p", 2),
    "tpu-v6e-slice": ("v6e", 1),
    "tpu7x": ("v7x", 2),
}


def read_offer(group: NodeGroup, autoscaling: bool) -> tuple[dict[str, int], list[Finding]]:
    offer = _Offer(group, autoscaling)
    findings = [
        *offer.from_group(),
        *offer.from_start_params(),
        *offer.cpu_from_container(),
        *offer.memory_from_container(),
        *(finding for name in _ACCELERATORS for finding in offer.accelerator_from_container(name)),
        *offer.slice_head(),
    ]
    return offer.amounts, findings


class _Offer:
    """The steps run in order of precedence, and each fills in only what is still missing."""

    def __init__(self, group: NodeGroup, autoscaling: bool) -> None:
        self._autoscaling = autoscaling
        self.amounts: dict[str, int] = {}
        self._group = group
        self._owner = group.owner
        self._params = group.section["rayStartParams"]
        self._limits, self._requests = group.pod.ray.limits, group.pod.ray.requests

    def from_group(self) -> Iterator[Finding]:
        section = self._group.section["resources"]
        yield from start_params.unquoted(section)
        for key in ("limits", "requests"):
            if isinstance(section[key].content, dict):
                raise section[key].error(
                    f"{section.name} lists Ray's resources: move {key} to the first container's"
                )
        for key, amount in read_amounts(section).items():
            name, what = _OWN.get(key.lower(), key), f"{self._owner}: resources.{key}"
            yield from unit_slips(key.lower(), amount.place, what)
            if name in _OWN.values():
                yield from self._take_whole(name, amount, what)
            else:
                self.amounts[name] = amount.units
            yield from self._key_findings(key, name, amount, what)

    def from_start_params(self) -> Iterator[Finding]:
        both = [key for key in start_params.RESOURCE_PARAMS if self._params[key].given]
        if self.amounts and both:
            yield mistake(
                self._params[both[0]],
                f"{self._owner} has both resources and the {both[0]} start parameter, which the "
                "operator refuses",
                f"Move {', '.join(both)} from rayStartParams into the group's resources, where the "
                "names are CPU, GPU, memory and those of custom resources.",
            )
        for name, amount in start_params.declared(self._params).items():
            self.amounts.setdefault(name, amount.units)
        yield from start_params.param_findings(self._group.section, self._owner, self._autoscaling)

    def cpu_from_container(self) -> Iterator[Finding]:
        if CPU in self.amounts:
            return
        side = "limits" if "cpu" in self._limits else "requests"
        if amount := (self._requests | self._limits).get("cpu"):
            yield from self._take_whole(CPU, amount, f"{self._owner}: {side}.cpu")
            return
        finding, effect = (
            mistake,
            "its nodes would take whatever they detect, and Ray's autoscaler fails",
        )
        if not self._autoscaling:
            finding, effect = (
                warning,
                "under KubeRay its nodes detect theirs, but under Roost they offer none",
            )
        yield finding(
            self._group.pod.ray.section["resources"],
            f"{self._owner} has no CPU in resources.limits.cpu, resources.requests.cpu or "
            f"num-cpus: {effect}",
            "Set resources.limits.cpu on its first container.",
        )

    def memory_from_container(self) -> Iterator[Finding]:
        amount = (self._requests | self._limits).get("memory")
        if MEMORY in self.amounts or not amount:
            return
        self.amounts[MEMORY] = rounded_up(amount.units)
        if "memory" not in self._limits and self._autoscaling:
            yield warning(
                amount.place,
                f"{self._owner} has a memory request but no limit: Ray's autoscaler expects "
                f"{format_amount(MEMORY, self.amounts[MEMORY])}, while the operator leaves nodes "
                "to detect their memory",
                f"Set limits.memory to {amount.place.content}.",
            )

    def accelerator_from_container(self, name: str) -> Iterator[Finding]:
        if name in self.amounts:
            return
        by_operator, by_autoscaler = _ACCELERATORS[name]
        limits, requests = _above_zero(self._limits), _above_zero(self._requests)
        limited = [key for key in limits if by_operator(key)]
        skipped = bool(limited) and start_params.stops_the_operator(self._params)
        operator = limited[0] if limited and not skipped else None
        autoscaler = next((key for key in (*limits, *requests) if by_autoscaler(key)), None)
        if skipped:
            yield warning(
                self._params["resources"],
                f"{self._owner}: the operator cannot parse the backslashes in the resources start "
                f"parameter, and so does not turn {limited[0]} into {name}",
                start_params.requoting_fix(self._params),
            )
        if (key := operator or autoscaler) is None:
            return
        amount = (requests | limits)[key]
        self.amounts[name] = rounded_up(amount.units)
        number = format_units(self.amounts[name])
        if key not in limits:
            expected = f"Ray's autoscaler expects {number} {name}, but " * self._autoscaling
            yield warning(
                amount.place,
                f"{self._owner} has {key} as a request but not a limit: {expected}the operator "
                "finds none, and Kubernetes refuses the pod",
                f"Set limits.{key} to {number}.",
            )
        elif autoscaler != key and self._autoscaling:
            declare = self._group.how_to_declare(name, number)
            message = f"nodes get {number} {name} from {key}, which Ray's autoscaler does not see"
            yield warning(amount.place, f"{self._owner}: {message}", declare)
        elif len(limited) > 1:
            message = f"of {' and '.join(limited)}, only {key} counts towards {name}"
            yield warning(amount.place, f"{self._owner}: {message}", "Keep one kind in a group.")

    def slice_head(self) -> Iterator[Finding]:
        if not self.amounts.get(_TPU):
            return
        selector = self._group.pod.template["spec"]["nodeSelector"]
        model, topology = selector[_TPU_MODEL].text(), selector[_TPU_TOPOLOGY].text()
        if model not in _TPU_GENERATIONS or not _TOPOLOGY.fullmatch(topology):
            effect = "cannot start it" if self._autoscaling else "cannot run on it under Roost"
            yield warning(
                selector,
                f"{self._owner} has TPUs of no known model and topology, so it offers no "
                f"TPU-<generation>-<cores>-head, and work that asks for a slice {effect}",
                f"Add the node selectors {_TPU_TOPOLOGY} (such as 2x2) and {_TPU_MODEL} (one of "
                f"{', '.join(_TPU_GENERATIONS)}).",
            )
            return
        generation, cores_a_chip = _TPU_GENERATIONS[model]
        name = f"TPU-{generation}-{math.prod(map(int, topology.split('x'))) * cores_a_chip}-head"
        if name in self.amounts:
            return
        self.amounts[name] = ONE
        if (hosts := self._group.counts.hosts) > 1:
            counters = "Ray's autoscaler and Roost count" if self._autoscaling else "Roost counts"
            yield warning(
                selector[_TPU_TOPOLOGY],
                f"{self._owner}: {counters} {name} on all {hosts} hosts of "
                "a replica, but the operator sets it on none, and only host 0 detects it",
                "To get a slice, ask for it together with the TPUs of all its hosts.",
            )
        elif self._autoscaling:
            yield warning(
                selector[_TPU_TOPOLOGY],
                f"{self._owner}: Ray's autoscaler expects {name}, which the operator leaves the "
                "node to detect",
                self._group.how_to_declare(name, "1"),
            )

    def _key_findings(self, key: str, name: str, amount: Amount, what: str) -> Iterator[Finding]:
        """About one key of the group's own resources, which gives nodes the resource `name`."""
        section = self._group.section["resources"]
        if meant := meant_resource(name):
            message = f"{what} is a custom resource, not {meant}"
            yield warning(amount.place, message, rename_to(section, meant))
        elif key != name and self._autoscaling:
            message = f"gives nodes {name}, but Ray's autoscaler takes it for a custom resource"
            yield warning(amount.place, f"{what} {message}", rename_to(section, name))
        elif name not in _OWN.values() and amount.units % ONE and self._autoscaling:
            yield warning(
                amount.place,
                f"{what} is {amount.place.content}: nodes get that, but Ray's autoscaler rounds it "
                f"up to {format_units(rounded_up(amount.units))}",
                "Scale it, and what asks for it, to whole numbers.",
            )

    def _take_whole(self, name: str, amount: Amount, what: str) -> Iterator[Finding]:
        self.amounts[name] = whole = rounded_up(amount.units)
        if whole != amount.units and name != MEMORY:
            yield rounding_warning(name, amount, what)


def rounding_warning(name: str, amount: Amount, what: str) -> Finding:
    whole = format_units(rounded_up(amount.units))
    return warning(
        amount.place,
        f"{what} is {amount.place.content}, which is rounded up: a node offers {whole} {name}, "
        f"and overcommits the {format_units(amount.units)} that it has",
        f"Write {whole}, or another whole number.",
    )


def _above_zero(amounts: dict[str, Amount]) -> dict[str, Amount]:
    return {key: amount for key, amount in amounts.items() if amount.units}
