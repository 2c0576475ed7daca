"""Paces the load, which rests between its rounds unless the rig has asked for one.

The rig asks just before a fault, so that it strikes work under way, and again afterwards, to see
that work goes on. The two sides share one file, which has the time of the last request.
"""

import time
from pathlib import Path

_POLL_S = 0.08
# How long a part of the load rests if nobody asks for a round.
REST_S = 5.0


def ask_for_a_round(journal_path):
    draft = Path(f"{journal_path}.draft")
    draft.write_text(str(time.monotonic()))
    draft.replace(f"{journal_path}.asked")


def rest(journal_path, began_s, longest_s=REST_S):
    """Sleep for `longest_s`, or until the rig wants a round later than the one at `began_s`."""
    asked, end_s = Path(f"{journal_path}.asked"), time.monotonic() + longest_s
    while time.monotonic() < end_s and float(asked.read_text()) < began_s:
        time.sleep(_POLL_S)
