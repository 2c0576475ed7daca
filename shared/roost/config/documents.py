"""Bytes of YAML or JSON to values, within limits that refuse a runaway file quickly."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from roost.config.encodings import decode
from roost.config.findings import Unreadable
from roost.config.value import YamlValue

MAX_BYTES = 2 * 2**20
MAX_DEPTH = 64
# An alias counts as all the values that it stands for.
MAX_VALUES = 200_000
# Long text counts as several, or its aliases could expand to gigabytes.
_CHARACTERS_A_VALUE = 100

# Python's parser takes about a second for this many characters.
_MOST_TO_PARSE_TWICE = 100_000
# Sound YAML: {a:b: 1}, {a: b?c}, an emoji in JSON, a point in an anchor, a tab in a block.
_ONLY_C_REFUSES = re.compile(
    r"unexpected ':'|expected ',' or|invalid Unicode|alphabetic or numeric|indentation space"
)

# YAML allows a byte-order mark at the start of each document, as where two files were joined, and
# tabs on a line that is blank or a comment. Its parsers allow neither.
_INVISIBLE_AT_A_START = re.compile("^[\ufeff\u200b]+", re.MULTILINE)
_TABS_BEFORE_NOTHING = re.compile(r"^[ ]*+\t[ \t]*+(?=#|\r?$)", re.MULTILINE)

_NULLS = ("", "~", "null", "Null", "NULL")
_YAML_TAGS = "tag:yaml.org,2002:"
_KNOWN_TAGS = ("str", "int", "float", "bool", "null", "map", "seq", "merge")
_WITH_A_COMMA = re.compile(r"([0-9]+),([0-9]+)([A-Za-z]{0,2})")


def parse_documents(
    content: bytes, source: str, unread: Callable[[YamlValue], bool] = lambda _: False
) -> list[YamlValue]:
    """Every document that is not empty.

    A mapping that will go `unread` may have any keys and tags, as long as it is YAML.
    """
    if len(content) > MAX_BYTES:
        raise Unreadable(source, None, f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
    text = _INVISIBLE_AT_A_START.sub("", decode(content, source))
    return _parse(text, source, lambda line: line + 1, unread)


def parse_document(content: bytes, source: str, kind: str, if_empty: str) -> YamlValue:
    """The one document of a file of this kind. `if_empty` says what it should have."""
    documents = parse_documents(content, source)
    if not documents:
        raise Unreadable(source, None, f"it is empty: {if_empty}")
    if len(documents) > 1:
        raise documents[1].error(f"a second document starts here, but a {kind} file holds one")
    return documents[0]


def parse_embedded(holder: YamlValue) -> YamlValue:
    """The YAML document inside a string, with the lines of the file that holds it."""
    text = holder.text()
    try:
        documents = _parse(text, holder.source, holder.line_of, lambda _: False)
    except Unreadable as error:
        cause = f"in {holder.name}, {error.cause}"
        raise Unreadable(holder.source, error.line or holder.line, cause) from None
    if len(documents) > 1:
        raise documents[1].error(f"a second document starts here, but {holder.name} holds one")
    content = documents[0].content if documents else None
    return YamlValue(holder.source, holder.line, content, path=holder.path)


def _parse(
    text: str, source: str, line_of: Callable[[int], int], unread: Callable[[YamlValue], bool]
) -> list[YamlValue]:
    def documents(text: str, pure: bool) -> list[YamlValue]:
        stream = YAML(typ="safe", pure=pure).parse(text)
        return _Builder(stream, source, line_of, unread).documents()

    try:
        # The C parser is several times faster. Python's reads more, and names causes better.
        for attempt in dict.fromkeys((text, _without_idle_tabs(text))):
            try:
                return documents(attempt, pure=False)
            except YAMLError as error:
                refusal = error
        if len(text) > _MOST_TO_PARSE_TWICE and not _ONLY_C_REFUSES.search(str(refusal)):
            raise refusal
        return documents(attempt, pure=True)
    except MarkedYAMLError as error:
        cause = f"this is not valid YAML: {error.problem}"
        if "'\\t'" in cause or "a tab" in cause:
            cause = "this is not valid YAML: it has a tab where spaces are needed"
        elif error.context_mark and error.context_mark.line != error.problem_mark.line:
            cause += f", {error.context} that starts on line {line_of(error.context_mark.line)}"
        # Text pasted from a web page has these, and they cannot be seen.
        if (at := text.find("\N{NO-BREAK SPACE}")) >= 0:
            cause += f" (line {line_of(_lines_before(text, at))} has a no-break space: retype it)"
        raise Unreadable(source, line_of(error.problem_mark.line), cause) from None
    except ReaderError as error:
        cause = f"YAML does not allow the character U+{error.character:04X}"
        # One parser's position counts bytes, and the other's characters.
        at = text.find(chr(error.character))
        raise Unreadable(source, line_of(_lines_before(text, at)), cause) from None
    except (AssertionError, OverflowError, ValueError) as error:
        # The library's own checks, of a %YAML directive or an escape such as \UFFFFFFFF.
        if isinstance(error, Unreadable):
            raise
        raise Unreadable(source, None, f"this is not valid YAML: {error}") from None


def _without_idle_tabs(text: str) -> str:
    return _TABS_BEFORE_NOTHING.sub(lambda blank: blank[0].replace("\t", " "), text)


def _lines_before(text: str, position: int) -> int:
    return text.count("\n", 0, position)


def _comma_in_a_number(value: YamlValue, next_key: YamlValue) -> str | None:
    """In {braces} a comma ends the entry, so YAML reads {a: 1,000} as 1 and an empty key."""
    if not (isinstance(value.content, str) and isinstance(next_key.content, str)):
        return None
    number = _WITH_A_COMMA.fullmatch(f"{value.content},{next_key.content}")
    if not number or value.line != next_key.line:
        return None
    whole, rest, suffix = number.groups()
    if len(rest) == 3 and not whole.startswith("0"):
        return (
            f"{number[0]} has a comma between thousands: leave it out, as in {whole}{rest}{suffix}"
        )
    return f"{number[0]} has a decimal comma before {rest}: write {whole}.{rest}{suffix}"


class _Anchored(NamedTuple):
    value: YamlValue
    values: int
    depth: int


class _Builder:
    """Works on the parser's events, as a loader would drop lines and expand aliases unchecked."""

    def __init__(
        self,
        stream: Iterator[Any],
        source: str,
        line_of: Callable[[int], int],
        unread: Callable[[YamlValue], bool],
    ) -> None:
        self._source = source
        self._line_of = line_of
        self._unread = unread
        self._events = stream
        # Held back until it is known whether the mappings around them will be read.
        self._faults: list[Unreadable] = []
        self._anchors: dict[str, _Anchored] = {}
        self._values = 0
        self._deepest = 0

    def documents(self) -> list[YamlValue]:
        found = [
            self._value(next(self._events), depth=1)
            for event in self._events
            if isinstance(event, events.DocumentStartEvent)
        ]
        if self._faults:
            raise self._faults[0]
        return [document for document in found if document.given]

    def _value(self, event: Any, depth: int) -> YamlValue:
        value = YamlValue(self._source, self._line_of(event.start_mark.line), None)
        if isinstance(event, events.AliasEvent):
            if (anchored := self._anchors.get(event.anchor)) is None:
                raise value.error(f"no complete value above has the anchor &{event.anchor}")
            self._admit(value, anchored.values, depth + anchored.depth)
            return anchored.value
        if event.tag and event.tag.removeprefix(_YAML_TAGS) not in _KNOWN_TAGS:
            tag = event.tag.replace(_YAML_TAGS, "!!")
            self._fault(value, f"{tag} is a YAML tag, which Roost does not read: put it in quotes")
        values_before, deepest_before, self._deepest = self._values, self._deepest, depth
        self._admit(value, 1 + len(getattr(event, "value", "")) // _CHARACTERS_A_VALUE, depth)
        if isinstance(event, events.MappingStartEvent):
            faults_before = len(self._faults)
            value = replace(value, content=self._mapping(depth + 1))
            if len(self._faults) > faults_before and self._unread(value):
                del self._faults[faults_before:]
        elif isinstance(event, events.SequenceStartEvent):
            value = replace(value, content=list(self._until_end(depth + 1)))
        elif event.style or event.tag == f"{_YAML_TAGS}str":
            # JSON writes an emoji as two escapes, which the parser leaves apart.
            try:
                text = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeDecodeError:
                text = event.value
                self._fault(value, "an escape from \\uD800 to \\uDFFF lacks its other half")
            block_line = self._line_of(event.start_mark.line + 1) if event.style == "|" else None
            value = replace(value, content=text, quoted=True, block_line=block_line)
        elif event.value not in _NULLS:
            value = YamlValue(value.source, value.line, event.value)
        if event.anchor:
            value = replace(value, anchored=True)
            size = self._values - values_before
            self._anchors[event.anchor] = _Anchored(value, size, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _fault(self, place: YamlValue, cause: str) -> None:
        self._faults.append(place.error(cause))

    def _admit(self, place: YamlValue, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise place.error(f"values are nested deeper than the limit of {MAX_DEPTH}")
        if self._values > MAX_VALUES:
            raise place.error(
                f"with aliases expanded, it passes the limit of {MAX_VALUES:,} values"
            )

    def _until_end(self, depth: int) -> Iterator[YamlValue]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield self._value(event, depth)

    def _mapping(self, depth: int) -> dict[str, YamlValue]:
        own: dict[str, YamlValue] = {}
        merged: dict[str, YamlValue] = {}
        values = self._until_end(depth)
        last: YamlValue | None = None
        for key, value in zip(values, values, strict=True):
            if last and not value.given and (cause := _comma_in_a_number(last, key)):
                self._fault(key, cause)
            last = value
            if not isinstance(key.content, str):
                self._fault(key, "a key must be some text (render {{ templates }} first)")
            elif key.content == "<<" and not key.quoted:
                for part in value.content if isinstance(value.content, list) else [value]:
                    if not isinstance(part.content, dict):
                        raise key.error("<< merges a mapping, or a list of mappings")
                    merged = part.content | merged
            elif key.content in own:
                first = own[key.content].line
                self._fault(key, f"the key {key.content} is given twice: also on line {first}")
            else:
                own[key.content] = (
                    value if value.line == key.line else replace(value, line=key.line)
                )
        return merged | own
