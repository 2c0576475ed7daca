"""What a node takes from its process and machine, besides the event loop and `MachineParts`.

The defaults are the real thing. The raylet's simulator passes its own, so a seed repeats only if no
part of a node reads a clock, draws a random number or opens a channel in any other way.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

import grpc

from roost.rpc.channels import open_aio_channel
from roost.system import clock, ids


@dataclass(frozen=True)
class Surroundings:
    """A node's clocks, randomness and network. Its monotonic clock is that of the event loop."""

    # The cluster's steady time.
    now_us: Callable[[], int] = clock.now_us
    # The date, which only goes into records.
    date_s: Callable[[], float] = time.time
    # The CPU time that this thread has used, by which costly work is spaced out.
    cpu_s: Callable[[], float] = time.thread_time
    new_id: Callable[[], str] = ids.new_id
    random: Random = field(default_factory=Random)
    # Opens a channel to the raylet at an address.
    open_channel: Callable[[str], grpc.aio.Channel] = open_aio_channel
