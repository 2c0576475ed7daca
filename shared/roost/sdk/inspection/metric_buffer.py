"""Collects the metrics that this process records, and sends the changes to its raylet.

They go within a second, and before the result of a call that recorded any, since a worker may be
killed as soon as that has arrived.
"""

import contextlib
import os
import threading
import time

from msgspec import msgpack

from roost import protocol as p
from roost.exceptions import RaySystemError
from roost.metrics.table import Labels, MetricFamily, MetricTable
from roost.sdk.client.runtime import process

_SEND_AFTER_S = 1.0


class MetricBuffer:
    """The changes that this process has yet to send. Any thread may call it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child must not send its parent's changes a second time."""
        # True if the changes should go before the result of the running call.
        self.is_due = False
        self._changes = MetricTable()
        # A signal handler or a finaliser may record in the middle of another record.
        self._lock = threading.RLock()
        # Keeps a gauge's values in order. Whoever records never waits for a send.
        self._sending = threading.RLock()
        self._has_timer = False

    def record(self, family: MetricFamily, labels: Labels, value: float, *, is_due: bool) -> None:
        with self._lock:
            self._changes.record(family, labels, value)
            self.is_due |= is_due
            if not self._has_timer:
                self._has_timer = True
                # An interpreter that is exiting starts no thread.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=self._run, name="roost-metrics", daemon=True).start()

    def flush(self) -> None:
        """Send the changes. While there is no link to send them on, they keep adding up."""
        session = process.session
        if not (self._changes or self.is_due):
            return
        if session is None or session.ended is not None or session.is_quiet:
            return
        with self._sending, contextlib.suppress(RaySystemError):
            with self._lock:
                changes, self._changes = self._changes, MetricTable()
            if changes:
                session.send(p.MetricsChanged(msgpack.encode(changes.contents())))
            # Only now, or a call's result could overtake the changes that another thread sends.
            with self._lock:
                self.is_due &= bool(self._changes)

    def _run(self) -> None:
        """Send the changes each second, until there are none."""
        while True:
            time.sleep(_SEND_AFTER_S)
            with self._lock:
                if not self._changes:
                    self._has_timer = False
                    return
            self.flush()


metric_buffer = MetricBuffer()
os.register_at_fork(after_in_child=metric_buffer.reset)
