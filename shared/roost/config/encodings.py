"""Bytes to text, however an editor or a shell saved them. Every line keeps its number."""

import codecs
import json
import re

from roost.config.findings import Unreadable

# Joining files, or adding a line above the first, leaves a byte-order mark inside the text.
_INVISIBLE_AT_A_START = re.compile("(?:^|(?<=[\r\n]))[\ufeff\u200b]+")
_DOS_END_OF_FILE = "\x1a"
_TABS_BEFORE_NOTHING = re.compile(r"^[ ]*+\t[ \t]*+(?=#|\r?$)", re.MULTILINE)
# What "surrogateescape" makes of a byte that is not UTF-8.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_UP_TO_A_COMMENT = re.compile(r"""(?:[^"'#]|"[^"]*+"|'[^']*+')*+(?<!\S)#""")


def decode(content: bytes, source: str) -> str:
    # JSON and YAML tell UTF-16 and UTF-32 alike: by their mark, or else by their zero bytes.
    encoding = json.detect_encoding(content)
    if codecs.lookup(encoding).name.startswith("utf-8"):
        text = _with_any_comments(content.decode(encoding, "surrogateescape"), source)
    else:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError as error:
            line = content[: error.start].decode(encoding, "replace").count("\n") + 1
            raise _not_utf_8(source, line) from None
    return _INVISIBLE_AT_A_START.sub("", text).removesuffix(_DOS_END_OF_FILE)


def without_idle_tabs(text: str) -> str:
    """YAML allows tabs on a line that is blank or a comment, but its parsers do not."""
    return _TABS_BEFORE_NOTHING.sub(lambda blank: blank[0].replace("\t", " "), text)


def _with_any_comments(text: str, source: str) -> str:
    """Windows' code pages cannot be told apart, but in a comment the guess does not matter."""
    if not _STRAY_BYTE.search(text):
        return text
    for number, line in enumerate(text.split("\n"), 1):
        if (stray := _STRAY_BYTE.search(line)) and not _UP_TO_A_COMMENT.match(
            line, 0, stray.start()
        ):
            raise _not_utf_8(source, number)
    return _STRAY_BYTE.sub("?", text)


def _not_utf_8(source: str, line: int) -> Unreadable:
    return Unreadable(source, line, "this is not UTF-8 text: save the file as UTF-8")
