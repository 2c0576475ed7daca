"""The parts of Ray's core that its libraries reach into."""

__all__: list[str] = []
