"""What goes wrong as a node starts: the wrong version of Ray, and packages to install."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from roost.config.findings import Finding
from roost.config.keys import warning
from roost.config.kuberay.groups import NodeGroup
from roost.config.value import YamlValue

_VERSION = r"[0-9]+\.[0-9]+\.[0-9]+"
# Ray's own images and their mirrors, and tags that say "ray" before a version. Any other tag, even
# of an image that is called ray, may be the version of something else.
_RAY_TAGS = (
    re.compile(rf"(?:^|/)(?:rayproject|anyscale)/ray(?:-ml|-llm)?:v?({_VERSION})"),
    re.compile(rf":(?:[\w.-]*[_-])?ray[_-]?v?(?!0\.)({_VERSION})[\w.-]*(?:@|$)"),
)
_INSTALL = re.compile(
    r"\b(?:pip[0-9.]{0,5}|(?:micro)?mamba|conda|poetry|apt(?:-get)?|yum|dnf)"
    r"(?: +-\S{1,40}){0,5} +install\b|\buv +(?:sync|add)\b"
)
_BUILD_IN = "Build the packages into the image."


def version_findings(ray_version: YamlValue, groups: Sequence[NodeGroup]) -> Iterator[Finding]:
    """Against rayVersion, or where that names no release, against the first image that does."""
    images = {group.name: group.pod.ray.section["image"] for group in groups}
    tags = {name: tag for name, image in images.items() if (tag := _ray_version(image.text()))}
    stated = re.match(r"v?([0-9]+\.[0-9]+(?:\.[0-9]+)?)", ray_version.text())
    for tag in dict.fromkeys(tags.values()):
        names = [name for name in tags if tags[name] == tag]
        found = f"the image in {' and '.join(names)} has the tag {tag}"
        found += " (a default of today's chart)" * images[names[0]].defaulted
        first, first_tag = next(iter(tags.items()))
        if stated and not f"{tag}.".startswith(f"{stated[1]}."):
            # While the images differ from each other, no rayVersion is right.
            fix = f"Set rayVersion to {tag}, or use" if len(set(tags.values())) == 1 else "Use"
            yield warning(
                ray_version,
                f"rayVersion is {ray_version.content}, but {found}",
                f"{fix} images of {stated[1]} throughout.",
            )
        elif not stated and tag != first_tag:
            yield warning(
                images[names[0]],
                f"{found} and that in {first} {first_tag}, but Ray's nodes must share a version",
                f"Use images of {first_tag} throughout.",
            )


def _ray_version(image: str) -> str | None:
    return next((match[1] for tag in _RAY_TAGS if (match := tag.search(image))), None)


def command_installs(group: NodeGroup) -> Iterator[Finding]:
    for container in (*group.pod.containers, *group.pod.init_containers):
        section = container.section
        hook = section["lifecycle"]["postStart"]["exec"]["command"]
        for words in ([*_words(section["command"]), *_words(section["args"])], _words(hook)):
            if found := _first_install(words):
                place, command = found
                message = f"{group.owner}: `{command}` runs on every new node, and delays its start"
                yield warning(place, message, _BUILD_IN)


def _words(command: YamlValue) -> list[YamlValue]:
    words = command.items() if isinstance(command.content, list) else [command]
    return [word for word in words if isinstance(word.content, str)]


def _first_install(words: list[YamlValue]) -> tuple[YamlValue, str] | None:
    """The command may be inside one word, as a script, or be spread over several."""
    if not (match := _INSTALL.search(" ".join(word.script() for word in words))):
        return None
    offset = match.start()
    for word in words:
        if offset < len(word.text()):
            break
        offset -= len(word.text()) + 1
    return replace(word, line=word.line_of(word.text().count("\n", 0, offset))), match[0]


def environment_installs(runtime_env: YamlValue, starter: str) -> Iterator[Finding]:
    for key in ("pip", "uv", "conda"):
        packages = runtime_env[key]
        # For conda, a bare name is that of an environment that is already there.
        named = key == "conda" and isinstance(packages.content, str)
        if packages.content and not (named and not packages.text().endswith((".yml", ".yaml"))):
            message = f"each new node installs the {key} list before {starter} can start"
            yield warning(packages, message, _BUILD_IN)
