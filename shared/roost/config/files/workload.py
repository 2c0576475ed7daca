"""Reads a workload file for `roost plan`: the tasks and placement groups that arrive together."""

from collections.abc import Iterator
from typing import NamedTuple

from roost.config.amounts import amount_warnings, read_amounts
from roost.config.documents import parse_document
from roost.config.findings import Finding, warning
from roost.config.keys import required, unused_keys
from roost.config.label_selectors import read_selector, with_fallbacks
from roost.config.value import YamlValue
from roost.core.model.shapes import MAX_BUNDLES, Shape, Strategy, check_bundles
from roost.core.model.spelling import closest
from roost.core.model.workload import MAX_WORKLOAD_BUNDLES, WorkloadGroups, WorkloadTasks

MAX_COUNT = 10**12

_KEYS = {
    "tasks": ("name", "count", "resources", "label_selector", "fallback_strategy"),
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
        "fallback_strategy": "Only tasks have fallbacks. List a bundle's labels as in(a,b).",
        **dict.fromkeys(("replicas", "num_replicas"), "Use count."),
        "priority": "Move the entry up: earlier ones are served first.",
    },
}


class Workload(NamedTuple):
    """A parsed workload file, and the findings about it."""

    # The entries are in the order of the file, and an earlier one counts as older.
    entries: list[WorkloadTasks | WorkloadGroups]
    findings: list[Finding]


def read_workload(content: bytes, source: str) -> Workload:
    """Read a workload file into its entries, with its findings in order of line."""
    document = _workload_document(content, source)
    findings = list(unused_keys(document, _KEYS, {}))
    entries: list[WorkloadTasks | WorkloadGroups] = []
    lines: dict[str, int] = {}
    bundles = 0
    for kind, item in _items(document):
        item.amounts()  # Refuses {count:5}, which YAML reads as no count.
        name, times = _unique_name(item, lines), item["count"].count(1, MAX_COUNT)
        findings += unused_keys(item, _KEYS[kind], _KEYS_WITHOUT_EFFECT[kind])
        entry: WorkloadTasks | WorkloadGroups
        if kind == "tasks":
            shape = _shape(item["resources"], item["label_selector"])
            entry = WorkloadTasks(name, with_fallbacks(shape, item["fallback_strategy"]), times)
            findings += _task_warnings(item)
        else:
            entry = WorkloadGroups(name, _bundles(item), _strategy(item["strategy"]), times)
            for bundle in item["bundles"].items():
                findings += amount_warnings(bundle)
            bundles += len(entry.bundles) * times
            if bundles > MAX_WORKLOAD_BUNDLES:
                raise item.error(f"the groups pass the limit of {MAX_WORKLOAD_BUNDLES:,} bundles")
        if times:
            entries.append(entry)
    return Workload(entries, sorted(dict.fromkeys(findings), key=lambda finding: finding.line))


def _workload_document(content: bytes, source: str) -> YamlValue:
    """Parse the file, and refuse one that does not look like a workload."""
    document = parse_document(content, source, "workload", "a workload lists tasks, groups or both")
    if not isinstance(document.content, dict):
        raise document.error("a workload is a mapping, with lists under `tasks:` and `groups:`")
    # A misspelt top-level key would leave all its work out of the plan, so it is an error.
    for key, value in document.entries().items():
        if key not in _KEYS and not value.anchored and (meant := closest(key, _KEYS)):
            raise value.error(f"{key} is not a known key: write {meant}")
    if document.content.keys().isdisjoint(_KEYS):
        raise document.error("this is not a workload: it has neither tasks nor groups")
    return document


def _items(document: YamlValue) -> Iterator[tuple[str, YamlValue]]:
    """Yield each entry with its kind, which is "tasks" or "groups"."""
    for kind, section in document.entries().items():
        if kind in _KEYS:
            yield from ((kind, item) for item in section.items() if item.given)


def _unique_name(item: YamlValue, lines: dict[str, int]) -> str:
    """Return an entry's name and record its line in `lines`, refusing a name that is there."""
    if not (name := item["name"].text().strip()):
        if near := closest("name", item.entries().keys() - {"name"}):
            raise item[near].error(f"{item[near].name} is not a known key: write name")
        raise item.error(f"{item.name} needs a name")
    if name in lines:
        raise item["name"].error(f"the name {name} is given twice: also on line {lines[name]}")
    lines[name] = item["name"].line
    return name


def _shape(resources: YamlValue, selector: YamlValue) -> Shape:
    requirements = read_selector(selector)
    with resources.locating_errors():
        return Shape.of(read_amounts(resources), requirements)


def _bundles(item: YamlValue) -> tuple[Shape, ...]:
    """Return a group's bundles, each with its selector."""
    section, selectors = required(item, "bundles"), item["bundle_label_selector"]
    bundle_entries = section.items(MAX_BUNDLES)
    selector_entries = selectors.items() or [YamlValue(item.source, item.line, None)] * len(
        bundle_entries
    )
    if bundle_entries and len(selector_entries) != len(bundle_entries):
        raise selectors.error(
            f"{selectors.name} needs one selector for each of the {len(bundle_entries)} bundles, "
            f"but has {len(selector_entries)}: write {{}} for a bundle that may go anywhere"
        )
    bundles = tuple(map(_shape, bundle_entries, selector_entries))
    with section.locating_errors():
        check_bundles(bundles)
    return bundles


def _strategy(value: YamlValue) -> Strategy:
    with value.locating_errors():
        return Strategy.parse(value.text(Strategy.PACK))


def _task_warnings(item: YamlValue) -> Iterator[Finding]:
    yield from amount_warnings(item["resources"])
    if not item["resources"].given:
        message = f"{item.name} has no resources, so any number of it fits on the head"
        yield warning(item, message, "Add resources: {CPU: 1}, which is what a Ray task asks for.")
