"""Finds Ray's wheel, and says which of its modules may load on Roost's core.

Nothing here runs until a program asks for such a module, or for the wheel's version.
"""

import logging
import os
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import NamedTuple

# The release whose API Roost has. It is `ray.__version__` where no wheel is installed.
API_VERSION = "2.60.0"

# The libraries, each with the extra of Roost's that installs what it needs.
LIBRARIES = {
    "ray.air": "train",
    "ray.data": "data",
    "ray.rllib": "rllib",
    "ray.train": "train",
    "ray.tune": "tune",
    "ray.util.collective": "ray",
    "ray.util.dask": "ray",
    "ray.util.joblib": "ray",
    "ray.util.multiprocessing": "ray",
}
# The plain Python that the libraries share with Ray's core.
HELPERS = (
    "ray._common.constants",
    "ray._common.deprecation",
    "ray._common.filters",
    "ray._common.formatters",
    "ray._common.logging_constants",
    "ray._common.network_utils",
    "ray._common.observability.annotation",
    "ray._common.pydantic_compat",
    "ray._common.retry",
    "ray._common.serialization",
    "ray._common.utils",
    "ray._private.accelerators",
    "ray._private.arrow_serialization",
    "ray._private.auto_init_hook",
    "ray._private.client_mode_hook",
    "ray._private.dict",
    "ray._private.event.export_event_logger",
    "ray._private.log",
    "ray._private.protobuf_compat",
    "ray._private.ray_constants",
    "ray._private.ray_logging",
    "ray._private.thirdparty",
    "ray._version",
    "ray.core.generated",
    "ray.dashboard.modules.metrics.dashboards",
    "ray.experimental.tqdm_ray",
    "ray.util.actor_group",
    "ray.util.annotations",
    "ray.util.common",
    "ray.util.debug",
    "ray.util.iter",
    "ray.util.iter_metrics",
    "ray.util.timer",
    "ray.util.tpu",
    "ray.widgets",
)
# Each of these loads from the wheel, and so does every module inside it.
ALLOWED = frozenset((*LIBRARIES, *HELPERS))


class Wheel(NamedTuple):
    """An installed wheel of Ray's. `folder` is that of its package `ray`."""

    folder: str
    version: str
    commit: str


# The wheel whose modules this process has begun to load.
_in_use: Wheel | None = None


def find() -> Wheel | None:
    """Return the wheel that `import ray` would load without Roost, or None."""
    if _in_use:
        return _in_use
    for entry in sys.path:
        folder = os.path.abspath(os.path.join(entry, "ray"))
        try:
            with open(os.path.join(folder, "_version.py"), encoding="utf-8") as file:
                stated = dict(re.findall(r'^(\w+) = "(.*)"', file.read(), re.MULTILINE))
        except (OSError, ValueError):
            continue
        if "version" in stated:
            return Wheel(folder, stated["version"], stated.get("commit", ""))
    return None


def find_version() -> str:
    """Return the version of that wheel, or "" if there is none."""
    return wheel.version if (wheel := find()) else ""


def allowed_root(name: str) -> str | None:
    """Return the entry of `ALLOWED` that is this module or holds it, or None."""
    while name and name not in ALLOWED:
        name = name.rpartition(".")[0]
    return name or None


def holds_allowed(name: str) -> bool:
    """True if this package has an allowed module somewhere inside it."""
    return any(allowed.startswith(f"{name}.") for allowed in ALLOWED)


def find_spec(name: str) -> ModuleSpec | None:
    """Return the spec of an allowed module, or None if there is no wheel or it lacks the module."""
    if not (wheel := find()):
        return None
    return PathFinder.find_spec(name, [os.path.join(wheel.folder, *name.split(".")[1:-1])])


def use() -> None:
    """Before the wheel's first module loads, do what that expects of the wheel's `__init__`."""
    global _in_use
    if _in_use or not (wheel := find()):
        return
    _in_use = wheel
    # The wheel brings some packages along. They go last, so that they replace none of Roost's.
    sys.path.append(os.path.join(wheel.folder, "thirdparty_files"))
    logging.getLogger("ray.rllib").setLevel(logging.WARNING)
