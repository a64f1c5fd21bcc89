"""Renders a report as HTML. A page needs nothing beside it, except that the runs in a study share one script."""

import math
from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup
from msgspec import Struct
from msgspec.structs import replace

from cbench.harness.report import folding
from cbench.harness.report.charts import Chart
from cbench.harness.report.content import Cell, Overview, Table
from cbench.harness.report.markup import anchors, command_lines
from cbench.harness.report.packing import pack_script, packed_plotly
from cbench.harness.results.folder import write_text

SHARED_SCRIPT = "plotly.packed.js"
# They are packed, since every run in a study has its own copy.
_SCRIPTS = ("figures.js", "tracks.js", "limits.js", "requests.js", "request_figures.js", "zoom.js", "charts.js")
_GLOSSARY = (
    "TTFT is the time from a request's scheduled arrival to its first token, and E2E to its last. ITL is the gap "
    "between streamed tokens, and TPOT is a request's mean time per output token after the first. Attainment is the "
    "fraction of requests within their limits, and goodput is their rate. The first answer is the first token that is "
    "not reasoning."
)


class Section(Struct, frozen=True):
    title: str
    charts: list[Chart] = []
    tables: list[Table] = []
    small_tables: list[Table] = []  # side by side
    folded_tables: dict[str, Table] = {}  # by anchor
    bullets: list[str] = []
    commands: list[tuple[str, str]] = []  # each with its label
    note: str = ""
    what_if: Struct | None = None  # for limits.js
    requests: Struct | None = None  # for requests.js
    folded: bool = False  # behind its title, until it is opened or printed

    def __bool__(self) -> bool:
        tables = self.tables or self.small_tables or self.folded_tables
        return bool(self.charts or tables or self.bullets or self.commands or self.what_if or self.requests)


class Page(Struct, frozen=True):
    overview: Overview
    sections: list[Section] = []
    lead_charts: list[Chart] = []  # above the overview's tables
    parent: Cell | None = None  # a link to the study that it belongs to
    shared_script: str | None = None  # the relative path of the study's copy of Plotly
    end_s: float = 0.0  # of the axis that all charts over time share, if their series end before it


def render_page(page: Page, path: Path) -> str:
    template = _environment().get_template("report.html")
    return template.render(page=_folded(page), path=f"/{path.resolve().parent.name}/{path.name}")


def _folded(page: Page) -> Page:
    """The room goes to the tables of the first open section and of the overview, then to commands, then to the rest."""
    overview, room = page.overview, folding.ROOM - folding.CHART_ROW * len(page.lead_charts[1:]) // 2
    first = next((section for section in page.sections if section.tables and not section.folded), None)
    kept = min(_height(first), room // 2) if first else 0
    tables, hidden = folding.open_and_folded(overview.tables, room - kept)
    room -= sum(map(folding.table_height, tables))
    sections = [Section(table.title, tables=[table], folded=True) for table in hidden]
    if folding.commands_height(overview) > room:
        sections.insert(0, Section("Commands", commands=overview.commands, folded=True))
        overview = replace(overview, commands=[])
    room -= folding.commands_height(overview)
    for section in filter(None, page.sections):
        is_open = not section.folded and _height(section) <= room
        room -= _height(section) * is_open
        sections.append(replace(section, folded=not is_open))
    sections.sort(key=lambda section: section.folded)
    return replace(page, overview=replace(overview, tables=tables), sections=sections)


def _height(section: Section) -> int:
    share = sum(1 if chart.wide else 0.25 if chart.small else 0.5 for chart in section.charts)
    return folding.CHART_ROW * math.ceil(share) + sum(map(folding.table_height, section.tables))


def write_shared_script(folder: Path) -> None:
    if not (folder / SHARED_SCRIPT).exists():
        write_text(folder / SHARED_SCRIPT, packed_plotly().result())


def overview_html(overview: Overview) -> str:
    """A fragment with no scripts, for a notebook."""
    return _environment().get_template("notebook.html").render(overview=overview)


@cache
def _environment() -> jinja2.Environment:
    def read(name: str) -> str:
        return (files("cbench.templates") / name).read_text("utf-8")

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(read),
        autoescape=True,
        optimized=False,  # a template is compiled each time that it is used
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_function"] = lambda value, **_: msgspec.json.encode(value).decode()
    environment.filters |= {"command_lines": command_lines, "anchors": anchors}
    environment.globals |= {
        "style": Markup(read("report.css")),
        "script": Markup(read("page.js")),
        "packed_scripts": pack_script("\n".join(map(read, _SCRIPTS)).encode()),
        "packed_plotly": packed_plotly,
        "glossary": _GLOSSARY,
    }
    return environment
