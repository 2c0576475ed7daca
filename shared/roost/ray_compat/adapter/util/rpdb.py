"""Ray's debugger, which is always off."""

__all__ = ["_is_ray_debugger_post_mortem_enabled"]


def _is_ray_debugger_post_mortem_enabled() -> bool:
    return False
