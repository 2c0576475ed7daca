"""Ray's telemetry. Roost records none and sends none."""

__all__ = ["TagKey", "record_extra_usage_tag", "record_library_usage", "usage_stats_enabled"]


class _TagKeys:
    """Has every key, since each release of Ray adds some."""

    def __getattr__(self, name: str) -> str:
        if not name.isupper():
            raise AttributeError(name)
        return name

    def Value(self, name: str) -> str:
        return name


TagKey = _TagKeys()


def usage_stats_enabled() -> bool:
    return False


def record_library_usage(library_usage: str) -> None:
    pass


def record_extra_usage_tag(key: str, value: str, gcs_client: object = None) -> None:
    pass
