"""Checks the version of Ray's wheel, as the import hook is about to load one of its libraries."""

import functools
import socket
import sys

from roost.ray_compat import wheel

# The releases whose private names the adapter has. The extra `ray` asks for the same range.
SUPPORTED = ("2.59", "2.60", "2.61")


def requirement(extra: str) -> str:
    """Return what to install for one of Roost's extras. On an index, `roost` is another project."""
    name = "ray" if extra == "ray" else f"ray[{extra}]"
    return f"{name}=={SUPPORTED[-1]}.*"


def check(library: str, drivers_version: str | None) -> None:
    """Warn a driver of a wheel that is not supported, or refuse a worker one unlike its driver's.

    A library pickles its own classes between the two, and another version may misread them in
    silence. `drivers_version` is None in a driver.
    """
    if not (found := wheel.find()):
        return
    if drivers_version is None:
        _warn_if_unsupported(found.version)
    elif drivers_version not in ("", found.version):
        raise ImportError(
            f"{library} cannot load on {socket.gethostname()}, which has Ray {found.version} in "
            f"{found.folder}, as the driver has Ray {drivers_version}: install "
            f"ray=={drivers_version} on every node",
            name=library,
        )


@functools.cache
def _warn_if_unsupported(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in SUPPORTED:
        print(
            f"roost: warning: Ray {version} is installed, and Roost supports the libraries of Ray "
            f"{SUPPORTED[0]} to {SUPPORTED[-1]}. They may fail or give wrong results. "
            f"Install {requirement('ray')} to get a supported version.",
            file=sys.stderr,
        )
