"""What every kind of page has, on pages that are made up to be awkward."""

import itertools

import pytest

from cbench.harness.report.charts import Axis, Chart, Line, Region, Series
from cbench.harness.report.commands import pieces
from cbench.harness.report.content import Action, Caveat, Cell, Headline, Overview, Table
from cbench.harness.report.page import Page, Section, overview_html, render_page

LONG_PATH = "/a-folder" * 12
COMMAND = f"cbench run --like {LONG_PATH} --max-num-batched-tokens 2048  --slo 'ttft:1s, <b>' --no-advice # a comment"
MANIFEST = "spec:\n  metrics:\n\n    - query: sum(vllm:num_requests_running) + sum(vllm:num_requests_waiting)"
OVERVIEW = Overview(
    title="A page",
    subtitle="",
    simulated=False,
    headline=Headline("It failed.", "bad", "Try <i>--max-num-batched-tokens</i>. " * 9, Action("Run this", COMMAND)),
    tiles=[(f"Figure {index}", Cell("1,234 ms", "bad", "limit 1 s")) for index in range(8)],
    caveats=[Caveat("It is folded.", "folded"), Caveat("It changes the verdict.", "changes", changes_verdict=True)],
    tables=[Table("Points", ["--max-seqs", *["a long heading"] * 7], [["512", *["1,000,000"] * 7]])],
)
NUM_LINES = """parts => parts.map(part => {
    const range = document.createRange();
    range.selectNodeContents(part);
    return new Set([...range.getClientRects()].map(box => Math.round(box.bottom))).size;
})"""
BOXES = "parts => parts.map(part => part.getBoundingClientRect().toJSON())"


def line_chart(*lines, regions=(), scale="from_zero"):
    series = Series("", [1, 50, 100], [1, 50, 100])
    return Chart("A chart", Axis("x", scale=scale), Axis("y", scale=scale), [series], list(lines), list(regions))


@pytest.fixture
def show(tmp_path, visit):
    def write_and_visit(*sections, **options):
        path = tmp_path / "report.html"
        path.write_text(render_page(Page(OVERVIEW, list(sections)), path))
        return visit(tmp_path, **options)

    return write_and_visit


def assert_legible(chart, selector):
    """No label leaves its chart or lies over another."""
    frame, boxes = chart.bounding_box(), chart.locator(selector).evaluate_all(BOXES)
    for box in boxes:
        assert frame["x"] <= box["left"] < box["right"] <= frame["x"] + frame["width"]
        assert frame["y"] <= box["top"] < box["bottom"] <= frame["y"] + frame["height"]
    for a, b in itertools.combinations(boxes, 2):
        is_beside = a["right"] <= b["left"] or b["right"] <= a["left"]
        assert is_beside or a["bottom"] <= b["top"] + 1 or b["bottom"] <= a["top"] + 1
    return len(boxes)


@pytest.mark.parametrize("width", [390, 1280])
def test_flags_stay_whole_and_a_command_is_copied_exactly(show, width):
    page = show(Section("Deploy", commands=[("The manifest", MANIFEST)]), width=width)
    assert set(page.locator(".flag:visible").evaluate_all(NUM_LINES)) == {1} and not page.locator("i, b").count()
    lines = page.locator(".verdict .piece").evaluate_all(NUM_LINES)
    broken = [piece for piece, count in zip(pieces(COMMAND), lines, strict=True) if count > 1]
    assert broken == [f"--like {LONG_PATH}"] * (width == 390) and page.inner_text(".action") == "Run this:"

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    for block, command in zip(page.locator(".command").all(), (COMMAND, MANIFEST), strict=True):
        select = "text => (getSelection().selectAllChildren(text), getSelection().toString())"
        assert block.locator("pre").evaluate(select) == command
        block.get_by_role("button").click()
        block.get_by_text("Copied").wait_for()
        assert page.evaluate("navigator.clipboard.readText()") == command


