"""Makes --help plain. Typer's own also shows Python's types, and ranges such as 0<=x<=9."""

import re
from typing import Any

from typer.core import TyperCommand

_TYPE = re.compile(r" <.*>$")
_RANGE_OR_REQUIRED = re.compile(r"; \d+<=x<=\d+|  \[(\d+<=x<=\d+|required)\]")


class PlainHelp(TyperCommand):
    """A command whose help leaves out types, ranges and "required"."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [re.sub("[{}]", "", piece) for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind in ("argument", "option"):
            of_kind = (each for each in self.get_params(ctx) if each.param_type_name == kind)
            records = filter(None, (each.get_help_record(ctx) for each in of_kind))
            rows = [
                (_TYPE.sub("", name), _RANGE_OR_REQUIRED.sub("", help)) for name, help in records
            ]
            if rows:
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl(rows)
