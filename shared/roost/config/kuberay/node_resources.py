"""Works out the resources of a group's nodes, as KubeRay's operator and Ray's autoscaler would.

The operator decides what nodes get, and the autoscaler what to expect of them. They read the same
group by different rules, and the operator's answer comes first. Each difference is a warning,
unless autoscaling is off, as Ray's autoscaler then never runs.
"""

import math
import re
from collections.abc import Callable, Iterator

from roost.config.findings import Finding, error_finding, warning
from roost.config.keys import meant_resource, rename_to
from roost.config.kuberay import start_params
from roost.config.kuberay.groups import NodeGroup
from roost.config.kuberay.pods import Amount, read_amounts, rounded_up, unit_warnings
from roost.core.model.quantities import CPU, GPU, MEMORY, ONE, format_amount, format_units

_TPU = "TPU"
_NEURON = "neuron_cores"
_BUILT_IN = {name.lower(): name for name in (CPU, GPU, MEMORY)}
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


def read_node_resources(
    group: NodeGroup, autoscaling: bool
) -> tuple[dict[str, int], list[Finding]]:
    """Return the resources of a group's nodes in units, and the findings about them."""
    reader = _ResourceReader(group, autoscaling)
    findings = [
        *reader.from_group(),
        *reader.from_start_params(),
        *reader.cpu_from_container(),
        *reader.memory_from_container(),
    ]
    for name in _ACCELERATORS:
        findings += reader.accelerator_from_container(name)
    findings += reader.tpu_slice_head()
    return reader.amounts, findings


