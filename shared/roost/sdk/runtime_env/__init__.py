"""Runtime environments as users give them: their checks and their uploads."""
