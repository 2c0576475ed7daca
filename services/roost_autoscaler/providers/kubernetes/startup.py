"""Rewrites a pod template to start a raylet where it would have started Ray.

The template's own set-up commands are kept. Probes, hooks and init containers that need Ray are
removed. `pod` calls this on its own copy of the template.
"""

import re
import shlex
from itertools import dropwhile

from roost.kit.script import raylet_command
from roost_autoscaler.providers.kubernetes.names import Json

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


def verbatim(text: str) -> str:
    """Escape text for a command or a variable, where Kubernetes expands $(NAME) and $$."""
    return text.replace("$", "$$")


def start_raylet(pod_spec: Json, arguments: list[str]) -> None:
    """Change a pod's spec in place, so that its first container runs a raylet."""
    container = pod_spec["containers"][0]
    shell, setup = _shell_and_script(_words(container))
    # The start is a shell function, so that the template's script can call it from anywhere, and
    # with Ray's flags after it.
    script = verbatim(f"{_START}() {{\n  exec {shlex.join(raylet_command(arguments))}\n}}\n")
    if setup:
        # The template's script is not escaped, as its author meant Kubernetes to expand it.
        setup = _STOPS_RAY.sub("true", _STARTS_RAY.sub(_START, setup))
        # The status is checked on a line of its own, as `||` after the script would switch off its
        # `set -e`.
        script += f"{setup}\n(exit $?) || exit\n"
    container |= {"command": shell, "args": [script + _START]}
    _drop_rays_probes(container)
    _drop_rays_hooks(container)
    if init_containers := pod_spec.get("initContainers"):
        pod_spec["initContainers"] = [each for each in init_containers if not _needs_ray(each)]


def _shell_and_script(words: list[str]) -> tuple[list[str], str]:
    """Split a container's command into a shell and the script that it runs.

    A command that is not a shell's is joined into one line for bash, as KubeRay does.
    """
    if not words:
        return ["/bin/sh", "-c"], ""
    flags = (index for index, word in enumerate(words) if _RUNS_SCRIPT.fullmatch(word))
    if _SHELL.fullmatch(words[0]) and (flag_at := next(flags, 0)):
        script = list(dropwhile(lambda word: word.startswith("-"), words[flag_at:]))
        return words[: len(words) - len(script)], " ".join(script).strip()
    return ["/bin/bash", "-c"], " ".join(words).strip()


def _drop_rays_probes(container: Json) -> None:
    """Remove the probes that need Ray, and all network probes: nothing listens on Ray's ports."""
    for key in _PROBES:
        command = (container.get(key) or {}).get("exec")
        if not command or _needs_ray(command):
            container.pop(key, None)


def _drop_rays_hooks(container: Json) -> None:
    """Remove the lifecycle hooks that need Ray, and take `ray stop` out of the others."""
    hooks = container.get("lifecycle") or {}
    for key in ("postStart", "preStop"):
        if not (command := (hooks.get(key) or {}).get("exec")):
            continue
        _, script = _shell_and_script(_words(command))
        if _needs_ray(command) or _STOPS_RAY.fullmatch(script):
            del hooks[key]
        else:
            command["command"] = [_STOPS_RAY.sub("true", word) for word in _words(command)]


def _needs_ray(runner: Json) -> bool:
    return bool(_NEEDS_RAY.search(" ".join(_words(runner))))


def _words(runner: Json) -> list[str]:
    """Return the command and arguments of a container, probe or hook."""
    parts = [runner.get(key) or [] for key in ("command", "args")]
    return [str(word) for part in parts for word in (part if isinstance(part, list) else [part])]
