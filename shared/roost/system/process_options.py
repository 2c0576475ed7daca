"""Sets options of this process with Linux's prctl. On other systems it does nothing."""

import ctypes
import sys

SET_PARENT_DEATH_SIGNAL = 1
SET_CHILD_SUBREAPER = 36
# Where Yama's ptrace_scope is 1, only a process's ancestors may read its memory, and besides them
# the one process that it names with this option, and that one's descendants.
SET_TRACER = 0x59616D61

_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def set_process_option(option: int, value: int) -> None:
    """Set an option. One that this kernel lacks is ignored."""
    if _prctl:
        _prctl(option, ctypes.c_ulong(value), 0, 0, 0)
