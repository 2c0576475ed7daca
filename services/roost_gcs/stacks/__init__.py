"""Answers `GetStacks`: `targets` finds the processes meant, and `gather` asks their nodes."""
