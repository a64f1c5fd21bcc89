"""Help as plain text. Typer's boxes cut long flags short at 80 columns, and take a while to import."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

PLAIN: dict[str, Any] = {"rich_markup_mode": None, "add_completion": False, "pretty_exceptions_enable": False}


class SectionedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                kind = f"{parameter.param_type_name.capitalize()}s"
                sections[getattr(parameter, "rich_help_panel", None) or kind].append(record)
        for title in sorted(sections, key=lambda title: title not in ("Arguments", "Options")):
            with formatter.section(title):
                formatter.write_dl(sections[title], col_max=24)
