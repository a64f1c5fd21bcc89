import pytest

from tests.support.browser import chromium

ALL_DRAWN = "[...document.querySelectorAll('.chart')].every(chart => chart.parentElement.querySelector('.zoom'))"
# Tables, and the cells in them, that reach past the right edge of the page.
CUT_OFF = """[...document.querySelectorAll('table, td, th, figure')]
    .filter(e => e.getBoundingClientRect().right > document.querySelector('main').getBoundingClientRect().right + 1)
    .map(e => e.innerText.slice(0, 40))"""


@pytest.fixture(scope="module")
def browser():
    """Not for longer: Playwright runs an event loop in this thread, and `asyncio.run` fails while it does."""
    with chromium() as opened:
        yield opened


@pytest.fixture
def visit(browser):
    """Opens a report offline, waits for its charts, and checks that it fits and asks for no other file."""
    errors, contexts = [], []

    def open_report(folder, width=1280, scheme="light", *, standalone=True, charts=True, touch=False, unfolded=False):
        viewport = {"width": width, "height": 800}
        contexts.append(browser.new_context(viewport=viewport, color_scheme=scheme, offline=True, has_touch=touch))
        page, requests = contexts[-1].new_page(), []
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((folder / "report.html").as_uri())
        if unfolded:
            page.evaluate("document.querySelectorAll('.fold').forEach(fold => fold.open = true)")
        if charts:
            page.wait_for_function(ALL_DRAWN)
        assert page.evaluate("document.documentElement.scrollWidth") <= width and not page.evaluate(CUT_OFF)
        assert len(requests) == (1 if standalone else 2) and "±" not in page.inner_text("main")
        return page

    yield open_report
    for context in contexts:
        context.close()
    assert not errors
