"""Prepares the errors that users' code raises, so that users see only what concerns them."""

import contextlib
import sys
import traceback

from roost.core.model.escapes import escaped

_OWN_MODULES = ("roost.serve.", "asyncio.", "concurrent.futures.", "importlib")


def hide_own_frames(error: BaseException) -> None:
    """Make the error's traceback start at the user's first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        frames = frames.tb_next
    # Assigning to the attribute would fail for a frozen dataclass.
    BaseException.with_traceback(error, frames)


def print_failure(request: str, error: BaseException) -> None:
    """Put a failed request's traceback in the replica's log.

    It is escaped, because an error often repeats what the client has sent.
    """
    with contextlib.suppress(Exception):
        text = f"{request} failed:\n{''.join(traceback.format_exception(error))}"
        print(escaped(text, keep="\n\t"), end="", file=sys.stderr)


def describe_error(error: BaseException) -> str:
    """Return the error's class and text, or its class alone if asking for the text raises."""
    if isinstance(error, SystemExit):
        return f"it called sys.exit({error.code!r})"
    with contextlib.suppress(BaseException):
        return f"{type(error).__name__}: {error}"
    return type(error).__name__
