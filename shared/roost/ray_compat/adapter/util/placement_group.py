"""A check of Ray's on placement groups, which Train's first API uses."""

from roost.core.fit.resources import check_fits_group
from roost.core.model.errors import InvalidInput
from roost.core.model.shapes import ANY_BUNDLE, Shape

__all__ = ["_valid_resource_shape"]


def _valid_resource_shape(
    resources: dict[str, float], bundle_specs: list[dict[str, float]]
) -> bool:
    """True if the resources fit in one of the bundles."""
    try:
        check_fits_group(Shape.parse(resources), list(map(Shape.parse, bundle_specs)), ANY_BUNDLE)
    except InvalidInput:
        return False
    return True
