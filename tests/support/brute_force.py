"""An oracle for placement, which tries every assignment and uses none of the core's code."""

from itertools import product

ONE = 10_000


def holds(resources, labels, shapes):
    """True if one empty node can take all the shapes at once.

    Under ("leases", a limit's key), `resources` may count the leases that the node has already.
    """
    for shape in (shape for shape in shapes if shape.per_node):
        new = sum(each.limit_key == shape.limit_key for each in shapes)
        if resources.get(("leases", shape.limit_key), 0) + new > shape.per_node:
            return False
    if not all(_meets(labels, each) for shape in shapes for each in shape.selector):
        return False
    for name in {name for shape in shapes for name, _ in shape.amounts}:
        amounts = [dict(shape.amounts).get(name, 0) for shape in shapes]
        have = resources.get(name, 0)
        if name == "GPU":
            devices = have if isinstance(have, list) else [ONE] * (have // ONE)
            pieces = [p for a in amounts for p in ([a] if a < ONE else [ONE] * (a // ONE)) if p]
            if not _packs(pieces, devices):
                return False
        elif sum(amounts) > max(have, 0):
            return False
    return True


def _meets(labels, requirement):
    if choices := getattr(requirement, "choices", None):
        return any(all(_meets(labels, each) for each in choice) for choice in choices)
    key, values, negated = requirement
    return (labels.get(key) in values if values else key in labels) != negated


def fits(bundles, strategy, nodes):
    """True if a group can be placed on empty nodes, given as (resources, labels) pairs."""
    for assignment in product(range(len(nodes)), repeat=len(bundles)):
        used = set(assignment)
        if {"STRICT_PACK": 1, "STRICT_SPREAD": len(bundles)}.get(strategy, len(used)) != len(used):
            continue
        shares = {
            n: [b for b, at in zip(bundles, assignment, strict=True) if at == n] for n in used
        }
        if all(holds(*nodes[n], shapes) for n, shapes in shares.items()):
            return True
    return False


def _packs(pieces, devices):
    if not pieces:
        return True
    return any(
        _packs(pieces[1:], [*devices[:i], free - pieces[0], *devices[i + 1 :]])
        for i, free in enumerate(devices)
        if free >= pieces[0]
    )
