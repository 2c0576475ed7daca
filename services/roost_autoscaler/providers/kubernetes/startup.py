"""Make a template start a raylet where it would have started Ray, and keep its own set-up."""

import re
import shlex
from itertools import dropwhile

from roost_autoscaler.providers.kubernetes.names import Json
from roost_autoscaler.providers.kubernetes.options import IMAGE_VARIABLE

_RAY = r"(?<![\w./-])(?:exec +)?(?:[\w./~-]*/)?ray +"
_STARTS_RAY = re.compile(rf"{_RAY}start\b|(?:exec +)?\$[{{(]?KUBERAY_GEN_RAY_START_CMD(?:[}})]|\b)")
_STOPS_RAY = re.compile(rf"{_RAY}stop\b(?: +--?[\w=-]+)*")
# Ray's command line, its health endpoints, and the variables by which KubeRay names the head.
_NEEDS_RAY = re.compile(
    rf"{_RAY}(?:health-check|status|list|job|drain-node)\b|_healthz\b|\$[{{(]?(?:FQ_)?RAY_IP\b"
)
_SHELL = re.compile(r"(?:.*/)?(?:ba|da|a|z)?sh")
_RUNS_SCRIPT = re.compile(r"-[a-z]*c[a-z]*")
_PROBES = ("livenessProbe", "readinessProbe", "startupProbe")

_START = "start_raylet"
_NO_ROOST = (
    "the python of this image cannot import Roost: install Roost in the image, or set "
    f"{IMAGE_VARIABLE} for the autoscaler to an image that has it"
)


def verbatim(text: str) -> str:
    """Kubernetes expands $(NAME) in a command and in a variable's value, and reads $$ as $."""
    return text.replace("$", "$$")


def start_raylet(pod_spec: Json, arguments: list[str]) -> None:
    """Changes the spec in place."""
    container = pod_spec["containers"][0]
    shell, set_up = _set_up(_words(container))
    # A function, so that a script may reach it from anywhere, and with Ray's flags after it.
    script = verbatim(
        f"{_START}() {{\n"
        f"  python -c 'import roost_raylet' || {{ echo {shlex.quote(_NO_ROOST)} >&2; exit 127; }}\n"
        f"  exec python -P -m roost_raylet {shlex.join(arguments)}\n"
        "}\n"
    )
    if set_up:
        # It is not escaped: its author meant Kubernetes to expand it.
        set_up = _STOPS_RAY.sub("true", _STARTS_RAY.sub(_START, set_up))
        # On a line of its own, as `||` after the script would switch off its `set -e`.
        script += f"{set_up}\n(exit $?) || exit\n"
    container |= {"command": shell, "args": [script + _START]}
    _drop_rays_probes(container)
    _drop_rays_hooks(container)
    if first := pod_spec.get("initContainers"):
        pod_spec["initContainers"] = [each for each in first if not _needs_ray(each)]


def _set_up(words: list[str]) -> tuple[list[str], str]:
    """A shell, and what to run in it first. KubeRay joins the words into one line for bash."""
    if not words:
        return ["/bin/sh", "-c"], ""
    flags = (index for index, word in enumerate(words) if _RUNS_SCRIPT.fullmatch(word))
    if _SHELL.fullmatch(words[0]) and (flag_at := next(flags, 0)):
        script = list(dropwhile(lambda word: word.startswith("-"), words[flag_at:]))
        return words[: len(words) - len(script)], " ".join(script).strip()
    return ["/bin/bash", "-c"], " ".join(words).strip()


def _drop_rays_probes(container: Json) -> None:
    """Nothing listens on Ray's ports, so a probe over the network could only fail."""
    for key in _PROBES:
        command = (container.get(key) or {}).get("exec")
        if not command or _needs_ray(command):
            container.pop(key, None)


def _drop_rays_hooks(container: Json) -> None:
    hooks = container.get("lifecycle") or {}
    for key in ("postStart", "preStop"):
        if not (command := (hooks.get(key) or {}).get("exec")):
            continue
        _, script = _set_up(_words(command))
        if _needs_ray(command) or _STOPS_RAY.fullmatch(script):
            del hooks[key]
        else:
            command["command"] = [_STOPS_RAY.sub("true", word) for word in _words(command)]


def _needs_ray(runner: Json) -> bool:
    return bool(_NEEDS_RAY.search(" ".join(_words(runner))))


def _words(runner: Json) -> list[str]:
    parts = [runner.get(key) or [] for key in ("command", "args")]
    return [str(word) for part in parts for word in (part if isinstance(part, list) else [part])]
