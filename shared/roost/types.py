"""Ray's other path to `ObjectRef`, which annotations use."""

from roost.sdk.client.refs import ObjectRef

__all__ = ["ObjectRef"]
