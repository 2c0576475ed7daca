"""Sets the title under which `ps` and `top` show a worker, such as `roost::Trainer`."""

import os

from setproctitle import setproctitle

from roost.core.model.escapes import escaped

# Without this, the library's first call takes the memory that /proc/PID/environ shows.
_SPARE_ENVIRONMENT = "SPT_NOENV"


def begin_titles(name: str) -> None:
    """Set the first title. Call it before any variable changes, which can disable the library."""
    was_set = _SPARE_ENVIRONMENT in os.environ
    if not was_set:
        os.environ[_SPARE_ENVIRONMENT] = "1"
    set_title(name)
    if not was_set:
        del os.environ[_SPARE_ENVIRONMENT]


def set_title(name: str) -> None:
    """Set the title. The system cuts it to the length of the process's first command line."""
    setproctitle(f"roost::{escaped(name)}")
