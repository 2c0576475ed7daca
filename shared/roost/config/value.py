"""`YamlValue`, through which every reader looks at a file.

A value knows its file, line and path, so that each error about it can name them.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from roost.config.errors import Unreadable
from roost.config.quantity import NUMBER, parse_quantity
from roost.core.model.errors import InvalidInput
from roost.core.model.labels import checked_labels

# Ray reads YAML 1.1, which has these words for booleans, groups digits as 1_000 and has octal.
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGIT_GROUPS = re.compile(r"(?<=[0-9])_(?=[0-9])")
_NOT_FINITE = re.compile(r"[+-]?\.?(?:inf|infinity|nan)", re.IGNORECASE)
_INTEGER = re.compile(r"[+-]?(?:0|[1-9][0-9]{0,30})")
_OCTAL = re.compile(r"0[0-7]{1,30}")
_FLOAT = re.compile(r"[+-]?[0-9]{1,30}\.[0-9]*")
_COLON_WITHOUT_SPACE = re.compile(r":[0-9.]+[A-Za-z]{0,2}$")
_COMMENT_LINE = re.compile(r"^[ \t]*+#.*", re.MULTILINE)
_SHOWN_CHARACTERS = 60


# It is never changed. It is not frozen, as that would double the time to read a large file.
@dataclass(slots=True, unsafe_hash=True)
class YamlValue:
    """A scalar, list or mapping from a file, with its location.

    Scalars stay text until a reader says what it expects, so "4" and 4 are the same number, and a
    label of 1.10 keeps its zero. An empty value reads as one that was left out. Each method that
    reads a value raises `Unreadable` if the value has another form.
    """

    source: str
    line: int
    content: "str | list[YamlValue] | dict[str, YamlValue] | None"
    quoted: bool = False
    anchored: bool = False
    # True if the file leaves the value out, and this is the default of KubeRay's Helm chart.
    defaulted: bool = False
    # The keys that lead here. A value that is moved into another tree keeps its own.
    path: str = ""
    # Where the text of a `|` block starts. Only there is each line of text a line of the file.
    block_line: int | None = None

    @property
    def name(self) -> str:
        """What messages call this value."""
        return self.path or "the file"

    @property
    def given(self) -> bool:
        """True if the file has this value, and it is neither null nor empty text."""
        return self.content is not None and self.content != ""

    @property
    def is_flag(self) -> bool:
        return isinstance(self.content, str) and self.content.lower() in _FLAGS

    def __getitem__(self, key: str) -> "YamlValue":
        """Return one entry of a mapping, or an empty value if the key is not there."""
        path = f"{self.path}.{key}" if self.path else key
        entry = self._mapping().get(key)
        return entry._at(path) if entry else YamlValue(self.source, self.line, None, path=path)

    def _at(self, path: str) -> "YamlValue":
        """Return this value with a path, unless it has one. `replace` would be far slower."""
        if self.path:
            return self
        return YamlValue(
            self.source,
            self.line,
            self.content,
            self.quoted,
            self.anchored,
            self.defaulted,
            path,
            self.block_line,
        )

    def has(self, key: str) -> bool:
        """True if a mapping gives a value for this key."""
        return (entry := self._mapping().get(key)) is not None and entry.given

    def entries(self) -> dict[str, "YamlValue"]:
        return {key: self[key] for key in self._mapping()}

    def amounts(self) -> dict[str, "YamlValue"]:
        """Return the entries of a mapping of resources that have an amount."""
        entries = self.entries()
        for name, value in entries.items():
            # In {braces}, YAML reads `CPU:1` as a key with no value.
            if not value.given and _COLON_WITHOUT_SPACE.search(name):
                raise value.error(f"{value.name} has no amount: put a space after the colon")
        return {name: value for name, value in entries.items() if value.given}

    def labels(self) -> dict[str, str]:
        """Return a mapping as checked node labels, leaving out those that are null."""
        labels: dict[str, str] = {}
        for key, value in self.entries().items():
            if value.content is not None:
                with value.locating_errors():
                    labels |= checked_labels({key: value.text()})
        return labels

    def items(self, limit: int | None = None) -> list["YamlValue"]:
        """Return the items of a list, of which there may be at most `limit`."""
        if not isinstance(self.content, list):
            if self.given and self.content != {}:
                raise self._expected_error("a list of `- item` entries")
            return []
        if limit is not None and len(self.content) > limit:
            raise self.error(f"{self.name} has more entries than the limit of {limit:,}")
        return [item._at(f"{self.path}[{index}]") for index, item in enumerate(self.content)]

    def line_of(self, text_line: int) -> int:
        """Return the file's line for a line of this value's text, which counts from 0."""
        return self.line if self.block_line is None else self.block_line + text_line

    def text(self, default: str = "") -> str:
        if not self.given:
            return default
        if not isinstance(self.content, str):
            raise self._expected_error("text")
        return self.content

    def script(self) -> str:
        """Return the text with shell comment lines blanked, so that every offset stays the same."""
        return _COMMENT_LINE.sub(lambda comment: " " * len(comment[0]), self.text())

    def flag(self, default: bool = False) -> bool:
        if not self.given:
            return default
        if not self.is_flag:
            raise self._expected_error("true or false")
        return _FLAGS[self.text().lower()]

    def number(self, default: int = 0) -> Decimal:
        """Return the value as a finite number that is not negative."""
        if not self.given:
            return Decimal(default)
        if not NUMBER.fullmatch(digits := self._numeric_text("a number")):
            raise self._expected_error("a number")
        return self._not_negative(Decimal(digits))

    def quantity(self) -> Decimal:
        """Return the value as a number that may have a suffix, as in 64Gi."""
        digits = self._numeric_text("a quantity")
        with self.locating_errors():
            return self._not_negative(parse_quantity(digits, self.name))

    def count(self, default: int, limit: int) -> int:
        """Return the value as a whole number from 0 to `limit`."""
        if (number := self.number(default)) > limit:
            raise self._expected_error(f"at most {limit:,}")
        if number != int(number):
            raise self._expected_error("a whole number")
        return int(number)

    def integer(self, limit: int) -> int:
        """Return the value as a whole number from minus `limit` to `limit`, by default 0."""
        if not self.given:
            return 0
        digits = self._numeric_text("a whole number")
        if not _INTEGER.fullmatch(digits) or abs(int(digits)) > limit:
            raise self._expected_error(f"a whole number from {-limit:,} to {limit:,}")
        return int(digits)

    def plain(self) -> object:
        """Return the value as JSON data, for the parts of a file that are passed on unread."""
        if isinstance(self.content, dict):
            return {key: entry.plain() for key, entry in self.content.items()}
        if isinstance(self.content, list):
            return [item.plain() for item in self.content]
        if self.content is None or self.quoted:
            return self.content
        if _INTEGER.fullmatch(self.content):
            return int(self.content)
        if _OCTAL.fullmatch(self.content):
            return int(self.content, 8)
        if _FLOAT.fullmatch(self.content):
            return float(self.content)
        return _FLAGS.get(self.content.lower(), self.content)

    def error(self, problem: str) -> Unreadable:
        """Return an error at this value's line, for the caller to raise."""
        return Unreadable(self.source, self.line, problem)

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Add this value's file and line to any `InvalidInput` from the core, which has none."""
        try:
            yield
        except Unreadable:
            raise
        except InvalidInput as error:
            raise self.error(str(error)) from None

    def _mapping(self) -> dict[str, "YamlValue"]:
        if isinstance(self.content, dict):
            return self.content
        if self.given and self.content != []:
            raise self._expected_error("a mapping of `key: value` entries")
        return {}

    def _numeric_text(self, expected: str) -> str:
        """Return the text of a number, without spaces around it or underscores between digits."""
        if not isinstance(self.content, str):
            raise self._expected_error(expected)
        if _NOT_FINITE.fullmatch(self.content):
            raise self._expected_error("finite")
        return _DIGIT_GROUPS.sub("", self.content.strip())

    def _not_negative(self, number: Decimal) -> Decimal:
        if number < 0:
            raise self.error(f"{self.name} cannot be negative, but is {self.content}")
        return number

    def _expected_error(self, expected: str) -> Unreadable:
        if isinstance(self.content, str):
            cut = "..." if len(self.content) > _SHOWN_CHARACTERS else ""
            found = repr(self.content[:_SHOWN_CHARACTERS] + cut)
        else:
            found = "a list" if isinstance(self.content, list) else "a mapping"
        return self.error(f"{self.name} must be {expected}, not {found}")
