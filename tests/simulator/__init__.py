"""Seeded clusters, work and faults on the production core. See docs/simulator.md."""
