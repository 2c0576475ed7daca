"""Helpers that several test suites share. The shared pytest fixtures are in tests/conftest.py.

Start with `sandbox`, which runs real clusters and commands, `driving`, which makes the test a
driver of one, and `waiting`. A helper that only one suite uses lives beside that suite's tests.
"""
