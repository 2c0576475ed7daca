"""Reads how long a driver, or a command that follows a job, may take to reconnect."""

import contextlib
import os

from roost.core.model.errors import InvalidInput

GRACE_VARIABLE = "ROOST_RECONNECT_GRACE_S"
_RAY_VARIABLE = "RAY_CLIENT_RECONNECT_GRACE_PERIOD"
_DEFAULT_S = 30.0
_MAX_S = 7 * 24 * 3600


def reconnect_grace_s() -> float:
    """Return the grace period that the environment sets, or the default. Raises InvalidInput."""
    for variable in (GRACE_VARIABLE, _RAY_VARIABLE):
        if text := os.environ.get(variable, "").strip():
            with contextlib.suppress(ValueError):
                if 0 <= float(text) <= _MAX_S:
                    return float(text)
            raise InvalidInput(
                f"{variable} must be a number of seconds from 0 to {_MAX_S:,}, not {text!r}"
            )
    return _DEFAULT_S