class _ResourceReader:
    """Collects one group's resources in `amounts`.

    Each public method is a generator that reads one source and yields its findings. They run in
    order of precedence, and each fills in only what is still missing.
    """

    def __init__(self, group: NodeGroup, autoscaling: bool) -> None:
        self._autoscaling = autoscaling
        self.amounts: dict[str, int] = {}
        self._group = group
        self._subject = group.title
        self._params = group.section["rayStartParams"]
        self._limits, self._requests = group.pod.ray.limits, group.pod.ray.requests

    def from_group(self) -> Iterator[Finding]:
        """Read the group's own `resources`."""
        section = self._group.section["resources"]
        yield from start_params.unquoted_warnings(section)
        for key in ("limits", "requests"):
            if isinstance(section[key].content, dict):
                raise section[key].error(
                    f"{section.name} lists Ray's resources: move {key} to the first container's"
                )
        for key, amount in read_amounts(section).items():
            name, what = _BUILT_IN.get(key.lower(), key), f"{self._subject}: resources.{key}"
            yield from unit_warnings(key.lower(), amount.written, what)
            if name in _BUILT_IN.values():
                yield from self._set_rounded_up(name, amount, what)
            else:
                self.amounts[name] = amount.units
            yield from self._key_findings(key, name, amount, what)

    def from_start_params(self) -> Iterator[Finding]:
        """Add the resources that `rayStartParams` declares, and yield its mistakes."""
        both = [key for key in start_params.RESOURCE_PARAMS if self._params[key].given]
        if self.amounts and both:
            yield error_finding(
                self._params[both[0]],
                f"{self._subject} has both resources and the {both[0]} start parameter, which the "
                "operator refuses",
                f"Move {', '.join(both)} from rayStartParams into the group's resources, where the "
                "names are CPU, GPU, memory and those of custom resources.",
            )
        for name, amount in start_params.declared(self._params).items():
            self.amounts.setdefault(name, amount.units)
        yield from start_params.param_findings(
            self._group.section, self._subject, self._autoscaling
        )

    def cpu_from_container(self) -> Iterator[Finding]:
        """Take the CPU from the container's limit or else its request, unless it is already set."""
        if CPU in self.amounts:
            return
        side = "limits" if "cpu" in self._limits else "requests"
        if amount := (self._requests | self._limits).get("cpu"):
            yield from self._set_rounded_up(CPU, amount, f"{self._subject}: {side}.cpu")
            return
        if self._autoscaling:
            finding = error_finding
            effect = "its nodes would take whatever they detect, and Ray's autoscaler fails"
        else:
            finding = warning
            effect = "under KubeRay its nodes detect theirs, but under Roost they offer none"
        yield finding(
            self._group.pod.ray.section["resources"],
            f"{self._subject} has no CPU in resources.limits.cpu, resources.requests.cpu or "
            f"num-cpus: {effect}",
            "Set resources.limits.cpu on its first container.",
        )

    def memory_from_container(self) -> Iterator[Finding]:
        """Take the memory from the container's limit or else its request, unless it is set."""
        amount = (self._requests | self._limits).get("memory")
        if MEMORY in self.amounts or not amount:
            return
        self.amounts[MEMORY] = rounded_up(amount.units)
        if "memory" not in self._limits and self._autoscaling:
            yield warning(
                amount.written,
                f"{self._subject} has a memory request but no limit: Ray's autoscaler expects "
                f"{format_amount(MEMORY, self.amounts[MEMORY])}, while the operator leaves nodes "
                "to detect their memory",
                f"Set limits.memory to {amount.written.content}.",
            )

    def accelerator_from_container(self, name: str) -> Iterator[Finding]:
        """Read one kind of accelerator from the first container's limits, or else its requests."""
        if name in self.amounts:
            return
        by_operator, by_autoscaler = _ACCELERATORS[name]
        limits, requests = _above_zero(self._limits), _above_zero(self._requests)
        limited = [key for key in limits if by_operator(key)]
        skipped = bool(limited) and start_params.stops_the_operator(self._params)
        operator_key = limited[0] if limited and not skipped else None
        autoscaler_key = next((key for key in (*limits, *requests) if by_autoscaler(key)), None)
        if skipped:
            yield warning(
                self._params["resources"],
                f"{self._subject}: the operator cannot parse the backslashes in the resources "
                f"start parameter, and so does not turn {limited[0]} into {name}",
                start_params.requoting_fix(self._params),
            )
        if (key := operator_key or autoscaler_key) is None:
            return
        amount = (requests | limits)[key]
        self.amounts[name] = rounded_up(amount.units)
        number = format_units(self.amounts[name])
        if key not in limits:
            expected = ""
            if self._autoscaling:
                expected = f"Ray's autoscaler expects {number} {name}, but "
            yield warning(
                amount.written,
                f"{self._subject} has {key} as a request but not a limit: {expected}the operator "
                "finds none, and Kubernetes refuses the pod",
                f"Set limits.{key} to {number}.",
            )
        elif autoscaler_key != key and self._autoscaling:
            declare = self._group.how_to_declare(name, number)
            message = f"nodes get {number} {name} from {key}, which Ray's autoscaler does not see"
            yield warning(amount.written, f"{self._subject}: {message}", declare)
        elif len(limited) > 1:
            message = f"of {' and '.join(limited)}, only {key} counts towards {name}"
            yield warning(
                amount.written, f"{self._subject}: {message}", "Keep one kind in a group."
            )

    def tpu_slice_head(self) -> Iterator[Finding]:
        """Add the TPU-<generation>-<cores>-head resource, by which work asks for a whole slice."""
        if not self.amounts.get(_TPU):
            return
        selector = self._group.pod.template["spec"]["nodeSelector"]
        model, topology = selector[_TPU_MODEL].text(), selector[_TPU_TOPOLOGY].text()
        if model not in _TPU_GENERATIONS or not _TOPOLOGY.fullmatch(topology):
            effect = "cannot start it" if self._autoscaling else "cannot run on it under Roost"
            yield warning(
                selector,
                f"{self._subject} has TPUs of no known model and topology, so it offers no "
                f"TPU-<generation>-<cores>-head, and work that asks for a slice {effect}",
                f"Add the node selectors {_TPU_TOPOLOGY} (such as 2x2) and {_TPU_MODEL} (one of "
                f"{', '.join(_TPU_GENERATIONS)}).",
            )
            return
        generation, cores_per_chip = _TPU_GENERATIONS[model]
        name = f"TPU-{generation}-{math.prod(map(int, topology.split('x'))) * cores_per_chip}-head"
        if name in self.amounts:
            return
        self.amounts[name] = ONE
        if (hosts := self._group.counts.hosts) > 1:
            counters = "Ray's autoscaler and Roost count" if self._autoscaling else "Roost counts"
            yield warning(
                selector[_TPU_TOPOLOGY],
                f"{self._subject}: {counters} {name} on all {hosts} hosts of "
                "a replica, but the operator sets it on none, and only host 0 detects it",
                "To get a slice, ask for it together with the TPUs of all its hosts.",
            )
        elif self._autoscaling:
            yield warning(
                selector[_TPU_TOPOLOGY],
                f"{self._subject}: Ray's autoscaler expects {name}, which the operator leaves the "
                "node to detect",
                self._group.how_to_declare(name, "1"),
            )

    def _key_findings(self, key: str, name: str, amount: Amount, what: str) -> Iterator[Finding]:
        """Warn about one key of the group's own resources, which gives nodes resource `name`."""
        section = self._group.section["resources"]
        if meant := meant_resource(name):
            message = f"{what} is a custom resource, not {meant}"
            yield warning(amount.written, message, rename_to(section, meant))
        elif key != name and self._autoscaling:
            message = f"gives nodes {name}, but Ray's autoscaler takes it for a custom resource"
            yield warning(amount.written, f"{what} {message}", rename_to(section, name))
        elif name not in _BUILT_IN.values() and amount.units % ONE and self._autoscaling:
            yield warning(
                amount.written,
                f"{what} is {amount.written.content}: nodes get that, but Ray's autoscaler "
                f"rounds it up to {format_units(rounded_up(amount.units))}",
                "Scale it, and what asks for it, to whole numbers.",
            )

    def _set_rounded_up(self, name: str, amount: Amount, what: str) -> Iterator[Finding]:
        self.amounts[name] = whole = rounded_up(amount.units)
        if whole != amount.units and name != MEMORY:
            yield rounding_warning(name, amount, what)


def rounding_warning(name: str, amount: Amount, what: str) -> Finding:
    """Return the warning for a fraction of a resource that a node offers as a whole one."""
    whole = format_units(rounded_up(amount.units))
    return warning(
        amount.written,
        f"{what} is {amount.written.content}, which is rounded up: a node offers {whole} {name}, "
        f"and overcommits the {format_units(amount.units)} that it has",
        f"Write {whole}, or another whole number.",
    )


def _above_zero(amounts: dict[str, Amount]) -> dict[str, Amount]:
    return {key: amount for key, amount in amounts.items() if amount.units}
