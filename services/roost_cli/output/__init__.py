"""Writes to the terminal, with users' text escaped so that it cannot act there.

`display` has the styled pieces, and needs Rich. `messages` has the plain ones, and `streams` guards
whatever else writes to stdout or stderr.
"""
