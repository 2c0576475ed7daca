"""The state as the public API and the commands show it."""
