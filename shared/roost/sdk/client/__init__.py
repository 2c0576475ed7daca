"""A process's link to its raylet, and the objects that it refers to."""
