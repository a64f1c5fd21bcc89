"""Each kind of report, in a browser that is offline."""

import pytest

from tests.support.browser import chromium

LOAD = {
    "requests": 150,
    "arrival": {"rate": 6},
    "prompt_tokens": 100,
    "output_tokens": 100,
    "slo": {"ttft": "300ms", "tpot": "20ms"},
}
HOSTILE = '</script><img src=x onerror="console.error(1)">[red]\x1b[31m<b>{{7*7}}'


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def visit(browser):
    problems, contexts = [], []

    def open_report(done, width=1280, scheme="light"):
        contexts.append(
            browser.new_context(viewport={"width": width, "height": 800}, color_scheme=scheme, offline=True)
        )
        page = contexts[-1].new_page()
        page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "request", lambda request: None if request.url.endswith("report.html") else problems.append(request.url)
        )
        page.goto((done.folder / "report.html").as_uri())
        page.wait_for_function(
            "[...document.querySelectorAll('.chart')].every(chart => chart.querySelector('.main-svg'))"
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield open_report
    for context in contexts:
        context.close()
    assert not problems


def titles(page):
    return set(page.locator("h2, h3").all_inner_texts())


def test_a_runs_first_screen_answers_the_question(cbench, visit):
    page = visit(cbench.simulate("--kv-tokens", 1100, **LOAD))
    assert page.inner_text("#verdict").startswith("The SLO was missed") and page.inner_text(".badge") == "Simulated"
    latency = page.locator("table").first
    box = latency.bounding_box()
    assert box["y"] + box["height"] < 800 and latency.locator("tbody th").all_inner_texts() == [
        "Queue time",
        "TTFT",
        "ITL",
        "TPOT",
        "E2E",
    ]
    assert titles(page) >= {
        "Why requests missed",
        "Batch and queue",
        "KV occupancy",
        "Timeline of requests",
        "Benchmark contract",
    }
    assert {"queued", "prefill", "decode", "preempted"} <= set(page.locator(".legendtext").all_text_contents())


def test_moving_a_limit_changes_the_goodput(cbench, visit):
    done = cbench.simulate("--max-seqs", 7, **LOAD)
    page, slo = visit(done), done.summary["slo"]
    assert (
        page.inner_text("#what-if .outcome")
        == f"Goodput {slo['goodput_per_s']:.3g}/s at {slo['attainment']:.1%} attainment"
    )
    page.locator("#what-if input").first.fill("400")
    assert slo["attainment"] < 1 and "at 100.0%" in page.inner_text("#what-if .outcome")


def test_a_report_fits_a_phone_and_follows_dark_mode(cbench, visit):
    page = visit(cbench.simulate(**LOAD, classes=[{"name": "a"}, {"name": "b"}]), width=375, scheme="dark")
    backgrounds = "[document.body, document.querySelector('.main-svg')].map(e => getComputedStyle(e).backgroundColor)"
    assert page.evaluate(backgrounds) == ["rgb(19, 23, 27)"] * 2


def test_names_from_a_users_file_stay_plain_text(cbench, visit):
    done = cbench.simulate(**LOAD, name=HOSTILE, classes=[{"name": HOSTILE}, {"name": "b"}])
    page = visit(done)
    assert "<img src=x" in page.inner_text("h1") and not page.locator("img, b").count()
    assert any("<b>{{7*7}}" in text for text in page.locator(".legendtext").all_text_contents())
    assert "[red]?[31m<b>" in done.out and "\x1b" not in done.out + done.err


def test_the_report_of_an_endpoint_and_of_a_run_that_failed(cbench, visit, mock):
    page = visit(cbench.run("--url", mock(routes={"/metrics": "sglang:num_queue_reqs 1\nsglang:token_usage 0.5"}).url))
    assert "No SLO was declared" in page.inner_text("#verdict") and "KV occupancy" in titles(page)
    assert visit(cbench.simulate("--kv-tokens", 16, code=1, **LOAD)).inner_text("#verdict") == "No request succeeded."


def test_a_sweeps_report_has_a_heat_map_and_links_to_its_runs(cbench, visit):
    page = visit(cbench.simulate("--max-seqs", "4,16", "--rate", "2,6", "--workers", 1, command="sweep", **LOAD))
    assert (
        page.inner_text("#verdict").startswith("Best by goodput: --max-seqs 16 --rate 6")
        and page.locator(".hm").count() == 1
    )
    assert titles(page) >= {"TTFT p95", "Throughput against latency"}
    page.locator("table a").first.click()
    assert "SLO" in page.inner_text("#verdict")


def test_a_capacity_report(cbench, visit):
    page = visit(
        cbench.simulate("--max-seqs", 2, "--precision", "30%", command="capacity", **LOAD | {"output_tokens": 3}),
        width=375,
    )
    assert page.inner_text("#verdict").startswith("Capacity is") and {"Attainment", "Probes"} <= titles(page)


def test_a_comparisons_report(cbench, visit):
    runs = [cbench.simulate("--batching", batching, **LOAD).folder for batching in ("static", "continuous")]
    page = visit(cbench.into_folder("compare", *runs))
    assert "is better on" in page.inner_text("#verdict") and "engine_options.batching" in page.inner_text("main")
