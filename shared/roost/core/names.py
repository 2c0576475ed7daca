"""Names with parts, such as `shop/Model#3f2a`, by which `why` and `history` find a family."""


def has_part(name: str, part: str) -> bool:
    """Whether `part` is the whole name, or a run of its pieces between `/` and `#`."""
    return bool(part) and f"/{part.replace('#', '/')}/" in f"/{name.replace('#', '/')}/"
