"""Turns the checked `pip` or `uv` entry of a runtime environment into `Packages`, and back.

A node's installer also calls it, to read in the files that only an entry's lines name.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from roost.config.requirements import CONSTRAINTS, FIND_LINKS, OPTIONS, RequirementsReader
from roost.protocol.environments import Packages


def to_packages(tool: str, entry: Mapping[str, Any]) -> Packages | None:
    """Return what a node installs for a checked entry, or None if that lists nothing."""
    if not (lines := entry["packages"]):
        return None
    pinned = [f"pip{entry['pip_version']}"] if "pip_version" in entry else []
    options = tuple(entry.get(OPTIONS[tool], ()))
    check, constraints = entry.get(f"{tool}_check", False), tuple(entry.get(CONSTRAINTS, ()))
    return Packages(tool, (*lines, *pinned), options, check, constraints)


def to_entry(packages: Packages) -> dict[str, Any]:
    """Return an entry that asks for these packages, for the runtime context to show."""
    entry = {"packages": list(packages.requirements), f"{packages.tool}_check": packages.check}
    if packages.options:
        entry[OPTIONS[packages.tool]] = list(packages.options)
    if packages.constraints:
        entry[CONSTRAINTS] = list(packages.constraints)
    return entry


def with_included(packages: Packages, cwd: str, variables: Mapping[str, str]) -> Packages:
    """Return the packages with the files that their `-r` and `-c` lines name read in.

    A node calls it, as those files are there, so that the options inside them can be seen. A `-f`
    line whose folder the node lacks is dropped with a warning.
    """
    reader = RequirementsReader(variables)
    reader.add(packages.requirements, Path(cwd), reader.requirements)
    reader.add(packages.constraints, Path(cwd), reader.constraints)
    lines = []
    for line in dict.fromkeys(reader.requirements):
        links = FIND_LINKS.fullmatch(line)
        if links and not os.path.exists(Path(cwd, links["path"]).expanduser()):
            print(f"warning: {line} is passed over, as this node has no such folder", flush=True)
        else:
            lines.append(line)
    return replace(packages, requirements=tuple(lines), constraints=tuple(reader.constraints))
