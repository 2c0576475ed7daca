"""Makes users' text safe to show on a terminal, by escaping what the terminal would act on."""

import re

# Control characters, and the characters that reorder text or end a line.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def escaped(text: str, keep: str = "") -> str:
    r"""Write each character that a terminal would act on as Python does, such as `\x1b`.

    The characters in `keep` stay as they are, such as the newlines of a traceback.
    """

    def shown(match: re.Match[str]) -> str:
        return match[0] if match[0] in keep else match[0].encode("unicode_escape").decode()

    return _UNSAFE.sub(shown, text)
