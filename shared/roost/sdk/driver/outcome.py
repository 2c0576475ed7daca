"""Works out whether a driver is ending in failure, so that its job can say why.

Python tells an exit handler of an uncaught exception, but not of the exit status. So `init` wraps
`sys.exit`, to note its argument.
"""

import contextlib
import copyreg
import functools
import opcode
import pkgutil
import sys
import threading
import traceback
from types import BuiltinFunctionType, FrameType
from typing import Any, NoReturn

from roost.core.model.causes import exit_cause
from roost.core.model.phrases import exception_of
from roost.internal.causes_pb2 import Cause
from roost.protocol.wire import printable
from roost.sdk.client import failures

_ERROR_CHARACTERS, _TRACEBACK_CHARACTERS = 500, 8000


class ExitWatch:
    """Remembers the main thread's last call of `sys.exit`."""

    def __init__(self) -> None:
        self._is_installed = False
        self._status: object = None
        self._outermost: FrameType | None = None

    def start(self) -> None:
        """Forget any earlier call. The wrapper stays for good, as others may have wrapped it."""
        self._status = self._outermost = None
        if self._is_installed:
            return
        self._is_installed, original = True, sys.exit

        # With the original's module and name, the wrapper is pickled as `sys.exit`.
        @functools.wraps(original)
        def exit(status: Any = None, /) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                frame = sys._getframe()
                while frame.f_back:
                    frame = frame.f_back
                self._status, self._outermost = status, frame
            original(status)

        def reduce_builtin(function: Any) -> Any:
            """Pickle would refuse the original, which `from sys import exit` may have kept."""
            if function is original:
                return pkgutil.resolve_name, ("sys:exit",)
            return function.__reduce__()

        sys.exit = exit
        copyreg.pickle(BuiltinFunctionType, reduce_builtin)

    def uncaught(self) -> BaseException | None:
        """Return what is ending this program, or None if it has run to its end."""
        # A prompt goes on after an error, and leaves it there for a debugger.
        error = getattr(sys, "last_value", None)
        if isinstance(error, BaseException) and not hasattr(sys, "ps1"):
            return error
        if frame := self._outermost:
            # The program has caught the SystemExit if its outermost frame went on to return.
            last_step = opcode.opname[frame.f_code.co_code[frame.f_lasti]]
            return None if last_step.startswith("RETURN") else SystemExit(self._status)
        return None


def failure_of(error: BaseException | None) -> Cause | None:
    """Return why a job has failed that ends with this exception, or None if it has not."""
    if error is None or isinstance(error, GeneratorExit):
        return None
    if isinstance(error, SystemExit):
        if not error.code:
            return None
        if isinstance(error.code, int):
            return Cause(code=Cause.DRIVER_EXITED, behind=exit_cause(error.code % 256 or 1))
        return Cause(code=Cause.DRIVER_EXITED, behind=exit_cause(1))
    cause = Cause(code=Cause.DRIVER_RAISED, text=printable(type(error).__name__))
    # Describing an exception runs the user's code, which may raise anything.
    with contextlib.suppress(Exception):
        cause.failed_ids.extend(failures.failed_ids(error))
        line = "".join(traceback.format_exception_only(failures.original_of(error))).strip()
        # A dead actor's error quotes its constructor's traceback, which ends with the cause.
        cause.text = printable(exception_of(line)[:_ERROR_CHARACTERS])
        lines = "".join(traceback.format_exception(error)).rstrip()
        cause.traceback = printable(lines[-_TRACEBACK_CHARACTERS:])
    return cause
