"""The cluster's steady clock, on which every timeout, age and order is measured.

It starts at the date when the cluster does, and then only counts: setting a machine's wall clock
does not move it. The leader stores a reading in Redis whenever it renews its lead. The other
services follow that reading, and the next leader goes on from it.
"""

import os
import socket
import time
import zlib
from pathlib import Path

# A reading from another machine is always a little old. Further ahead of it than this is wrong.
_MOST_AHEAD_US = 2_000_000
# A smaller step of the wall clock is not worth a batch of its own.
JUMP_MS = 2000


class Clock:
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
        """What turns a steady time into a date. It rounds down, so no date is in the future."""
        return (time.time_ns() // 1000 - self.now_us()) // 1000

    def reading(self) -> str:
        """For the leader to store."""
        return f"{self.now_us()} {self._base_us} {self._counter} {self._process}"

    def follow(self, reading: str) -> None:
        """Agree with the leader: exactly on its machine, and elsewhere but for the reading's age.

        So after a reboot, the time during which the cluster was stopped does not count.
        """
        earlier, self._last_reading = self._last_reading, reading
        read_us, base_us, counter, process = reading.split()
        if reading == earlier or process == self._process:
            return
        if earlier:
            self.changed_s = time.monotonic()
        if counter == self._counter:
            self._base_us = int(base_us)
        elif not (earlier and 0 <= self.now_us() - int(read_us) <= _MOST_AHEAD_US):
            self._base_us = int(read_us) - _monotonic_us()

    def advance_to(self, time_ms: int) -> None:
        """The log may be ahead of the last stored reading."""
        self._base_us += max(time_ms * 1000 - self.now_us(), 0)


def wall_ms() -> int:
    """The date, for people to read. It can jump either way, so nothing is timed by it."""
    return time.time_ns() // 1_000_000


def _monotonic_us() -> int:
    return time.monotonic_ns() // 1000


def _counter_id() -> str:
    """Equal for processes whose monotonic clocks are known to agree."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return os.urandom(8).hex()
    namespace = Path("/proc/self/ns/time")
    place = boot, namespace.exists() and namespace.readlink(), socket.gethostname()
    return f"{zlib.crc32(repr(place).encode()):x}"


# This process's. A service belongs to one cluster.
cluster_clock = Clock()
