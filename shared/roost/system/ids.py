"""Ids are made by whoever asks, so that a repeated call has no second effect."""

import os


def new_id() -> str:
    return os.urandom(8).hex()
