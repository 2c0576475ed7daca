"""Orders the places, which are zones or subnets, in which a node type is launched."""

import math
import time

# For this long, a place where a node type failed to launch is that type's last choice.
LAST_CHOICE_S = 300.0


class CapacityHistory:
    """When each node type last found a place sold out, or got no answer from it."""

    def __init__(self) -> None:
        self._failed_s: dict[tuple[str, str], float] = {}

    def record_failure(self, type_name: str, place: str) -> None:
        self._failed_s[type_name, place] = time.monotonic()

    def rank(self, type_name: str, place: str) -> float:
        """Return the key by which places are sorted, which is the time of the last failure.

        It is -inf for all that have not failed lately, so that those keep their order.
        """
        at_s = self._failed_s.get((type_name, place), -math.inf)
        return at_s if time.monotonic() < at_s + LAST_CHOICE_S else -math.inf


def zone_list(zones: object) -> list[str]:
    """Return the zones of `provider.availability_zone`, which is a list, or text with commas."""
    entries = zones if isinstance(zones, list) else str(zones or "").split(",")
    return [zone for word in entries if (zone := str(word).strip())]
