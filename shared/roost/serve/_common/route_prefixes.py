"""Checks an application's `route_prefix`, and names the paths that the proxy keeps for itself."""

import re

from roost.core.model.escapes import escaped

ROUTES_PATH, HEALTH_PATH = "/-/routes", "/-/healthz"
MAX_PREFIX_CHARS = 1024


def checked_route_prefix(prefix: object) -> str | None:
    """Return the prefix if it is valid. None is valid: only handles reach such an application."""
    if prefix is None:
        return None
    if not isinstance(prefix, str):
        raise TypeError(f"route_prefix must be a str or None, not {prefix!r}")
    if len(prefix) > MAX_PREFIX_CHARS:
        raise ValueError(
            f"route_prefix is longer than the limit of {MAX_PREFIX_CHARS:,} characters"
        )
    if not prefix.startswith("/"):
        raise ValueError(f"route_prefix {prefix!r} must start with '/'")
    if prefix != "/" and prefix.endswith("/"):
        raise ValueError(f"route_prefix {prefix!r} must not end with '/'")
    if found := re.search(r"[{}?#]", prefix):
        raise ValueError(f"route_prefix {prefix!r} is a plain path, so it cannot hold {found[0]!r}")
    if escaped(prefix) != prefix:
        raise ValueError(f"route_prefix {prefix!r} cannot hold control characters")
    if prefix in (ROUTES_PATH, HEALTH_PATH):
        raise ValueError(f"route_prefix {prefix!r} is the proxy's own")
    return prefix
