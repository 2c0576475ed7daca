"""Provides the cluster's steady clock, on which every timeout, age and order is measured.

It starts from the date at which the cluster starts, and then only counts: setting a machine's wall
clock does not move it. The leader stores a reading in Redis whenever it renews its leadership. The
other services follow that reading, and the next leader goes on from it.
"""

import os
import socket
import time
import zlib
from pathlib import Path

# A reading from another machine is always a little old, so this clock may be ahead of it. If it is
# ahead by more than this, it is set back.
_MAX_AHEAD_US = 2_000_000
# The leader logs a change of the wall clock's offset once it is this large. A smaller one is not
# worth a batch of its own.
JUMP_MS = 2000


class Clock:
    """One process's view of the cluster's time: its monotonic clock plus a base."""

    def __init__(self) -> None:
        self._base_us = time.time_ns() // 1000 - _monotonic_us()
        self._counter, self._process = _counter_id(), os.urandom(4).hex()
        self._last_reading = ""
        # When a reading was last found to differ from the one before, by `time.monotonic`.
        self.changed_s = float("-inf")

    def now_us(self) -> int:
        return self._base_us + time.monotonic_ns() // 1000

    def now_ms(self) -> int:
        return self.now_us() // 1000

    def date_offset_ms(self) -> int:
        """Return what to add to a steady time to get a date.

        It rounds down, so that no date is in the future.
        """
        return (time.time_ns() // 1000 - self.now_us()) // 1000

    def reading(self) -> str:
        """Return this clock's state as text, which the leader stores and others `follow`."""
        return f"{self.now_us()} {self._base_us} {self._counter} {self._process}"

    def follow(self, reading: str) -> None:
        """Set this clock by the leader's reading.

        On the leader's machine the two then agree exactly. Elsewhere they differ by the reading's
        age, so after a reboot, the time during which the cluster was stopped does not count.
        """
        earlier, self._last_reading = self._last_reading, reading
        read_us, base_us, counter, process = reading.split()
        if reading == earlier or process == self._process:
            return
        if earlier and int(read_us) < int(earlier.split()[0]):
            # Redis has come back behind. A leader that lives stores a later reading soon.
            return
        if earlier:
            self.changed_s = time.monotonic()
        if counter == self._counter:
            self._base_us = int(base_us)
        elif not earlier or not 0 <= self.now_us() - int(read_us) <= _MAX_AHEAD_US:
            self._base_us = int(read_us) - _monotonic_us()

    def advance_to(self, time_ms: int) -> None:
        """Move the clock forward to `time_ms` if it is behind.

        A new leader needs this, as the log may be ahead of the last stored reading.
        """
        self._base_us += max(time_ms * 1000 - self.now_us(), 0)


def wall_ms() -> int:
    """Return the date, for people to read. It can jump either way, so nothing is timed by it."""
    return time.time_ns() // 1_000_000


def _monotonic_us() -> int:
    return time.monotonic_ns() // 1000


def _counter_id() -> str:
    """Return an id that is equal for processes whose monotonic clocks are known to agree."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return os.urandom(8).hex()
    namespace = Path("/proc/self/ns/time")
    identity = boot, namespace.exists() and namespace.readlink(), socket.gethostname()
    return f"{zlib.crc32(repr(identity).encode()):x}"


# The clock of this process. One is enough, as a service belongs to one cluster.
cluster_clock = Clock()


def now_us() -> int:
    """Return the cluster's steady time, fine enough to tell which of two submissions came first."""
    return cluster_clock.now_us()
