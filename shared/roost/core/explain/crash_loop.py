"""Words CRASH_LOOP. The GCS uses it for actors, and a home raylet for its tasks."""

from roost.core.model.phrases import duration, sentence
from roost.core.model.reasons import Wording

_MAX_CAUSE_CHARS = 500


def crash_loop(crashes: int, last_cause: str, next_start_in_ms: int | None) -> Wording:
    """Put CRASH_LOOP in words. `next_start_in_ms` is None while a start is under way."""
    cause = sentence(f"the last time, {last_cause.strip()[-_MAX_CAUSE_CHARS:]}")
    when = "now" if next_start_in_ms is None else f"in {duration(max(next_start_in_ms, 1000))}"
    return Wording(
        f"It has crashed {crashes:,} times in a row. {cause} It restarts {when}.",
        "Mend what makes it crash, or end it. A lower max_restarts or max_retries makes it fail "
        "sooner.",
    )
