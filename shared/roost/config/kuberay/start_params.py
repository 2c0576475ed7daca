"""Reads and checks a group's rayStartParams, which are the options of `ray start`."""

import json
import re
from collections.abc import Iterator

from roost.config.findings import Finding, error_finding, warning
from roost.config.keys import meant_resource, unused_keys
from roost.config.kuberay.pods import Amount, rounded_up, unit_warnings
from roost.config.value import YamlValue
from roost.core.model.quantities import CPU, GPU, MEMORY, ONE, format_units, to_units
from roost.core.model.spelling import closest

BUILT_IN_PARAMS = {CPU: "num-cpus", GPU: "num-gpus", MEMORY: "memory"}
RESOURCE_PARAMS = (*BUILT_IN_PARAMS.values(), "resources")

_KNOWN = (
    *RESOURCE_PARAMS,
    *("labels", "labels-file", "object-store-memory", "address", "head", "block", "node-name"),
    *("node-ip-address", "port", "object-manager-port", "node-manager-port", "min-worker-port"),
    *("max-worker-port", "worker-port-list", "ray-client-server-port", "metrics-export-port"),
    *("redis-username", "redis-password", "redis-shard-ports", "include-dashboard"),
    *("dashboard-host", "dashboard-port", "dashboard-agent-listen-port"),
    *("dashboard-agent-grpc-port", "runtime-env-agent-port", "plasma-directory", "temp-dir"),
    *("object-spilling-directory", "autoscaling-config", "no-redirect-output", "system-config"),
    *("enable-object-reconstruction", "no-monitor", "tracing-startup-hook", "disable-usage-stats"),
    *("ray-debugger-external", "include-log-monitor", "enable-resource-isolation", "cgroup-path"),
    *("system-reserved-cpu", "system-reserved-memory", "proxy-server-url", "log-style"),
    *("log-color", "verbose"),
    # These belong to earlier versions of Ray.
    *("gcs-server-port", "dashboard-grpc-port", "storage", "redis-max-memory"),
    *("plasma-store-socket-name", "raylet-socket-name"),
)
_WITHOUT_EFFECT = {
    **dict.fromkeys(("cpu", "CPU", "cpus"), "Use num-cpus."),
    **dict.fromkeys(("gpu", "GPU", "gpus"), "Use num-gpus."),
    "num-tpus": "Give the container a google.com/tpu limit.",
}
_INTO_RESOURCES = "Remove it, and declare that amount in the group's own resources."
_INTEGER = re.compile(r"\s*\+?[0-9_]+\s*")
_QUOTES = ("'", '"')


def declared(params: YamlValue) -> dict[str, Amount]:
    """Return the resources that the parameters declare, unrounded: half a CPU stays half a CPU."""
    built_in = {name: params[key] for name, key in BUILT_IN_PARAMS.items() if params[key].given}
    amounts = json_amounts(params["resources"], _unwrapped(params["resources"]))
    for name, value in built_in.items():
        with value.locating_errors():
            amounts[name] = Amount(to_units(value.quantity(), value.name), value)
    return amounts


def stops_the_operator(params: YamlValue) -> bool:
    """True if the operator fails to parse `resources`, and so derives no accelerators."""
    return "\\" in params["resources"].text()


