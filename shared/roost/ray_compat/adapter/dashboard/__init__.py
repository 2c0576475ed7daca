"""The few types of Ray's dashboard that Train names."""

__all__: list[str] = []
