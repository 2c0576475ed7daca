"""Learns which shapes the work that uses devices usually has, from what was asked for lately.

The fold tells it of new demand, and snapshots store it, so every replica knows the same.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from roost.core.model.labels import NODE_ID_LABEL, Requirement
from roost.core.model.quantities import DEVICE_RESOURCES, MAX_AMOUNT, ONE
from roost.core.model.shapes import Shape

# The most requests in a period. The end of one makes the scheduler score its nodes afresh.
LONGEST_PERIOD = 2048
# The most requests that are counted for one event, so that one large backlog does not hide others.
_MOST_AT_ONCE = 64


@dataclass(slots=True)
class UsualShapes:
    """Counts of the shapes that were asked for, in which older requests count less.

    Requests are counted in periods, which double in length so that a new cluster learns fast. Each
    period's end halves the older counts, so they sum to about twice the longest period.
    """

    # As of the last period's end. It is replaced then, and never changed in place.
    counts: dict[Shape, int] = field(default_factory=dict)
    # The current period's requests so far, and how many more will end it.
    recent: Counter[Shape] = field(default_factory=Counter)
    due_in: int = 0

    def note(self, shape: Shape, times: int = 1) -> None:
        """Count requests for a shape, if it uses a device."""
        if times <= 0 or not shape.uses_devices:
            return
        # Neither a choice of labels nor a single node says which kinds of node are in demand.
        plain = (each for each in shape.selector if isinstance(each, Requirement))
        shape = Shape(shape.amounts, tuple(each for each in plain if each.key != NODE_ID_LABEL))
        self.recent[shape] += min(times, _MOST_AT_ONCE)
        self.due_in -= min(times, _MOST_AT_ONCE)
        if self.due_in <= 0:
            self._end_period()

    def note_group(self, bundles: Sequence[Shape], on_one_node: bool) -> None:
        """Count a group's bundles. Whole devices that must be on one node count as one shape."""
        sizes = (n for each in bundles for name, n in each.amounts if name in DEVICE_RESOURCES)
        if on_one_node and min(sizes, default=0) >= ONE:
            total = Counter[str]()
            for bundle in bundles:
                total.update(dict(bundle.amounts))
            amounts = sorted((name, min(units, MAX_AMOUNT * ONE)) for name, units in total.items())
            bundles = [Shape(tuple(amounts), bundles[0].selector)]
        for shape, times in Counter(bundles[:_MOST_AT_ONCE]).items():
            self.note(shape, times)

    def _end_period(self) -> None:
        counts = Counter({shape: count // 2 for shape, count in self.counts.items() if count > 1})
        counts.update(self.recent)
        self.due_in = min(2 * self.recent.total(), LONGEST_PERIOD)
        self.counts, self.recent = dict(counts), Counter()
