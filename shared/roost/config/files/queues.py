"""Reads `queues`, from a cluster file or a file of their own, and checks their guarantees.

`preemption` is read from the same file.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

from roost.config.amounts import amount_warnings, read_amounts
from roost.config.documents import parse_document
from roost.config.findings import Finding, warning
from roost.config.keys import meant_resource, required
from roost.config.launcher.cluster import read_milliseconds
from roost.config.value import YamlValue
from roost.core.model.phrases import listed
from roost.core.model.quantities import format_amount, to_units
from roost.core.model.spec import MAX_QUEUES, ClusterSpec, QueueSpec
from roost.core.plan.caps import could_offer, most_of

_KEYS = ("guaranteed", "limit", "weight")
# For each key under `preemption`, the field of the spec that it sets.
_PREEMPTION_KEYS = {"grace_s": "preemption_grace_ms", "min_runtime_s": "min_runtime_ms"}


class Queues(NamedTuple):
    """The `queues` section of a file, and the queues in it."""

    section: YamlValue
    specs: tuple[QueueSpec, ...]
    # The fields of the spec that the file's `preemption` sets.
    preemption: dict[str, Any]

    @classmethod
    def read(cls, content: bytes, source: str) -> Self:
        """Read a file that has only queues, under the same key as in a cluster file."""
        hint = "write `queues:`, and under it lines such as `prod: {weight: 2}`"
        document = parse_document(content, source, "queues", hint)
        for key, value in document.entries().items():
            # A queue that has lost its indent would be left out, with its guarantee and its limit.
            inner = value.content if isinstance(value.content, dict) else {}
            if key != "queues" and not value.anchored and not inner.keys().isdisjoint(_KEYS):
                raise value.error(f"{key} looks like a queue: indent it under `queues:`")
        if document.entries().keys().isdisjoint(("queues", "preemption")):
            required(document, "queues")
        return cls.of(document)

    @classmethod
    def of(cls, document: YamlValue) -> Self:
        section = document["queues"]
        if len(entries := section.entries()) > MAX_QUEUES:
            raise section.error(f"a cluster has at most {MAX_QUEUES:,} queues")
        specs = tuple(_queue(name, entry) for name, entry in entries.items())
        return cls(section, specs, _preemption(document["preemption"]))

    def applied_to(self, spec: ClusterSpec) -> ClusterSpec:
        return replace(spec, queues=self.specs, **self.preemption)

    def warnings(self, spec: ClusterSpec) -> Iterator[Finding]:
        """Yield the likely mistakes, among them guarantees that the spec's caps cannot meet."""
        for entry in self.section.entries().values():
            yield from amount_warnings(entry["guaranteed"])
            yield from amount_warnings(entry["limit"])
            for name, value in entry["limit"].amounts().items():
                if not (meant_resource(name) or _is_offered(spec, name)):
                    message = f"{value.name} limits nothing, as no node type has {name}"
                    yield warning(value, message, "Name the resource as the node types do.")
        guaranteed = Counter[str]()
        for queue in self.specs:
            guaranteed.update(queue.guaranteed)
        # Those that the caps would allow, if they were the only ones.
        possible = {}
        for name, units in guaranteed.items():
            if units <= (most := most_of(spec, name)):
                possible[name] = units
            else:
                queues = [queue.name for queue in self.specs if name in queue.guaranteed]
                message = (
                    f"{format_amount(name, units)} of {name} is guaranteed to {listed(queues)}, "
                    f"but the cluster can have at most {format_amount(name, most)}"
                )
                fix = f"Guarantee less, or allow more workers that have {name}."
                yield warning(self.section[queues[-1]]["guaranteed"][name], message, fix)
        if len(possible) > 1 and not could_offer(spec, possible):
            amounts = [
                f"{format_amount(name, units)} of {name}" for name, units in possible.items()
            ]
            message = f"{listed(amounts)} are guaranteed, but no mix of workers has it all"
            yield warning(self.section, message, "Guarantee less, or raise max_workers.")


def _is_offered(spec: ClusterSpec, resource: str) -> bool:
    return any(resource in each.expected_resources for each in spec.node_types)


def _queue(name: str, entry: YamlValue) -> QueueSpec:
    entry.amounts()  # Refuses {weight:2}, which YAML reads as no weight.
    for key, value in entry.entries().items():
        # A misspelt limit would limit nothing, and no other program reads these keys.
        if key not in _KEYS:
            raise value.error(f"{value.name} is not a known key: a queue has {listed(_KEYS)}")
    guaranteed, limit = read_amounts(entry["guaranteed"]), read_amounts(entry["limit"])
    with entry.locating_errors():
        weight = to_units(entry["weight"].number(default=1), entry["weight"].name)
        return QueueSpec(name, guaranteed, limit, weight)


def _preemption(section: YamlValue) -> dict[str, int]:
    section.amounts()  # Refuses {grace_s:5}, which YAML reads as no time.
    found = {}
    for key, value in section.entries().items():
        if key not in _PREEMPTION_KEYS:
            known = listed(list(_PREEMPTION_KEYS))
            raise value.error(f"{value.name} is not a known key: preemption has {known}")
        if (time_ms := read_milliseconds(value)) is not None:
            found[_PREEMPTION_KEYS[key]] = time_ms
    return found
