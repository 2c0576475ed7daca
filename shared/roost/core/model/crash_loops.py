"""When repeated crashes count as a loop, and how long the next start then waits.

The GCS applies this to actors, and a task's home to tasks.
"""

from roost.core.model.phrases import duration, sentence
from roost.core.model.reasons import Wording

# A task's default retries are all used before this, so they never wait.
CRASHES_IN_A_LOOP = 4
_FIRST_PAUSE_MS = 250
_LONGEST_PAUSE_MS = 10_000
_MAX_CAUSE_CHARS = 500


def restart_pause_ms(crashes: int) -> int:
    """Return the pause after so many crashes in a row. It doubles with each, up to a limit."""
    if crashes < CRASHES_IN_A_LOOP:
        return 0
    return min(_FIRST_PAUSE_MS << min(crashes - CRASHES_IN_A_LOOP, 16), _LONGEST_PAUSE_MS)


def crash_loop(crashes: int, last_cause: str, next_start_in_ms: int | None) -> Wording:
    """Put CRASH_LOOP in words. `next_start_in_ms` is None while a start is under way."""
    cause = sentence(f"the last time, {last_cause.strip()[-_MAX_CAUSE_CHARS:]}")
    when = "now" if next_start_in_ms is None else f"in {duration(max(next_start_in_ms, 1000))}"
    return Wording(
        f"It has crashed {crashes:,} times in a row. {cause} It restarts {when}.",
        "Mend what makes it crash, or end it. A lower max_restarts or max_retries makes it fail "
        "sooner.",
    )
