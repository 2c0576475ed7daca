"""Reads whether the user wants TLS, for a cluster that starts and for a process that joins one."""

import os

from roost.system.errors import TlsError

USE_TLS_VARIABLE = "ROOST_USE_TLS"


def asked_for(flag: bool | None = None) -> bool | None:
    """Return whether the user wants TLS, by a flag or else the variable. None is no answer."""
    text = os.environ.get(USE_TLS_VARIABLE, "").strip()
    if text not in ("", "0", "1"):
        raise TlsError(f"{USE_TLS_VARIABLE} must be 0 or 1, not {text!r}")
    if flag is False and text == "1":
        raise TlsError(f"TLS is turned off, but {USE_TLS_VARIABLE} is 1: unset it, or leave TLS on")
    return text == "1" if flag is None and text else flag