def json_amounts(string: YamlValue, text: str) -> dict[str, Amount]:
    """Parse resources from `text`, the JSON inside the value `string`."""

    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(entries := dict(pairs)) < len(pairs):
            raise ValueError("a name is given twice")
        return entries

    expected = f'{string.name} must hold JSON such as {{"name": 1}}'
    try:
        # Numbers stay text, so that none passes through a float.
        entries = json.loads(text or "{}", parse_int=str, parse_float=str, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise string.error(f"{expected}: {error}") from None
    if not isinstance(entries, dict) or not all(isinstance(v, str) for v in entries.values()):
        raise string.error(f"{expected}, which maps names to numbers")
    amounts = {}
    for name, number in entries.items():
        value = YamlValue(string.source, string.line, number, path=f"{string.path}.{name}")
        with value.locating_errors():
            amounts[name] = Amount(to_units(value.number(), value.name), value)
    return amounts


def _unwrapped(value: YamlValue) -> str:
    """Return the JSON of the `resources` parameter, without its shell quotes and backslashes."""
    if isinstance(value.content, dict) and value.content:
        raise value.error(
            f"{value.name} must be JSON in a string, not a mapping: write it as in "
            "resources: '''{\"name\": 1}'''"
        )
    text = "" if value.content == {} else value.text().strip()
    if text.startswith(_QUOTES) and text.endswith(text[0]):
        text = text[1:-1]
    return text.replace("\\", "")


def how_to_declare(params: YamlValue, name: str, number: str) -> str:
    """Return advice on declaring one more resource among the start parameters."""
    if name in BUILT_IN_PARAMS:
        return f'Declare it in rayStartParams, as {BUILT_IN_PARAMS[name]}: "{number}".'
    others = json_amounts(params["resources"], _unwrapped(params["resources"]))
    numbers = {key: format_units(each.units) for key, each in others.items()} | {name: number}
    entries = ", ".join(f"{json.dumps(key)}: {each}" for key, each in numbers.items())
    return f"Declare it in rayStartParams, as resources: '''{{{entries}}}'''"


def param_findings(group: YamlValue, subject: str, autoscaling: bool) -> Iterator[Finding]:
    """Yield findings about a group's start parameters.

    With autoscaling off, Ray's autoscaler never reads them, but `ray start` still does.
    """
    params = group["rayStartParams"]
    reader = "Ray's autoscaler" if autoscaling else "`ray start`"
    if group["resources"].content:
        # The operator would refuse the group if one of these became a resource parameter.
        unknown = (key for key in params.entries() if key not in _KNOWN)
        fixes = {key: _INTO_RESOURCES for key in unknown if closest(key, _KNOWN) in RESOURCE_PARAMS}
        yield from unused_keys(
            params, _KNOWN, fixes | dict.fromkeys(_WITHOUT_EFFECT, _INTO_RESOURCES)
        )
    else:
        yield from unused_keys(params, _KNOWN, _WITHOUT_EFFECT)
    yield from unquoted_warnings(params)
    if params["labels"].given:
        message = f"{subject}: the operator refuses labels among rayStartParams"
        yield error_finding(
            params["labels"],
            message,
            "Move them to the group's own labels, which only a KubeRay manifest has.",
        )
    for name, amount in declared(params).items():
        if name in BUILT_IN_PARAMS and params[BUILT_IN_PARAMS[name]].given:
            yield from _built_in_findings(
                name, amount, f"{subject}: {BUILT_IN_PARAMS[name]}", reader
            )
        else:
            yield from _custom_findings(name, amount, subject, autoscaling)
    if (value := params["resources"]).text().lstrip().startswith("{"):
        yield warning(
            value,
            f"{subject}: the resources start parameter is bare JSON, which breaks {reader}",
            f"Put the JSON in a second pair of quotes: {_requoted(value)}",
        )


def _built_in_findings(name: str, amount: Amount, what: str, reader: str) -> Iterator[Finding]:
    yield from unit_warnings(name.lower(), amount.written, what, suffixes=False)
    if not _INTEGER.fullmatch(amount.written.text()):
        yield warning(
            amount.written,
            f"{what} is {amount.written.content}: Roost takes that as "
            f"{format_units(amount.units)}, but {reader} fails on anything but a plain "
            "whole number",
            f'For KubeRay, write "{rounded_up(amount.units) // ONE}".',
        )


def _custom_findings(
    name: str, amount: Amount, subject: str, autoscaling: bool
) -> Iterator[Finding]:
    what = f"{subject}: {name} in the resources start parameter"
    if built_in := BUILT_IN_PARAMS.get(meant_resource(name) or name):
        effect = "is refused by Ray" if name in BUILT_IN_PARAMS else "is a custom resource"
        yield warning(amount.written, f"{what} {effect}", f"Use the {built_in} start parameter.")
    elif amount.units % ONE and autoscaling:
        yield warning(
            amount.written,
            f"{what} is {amount.written.content}: nodes get that, but Ray's autoscaler fails on a "
            "fraction",
            "Scale it, and what asks for it, to whole numbers.",
        )


def requoting_fix(params: YamlValue) -> str:
    return f"Write it without backslashes: {_requoted(params['resources'])}"


def _requoted(value: YamlValue) -> str:
    """Return the `resources` parameter as YAML that both the operator and the autoscaler read."""
    return f"resources: '''{_unwrapped(value)}'''"


def unquoted_warnings(section: YamlValue) -> Iterator[Finding]:
    """Warn about each value that is not a string, in a mapping where Kubernetes needs strings."""
    for value in section.entries().values():
        if isinstance(value.content, str) and not isinstance(value.plain(), str):
            # The value is not shown, as it may be a password.
            message = f"{value.name} is not a string, so Kubernetes would refuse it"
            yield warning(value, message, "Put its value in quotes.")
