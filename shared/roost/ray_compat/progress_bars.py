"""Draws workers' progress bars in the driver.

In a worker, a bar of `ray.experimental.tqdm_ray` prints its state as a line of JSON. The driver
passes such lines to that module's manager, which draws the bars of all workers together.
"""

import contextlib
import json
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

_MODULE = "ray.experimental.tqdm_ray"
_MARK = "__ray_tqdm_magic_token__"


@contextlib.contextmanager
def around_output(text: str) -> Iterator[str | None]:
    """Draw the bars in a worker's output, and hide all bars while the block prints the rest."""
    rest: str | None = text
    if _MARK in text:
        lines = [line for line in text.split("\n") if not (_MARK in line and _draw(line))]
        rest = "\n".join(lines) if lines else None
    manager: Any = getattr(sys.modules.get(_MODULE), "_manager", None)
    if manager is None or rest is None:
        yield rest
        return
    with contextlib.suppress(Exception):
        manager.hide_bars()
    yield rest
    with contextlib.suppress(Exception):
        manager.unhide_bars()


def _draw(line: str) -> bool:
    """Update a bar. Return False if that fails, as when other output broke into the line."""
    try:
        import_module(_MODULE).instance().process_state_update(json.loads(line))
    except Exception:
        return False
    return True
