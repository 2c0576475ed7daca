"""Reads a workload file: the tasks and placement groups for `roost plan` and `roost simulate`."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from roost.config.amounts import amount_warnings, read_amounts
from roost.config.documents import parse_document
from roost.config.findings import Finding, warning
from roost.config.keys import required, unused_keys
from roost.config.label_selectors import read_selector, with_fallbacks
from roost.config.launcher.cluster import read_milliseconds
from roost.config.value import YamlValue
from roost.core.model.phrases import listed
from roost.core.model.shapes import MAX_BUNDLES, Shape, Strategy, check_bundles
from roost.core.model.spec import DEFAULT_QUEUE
from roost.core.model.spelling import closest
from roost.core.model.workload import (
    MAX_TIMED_RUNS,
    MAX_WORKLOAD_BUNDLES,
    TimedEntry,
    WorkloadGroups,
    WorkloadJob,
    WorkloadTasks,
)

MAX_COUNT = 10**12
# How many times a cluster file's limits on bytes and values a workload may have.
SIZE_FACTOR = 2

_DEFAULT_JOB = "workload"
_MAX_PRIORITY = 2**31 - 1
_SHAPE_KEYS = ("resources", "label_selector", "fallback_strategy")
_TIMED_KEYS = (
    "at_s",
    "duration_s",
    "patience_s",
    "job",
    "queue",
    "priority",
    "preemptible",
    "resumes",
)
_KEYS = {
    "tasks": ("name", "count", *_SHAPE_KEYS, *_TIMED_KEYS),
    "groups": ("name", "count", "bundles", "strategy", "bundle_label_selector", *_TIMED_KEYS),
}
_AMOUNTS = ("CPU", "GPU", "memory", "num_cpus", "num_gpus")
_KEYS_WITHOUT_EFFECT = {
    "tasks": {
        **dict.fromkeys(_AMOUNTS, "Write it under resources, as in {CPU: 1, GPU: 1}."),
        **dict.fromkeys(("bundles", "strategy"), "Move this entry under groups."),
        **dict.fromkeys(("labels", "bundle_label_selector"), "Use label_selector."),
        **dict.fromkeys(("replicas", "num_replicas"), "Use count."),
    },
    "groups": {
        **dict.fromkeys((*_AMOUNTS, "resources"), "Write each bundle's resources under bundles."),
        **dict.fromkeys(("labels", "label_selector"), "Use bundle_label_selector, a list."),
        "fallback_strategy": "Only tasks have fallbacks. List a bundle's labels as in(a,b).",
        **dict.fromkeys(("replicas", "num_replicas"), "Use count."),
    },
}


class Workload(NamedTuple):
    """A parsed workload file, and the findings about it."""

    # The entries are in the order of the file, and an earlier one counts as older.
    entries: list[WorkloadTasks | WorkloadGroups]
    findings: list[Finding]


class TimedWorkload(NamedTuple):
    """A workload file with its times, and the findings about it."""

    entries: list[TimedEntry]
    findings: list[Finding]


def read_workload(content: bytes, source: str) -> Workload:
    """Read a workload for a plan, which has no times. Its findings are in order of line."""
    findings: list[Finding] = []
    read = list(_entries(content, source, findings))
    ignored: dict[str, YamlValue] = {}
    for item, _ in read:
        for key in _TIMED_KEYS:
            if item.has(key) and key not in ignored:
                ignored[key] = item[key]
    if ignored:
        *others, last = ignored
        keys = f"{', '.join(others)} and {last}" if others else last
        fix = "It takes all work to arrive at once, in the file's order. Use `roost simulate`."
        findings.append(warning(next(iter(ignored.values())), f"plan ignores {keys}", fix))
    return Workload([entry for _, entry in read], _in_order(findings))


def read_timed_workload(content: bytes, source: str, queues: Collection[str]) -> TimedWorkload:
    """Read a workload for a simulation on a cluster that has these queues."""
    findings: list[Finding] = []
    entries: list[TimedEntry] = []
    # By job: the queue that some entry of it names.
    named: dict[str, str] = {}
    runs = 0
    for item, work in _entries(content, source, findings):
        runs += work.times * (len(work.bundles) if isinstance(work, WorkloadGroups) else 1)
        if runs > MAX_TIMED_RUNS:
            limit = f"the limit of {MAX_TIMED_RUNS:,} tasks and bundles in a simulation"
            raise item.error(f"the workload passes {limit}")
        entries.append(
            TimedEntry(
                work,
                _job(item, queues, named),
                read_milliseconds(item["at_s"]) or 0,
                (read_milliseconds(item["duration_s"]),),
                read_milliseconds(item["patience_s"]),
                item["priority"].integer(_MAX_PRIORITY),
                item["preemptible"].flag(),
                item["resumes"].flag(),
            )
        )
    jobs = {
        job: WorkloadJob(
            job.name or job.queue or _DEFAULT_JOB, job.queue or named.get(job.name, DEFAULT_QUEUE)
        )
        for job in {entry.job for entry in entries}
    }
    return TimedWorkload([e._replace(job=jobs[e.job]) for e in entries], _in_order(findings))


def _job(item: YamlValue, queues: Collection[str], named: dict[str, str]) -> WorkloadJob:
    """Return an entry's job and queue as it writes them, and note a job's queue in `named`."""
    job, queue = item["job"].text().strip(), item["queue"].text().strip()
    if queue and queue not in queues:
        raise item["queue"].error(
            f"there is no queue {queue}: the cluster has {listed(sorted(queues))}"
        )
    if job and queue and named.setdefault(job, queue) != queue:
        raise item["queue"].error(
            f"job {job} is already in the queue {named[job]}, and a job has only one"
        )
    return WorkloadJob(job, queue)


def _in_order(findings: list[Finding]) -> list[Finding]:
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.line)


def _entries(
    content: bytes, source: str, findings: list[Finding]
) -> Iterator[tuple[YamlValue, WorkloadTasks | WorkloadGroups]]:
    """Yield each entry that is not empty, as written and as read, and add to `findings`."""
    document = _workload_document(content, source)
    findings += unused_keys(document, _KEYS, {})
    lines: dict[str, int] = {}
    shapes: dict[str, Shape] = {}
    bundles = 0
    for kind, item in _items(document):
        item.amounts()  # Refuses {count:5}, which YAML reads as no count.
        name, times = _unique_name(item, lines), item["count"].count(1, MAX_COUNT)
        findings += unused_keys(item, _KEYS[kind], _KEYS_WITHOUT_EFFECT[kind])
        entry: WorkloadTasks | WorkloadGroups
        if kind == "tasks":
            entry = WorkloadTasks(name, _task_shape(item, shapes, findings), times)
        else:
            entry = WorkloadGroups(name, _bundles(item), _strategy(item["strategy"]), times)
            for bundle in item["bundles"].items():
                findings += amount_warnings(bundle)
            bundles += len(entry.bundles) * times
            if bundles > MAX_WORKLOAD_BUNDLES:
                raise item.error(f"the groups pass the limit of {MAX_WORKLOAD_BUNDLES:,} bundles")
        if times:
            yield item, entry


def _workload_document(content: bytes, source: str) -> YamlValue:
    """Parse the file, and refuse one that does not look like a workload."""
    document = parse_document(
        content, source, "workload", "a workload lists tasks, groups or both", SIZE_FACTOR
    )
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


def _task_shape(item: YamlValue, known: dict[str, Shape], findings: list[Finding]) -> Shape:
    """Return a task's shape, and add its warnings to `findings`.

    A large workload repeats a few shapes, so `known` keeps those with no warning, by their text.
    """
    written = repr([(key, _as_written(item[key])) for key in _SHAPE_KEYS if item.has(key)])
    if (shape := known.get(written)) is None:
        shape = _shape(item["resources"], item["label_selector"])
        shape = with_fallbacks(shape, item["fallback_strategy"])
        findings += (warnings := list(_task_warnings(item)))
        if not warnings:
            known[written] = shape
    return shape


def _shape(resources: YamlValue, selector: YamlValue) -> Shape:
    requirements = read_selector(selector)
    with resources.locating_errors():
        return Shape.of(read_amounts(resources), requirements)


def _as_written(value: YamlValue) -> object:
    """Return a value without its place in the file. Unlike `plain`, it tells 1.10 from 1.1."""
    if isinstance(value.content, dict):
        return {key: _as_written(each) for key, each in value.content.items()}
    if isinstance(value.content, list):
        return list(map(_as_written, value.content))
    return value.content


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
