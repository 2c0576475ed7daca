"""Ray Client, which is never in use: a driver anywhere is an ordinary one to Roost."""

from roost.ray_compat.refusals import StandIn

__all__ = ["ray"]


class _Client(StandIn):
    """Stands for the one client of a process."""

    ray_path = "ray.util.client.ray"

    def is_connected(self) -> bool:
        return False


ray = _Client()
