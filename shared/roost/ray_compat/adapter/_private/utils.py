"""The few helpers that the libraries take from a module which is mostly for Ray's own services."""

import os

from roost.ray_compat import wheel
from roost.state_dir.folder import ADDRESS, StateDir

__all__ = ["INT32_MAX", "get_ray_doc_version", "is_in_test", "read_ray_address"]

INT32_MAX = 2**31 - 1


def get_ray_doc_version() -> str:
    """Return the part of a link to Ray's manual that picks the wheel's release."""
    return f"releases-{wheel.find_version()}"


def is_in_test() -> bool:
    return "PYTEST_CURRENT_TEST" in os.environ


def read_ray_address(temp_dir: str | None = None) -> str | None:
    """Return the address of the cluster that `init()` would join, or None if it would start one."""
    return StateDir.current().get(ADDRESS) or None
