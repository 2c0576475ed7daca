"""The private names of Ray's core that its libraries use, built on Roost's SDK.

Each file adds names to the module of Ray's at the same path: this one to `ray`, and
`_private/worker.py` to `ray._private.worker`. It adds those in its `__all__`, ahead of any public
ones that Roost has there. A file is imported only when its module is.

Every worker of an `--as-ray` job loads this file, so it imports next to nothing.
"""

import logging
from importlib import import_module
from typing import Any

from roost.ray_compat import wheel
from roost.sdk.client.refs import ObjectRef as ObjectID

__all__ = ["SCRIPT_MODE", "WORKER_MODE", "ObjectID", "__commit__", "__version__", "logger"]
# These private modules were once public, and packages still reach them as attributes of `ray`.
_ONCE_PUBLIC = ("ray_constants", "state", "worker")
__all__ += _ONCE_PUBLIC

SCRIPT_MODE, WORKER_MODE = 0, 1
logger = logging.getLogger("ray")


def __getattr__(name: str) -> Any:
    if name in _ONCE_PUBLIC:
        return import_module(f"ray._private.{name}")
    if name not in ("__version__", "__commit__"):
        raise AttributeError(name)
    found = wheel.find() or wheel.Wheel("", wheel.API_VERSION, "")
    return found.version if name == "__version__" else found.commit
