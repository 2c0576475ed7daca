"""Keeps the items of a streaming generator at its owner, from when they are yielded until read.

It also paces the generator, which could otherwise outrun its reader or the network. The worker asks
for capacity every few hundred items, and the answer waits while too many are unread.
"""

from collections import deque
from collections.abc import Callable

from roost import protocol as p
from roost.protocol import ObjectId, Value
from roost_raylet.objects.table import ObjectTable, Producer

# A generator pauses at either of these, whatever its options say. Blobs have their own cap.
MAX_UNREAD_ITEMS = 1_000_000
MAX_UNREAD_BYTES = 2**30


class Stream:
    """One generator's unread items, and after them one object that has no value yet.

    The reader waits for that object, which becomes the next item or the end of the stream. So
    `get`, `wait`, `cancel` and `why` treat a stream's next item like any other object.
    """

    outlasts_references = False

    def __init__(
        self,
        task_id: ObjectId,
        yields: p.Yields,
        producer: Producer,
        objects: ObjectTable,
        remove_refs: Callable[[list[ObjectId]], None],
        on_full: Callable[[], None],
    ) -> None:
        self._task_id = task_id
        self._max_unread = min(yields.max_unread or MAX_UNREAD_ITEMS, MAX_UNREAD_ITEMS)
        self._producer = producer
        self._objects = objects
        self._remove_refs = remove_refs
        self._on_full: Callable[[], None] | None = on_full
        self._read = 0
        self._unread_sizes: deque[int] = deque()
        self._unread_bytes = 0
        self._dropped = False
        self._pausing = True
        # The requests for capacity that wait for the reader: one for each try, at most.
        self._paused: list[tuple[int, Callable[[p.StreamCapacity], None]]] = []
        objects.create(p.stream_id(task_id), self)
        objects.create(self.next_id, producer)

    @property
    def count(self) -> int:
        return self._read + len(self._unread_sizes)

    @property
    def next_id(self) -> ObjectId:
        return p.item_id(self._task_id, self.count)

    def add(self, index: int, value: Value) -> bool:
        """Append an item. Return False if nobody will read it, or the stream has had it already.

        A retry yields the same items again from index 0.
        """
        if self._dropped or index != self.count:
            return False
        item = self.next_id
        self._unread_sizes.append(len(value.data))
        self._unread_bytes += len(value.data)
        self._objects.create(self.next_id, self._producer)
        self._objects.fulfil(item, value)
        return True

    def end(self) -> None:
        self.stop_pausing()
        if not self._dropped:
            self._objects.fulfil(self.next_id, p.END_OF_STREAM)

    def read(self, count: int) -> None:
        """Remove the stream's references to the first `count` items, which the reader has taken."""
        while self._read < count and self._unread_sizes:
            self._objects.remove_refs([p.item_id(self._task_id, self._read)])
            self._unread_bytes -= self._unread_sizes.popleft()
            self._read += 1
        self._review_paused()

    def on_freed(self) -> None:
        """Free the unread items and refuse later ones, as the reader has dropped the stream."""
        self._dropped = True
        self.stop_pausing()
        self._remove_refs([p.item_id(self._task_id, n) for n in range(self._read, self.count + 1)])

    def stop_pausing(self) -> None:
        """Let the generator run on, as it is ending or nobody will read its items."""
        self._pausing = False
        self._review_paused()

    def await_capacity(self, index: int, reply: Callable[[p.StreamCapacity], None]) -> None:
        """Once item `index` may be yielded, reply with how many items may be in all."""
        window = index + p.WINDOW_ITEMS
        if not self._pausing:
            reply(p.StreamCapacity(window))
        elif index < self._limit():
            reply(p.StreamCapacity(min(window, self._limit())))
        else:
            self._paused.append((index, reply))
            full = len(self._unread_sizes) >= MAX_UNREAD_ITEMS
            if self._on_full and (full or self._unread_bytes >= MAX_UNREAD_BYTES):
                self._on_full()
                self._on_full = None

    def _review_paused(self) -> None:
        paused, self._paused = self._paused, []
        for index, reply in paused:
            self.await_capacity(index, reply)

    def _limit(self) -> int:
        if self._unread_bytes >= MAX_UNREAD_BYTES:
            return self.count
        return self._read + self._max_unread
