"""Whether a shape or a group fits into free resources, and on which devices."""
