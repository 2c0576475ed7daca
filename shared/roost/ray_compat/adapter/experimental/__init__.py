"""The private parts of `ray.experimental` that the libraries use."""

__all__: list[str] = []
