"""Builds the cluster spec of a launcher file from its node types and settings."""

import json
import math
from collections.abc import Mapping

from roost.config.cluster_config import ClusterConfig, FileMounts, FileReading
from roost.config.findings import Finding, error_finding, warning
from roost.config.launcher import aws, gcp, setup
from roost.config.launcher.advice import advice
from roost.config.launcher.container import container_of
from roost.config.launcher.file_mounts import file_mounts_of
from roost.config.launcher.forms import DeclaredType, LauncherForm, form_of
from roost.config.launcher.node_resources import read_node_resources
from roost.config.value import YamlValue
from roost.core.model.providers import AWS_PROVIDER, DOCKER_PROVIDER, GCP_PROVIDER, PROCESS_PROVIDER
from roost.core.model.quantities import MEMORY, to_units
from roost.core.model.spec import MAX_WORKERS, MICROS, ClusterSpec, NodeType

_MAX_SETTING = 10**9
# A new machine may take most of the usual time just to pull an image with CUDA.
_CONTAINER_LAUNCH_TIMEOUT_MS = 30 * 60_000
# Ray's own name for nodes that are local processes.
_PROVIDER_ALIASES = {"fake_multinode": PROCESS_PROVIDER}
# For each cloud: the keys of a node_config that hold text, and its warnings.
_CLOUDS = {AWS_PROVIDER: (aws.TEXT_KEYS, aws.advice), GCP_PROVIDER: (gcp.TEXT_KEYS, gcp.advice)}


def read(document: YamlValue) -> FileReading:
    """Read a launcher file.

    Where a minimum is above a cap, the finding is an error, and the spec has that cap raised as the
    error's fix says.
    """
    provider, speed = document["provider"], document["upscaling_speed"]
    written_provider = provider["type"].text(PROCESS_PROVIDER)
    if provider["launch_timeout_s"].number(default=1) == 0:
        raise provider["launch_timeout_s"].error("provider.launch_timeout_s must be above zero")
    with speed.locating_errors():
        speed_units = to_units(speed.number(default=1), speed.name)
    form = form_of(document, written_provider)
    provider_name = _PROVIDER_ALIASES.get(written_provider, written_provider)
    findings = [*form.findings, *advice(document, form, provider_name)]
    text_keys, cloud_advice = _CLOUDS.get(provider_name, ((), None))
    configs = {
        name: setup.node_config(document, each, text_keys)
        if cloud_advice
        else _plain(each.node_config)
        for name, each in form.types.items()
    }
    node_types = tuple(_node_type(name, form, configs[name], findings) for name in form.types)
    # The settings are written to the log, so credentials are left out.
    settings = _plain(
        provider, "type", "launch_timeout_s", aws.CREDENTIALS_KEY, gcp.CREDENTIALS_KEY
    )
    launch_timeout_ms = ClusterSpec.launch_timeout_ms
    if cloud_advice:
        settings |= setup.roost_settings(provider)
        workers = [form.types[each.name] for each in node_types if each.max_workers]
        findings += [*setup.advice(document, workers), *cloud_advice(document, workers)]
        if any(container_of(document, each) for each in workers):
            launch_timeout_ms = _CONTAINER_LAUNCH_TIMEOUT_MS
    elif provider_name == DOCKER_PROVIDER:
        settings |= setup.roost_settings(provider)
    elif (give_up := provider[setup.GIVE_UP_KEY]).given:
        message = f"{give_up.name} has no effect but on EC2, Compute Engine and Docker"
        findings.append(warning(give_up, message, "Remove it."))
    spec = ClusterSpec(
        name=document["cluster_name"].text("default"),
        head_type=form.head,
        node_types=node_types,
        max_workers=_cluster_cap(document["max_workers"], form, node_types, findings),
        upscaling_speed=speed_units,
        idle_timeout_ms=_or_default(
            _scaled(document["idle_timeout_minutes"], 60_000), ClusterSpec.idle_timeout_ms
        ),
        launch_timeout_ms=_or_default(
            _scaled(provider["launch_timeout_s"], 1000), launch_timeout_ms
        ),
        provider=provider_name,
        provider_config_json=_to_json(settings),
    )
    parts = ("Ray cluster launcher", provider["type"].text(), form.note)
    lines = {name: declared.entry.line for name, declared in form.types.items()}
    launch_ms = {
        name: takes_ms
        for name, declared in form.types.items()
        if (takes_ms := read_milliseconds(declared.entry["launch_s"])) is not None
    }
    cluster = ClusterConfig(
        spec,
        document.line,
        ", ".join(filter(None, parts)),
        type_lines=lines,
        launch_ms=launch_ms,
        file_mounts=file_mounts_of(document) if cloud_advice else FileMounts(),
    )
    return FileReading([cluster], findings)


