"""A workload file: the tasks and groups of one burst."""

from collections.abc import Iterator
from typing import NamedTuple

from roost.config.amounts import amount_warnings, read_amounts
from roost.config.documents import parse_document
from roost.config.findings import Finding
from roost.config.keys import required, unused_keys, warning
from roost.config.value import YamlValue
from roost.core.model.labels import parse_selector
from roost.core.model.shapes import MAX_BUNDLES, Shape, Strategy, check_bundles
from roost.core.model.spelling import closest
from roost.core.model.workload import MAX_WORKLOAD_BUNDLES, WorkloadGroups, WorkloadTasks

MAX_COUNT = 10**12

_KEYS = {
    "tasks": ("name", "count", "resources", "label_selector"),
    "groups": ("name", "count", "bundles", "strategy", "bundle_label_selector"),
}
_AMOUNTS = ("CPU", "GPU", "memory", "num_cpus", "num_gpus")
_KEYS_WITHOUT_EFFECT = {
    "tasks": {
        **dict.fromkeys(_AMOUNTS, "Write it under resources, as in {CPU: 1, GPU: 1}."),
        **dict.fromkeys(("bundles", "strategy"), "Move this entry under groups."),
        **dict.fromkeys(("labels", "bundle_label_selector"), "Use label_selector."),
        **dict.fromkeys(("replicas", "num_replicas"), "Use count."),
        "priority": "Move the entry up: earlier ones are served first.",
    },
    "groups": {
        **dict.fromkeys((*_AMOUNTS, "resources"), "Write each bundle's resources under bundles."),
        **dict.fromkeys(("labels", "label_selector"), "Use bundle_label_selector, a list."),
        **dict.fromkeys(("replicas", "num_replicas"), "Use count."),
        "priority": "Move the entry up: earlier ones are served first.",
    },
}


class Workload(NamedTuple):
    # In the order of the file, which is their age.
    entries: list[WorkloadTasks | WorkloadGroups]
    findings: list[Finding]


def read_workload(content: bytes, source: str) -> Workload:
    document = _the_document(content, source)
    findings = list(unused_keys(document, _KEYS, {}))
    entries: list[WorkloadTasks | WorkloadGroups] = []
    lines: dict[str, int] = {}
    bundles = 0
    for kind, item in _items(document):
        item.amounts()  # Refuses {count:5}, which YAML reads as no count.
        name, times = _name(item, lines), item["count"].count(1, MAX_COUNT)
        findings += unused_keys(item, _KEYS[kind], _KEYS_WITHOUT_EFFECT[kind])
        entry: WorkloadTasks | WorkloadGroups
        if kind == "tasks":
            entry = WorkloadTasks(name, _shape(item["resources"], item["label_selector"]), times)
            findings += _task_warnings(item)
        else:
            entry = WorkloadGroups(name, _bundles(item), _strategy(item["strategy"]), times)
            findings += (f for bundle in item["bundles"].items() for f in amount_warnings(bundle))
            if (bundles := bundles + len(entry.bundles) * times) > MAX_WORKLOAD_BUNDLES:
                raise item.error(f"the groups pass the limit of {MAX_WORKLOAD_BUNDLES:,} bundles")
        if times:
            entries.append(entry)
    return Workload(entries, sorted(dict.fromkeys(findings), key=lambda finding: finding.line))


def _the_document(content: bytes, source: str) -> YamlValue:
    document = parse_document(content, source, "workload", "a workload lists tasks, groups or both")
    if not isinstance(document.content, dict):
        raise document.error("a workload is a mapping, with lists under `tasks:` and `groups:`")
    # A warning is too little for a key that would leave all its work out of the plan.
    for key, value in document.entries().items():
        if key not in _KEYS and not value.anchored and (meant := closest(key, _KEYS)):
            raise value.error(f"{key} is not a known key: write {meant}")
    if document.content.keys().isdisjoint(_KEYS):
        raise document.error("this is not a workload: it has neither tasks nor groups")
    return document


def _items(document: YamlValue) -> Iterator[tuple[str, YamlValue]]:
    for kind, section in document.entries().items():
        if kind in _KEYS:
            yield from ((kind, item) for item in section.items() if item.given)


def _name(item: YamlValue, lines: dict[str, int]) -> str:
    """Notes the name's line in `lines`."""
    if not (name := item["name"].text().strip()):
        if near := closest("name", item.entries().keys() - {"name"}):
            raise item[near].error(f"{item[near].name} is not a known key: write name")
        raise item.error(f"{item.name} needs a name")
    if name in lines:
        raise item["name"].error(f"the name {name} is given twice: also on line {lines[name]}")
    lines[name] = item["name"].line
    return name


def _shape(resources: YamlValue, selector: YamlValue) -> Shape:
    requirements = {}
    for key, value in selector.entries().items():
        if value.content is not None:
            requirements[key] = text = value.text()
            if "(" in text and ")" not in text and not value.quoted:
                raise value.error(f"{value.name} ends at a comma in {{braces}}: put it in quotes")
            with value.blamed():
                parse_selector({key: text})
    with resources.blamed():
        return Shape.of(read_amounts(resources), requirements)


def _bundles(item: YamlValue) -> tuple[Shape, ...]:
    section, selectors = required(item, "bundles"), item["bundle_label_selector"]
    listed = section.items(MAX_BUNDLES)
    each = selectors.items() or [YamlValue(item.source, item.line, None)] * len(listed)
    if listed and len(each) != len(listed):
        raise selectors.error(
            f"{selectors.name} needs one selector for each of the {len(listed)} bundles, but has "
            f"{len(each)}: write {{}} for a bundle that may go anywhere"
        )
    bundles = tuple(map(_shape, listed, each))
    with section.blamed():
        check_bundles(bundles)
    return bundles


def _strategy(value: YamlValue) -> Strategy:
    with value.blamed():
        return Strategy.parse(value.text(Strategy.PACK))


def _task_warnings(item: YamlValue) -> Iterator[Finding]:
    yield from amount_warnings(item["resources"])
    if not item["resources"].given:
        message = f"{item.name} has no resources, so any number of it fits on the head"
        yield warning(item, message, "Add resources: {CPU: 1}, which is what a Ray task asks for.")
