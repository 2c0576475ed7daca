"""Ray's telemetry, which Roost never sends."""

__all__: list[str] = []
