"""Scheduling policy: who gets resources, who gives them back, and what ends with its owner."""
