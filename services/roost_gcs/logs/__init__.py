"""Answers `ReadLogs`. `selection` finds the logs that an id means, and `replies` reads them."""
