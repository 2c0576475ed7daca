"""Ray's requests in Roost's terms. Ray spells membership of a bundle into resource names."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from roost.core.model.quantities import ONE, to_units
from roost.core.model.shapes import ANY_BUNDLE, Shape
from roost.core.state.demands import BundleKey
from roost.internal.ray import wire_pb2 as ray

Amounts = dict[str, int]

# Every node has its own, named for its address.
NODE_RESOURCE = "node:"

_IN_GROUP = re.compile(r"(.+)_group_(?:([0-9]{1,9})_)?([0-9a-f]{36})", re.DOTALL)
# Every bundle has some of this, so that work with no needs can still be tied to it.
_MARKER = "bundle"
# Every node has one of these for the asking, and none reports them.
_IMPLICIT = "node:__internal_implicit_resource_"
_NOT_IN = 2


class Wanted(NamedTuple):
    shape: Shape
    bundle: BundleKey | None


def by_bundle(amounts: Mapping[str, float]) -> dict[BundleKey | None, Amounts]:
    """The node's own are under None, and a group's sums over its bundles under `ANY_BUNDLE`."""
    parts: dict[BundleKey | None, Amounts] = {None: {}}
    for spelt, amount in sorted(amounts.items()):
        name, bundle = plain_name(spelt)
        part = parts.setdefault(bundle, {})
        # What is available dips below zero when a blocked task takes its CPU back.
        if name and amount >= 1 / ONE:
            part[name] = to_units(amount, name)
    return parts


def plain_name(spelt: str) -> tuple[str, BundleKey | None]:
    """The name is empty for a resource that stands for no capacity."""
    if (match := _IN_GROUP.fullmatch(spelt)) is None:
        return "" if spelt.startswith(_IMPLICIT) else spelt, None
    name, index, group_id = match.groups()
    bundle = BundleKey(group_id, ANY_BUNDLE if index is None else int(index))
    return "" if name == _MARKER else name, bundle


def of_one_lease(amounts: Mapping[str, float]) -> tuple[Amounts, BundleKey | None]:
    """A lease in a bundle names each amount twice: in the bundle, and in the group's sum."""
    parts = by_bundle(amounts)
    merged = {name: units for part in parts.values() for name, units in part.items()}
    # Where any bundle would do, Ray may take the marker from one and the resources from another.
    keys = sorted(filter(None, parts), key=lambda key: (bool(parts[key]), key.position))
    return merged, keys[-1] if keys else None


def wanted(amounts: Mapping[str, float], selector: Mapping[str, str]) -> Wanted:
    merged, bundle = of_one_lease(amounts)
    return Wanted(Shape.of(merged, selector), bundle)


def selector_of(request: ray.Request) -> dict[str, str]:
    return {
        each.key: "!" * (each.operator == _NOT_IN) + f"in({','.join(each.values)})"
        for selector in request.selectors[:1]
        for each in selector.requirements
    }


def doubt_about(request: ray.Request) -> str:
    """What Ray also goes by in placing it, and Roost cannot."""
    if any(name.startswith(_IMPLICIT) for name in request.amounts):
        return "a limit for each node, such as Serve's max_replicas_per_node"
    return "fallback selectors" if len(request.selectors) > 1 else ""


def bundles_of(gang: ray.Gang) -> Sequence[ray.Request]:
    return gang.options[0].bundles if gang.options else gang.bundles


def gang_details(gang: ray.Gang) -> tuple[str, str]:
    """Its group's id and strategy."""
    group_id, _, rest = gang.details.partition(":")
    return group_id, rest.partition("|")[0]
