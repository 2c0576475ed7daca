"""Parses YAML or JSON into `YamlValue` trees, for every reader in this package.

Limits on size, depth and the expansion of aliases refuse a runaway file quickly.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from roost.config.encodings import decode
from roost.config.errors import Unreadable
from roost.config.value import YamlValue

MAX_BYTES = 2 * 2**20
MAX_DEPTH = 64
# An alias counts as all the values that it stands for.
MAX_VALUES = 200_000
# Long text counts as several values, or its aliases could expand to gigabytes.
_CHARACTERS_PER_VALUE = 100

# The pure-Python parser takes about a second for this many characters.
_MAX_CHARACTERS_TO_REPARSE = 100_000
# The C parser's messages for valid YAML that only the Python parser reads: {a:b: 1}, {a: b?c}, an
# emoji in JSON, a point in an anchor, a tab in a block. The library gives its errors no codes, so
# they are matched by their text.
_ONLY_C_REFUSES = re.compile(
    r"unexpected ':'|expected ',' or|invalid Unicode|alphabetic or numeric|indentation space"
)

# YAML allows a byte-order mark at the start of each document, as where two files were joined, and
# tabs on a line that is blank or a comment. Its parsers allow neither.
_INVISIBLE_AT_LINE_START = re.compile("^[\ufeff\u200b]+", re.MULTILINE)
_TABS_ON_EMPTY_LINE = re.compile(r"^[ ]*+\t[ \t]*+(?=#|\r?$)", re.MULTILINE)

_NULLS = ("", "~", "null", "Null", "NULL")
_YAML_TAGS = "tag:yaml.org,2002:"
_KNOWN_TAGS = ("str", "int", "float", "bool", "null", "map", "seq", "merge")
_NUMBER_WITH_COMMA = re.compile(r"([0-9]+),([0-9]+)([A-Za-z]{0,2})")


def parse_documents(
    content: bytes,
    source: str,
    is_ignored: Callable[[YamlValue], bool] = lambda _: False,
    size_factor: int = 1,
) -> list[YamlValue]:
    """Return every document of a file that is not empty.

    A mapping for which `is_ignored` is true may have any keys and tags, as long as it is YAML.
    `size_factor` multiplies the limits on bytes and values.
    """
    if len(content) > (max_bytes := MAX_BYTES * size_factor):
        raise Unreadable(source, None, f"it is larger than the limit of {max_bytes // 2**20} MiB")
    text = _INVISIBLE_AT_LINE_START.sub("", decode(content, source))
    return _parse(text, source, lambda line: line + 1, is_ignored, MAX_VALUES * size_factor)


def parse_document(
    content: bytes, source: str, kind: str, if_empty: str, size_factor: int = 1
) -> YamlValue:
    """Return the only document of a `kind` file. `if_empty` says what the file should have."""
    documents = parse_documents(content, source, size_factor=size_factor)
    if not documents:
        raise Unreadable(source, None, f"it is empty: {if_empty}")
    if len(documents) > 1:
        raise documents[1].error(f"a second document starts here, but a {kind} file holds one")
    return documents[0]


def parse_embedded(string: YamlValue) -> YamlValue:
    """Parse the YAML inside a string, keeping the line numbers of the file around it."""
    text = string.text()
    try:
        documents = _parse(text, string.source, string.line_of, lambda _: False, MAX_VALUES)
    except Unreadable as error:
        problem = f"in {string.name}, {error.problem}"
        raise Unreadable(string.source, error.line or string.line, problem) from None
    if len(documents) > 1:
        raise documents[1].error(f"a second document starts here, but {string.name} holds one")
    content = documents[0].content if documents else None
    return YamlValue(string.source, string.line, content, path=string.path)


def _parse(
    text: str,
    source: str,
    line_of: Callable[[int], int],
    is_ignored: Callable[[YamlValue], bool],
    max_values: int,
) -> list[YamlValue]:
    """Parse text, or raise `Unreadable`. `line_of` maps the text's lines, from 0, to the file's."""

    def documents(text: str, pure: bool) -> list[YamlValue]:
        stream = YAML(typ="safe", pure=pure).parse(text)
        return _TreeBuilder(stream, source, line_of, is_ignored, max_values).documents()

    try:
        # The C parser goes first, as it is several times faster. The Python parser accepts more,
        # and describes errors better.
        for attempt in dict.fromkeys((text, _untab_empty_lines(text))):
            try:
                return documents(attempt, pure=False)
            except YAMLError as error:
                c_error = error
        if len(text) > _MAX_CHARACTERS_TO_REPARSE and not _ONLY_C_REFUSES.search(str(c_error)):
            raise c_error
        return documents(attempt, pure=True)
    except MarkedYAMLError as error:
        problem = f"this is not valid YAML: {error.problem}"
        # The library says only in words that it met a tab.
        if "'\\t'" in problem or "a tab" in problem:
            problem = "this is not valid YAML: it has a tab where spaces are needed"
        elif error.context_mark and error.context_mark.line != error.problem_mark.line:
            problem += f", {error.context} that starts on line {line_of(error.context_mark.line)}"
        # Text pasted from a web page often has no-break spaces, which cannot be seen.
        if (position := text.find("\N{NO-BREAK SPACE}")) >= 0:
            problem += (
                f" (line {line_of(_lines_before(text, position))} has a no-break space: retype it)"
            )
        raise Unreadable(source, line_of(error.problem_mark.line), problem) from None
    except ReaderError as error:
        problem = f"YAML does not allow the character U+{error.character:04X}"
        # One parser's position counts bytes, and the other's characters.
        position = text.find(chr(error.character))
        raise Unreadable(source, line_of(_lines_before(text, position)), problem) from None
    except (AssertionError, OverflowError, ValueError) as error:
        # The library raises these for a bad %YAML directive or an escape such as \UFFFFFFFF.
        if isinstance(error, Unreadable):
            raise
        raise Unreadable(source, None, f"this is not valid YAML: {error}") from None


def _untab_empty_lines(text: str) -> str:
    return _TABS_ON_EMPTY_LINE.sub(lambda blank: blank[0].replace("\t", " "), text)


def _lines_before(text: str, position: int) -> int:
    return text.count("\n", 0, position)


def _comma_in_a_number(value: YamlValue, next_key: YamlValue) -> str | None:
    """Return an error message if a value and the next key look like one number with a comma.

    In {braces} a comma ends the entry, so YAML reads {a: 1,000} as 1 and an empty key.
    """
    if not (isinstance(value.content, str) and isinstance(next_key.content, str)):
        return None
    number = _NUMBER_WITH_COMMA.fullmatch(f"{value.content},{next_key.content}")
    if not number or value.line != next_key.line:
        return None
    whole, rest, suffix = number.groups()
    if len(rest) == 3 and not whole.startswith("0"):
        return (
            f"{number[0]} has a comma between thousands: leave it out, as in {whole}{rest}{suffix}"
        )
    return f"{number[0]} has a decimal comma before {rest}: write {whole}.{rest}{suffix}"


class _Anchor(NamedTuple):
    """A value that has an anchor, with the count of values and the depth that each alias adds."""

    value: YamlValue
    values: int
    depth: int


class _TreeBuilder:
    """Builds `YamlValue` trees from the parser's events.

    The library's own loader would drop line numbers, and expand aliases without a limit.
    """

    def __init__(
        self,
        stream: Iterator[Any],
        source: str,
        line_of: Callable[[int], int],
        is_ignored: Callable[[YamlValue], bool],
        max_values: int,
    ) -> None:
        self._max_values = max_values
        self._source = source
        self._line_of = line_of
        self._is_ignored = is_ignored
        self._events = stream
        # These errors are raised at the end, unless a mapping around them turns out to be ignored.
        self._errors: list[Unreadable] = []
        self._anchors: dict[str, _Anchor] = {}
        self._values = 0
        self._deepest = 0

    def documents(self) -> list[YamlValue]:
        found = []
        for event in self._events:
            if isinstance(event, events.DocumentStartEvent):
                found.append(self._value(next(self._events), depth=1))
        if self._errors:
            raise self._errors[0]
        return [document for document in found if document.given]

    def _value(self, event: Any, depth: int) -> YamlValue:
        """Build the value that starts with `event`, consuming the events inside it."""
        value = YamlValue(self._source, self._line_of(event.start_mark.line), None)
        if isinstance(event, events.AliasEvent):
            if (anchored := self._anchors.get(event.anchor)) is None:
                raise value.error(f"no complete value above has the anchor &{event.anchor}")
            self._check_limits(value, anchored.values, depth + anchored.depth)
            return anchored.value
        if event.tag and event.tag.removeprefix(_YAML_TAGS) not in _KNOWN_TAGS:
            tag = event.tag.replace(_YAML_TAGS, "!!")
            self._defer_error(
                value, f"{tag} is a YAML tag, which Roost does not read: put it in quotes"
            )
        values_before, deepest_before = self._values, self._deepest
        self._deepest = depth
        self._check_limits(
            value, 1 + len(getattr(event, "value", "")) // _CHARACTERS_PER_VALUE, depth
        )
        if isinstance(event, events.MappingStartEvent):
            errors_before = len(self._errors)
            value = YamlValue(value.source, value.line, self._mapping(depth + 1))
            if len(self._errors) > errors_before and self._is_ignored(value):
                del self._errors[errors_before:]
        elif isinstance(event, events.SequenceStartEvent):
            value = replace(value, content=list(self._until_end(depth + 1)))
        elif event.style or event.tag == f"{_YAML_TAGS}str":
            # JSON writes an emoji as two escapes, which the parser leaves apart.
            try:
                text = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeDecodeError:
                text = event.value
                self._defer_error(value, "an escape from \\uD800 to \\uDFFF lacks its other half")
            block_line = self._line_of(event.start_mark.line + 1) if event.style == "|" else None
            value = YamlValue(value.source, value.line, text, quoted=True, block_line=block_line)
        elif event.value not in _NULLS:
            value = YamlValue(value.source, value.line, event.value)
        if event.anchor:
            value = replace(value, anchored=True)
            size = self._values - values_before
            self._anchors[event.anchor] = _Anchor(value, size, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _defer_error(self, value: YamlValue, problem: str) -> None:
        self._errors.append(value.error(problem))

    def _check_limits(self, value: YamlValue, values: int, depth: int) -> None:
        """Count more values at a depth, and refuse the file if that passes a limit."""
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise value.error(f"values are nested deeper than the limit of {MAX_DEPTH}")
        if self._values > self._max_values:
            raise value.error(
                f"with aliases expanded, it passes the limit of {self._max_values:,} values"
            )

    def _until_end(self, depth: int) -> Iterator[YamlValue]:
        """Yield the values of the current list or mapping, and consume its end."""
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield self._value(event, depth)

    def _mapping(self, depth: int) -> dict[str, YamlValue]:
        """Build a mapping. Its own keys override those that `<<` merges in."""
        own: dict[str, YamlValue] = {}
        merged: dict[str, YamlValue] = {}
        values = self._until_end(depth)
        last: YamlValue | None = None
        # Keys and values alternate in the one iterator.
        for key, value in zip(values, values, strict=True):
            if last and not value.given and (problem := _comma_in_a_number(last, key)):
                self._defer_error(key, problem)
            last = value
            if not isinstance(key.content, str):
                self._defer_error(key, "a key must be some text (render {{ templates }} first)")
            elif key.content == "<<" and not key.quoted:
                for part in value.content if isinstance(value.content, list) else [value]:
                    if not isinstance(part.content, dict):
                        raise key.error("<< merges a mapping, or a list of mappings")
                    merged = part.content | merged
            elif key.content in own:
                first = own[key.content].line
                self._defer_error(
                    key, f"the key {key.content} is given twice: also on line {first}"
                )
            else:
                own[key.content] = (
                    value if value.line == key.line else replace(value, line=key.line)
                )
        return merged | own
