"""What Ray's core and its libraries share. Most of it loads from the wheel."""

__all__: list[str] = []