def test_a_fold_opens_from_its_link_from_the_address_and_for_printing(show):
    page = show(*(Section(title, [line_chart()], folded=True) for title in ("Load", "Load", "Cost")))
    assert len({box["top"] for box in page.locator(".tiles div").evaluate_all(BOXES)}) == 1
    assert page.inner_text("#caveats") == "1 caveat: folded." and "changes the verdict" in page.inner_text(".warnings")

    page.set_viewport_size({"width": 700, "height": 800})
    page.get_by_role("link", name="Load").last.click()
    page.wait_for_function("[...plots.keys()][1].layout.width === document.querySelector('section').clientWidth")
    is_open = "[...document.querySelectorAll('.fold')].map(fold => fold.open)"
    assert page.evaluate(is_open) == [False, False, True, False, False]
    page.reload()
    page.evaluate(f"addEventListener('beforeprint', () => window.printed = {is_open})")
    page.pdf()
    assert page.evaluate("printed") == [True] * 5 and page.evaluate(is_open) == [False, False, True, False, False]


def test_a_chart_that_is_not_over_time_can_be_reset_too(show):
    page = show(Section("Load", [line_chart()]))
    plot, span = page.locator(".nsewdrag"), "[...plots.keys()][0].layout.xaxis.range"
    whole = page.evaluate(span)
    plot.drag_to(plot, source_position={"x": 50, "y": 50}, target_position={"x": 150, "y": 150}, force=True)
    page.get_by_role("button", name="Reset zoom").wait_for()
    assert page.evaluate(span) != whole
    page.get_by_role("button", name="Reset zoom").click()
    assert page.evaluate(span) == whole


def test_a_phone_has_whole_labels_on_reference_lines_and_names_each_value(show):
    charts = [
        line_chart(Line(axis, at, "TPOT p99 limit 25 ms"), Line(axis, at * 1.01, "TPOT p90 limit 25.2 ms"), scale=scale)
        for axis, at, scale in itertools.product("xy", (0.5, 42, 100, 300), ("from_zero", "log"))
    ]
    charts.append(line_chart(Line("x", 100, "the capacity"), Line("y", 100, "limit 500 ms")))
    charts.append(line_chart(regions=[Region(1, 2, "expect less"), Region(99, 100, "expect more")]))
    page = show(Section("Lines", charts), width=390)
    assert {assert_legible(chart, ".annotation-text") for chart in page.locator(".chart").all()} == {2}
    name = "cell => getComputedStyle(cell, '::before').content"
    assert page.locator(".stacked tbody th").evaluate(name) == '"--max-seqs"'


@pytest.mark.parametrize("width", [390, 1280])
def test_dates_and_long_names_are_legible_as_categories(show, width):
    def chart(names):
        x = Axis("", "category", categories=names)
        return Chart("A chart", x, Axis("y"), [Series("", names, list(range(len(names))), mode="lines+markers")])

    dates = [f"2027-01-{day:02} 08:15" for day in range(1, 31)]
    names = [f"release-candidate-with-a-long-name-{index}" for index in range(3)]
    page = show(Section("History", [chart(dates), chart(dates[:4]), chart(names)]), width=width)
    for plot, last in zip(page.locator(".chart").all(), ("01-30", "01-04", "2"), strict=True):
        assert assert_legible(plot, ".xtick text") >= 2 and last in plot.locator(".xtick").last.text_content()
        assert plot.locator(".nsewdrag").bounding_box()["height"] > 150


def test_a_notebook_shows_the_same_with_no_script(browser):
    html, page = overview_html(OVERVIEW), browser.new_page()
    page.set_content(html)
    assert page.text_content(".verdict pre") == COMMAND and page.inner_text("#caveats") == "1 caveat: folded."
    assert not page.locator("script, button, i, b").count()
    page.close()


def test_a_run_with_every_kind_of_table_is_at_most_three_screens_and_loses_no_row(cbench, visit):
    slo = {"ttft": "30ms", "tpot": "11ms", "p99_itl": "15ms", "p95_e2e": "300ms"}
    turns = {"count": 2, "think": "0.1s"}
    classes = [{"name": f"class-{index}", "slo": slo, "turns": turns, "arrival": {"rate": 1}} for index in range(20)]
    flags = ("--prefill-replicas", 1, "--replicas", 2, "--max-seqs", 4)
    done = cbench.simulate(*flags, classes=classes, arrival=None, requests=400, output_tokens=20)
    page = visit(done.folder)
    assert done.summary["slo"]["met"] is False and page.evaluate("document.documentElement.scrollHeight") <= 3 * 800
    assert page.locator("#part-why-requests-missed table").first.is_visible()
    assert page.locator("table[aria-label='Classes: all 20 rows'] tbody tr").count() == 20
