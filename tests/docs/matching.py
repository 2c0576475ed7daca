"""Compares what a command printed with what a page shows."""

import re

_VARYING = {
    "DATE": r"\d{4}-\d\d-\d\d( \(\w+day, [^)]+\))?",
    "TIME": r"\b\d\d:\d\d:\d\d(\.\d+)?",
    "PORT": r"(?<=127\.0\.0\.1:)\d+",
    "ID": r"\b[0-9a-f]{16,}\b",
    "PID": r"(?<=pid=)\d+",
    "AGE": r"\b\d+(\.\d+)? (ms|s|min)\b( \d+ s\b)?",
}


def _steady(text):
    """Mask what varies between runs, and fold whitespace, as wrapping depends on what is masked."""
    text = " ".join(text.split())
    for mask, pattern in _VARYING.items():
        text = re.sub(pattern, mask, text)
    return text


def matches(shown, stdout, stderr=""):
    """True if the output is what the page shows, where `...` stands for any words.

    A page may leave out stderr, whose notices depend on the load.
    """
    notices, pattern = _steady(stderr), ""
    for line in filter(None, map(_steady, shown.splitlines())):
        words = "".join(
            "(.* )?" if word == "..." else re.escape(f"{word} ") for word in line.split()
        )
        pattern += f"({words})?" if line in notices else words
    return bool(re.fullmatch(pattern, f"{_steady(stdout)} ".lstrip()))
