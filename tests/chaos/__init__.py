"""Real processes under load, and a seeded series of faults. `python -m tests.chaos` runs many."""