def read_price(value: YamlValue) -> int | None:
    """Return a price in millionths, or None if it is left out."""
    return _scaled(value, MICROS)


def read_milliseconds(value: YamlValue) -> int | None:
    """Return a number of seconds in milliseconds, or None if it is left out."""
    return _scaled(value, 1000)


def _node_type(
    name: str, form: LauncherForm, node_config: Mapping[str, object], findings: list[Finding]
) -> NodeType:
    """Build one node type, and add what is wrong with it to `findings`."""
    declared, entry = form.types[name], form.types[name].entry
    entry.amounts()  # Refuses {price:2}, which YAML reads as no price.
    if not (hosts := entry["hosts"].count(1, MAX_WORKERS)):
        raise entry["hosts"].error(f"node type {name}: hosts must be at least 1")
    resources, resource_findings = read_node_resources(name, declared, head=name == form.head)
    findings += resource_findings
    minimum = declared.min_workers.count(0, MAX_WORKERS)
    maximum = declared.max_workers.count(0 if name == form.head else form.max_workers, MAX_WORKERS)
    with entry.locating_errors():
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
            node_config_json=_to_json(node_config),
            detects_memory=not declared.resources[MEMORY].given,
        )


def _minimum_too_high(
    name: str, declared: DeclaredType, form: LauncherForm, needed: int, maximum: int
) -> list[Finding]:
    """Return the error for a type whose min_workers is above its max_workers."""
    if not declared.max_workers.given and name != form.head:
        # The type's maximum is the cluster's, and `_cluster_cap` reports that.
        return []
    minimum = declared.min_workers.count(0, MAX_WORKERS)
    rounded = f", or {needed} in whole sets of hosts" if needed != minimum else ""
    message = f"node type {name}: min_workers ({minimum}{rounded}) is above max_workers ({maximum})"
    if not declared.max_workers.given:
        message += ", which is 0 when left out of the head's type"
    fix = f"Set its max_workers to at least {needed}, or lower min_workers."
    return [error_finding(declared.min_workers, message, fix)]


def _cluster_cap(
    cap: YamlValue, form: LauncherForm, node_types: tuple[NodeType, ...], findings: list[Finding]
) -> int:
    """Return the cluster's max_workers, raised to the sum of the minimums if it is below that.

    Conflicts between the cap and the types' bounds are added to `findings`.
    """
    uncapped = ClusterSpec("", form.head, node_types, max_workers=MAX_WORKERS**2)
    minimums = {name: bounds.minimum for name, bounds in uncapped.bounds.items()}
    stated = f"the cluster's max_workers is {form.max_workers}"
    if not cap.given:
        stated += " when left out"
    if (total := sum(minimums.values())) > form.max_workers:
        largest = form.types[max(minimums, key=minimums.__getitem__)].min_workers
        message = f"the node types' min_workers add up to {total}, but {stated}"
        fix = f"Set max_workers: {total} or more at the top level, or lower a min_workers."
        findings.append(error_finding(cap if cap.given else largest, message, fix))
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
    """Return a setting times `factor`, rounded up so that only zero gives zero."""
    if not value.given:
        return None
    if (number := value.number()) > _MAX_SETTING:
        raise value.error(f"{value.name} is past the limit of {_MAX_SETTING:,}")
    return math.ceil(number * factor)


def _or_default(setting: int | None, default: int) -> int:
    return default if setting is None else setting


def _plain(section: YamlValue, *left_out: str) -> dict[str, object]:
    return {key: value.plain() for key, value in section.entries().items() if key not in left_out}


def _to_json(content: Mapping[str, object]) -> str:
    return json.dumps(content, sort_keys=True) if content else ""
