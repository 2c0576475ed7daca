"""rayStartParams: the options of `ray start`, and the resources that they declare."""

import json
import re
from collections.abc import Iterator

from roost.config.findings import Finding
from roost.config.keys import meant_resource, mistake, unused_keys, warning
from roost.config.kuberay.pods import Amount, unit_slips
from roost.config.value import YamlValue
from roost.core.model.quantities import CPU, GPU, MEMORY, ONE, format_units, to_units
from roost.core.model.spelling import closest

OWN_PARAMS = {CPU: "num-cpus", GPU: "num-gpus", MEMORY: "memory"}
RESOURCE_PARAMS = (*OWN_PARAMS.values(), "resources")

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
    # Of earlier versions of Ray.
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
    """Exactly as written: half a CPU stays half a CPU."""
    own = {name: params[key] for name, key in OWN_PARAMS.items() if params[key].given}
    amounts = json_amounts(params["resources"], _unwrapped(params["resources"]))
    for name, value in own.items():
        with value.blamed():
            amounts[name] = Amount(to_units(value.quantity(), value.name), value)
    return amounts


def stops_the_operator(params: YamlValue) -> bool:
    """Whether the operator fails to parse `resources`, and so derives no accelerators."""
    return "\\" in params["resources"].text()


def json_amounts(holder: YamlValue, text: str) -> dict[str, Amount]:
    """Resources that are written as JSON inside a string."""

    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(entries := dict(pairs)) < len(pairs):
            raise ValueError("a name is given twice")
        return entries

    expected = f'{holder.name} must hold JSON such as {{"name": 1}}'
    try:
        # Numbers stay text, so that none passes through a float.
        entries = json.loads(text or "{}", parse_int=str, parse_float=str, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise holder.error(f"{expected}: {error}") from None
    if not isinstance(entries, dict) or not all(isinstance(v, str) for v in entries.values()):
        raise holder.error(f"{expected}, which maps names to numbers")
    amounts = {}
    for name, number in entries.items():
        value = YamlValue(holder.source, holder.line, number, path=f"{holder.path}.{name}")
        with value.blamed():
            amounts[name] = Amount(to_units(value.number(), value.name), value)
    return amounts


def _unwrapped(value: YamlValue) -> str:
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
    if name in OWN_PARAMS:
        return f'Declare it in rayStartParams, as {OWN_PARAMS[name]}: "{number}".'
    others = json_amounts(params["resources"], _unwrapped(params["resources"]))
    numbers = {key: format_units(each.units) for key, each in others.items()} | {name: number}
    entries = ", ".join(f"{json.dumps(key)}: {each}" for key, each in numbers.items())
    return f"Declare it in rayStartParams, as resources: '''{{{entries}}}'''"


def param_findings(group: YamlValue, owner: str, autoscaling: bool) -> Iterator[Finding]:
    """Without autoscaling, Ray's autoscaler never reads the parameters, but `ray start` does."""
    params = group["rayStartParams"]
    reader = "Ray's autoscaler" if autoscaling else "`ray start`"
    if group["resources"].content:
        # The operator would refuse the group if one of these became a resource parameter.
        slips = (key for key in params.entries() if key not in _KNOWN)
        fixes = {key: _INTO_RESOURCES for key in slips if closest(key, _KNOWN) in RESOURCE_PARAMS}
        yield from unused_keys(
            params, _KNOWN, fixes | dict.fromkeys(_WITHOUT_EFFECT, _INTO_RESOURCES)
        )
    else:
        yield from unused_keys(params, _KNOWN, _WITHOUT_EFFECT)
    yield from unquoted(params)
    if params["labels"].given:
        message = f"{owner}: the operator refuses labels among rayStartParams"
        yield mistake(
            params["labels"],
            message,
            "Move them to the group's own labels, which only a KubeRay manifest has.",
        )
    for name, amount in declared(params).items():
        if name in OWN_PARAMS and params[OWN_PARAMS[name]].given:
            yield from _own_findings(name, amount, f"{owner}: {OWN_PARAMS[name]}", reader)
        else:
            yield from _custom_findings(name, amount, owner, autoscaling)
    if (value := params["resources"]).text().lstrip().startswith("{"):
        yield warning(
            value,
            f"{owner}: the resources start parameter is bare JSON, which breaks {reader}",
            f"Put the JSON in a second pair of quotes: {_requoted(value)}",
        )


def _own_findings(name: str, amount: Amount, what: str, reader: str) -> Iterator[Finding]:
    yield from unit_slips(name.lower(), amount.place, what, suffixes=False)
    if not _INTEGER.fullmatch(amount.place.text()):
        yield warning(
            amount.place,
            f"{what} is {amount.place.content}: Roost takes that as {format_units(amount.units)}, "
            f"but {reader} fails on anything but a plain whole number",
            f'For KubeRay, write "{-(-amount.units // ONE)}".',
        )


def _custom_findings(name: str, amount: Amount, owner: str, autoscaling: bool) -> Iterator[Finding]:
    what = f"{owner}: {name} in the resources start parameter"
    if own := OWN_PARAMS.get(meant_resource(name) or name):
        effect = "is refused by Ray" if name in OWN_PARAMS else "is a custom resource"
        yield warning(amount.place, f"{what} {effect}", f"Use the {own} start parameter.")
    elif amount.units % ONE and autoscaling:
        yield warning(
            amount.place,
            f"{what} is {amount.place.content}: nodes get that, but Ray's autoscaler fails on a "
            "fraction",
            "Scale it, and what asks for it, to whole numbers.",
        )


def requoting_fix(params: YamlValue) -> str:
    return f"Write it without backslashes: {_requoted(params['resources'])}"


def _requoted(value: YamlValue) -> str:
    """In YAML, the form that both the operator and the autoscaler read."""
    return f"resources: '''{_unwrapped(value)}'''"


def unquoted(section: YamlValue) -> Iterator[Finding]:
    """For a mapping whose values Kubernetes takes only as strings."""
    for value in section.entries().values():
        if isinstance(value.content, str) and not isinstance(value.plain(), str):
            # The value is not shown, as it may be a password.
            message = f"{value.name} is not a string, so Kubernetes would refuse it"
            yield warning(value, message, "Put its value in quotes.")
