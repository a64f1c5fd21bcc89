"""Renders a report as one HTML file that needs nothing beside it."""

from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from cbench.harness.report.charts import Chart
from cbench.harness.report.content import Overview, Table


@dataclass(frozen=True)
class Section:
    title: str
    charts: list[Chart] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    small_tables: list[Table] = field(default_factory=list)
    points: list[str] = field(default_factory=list)
    what_if: dict[str, Any] | None = None

    def __bool__(self) -> bool:
        return bool(self.charts or self.tables or self.small_tables or self.points or self.what_if)


def render(overview: Overview, sections: list[Section]) -> str:
    return _template().render(overview=overview, sections=list(filter(None, sections)))


@cache
def _template() -> jinja2.Template:
    folder, plotly = files("cbench.templates"), find_spec("plotly")
    assert plotly and plotly.origin
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    assets = {
        name.replace(".", "_"): (folder / name).read_text("utf-8") for name in ("report.css", "charts.js", "limits.js")
    }
    assets["plotly_js"] = (Path(plotly.origin).parent / "package_data" / "plotly.min.js").read_text("utf-8")
    environment.globals |= {name: Markup(text) for name, text in assets.items()}
    return environment.from_string((folder / "report.html").read_text("utf-8"))
