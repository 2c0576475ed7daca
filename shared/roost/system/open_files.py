"""Raises the limit on how many files and sockets a service's process may have open."""

import contextlib
import resource

_MAX_OPEN_FILES = 65_536


def raise_open_file_limit() -> None:
    """Raise this process's soft limit on open files, as far as is allowed and useful.

    The usual limit is 1,024, which a GCS's nodes or a raylet's workers soon use up.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
