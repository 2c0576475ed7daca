"""A failed call to a cloud, with a kind to branch on and a fix for the user."""

import re
from enum import Enum, auto

from roost_autoscaler.providers.interface import ProviderError

CONFIG_FIX = "Correct the type's node_config"

_MAX_QUOTED_CHARS = 400
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")


class ErrorKind(Enum):
    """What an error means for the caller, and so whether it retries, moves on or fails."""

    # The subnet or zone has no capacity, and another may.
    NO_CAPACITY = auto()
    THROTTLED = auto()
    # The request may or may not have had its effect.
    UNANSWERED = auto()
    # The machine is too new or too busy for this call, which will work later.
    NOT_READY = auto()
    NOT_FOUND = auto()
    # An earlier launch had this client token or name, and cannot be repeated.
    ALREADY_USED = auto()
    DRY_RUN_PASSED = auto()
    CREDENTIALS = auto()
    REFUSED = auto()


class CloudError(ProviderError):
    """A failed call to a cloud. `problem` is its message without the fix."""

    def __init__(self, kind: ErrorKind, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. {fix}")
        self.kind, self.problem = kind, problem


def quoted(message: str) -> str:
    """Return a cloud's words without a URL's password, and short enough that a fix can follow."""
    return " ".join(_URL_PASSWORD.sub("", message).split())[:_MAX_QUOTED_CHARS].rstrip(".")
