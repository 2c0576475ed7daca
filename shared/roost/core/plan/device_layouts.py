"""Chooses which device each share takes, when shares of several sizes go on one node.

Taking the largest first can strand capacity: 0.4, 0.4 and four of 0.3 fill two GPUs only as 0.4 +
0.3 + 0.3 on each. So the node's shapes are searched as one STRICT_PACK group.
"""

from collections import Counter

from roost.core.fit.group_search import Candidate, Placed, search
from roost.core.fit.resources import Allocation, FreeResources
from roost.core.model.quantities import DEVICE_RESOURCES, ONE
from roost.core.model.shapes import Shape, Strategy

# An allocation for each copy of each shape. They all fit at once.
Layout = dict[Shape, list[Allocation]]

_MAX_PIECES = 128
_MAX_STEPS = 3000


def lay_out(free: FreeResources, wanted: Counter[Shape]) -> Layout:
    """Return a layout of the wanted shapes on one node.

    It is empty if none is found, or if the shares are all of one size, so that any order will do.
    """
    sizes = {
        (name, units)
        for shape in wanted
        for name, units in shape.amounts
        if name in DEVICE_RESOURCES and units < ONE
    }
    layout: Layout = {}
    if len(sizes) > 1 and wanted.total() <= _MAX_PIECES:
        shapes = list(wanted.elements())
        found = search(shapes, Strategy.STRICT_PACK, [Candidate(free)], max_steps=_MAX_STEPS)
        if isinstance(found, Placed):
            for shape, location in zip(shapes, found.locations, strict=True):
                layout.setdefault(shape, []).append(location.allocation)
    return layout
