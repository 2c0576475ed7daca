"""Finds this process's cgroups, v1 or v2, and reads their files. A missing file reads as empty."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup and those above it, as each one's limit applies.

    A container may see only its own cgroup, mounted at the top. The other folders then do not
    exist.
    """
    mount = root / "sys/fs/cgroup"
    for line in read_text(root / "proc/self/cgroup").splitlines():
        # A line is "hierarchy:controllers:path". With cgroup v2 it names no controller.
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers:
            tops = [mount]
        elif controller in controllers.split(","):
            tops = [mount / controllers, mount / controller]
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for top in tops:
            for folder in (own, *own.parents):
                yield top / folder


def read_numbers(file: Path) -> list[int]:
    """Return the numbers in a file, or none if it is missing or says `max`."""
    try:
        return [int(word) for word in read_text(file).split()]
    except ValueError:
        return []


def read_text(file: Path) -> str:
    """Return a file's text, or "" if it cannot be read."""
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
