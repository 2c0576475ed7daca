"""Warns when the tags of a cluster's images show that its nodes run different versions of Ray."""

import re
from collections.abc import Iterator, Sequence

from roost.config.findings import Finding, warning
from roost.config.kuberay.groups import NodeGroup
from roost.config.value import YamlValue

_VERSION = r"[0-9]+\.[0-9]+\.[0-9]+"
# Ray's own images and their mirrors, and tags that say "ray" before a version. Any other tag, even
# of an image that is called ray, may be the version of something else.
_RAY_TAGS = (
    re.compile(rf"(?:^|/)(?:rayproject|anyscale)/ray(?:-ml|-llm)?:v?({_VERSION})"),
    re.compile(rf":(?:[\w.-]*[_-])?ray[_-]?v?(?!0\.)({_VERSION})[\w.-]*(?:@|$)"),
)


def version_findings(ray_version: YamlValue, groups: Sequence[NodeGroup]) -> Iterator[Finding]:
    """Compare each image's version with rayVersion.

    Where rayVersion names no release, they are compared with the first image that does.
    """
    images = {group.name: group.pod.ray.section["image"] for group in groups}
    tags = {name: tag for name, image in images.items() if (tag := _ray_version(image.text()))}
    stated = re.match(r"v?([0-9]+\.[0-9]+(?:\.[0-9]+)?)", ray_version.text())
    for tag in dict.fromkeys(tags.values()):
        names = [name for name in tags if tags[name] == tag]
        found = f"the image in {' and '.join(names)} has the tag {tag}"
        if images[names[0]].defaulted:
            found += " (a default of today's chart)"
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
    for pattern in _RAY_TAGS:
        if match := pattern.search(image):
            return match[1]
    return None
