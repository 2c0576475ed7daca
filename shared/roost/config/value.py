"""A YAML value that knows its place, so that every complaint about it can name the line."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal

from roost.config.findings import Unreadable
from roost.config.quantity import NUMBER, parse_quantity
from roost.core.model.errors import InvalidInput
from roost.core.model.labels import checked_labels

# Ray reads YAML 1.1, which has these words for truth, groups digits as 1_000 and has octal.
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGIT_GROUPS = re.compile(r"(?<=[0-9])_(?=[0-9])")
_NOT_FINITE = re.compile(r"[+-]?\.?(?:inf|infinity|nan)", re.IGNORECASE)
_INTEGER = re.compile(r"[+-]?(?:0|[1-9][0-9]{0,30})")
_OCTAL = re.compile(r"0[0-7]{1,30}")
_FLOAT = re.compile(r"[+-]?[0-9]{1,30}\.[0-9]*")
_WITHOUT_A_SPACE = re.compile(r":[0-9.]+[A-Za-z]{0,2}$")
_COMMENT_LINE = re.compile(r"^[ \t]*+#.*", re.MULTILINE)
_SHOWN_CHARACTERS = 60


@dataclass(frozen=True)
class YamlValue:
    """Scalars stay text until a reader says what it expects.

    So "4" and 4 are the same number, and a label of 1.10 keeps its zero. An empty value reads as
    one that was left out.
    """

    source: str
    line: int
    content: "str | list[YamlValue] | dict[str, YamlValue] | None"
    quoted: bool = False
    anchored: bool = False
    # The file leaves it out, and this is what KubeRay's chart has for it.
    defaulted: bool = False
    # The keys that lead here. A value that is moved into another tree keeps its own.
    path: str = ""
    # Where the text of a `|` block starts. Only there is each line of text a line of the file.
    block_line: int | None = None

    @property
    def name(self) -> str:
        return self.path or "the file"

    @property
    def given(self) -> bool:
        return self.content is not None and self.content != ""

    @property
    def is_flag(self) -> bool:
        return isinstance(self.content, str) and self.content.lower() in _FLAGS

    def __getitem__(self, key: str) -> "YamlValue":
        """One entry of a mapping, which is empty if the key is not there."""
        entry = self._mapping().get(key) or YamlValue(self.source, self.line, None)
        return replace(entry, path=entry.path or (f"{self.path}.{key}" if self.path else key))

    def entries(self) -> dict[str, "YamlValue"]:
        return {key: self[key] for key in self._mapping()}

    def amounts(self) -> dict[str, "YamlValue"]:
        """The entries of a mapping of resources that have an amount."""
        for name, value in self.entries().items():
            # In {braces}, YAML reads this slip as a key with no value.
            if not value.given and _WITHOUT_A_SPACE.search(name):
                raise value.error(f"{value.name} has no amount: put a space after the colon")
        return {name: value for name, value in self.entries().items() if value.given}

    def labels(self) -> dict[str, str]:
        labels: dict[str, str] = {}
        for key, value in self.entries().items():
            if value.content is not None:
                with value.blamed():
                    labels |= checked_labels({key: value.text()})
        return labels

    def items(self, limit: int | None = None) -> list["YamlValue"]:
        """The items of a list."""
        if not isinstance(self.content, list):
            if self.given and self.content != {}:
                raise self._wrong("a list of `- item` entries")
            return []
        if limit is not None and len(self.content) > limit:
            raise self.error(f"{self.name} has more entries than the limit of {limit:,}")
        return [
            replace(item, path=item.path or f"{self.path}[{index}]")
            for index, item in enumerate(self.content)
        ]

    def line_of(self, text_line: int) -> int:
        """Where in the file a line of this value's text is, counting the text's lines from 0."""
        return self.line if self.block_line is None else self.block_line + text_line

    def text(self, default: str = "") -> str:
        if not self.given:
            return default
        if not isinstance(self.content, str):
            raise self._wrong("text")
        return self.content

    def script(self) -> str:
        """The text as a shell would run it: comment lines are blanked, and nothing moves."""
        return _COMMENT_LINE.sub(lambda comment: " " * len(comment[0]), self.text())

    def flag(self, default: bool = False) -> bool:
        if not self.given:
            return default
        if not self.is_flag:
            raise self._wrong("true or false")
        return _FLAGS[self.text().lower()]

    def number(self, default: int = 0) -> Decimal:
        """A finite number that is not negative."""
        if not self.given:
            return Decimal(default)
        if not NUMBER.fullmatch(digits := self._digits("a number")):
            raise self._wrong("a number")
        return self._not_negative(Decimal(digits))

    def quantity(self) -> Decimal:
        """A number that may have a suffix, as in 64Gi."""
        digits = self._digits("a quantity")
        with self.blamed():
            return self._not_negative(parse_quantity(digits, self.name))

    def count(self, default: int, limit: int) -> int:
        if (number := self.number(default)) > limit:
            raise self._wrong(f"at most {limit:,}")
        if number != int(number):
            raise self._wrong("a whole number")
        return int(number)

    def plain(self) -> object:
        """As JSON would have it, for the parts of a file that are passed on unread."""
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

    def error(self, cause: str) -> Unreadable:
        return Unreadable(self.source, self.line, cause)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Give this value's place to a refusal from the core, which knows no files."""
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
            raise self._wrong("a mapping of `key: value` entries")
        return {}

    def _digits(self, expected: str) -> str:
        if not isinstance(self.content, str):
            raise self._wrong(expected)
        if _NOT_FINITE.fullmatch(self.content):
            raise self._wrong("finite")
        return _DIGIT_GROUPS.sub("", self.content.strip())

    def _not_negative(self, number: Decimal) -> Decimal:
        if number < 0:
            raise self.error(f"{self.name} cannot be negative, but is {self.content}")
        return number

    def _wrong(self, expected: str) -> Unreadable:
        if isinstance(self.content, str):
            cut = "..." if len(self.content) > _SHOWN_CHARACTERS else ""
            found = repr(self.content[:_SHOWN_CHARACTERS] + cut)
        else:
            found = "a list" if isinstance(self.content, list) else "a mapping"
        return self.error(f"{self.name} must be {expected}, not {found}")
