"""What a preempted actor does: it begins no more calls, and leaves once those that run have ended.

So no call changes its state after its clean-up has saved that. The calls that were kept back go to
its next incarnation, or begin here after all if the preemption is called off.
"""

from collections.abc import Callable

from roost import protocol as p
from roost.sdk.client.runtime import process


class KeptCalls:
    """The calls that are kept back. `wake` has the worker's main thread look at them."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        # The ids of the calls that have begun, and have not been answered.
        self.running: set[p.ObjectId] = set()
        self._runs: list[p.Run] = []

    def keeps(self, run: p.Run) -> bool:
        """Keep a call back if it must not begin now. This runs on the call's own thread."""
        # It is added before the check, so that a warning in between finds it running.
        self.running.add(run.task.id)
        if not (self._runs or process.is_preempted):
            return False
        self.running.discard(run.task.id)
        self._runs.append(run)
        self._wake()
        return True

    def on_stopped(self, task: p.Task) -> None:
        """Note that a call has been answered or set aside. The actor may be able to leave now."""
        self.running.discard(task.id)
        if process.is_preempted:
            self._wake()

    def release(self) -> list[p.Run]:
        """Remove and return the calls, in their order. Other threads may add some meanwhile."""
        return [self._runs.pop(0) for _ in range(len(self._runs))]
