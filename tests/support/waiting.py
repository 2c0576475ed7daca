"""Waits for a condition, so that no test needs a fixed sleep."""

import inspect
import time


def wait_until(condition, timeout_s=30.0, interval_s=0.05):
    """Poll `condition`, and return its first true result. Fail the test after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still {result!r} after {timeout_s} s: {_source(condition)}")
        time.sleep(interval_s)
    return result


def _source(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
