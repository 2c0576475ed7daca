"""How a node leaves on purpose, and how the head inherits from it."""
