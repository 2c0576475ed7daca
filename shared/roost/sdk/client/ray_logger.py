"""Sets up the logger named "ray", for `init` and for `--as-ray`.

Roost writes nothing to it, but programs written for Ray do.
"""

import logging

_FORMAT = "%(asctime)s %(levelname)s %(filename)s:%(lineno)s: %(message)s"


def configure_logger(level: int | str | None = None, text_format: str | None = None) -> None:
    """Set the logger's level and format. It prints to stderr, unless it has a handler already."""
    logger = logging.getLogger("ray")
    try:
        formatter = logging.Formatter(text_format or _FORMAT)
    except (TypeError, ValueError) as error:
        raise ValueError(f"logging_format is {text_format!r}: {error}") from None
    try:
        named = level.upper() if isinstance(level, str) else level
        logger.setLevel(logging.INFO if named is None else named)
    except (TypeError, ValueError):
        raise ValueError(f"logging_level is {level!r}; use a number, or such as 'INFO'") from None
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False
    for handler in logger.handlers:
        if text_format or not handler.formatter:
            handler.setFormatter(formatter)
