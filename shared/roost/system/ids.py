"""Makes random ids.

A caller makes the id of what it asks for, so that repeating the call has no second effect.
"""

import os


def new_id() -> str:
    return os.urandom(8).hex()
