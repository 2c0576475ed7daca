"""The hook by which a call that needs a session reaches `init`, which is in a higher layer.

`roost.sdk` sets it, and `runtime.session` calls it. This module imports nothing of Roost's, so
setting the hook costs nothing in a process that never connects.
"""

from collections.abc import Callable

# Connects this process as `init()` with no arguments does, unless it is connected already.
connect: Callable[[], None]
# `init` calls each of these once it has begun a job. Ray's libraries add theirs.
after_init: list[Callable[[], None]] = []
