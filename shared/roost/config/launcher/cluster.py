"""From a launcher file's node types and settings to its spec."""

import json
import math
from collections.abc import Mapping

from roost.config.findings import Finding
from roost.config.keys import mistake, warning
from roost.config.launcher import aws
from roost.config.launcher.advice import advice
from roost.config.launcher.forms import Declared, Form, form_of
from roost.config.launcher.offers import read_offer
from roost.config.reading import ClusterConfig, FileReading
from roost.config.value import YamlValue
from roost.core.model.providers import AWS_PROVIDER, PROCESS_PROVIDER
from roost.core.model.quantities import to_units
from roost.core.model.spec import MAX_WORKERS, MICROS, ClusterSpec, NodeType

_MAX_SETTING = 10**9
# Ray's own name for nodes that are local processes.
_PROVIDER_ALIASES = {"fake_multinode": PROCESS_PROVIDER}


def read(document: YamlValue) -> FileReading:
    """Where a minimum passes a cap, the spec has that cap raised, as the error's fix says."""
    provider, speed = document["provider"], document["upscaling_speed"]
    kind = provider["type"].text(PROCESS_PROVIDER)
    if provider["launch_timeout_s"].number(default=1) == 0:
        raise provider["launch_timeout_s"].error("provider.launch_timeout_s must be above zero")
    with speed.blamed():
        speed_units = to_units(speed.number(default=1), speed.name)
    form = form_of(document, kind)
    own_kind = _PROVIDER_ALIASES.get(kind, kind)
    findings = [*form.findings, *advice(document, form, own_kind)]
    configs = {
        name: aws.node_config(document, each) if kind == AWS_PROVIDER else _plain(each.node_config)
        for name, each in form.types.items()
    }
    node_types = tuple(_node_type(name, form, configs[name], findings) for name in form.types)
    settings = _plain(provider, "type", "launch_timeout_s", aws.CREDENTIALS_KEY)
    if kind == AWS_PROVIDER:
        settings |= aws.own_settings(provider)
        workers = [form.types[each.name] for each in node_types if each.max_workers]
        findings += aws.advice(document, workers)
    elif (give_up := provider[aws.GIVE_UP_KEY]).given:
        findings.append(warning(give_up, f"{give_up.name} has no effect but on EC2", "Remove it."))
    spec = ClusterSpec(
        name=document["cluster_name"].text("default"),
        head_type=form.head,
        node_types=node_types,
        max_workers=_cluster_cap(document["max_workers"], form, node_types, findings),
        upscaling_speed=speed_units,
        idle_timeout_ms=_or(
            _scaled(document["idle_timeout_minutes"], 60_000), ClusterSpec.idle_timeout_ms
        ),
        launch_timeout_ms=_or(
            _scaled(provider["launch_timeout_s"], 1000), ClusterSpec.launch_timeout_ms
        ),
        provider=own_kind,
        provider_config_json=_json(settings),
    )
    parts = ("Ray cluster launcher", provider["type"].text(), form.note)
    lines = {name: declared.entry.line for name, declared in form.types.items()}
    cluster = ClusterConfig(spec, document.line, ", ".join(filter(None, parts)), type_lines=lines)
    return FileReading([cluster], findings)


def read_price(value: YamlValue) -> int | None:
    """In millionths."""
    return _scaled(value, MICROS)


def _node_type(
    name: str, form: Form, node_config: Mapping[str, object], findings: list[Finding]
) -> NodeType:
    declared, entry = form.types[name], form.types[name].entry
    entry.amounts()  # Refuses {price:2}, which YAML reads as no price.
    if not (hosts := entry["hosts"].count(1, MAX_WORKERS)):
        raise entry["hosts"].error(f"node type {name}: hosts must be at least 1")
    resources, about_resources = read_offer(name, declared, head=name == form.head)
    findings += about_resources
    minimum = declared.min_workers.count(0, MAX_WORKERS)
    maximum = declared.max_workers.count(0 if name == form.head else form.max_workers, MAX_WORKERS)
    with entry.blamed():
        if (needed := NodeType(name, hosts=hosts).whole_replicas(minimum)) > maximum:
            findings += _minimum_too_high(name, declared, form, needed, maximum)
            maximum = needed
        return NodeType(
            name=name,
            resources=resources,
            labels=entry["labels"].labels(),
            min_workers=minimum,
            max_workers=maximum,
            initial_workers=minimum,
            hosts=hosts,
            suspended=entry["suspend"].flag(),
            price_micros=read_price(entry["price"]),
            idle_timeout_ms=_scaled(entry["idle_timeout_s"], 1000),
            node_config_json=_json(node_config),
        )


def _minimum_too_high(
    name: str, declared: Declared, form: Form, needed: int, maximum: int
) -> list[Finding]:
    if not declared.max_workers.given and name != form.head:
        # Its maximum is the cluster's, whose own check says so.
        return []
    minimum = declared.min_workers.count(0, MAX_WORKERS)
    rounded = f", or {needed} in whole sets of hosts" * (needed != minimum)
    message = f"node type {name}: min_workers ({minimum}{rounded}) is above max_workers ({maximum})"
    if not declared.max_workers.given:
        message += ", which is 0 when left out of the head's type"
    fix = f"Set its max_workers to at least {needed}, or lower min_workers."
    return [mistake(declared.min_workers, message, fix)]


def _cluster_cap(
    cap: YamlValue, form: Form, node_types: tuple[NodeType, ...], findings: list[Finding]
) -> int:
    uncapped = ClusterSpec("", form.head, node_types, max_workers=MAX_WORKERS**2)
    minimums = {name: bounds.minimum for name, bounds in uncapped.bounds.items()}
    stated = f"the cluster's max_workers is {form.max_workers}" + " when left out" * (not cap.given)
    if (total := sum(minimums.values())) > form.max_workers:
        largest = form.types[max(minimums, key=minimums.__getitem__)].min_workers
        message = f"the node types' min_workers add up to {total}, but {stated}"
        fix = f"Set max_workers: {total} or more at the top level, or lower a min_workers."
        findings.append(mistake(cap if cap.given else largest, message, fix))
        return total
    for name, declared in form.types.items():
        most, hosts = uncapped.bounds[name].maximum, uncapped.types[name].hosts
        # A type that cannot launch at all has a finding of its own.
        if most > form.max_workers >= hosts:
            message = f"node type {name} allows {most} workers, but {stated}"
            fix = f"Set max_workers: {most} at the top level, or lower the type's."
            findings.append(warning(declared.max_workers, message, fix))
    return form.max_workers


def _scaled(value: YamlValue, factor: int) -> int | None:
    """A setting in a finer unit, rounded up so that only zero reads as zero."""
    if not value.given:
        return None
    if (number := value.number()) > _MAX_SETTING:
        raise value.error(f"{value.name} is past the limit of {_MAX_SETTING:,}")
    return math.ceil(number * factor)


def _or(setting: int | None, default: int) -> int:
    return default if setting is None else setting


def _plain(section: YamlValue, *left_out: str) -> dict[str, object]:
    return {key: value.plain() for key, value in section.entries().items() if key not in left_out}


def _json(content: Mapping[str, object]) -> str:
    return json.dumps(content, sort_keys=True) if content else ""
