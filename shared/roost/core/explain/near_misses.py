"""Words how far each node falls short of a shape that none can hold.

It also guesses what the user meant, such as another spelling or another unit of memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from roost.core.fit.resources import Misfit, Shortfall, copies, fit
from roost.core.model.labels import AnyOf, Requirement
from roost.core.model.phrases import listed
from roost.core.model.quantities import MEMORY, ONE, format_amount, format_amounts
from roost.core.model.shapes import Shape
from roost.core.model.spelling import closest
from roost.core.state.verdicts import EmptyNode

# No real node has less than this, so the file's number must have been meant as GiB or MiB.
_IMPLAUSIBLE_MEMORY = 2**20 * ONE


def gaps(shape: Shape, nodes: Sequence[EmptyNode]) -> str:
    """Say what each node lacks for the shape, the closest first."""
    lacking: dict[str, list[str]] = {}
    for node, misfit in _closest_first(shape, nodes):
        lacks = [_shortfall(shortfall) for shortfall in misfit.shortfalls]
        lacks += [words for each in misfit.unmatched for words in _unmatched(each, node)]
        lacking.setdefault(listed(list(dict.fromkeys(lacks))), []).append(node.name)
    parts = [
        f"{listed(names)} {'has' if len(names) == 1 else 'have'} {lacks}"
        for lacks, names in lacking.items()
    ]
    return listed(parts, "; ", "; ") or "their shares do not fit its devices"


def advice(shape: Shape, nodes: Sequence[EmptyNode]) -> str:
    """Return a change to the request or the file that would let a node hold it, or ""."""
    respelt, changes = _respelt(shape, nodes)
    if changes and any(copies(node.resources, respelt) for node in nodes):
        return f"ask for {listed(changes)}"
    node, misfit = _closest_first(shape, (node for node in nodes if node.usable))[0]
    if any(isinstance(each, AnyOf) for each in misfit.unmatched):
        is_all = not misfit.shortfalls and len(misfit.unmatched) == 1
        return "end its fallback_strategy with an empty label_selector" if is_all else ""
    if misfit.unmatched:
        labels = listed([requirement.key for requirement in misfit.unmatched])
        return "" if misfit.shortfalls else f"drop {labels} from the selector"
    for name, _, usable in misfit.shortfalls:
        if name == MEMORY and 0 < usable < _IMPLAUSIBLE_MEMORY:
            written = format_amount("", usable)
            return f"write the memory of {node.name} as {written}Gi, if {written} bytes is a slip"
    if not all(shortfall.usable for shortfall in misfit.shortfalls):
        return ""
    most = format_amounts((name, usable) for name, _, usable in misfit.shortfalls)
    slip = any(name == MEMORY and need >= 1000 * has for name, need, has in misfit.shortfalls)
    return f"ask for at most {most}" + (" (memory is in bytes)" if slip else "")


def _closest_first(shape: Shape, nodes: Iterable[EmptyNode]) -> list[tuple[EmptyNode, Misfit]]:
    def distance(pair: tuple[EmptyNode, Misfit]) -> float:
        shortfalls, unmatched = pair[1]
        return len(unmatched) + sum(1 - usable / needed for _, needed, usable in shortfalls)

    found = [(node, fit(node.resources, shape)) for node in nodes]
    return sorted(((node, f) for node, f in found if isinstance(f, Misfit)), key=distance)


def _shortfall(shortfall: Shortfall) -> str:
    name, needed, usable = shortfall
    if not usable:
        return f"no {name}"
    return f"{name} {format_amount(name, usable)} ({format_amount(name, needed - usable)} short)"


def _unmatched(requirement: Requirement | AnyOf, node: EmptyNode) -> Iterator[str]:
    """Yield what a node has in place of each label that it fails."""
    labels = node.resources.labels
    for each in chain(*requirement.sufficient) if isinstance(requirement, AnyOf) else [requirement]:
        if not each.matches(labels):
            yield f"{each.key}={labels[each.key]}" if each.key in labels else f"no label {each.key}"


def _respelt(shape: Shape, nodes: Sequence[EmptyNode]) -> tuple[Shape, list[str]]:
    """Return the shape with each unknown name replaced by a similar one, and the changes."""
    changes = []

    def respell(word: str, known: set[str]) -> str:
        if word in known or (meant := closest(word, sorted(known))) is None:
            return word
        changes.append(f"`{meant}` instead of `{word}`")
        return meant

    resources = {name for node in nodes for name in node.resources.amounts}
    labels = {pair for node in nodes for pair in node.resources.labels.items()}
    amounts = {respell(name, resources): units for name, units in shape.amounts}
    selector: list[Requirement | AnyOf] = []
    for requirement in shape.selector:
        if isinstance(requirement, AnyOf):
            selector.append(requirement)
            continue
        key, values, negated = requirement
        if not negated:
            key = respell(key, {known for known, _ in labels})
            known = {value for label, value in labels if label == key}
            values = tuple(respell(value, known) for value in values)
        selector.append(Requirement(key, values, negated))
    return Shape(tuple(sorted(amounts.items())), tuple(selector)), changes
