"""Warns about packages that every new node would install, which delays its start."""

import re
from collections.abc import Iterator
from dataclasses import replace

from roost.config.findings import Finding, warning
from roost.config.kuberay.groups import NodeGroup
from roost.config.value import YamlValue

_INSTALL = re.compile(
    r"\b(?:pip[0-9.]{0,5}|(?:micro)?mamba|conda|poetry|apt(?:-get)?|yum|dnf)"
    r"(?: +-\S{1,40}){0,5} +install\b|\buv +(?:sync|add)\b"
)
_BUILD_IN = "Build the packages into the image."


def command_installs(group: NodeGroup) -> Iterator[Finding]:
    """Warn about a container's command or postStart hook that installs packages."""
    for container in (*group.pod.containers, *group.pod.init_containers):
        section = container.section
        hook = section["lifecycle"]["postStart"]["exec"]["command"]
        for words in ([*_words(section["command"]), *_words(section["args"])], _words(hook)):
            if found := _first_install(words):
                location, command = found
                message = f"{group.title}: `{command}` runs on every new node, and delays its start"
                yield warning(location, message, _BUILD_IN)


def _words(command: YamlValue) -> list[YamlValue]:
    words = command.items() if isinstance(command.content, list) else [command]
    return [word for word in words if isinstance(word.content, str)]


def _first_install(words: list[YamlValue]) -> tuple[YamlValue, str] | None:
    """Return the first install command among the words, with the value where it starts.

    The command may be inside one word, as in a script, or be spread over several.
    """
    if not (match := _INSTALL.search(" ".join(word.script() for word in words))):
        return None
    offset = match.start()
    for word in words:
        if offset < len(word.text()):
            break
        offset -= len(word.text()) + 1
    return replace(word, line=word.line_of(word.text().count("\n", 0, offset))), match[0]


def environment_installs(runtime_env: YamlValue, what_waits: str) -> Iterator[Finding]:
    """Warn about a runtime_env's packages, which are installed before `what_waits` can start."""
    for key in ("pip", "uv", "conda"):
        packages = runtime_env[key]
        # For conda, a bare name is that of an environment that is already there.
        named = key == "conda" and isinstance(packages.content, str)
        if named and not packages.text().endswith((".yml", ".yaml")):
            continue
        if packages.content:
            message = f"each new node installs the {key} list before {what_waits} can start"
            yield warning(packages, message, _BUILD_IN)
