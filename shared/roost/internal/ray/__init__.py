"""Generated from protos/roost/internal/ray: what Roost reads of a Ray cluster."""
