"""Translates Ray's resource requests into Roost's shapes and bundles.

Ray spells membership of a bundle into resource names, as in `CPU_group_0_<group id>`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from roost.core.model.quantities import ONE, to_units
from roost.core.model.shapes import ANY_BUNDLE, Shape
from roost.core.state.demands import BundleKey
from roost.internal.ray import wire_pb2 as ray

Amounts = dict[str, int]

# Every node has one resource with this prefix, named for its address.
NODE_RESOURCE = "node:"

_IN_GROUP = re.compile(r"(.+)_group_(?:([0-9]{1,9})_)?([0-9a-f]{36})", re.DOTALL)
# Every bundle has some of this, so that work with no needs can still be tied to it.
_MARKER = "bundle"
# Every node has 1 of any resource with this prefix, and none reports it.
_IMPLICIT = "node:__internal_implicit_resource_"
# Ray's number for a selector's "not in" operator.
_NOT_IN = 2


class Wanted(NamedTuple):
    """What one lease asks for, and the bundle that it must come from, if any."""

    shape: Shape
    bundle: BundleKey | None


def by_bundle(amounts: Mapping[str, float]) -> dict[BundleKey | None, Amounts]:
    """Split amounts by the bundle that their names spell, and convert them to units.

    The node's own are under None, and a group's sums over its bundles under `ANY_BUNDLE`.
    """
    parts: dict[BundleKey | None, Amounts] = {None: {}}
    for spelt, amount in sorted(amounts.items()):
        name, bundle = plain_name(spelt)
        part = parts.setdefault(bundle, {})
        # What is available dips below zero when a blocked task takes its CPU back.
        if name and amount >= 1 / ONE:
            part[name] = to_units(amount, name)
    return parts


def plain_name(spelt: str) -> tuple[str, BundleKey | None]:
    """Split one of Ray's resource names into the plain name and the bundle.

    The name is empty for a resource that stands for no capacity.
    """
    if (match := _IN_GROUP.fullmatch(spelt)) is None:
        return "" if spelt.startswith(_IMPLICIT) else spelt, None
    name, index, group_id = match.groups()
    bundle = BundleKey(group_id, ANY_BUNDLE if index is None else int(index))
    return "" if name == _MARKER else name, bundle


def of_one_lease(amounts: Mapping[str, float]) -> tuple[Amounts, BundleKey | None]:
    """Return a lease's amounts and its bundle.

    A lease in a bundle names each amount twice: in the bundle, and in the group's sum.
    """
    parts = by_bundle(amounts)
    merged = {name: units for part in parts.values() for name, units in part.items()}
    # Where any bundle would do, Ray may take the marker from one and the resources from another.
    keys = sorted(filter(None, parts), key=lambda key: (bool(parts[key]), key.position))
    return merged, keys[-1] if keys else None


def wanted(asker: ray.Request | ray.Task.Spec | ray.Actor) -> Wanted:
    """Return what a request, a task or an actor asks for. Raises InvalidInput if Roost cannot."""
    if isinstance(asker, ray.Request):
        own, *fallbacks = [_selector_text(each) for each in asker.selectors] or [{}]
    else:
        own = dict(asker.selector)
        fallbacks = [_selector_text(each.selector) for each in asker.fallbacks.options]
    merged, bundle = of_one_lease(asker.amounts)
    return Wanted(Shape.of(merged, own).with_fallbacks(fallbacks), bundle)


def _selector_text(selector: ray.Selector) -> dict[str, str]:
    return {
        each.key: f"{'!in' if each.operator == _NOT_IN else 'in'}({','.join(each.values)})"
        for each in selector.requirements
    }


def unmodelled_constraint(request: ray.Request) -> str:
    """Name a constraint of the request that Ray places by and Roost cannot, if it has one."""
    if any(name.startswith(_IMPLICIT) for name in request.amounts):
        return "a limit for each node, such as Serve's max_replicas_per_node"
    return ""


def bundles_of(gang: ray.Gang) -> Sequence[ray.Request]:
    """Return the unplaced bundles of a waiting group, without its fallbacks."""
    return gang.options[0].bundles if gang.options else gang.bundles


def gang_details(gang: ray.Gang) -> tuple[str, str]:
    """Return the id and the strategy of the waiting group."""
    group_id, _, rest = gang.details.partition(":")
    return group_id, rest.partition("|")[0]
