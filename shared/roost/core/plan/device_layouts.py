"""Which device each share on one node takes.

Taking the largest first can strand room: 0.4, 0.4 and four of 0.3 fill two GPUs only as
0.4 + 0.3 + 0.3 on each.
"""

from collections import Counter

from roost.core.fit.group_search import Candidate, Placed, search
from roost.core.fit.resources import Allocation, FreeResources
from roost.core.model.quantities import DEVICE_RESOURCES, ONE
from roost.core.model.shapes import Shape, Strategy

# An allocation for each time that a shape is wanted. They all fit at once.
Layout = dict[Shape, list[Allocation]]

_MAX_PIECES = 128
_STEPS = 3000


def lay_out(free: FreeResources, wanted: Counter[Shape]) -> Layout:
    """Empty if none is found, or if the shares are of one size, so that any order will do."""
    sizes = {
        (name, units)
        for shape in wanted
        for name, units in shape.amounts
        if name in DEVICE_RESOURCES and units < ONE
    }
    layout: Layout = {}
    if len(sizes) > 1 and wanted.total() <= _MAX_PIECES:
        shapes = list(wanted.elements())
        found = search(shapes, Strategy.STRICT_PACK, [Candidate(free)], max_steps=_STEPS)
        if isinstance(found, Placed):
            for shape, location in zip(shapes, found.locations, strict=True):
                layout.setdefault(shape, []).append(location.allocation)
    return layout
