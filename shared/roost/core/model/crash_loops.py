"""When repeated crashes count as a loop, and how long the next start then waits.

The GCS applies this to actors, and a task's home to tasks. A submitted job has no pause, as each of
its retries follows the loss of a node, but the number of them has a limit.
"""

# A task uses up its default retries before this many crashes, so those retries never wait.
CRASHES_IN_A_LOOP = 4
MAX_JOB_RETRIES = 1000
_FIRST_PAUSE_MS = 250
_LONGEST_PAUSE_MS = 10_000


def restart_pause_ms(crashes: int) -> int:
    """Return the pause after so many crashes in a row. It doubles with each, up to a limit."""
    if crashes < CRASHES_IN_A_LOOP:
        return 0
    return min(_FIRST_PAUSE_MS << min(crashes - CRASHES_IN_A_LOOP, 16), _LONGEST_PAUSE_MS)
