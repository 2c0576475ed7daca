"""Ray Client's types, which libraries name in checks."""

__all__ = ["ClientObjectRef"]


class ClientObjectRef:
    """No reference is an instance of this."""
