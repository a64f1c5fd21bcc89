"""A run's report, in a browser that is offline."""

import re
import shutil
import subprocess

import pytest

from cbench.harness.formatting import milliseconds, number, percent

LOAD = {
    "requests": 150,
    "arrival": {"rate": 6},
    "prompt_tokens": 100,
    "output_tokens": 100,
    "slo": {"ttft": "300ms", "tpot": "20ms"},
}
MARKUP = '</script><img src=x onerror="throw 1">[red]\x1b[31m<b>{{7*7}}'


def timeline(page, name):
    """The x of each point of one of the timeline's traces."""
    return page.evaluate("name => document.querySelector('#timeline .chart').data.find(t => t.name == name)?.x", name)


def move(page, group, label, stop):
    """Moves a slider to the stop with this text."""
    slider = page.locator("#what-if fieldset").nth(group).locator("label", has_text=re.compile(f"^{label}:"))
    moved = slider.locator("input").evaluate(
        """(input, stop) => {
            for (let value = 0; value <= input.max; value++) {
                input.value = value;
                input.dispatchEvent(new Event("input", {bubbles: true}));
                if (input.ariaValueText === stop) return true;
            }
        }""",
        stop,
    )
    assert moved, f"{label} has no stop at {stop}"


def test_a_run_under_kv_pressure_leads_from_the_verdict_to_the_cause_and_advice(cbench, visit):
    done = cbench.simulate("--kv-tokens", 1100, **LOAD | {"slo": {"ttft": "300ms", "tpot": "12ms"}})
    page, preemptions = visit(done.folder, unfolded=True), done.summary["engine"]["preemptions"]

    assert page.inner_text("#verdict").startswith("SLO missed") and page.inner_text(".badge") == "Simulated"
    tiles = dict(zip(page.locator("dt").all_inner_texts(), page.locator("dd").all_inner_texts(), strict=True))
    assert tiles.keys() >= {"Goodput", "Attainment"} and tiles["Preemptions"].startswith(number(preemptions))
    assert (box := page.locator(".tiles").bounding_box())["y"] + box["height"] < 800

    ticks = page.locator(".xtick text, .ytick text").all_text_contents()
    assert "20 s" in ticks and not [tick for tick in ticks if re.search(r"\dk", tick)]
    configuration = page.locator("section", has_text="Run configuration").inner_text()
    assert re.search(r"--kv-tokens\s+\d+", configuration) and not re.search(r"[{}_]", configuration)

    page.get_by_role("button", name=re.compile("^E2E")).click()
    page.get_by_role("button", name=re.compile("^TPOT")).click()
    slowest = done.requests.assign(tpot=done.requests["last_token_s"] - done.requests["first_token_s"])
    first_row = page.locator("#requests tbody tr").first
    assert milliseconds(slowest["tpot"].max() / 99 * 1e3) in first_row.inner_text()
    first_row.click()
    assert re.search(r"over the TPOT limit.*Main cause: \w+.*preempted for", page.inner_text(".detail"), re.DOTALL)

    assert len(timeline(page, "preemption")) == preemptions > 10
    recorded = (done.requests["sent_s"] + done.requests["preempted_at_s"].dropna()).dropna().explode().to_numpy(float)
    assert sorted(timeline(page, "preemption")) == pytest.approx(sorted(recorded), abs=1e-4)
    hover = page.get_by_label("TTFT by arrival").evaluate("chart => chart.data[0].hovertext[0]")
    assert re.search(r"request \d+.*TTFT: [\d.]+ m?s", hover)

    chart = page.locator("figure", has_text="KV cache usage").locator(".nsewdrag")
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 20, steps=3)
    page.mouse.up()
    page.wait_for_function("timeAxis.zoomed")
    start, end = page.evaluate("timeAxis.range")
    assert start > 1
    assert sum(start < x < end for x in timeline(page, "preemption")) == ((recorded > start) & (recorded < end)).sum()
    page.get_by_role("button", name="Reset zoom").first.click()
    assert page.evaluate("timeAxis.range")[0] == 0


@pytest.mark.parametrize(
    ("flags", "slo", "lead"),
    [
        (("--kv-tokens", 1100), {"tpot": "12ms"}, "KV cache usage"),
        (("--max-seqs", 4), {"ttft": "300ms"}, "Batch and queue"),
        (("--max-seqs", 4, "--prefill-replicas", 1, "--prefill-max-seqs", 64), {"ttft": "300ms"}, "Batch and queue, d"),
        (("--max-seqs", 4, "--timetable", "0s=1,5s=4,startup=15s"), {"ttft": "300ms"}, "Replicas"),
        ((), {"ttft": "1s", "p99_itl": "1ms"}, "Max ITL by arrival"),
        ((), {"ttft": "10s", "tpot": "20ms"}, "TPOT by arrival"),
    ],
)
def test_the_chart_of_the_reason_leads_a_page_of_three_screens(cbench, visit, flags, slo, lead):
    page = visit(cbench.simulate(*flags, **LOAD | {"slo": slo}).folder)
    titles = page.locator("figure h3").all_text_contents()
    assert page.inner_text(".lead h3").startswith(lead) and len(set(titles)) == len(titles)
    assert page.locator("section > .charts figure").count() == len(slo)
    assert page.evaluate("document.documentElement.scrollHeight") <= 2400


def test_a_request_beyond_a_failed_percentile_is_a_miss_and_has_its_replica(cbench, visit):
    done = cbench.simulate("--replicas", 2, "--max-seqs", 4, **LOAD | {"slo": {"tpot": "1s", "p99_ttft": "100ms"}})
    ttft = done.requests["first_token_s"] - done.requests["scheduled_s"]
    page, late = visit(done.folder, unfolded=True), (ttft > 0.1).sum()
    assert done.summary["slo"]["attainment"] == 1 and 0 < late < len(ttft)

    chart = page.get_by_label("TTFT by arrival")
    assert chart.evaluate("chart => chart.data.find(trace => trace.name == 'FAIL').x.length") == late
    assert chart.locator(".annotation-text").text_content() == "p99 limit 100 ms"
    page.get_by_label("Which requests").select_option("missed")
    assert page.inner_text("#requests output").endswith(f"of {late}")
    slowest = page.locator("#requests tbody tr").first
    assert re.match(rf"#{ttft.idxmax()}\s.*FAIL\s+over the TTFT p99 limit", slowest.inner_text(), re.DOTALL)
    assert slowest.locator("[data-label=replica]").inner_text() == str(done.requests["replica"][ttft.idxmax()])

    page.get_by_label("Which requests").select_option("all")
    page.get_by_role("button", name=re.compile("^TTFT")).click()
    page.locator("#requests tbody tr").first.click()
    assert re.search(r"SLO: PASS.*decode for .*% of its time", page.inner_text(".detail"), re.DOTALL)


def test_a_moved_limit_gives_what_a_run_with_that_limit_gives(cbench, visit):
    def run(chat, api):
        chat_class = {"name": "chat", "slo": chat, "cancel": {"share": 0.2, "after_tokens": 5}}
        classes = [chat_class, {"name": "api", "slo": api}, {"name": "batch"}]
        return cbench.simulate("--max-seqs", 5, **LOAD | {"slo": None, "output_tokens": 25}, classes=classes)

    def agrees_with(done):
        legends = page.locator("#what-if legend").all_inner_texts()
        for legend, (name, group) in zip(legends[:2], done.summary["classes"].items(), strict=False):
            slo = group["slo"]
            assert legend.startswith(f"{name}: {'PASS' if slo['met'] else 'FAIL'} {percent(slo['attainment'])} ")
        slo = done.summary["slo"]
        outcome = f"{'PASS' if slo['met'] else 'FAIL'}, goodput {number(slo['goodput_per_s'])}/s"
        return legends[2] == "batch: no SLO" and page.inner_text("#what-if .outcome").startswith(outcome)

    declared = run({"ttft": "35ms", "e2e": "2s"}, {"p95_ttft": "70ms"})
    page = visit(declared.folder, charts=False, unfolded=True)
    page.wait_for_selector("#what-if .outcome span")
    assert agrees_with(declared) and not declared.summary["slo"]["met"]

    move(page, 0, "TTFT", "60 ms")
    move(page, 1, "TTFT p95", "no limit")
    assert page.locator("#what-if legend").nth(1).inner_text() == "api: no SLO"
    move(page, 1, "TTFT p95", "100 ms")
    assert agrees_with(run({"ttft": "60ms", "e2e": "2s"}, {"p95_ttft": "100ms"}))
    page.get_by_role("button", name="Reset", exact=True).click()
    assert agrees_with(declared)

    move(page, 0, "TTFT", "80 ms")
    page.goto("about:blank")
    page.go_back()
    page.get_by_role("link", name="Try other limits").click()
    page.wait_for_selector("#what-if .outcome span")
    is_reset = page.locator("#what-if input").first.evaluate("input => input.value === input.defaultValue")
    assert page.locator("#what-if output").first.inner_text() == ("35 ms" if is_reset else "80 ms")
    assert not is_reset or agrees_with(declared)


def test_a_report_fits_a_phone_in_dark_mode_and_names_stay_text(cbench, visit):
    done = cbench.simulate(**LOAD, name=MARKUP, classes=[{"name": MARKUP}, {"name": "b"}])
    page = visit(done.folder, width=390, scheme="dark", unfolded=True)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(19, 23, 27)"
    assert page.evaluate("getComputedStyle(document.querySelector('.xtick text')).fill") == "rgb(155, 167, 179)"
    page.locator("#requests tbody tr").first.click()
    assert "<img src=x" in page.inner_text("h1") and not page.locator("img, b").count()
    assert any("<b>{{7*7}}" in text for text in page.locator(".legendtext").all_text_contents())
    assert "[red]?[31m<b>" in done.out and "\x1b" not in done.out + done.err


def test_a_run_with_no_slo_shows_no_attainment(cbench, visit, mock):
    server = mock(routes={"/metrics": "sglang:num_queue_reqs 1\nsglang:token_usage 0.5"})
    page = visit(cbench.run("--url", server.url).folder, charts=False, unfolded=True)
    page.wait_for_selector("#what-if fieldset")
    assert "No SLO was declared" in page.inner_text("#verdict") and "No limit is set" in page.inner_text("#what-if")
    assert not re.search("attainment|goodput", " ".join(page.locator("main > :not(footer)").all_inner_texts()), re.I)


def test_refused_requests_are_not_drawn_as_queued(cbench, visit):
    page = visit(cbench.simulate("--kv-tokens", 16, code=1, **LOAD | {"requests": 10}).folder)
    assert page.inner_text("#verdict") == "No request succeeded."
    assert len(timeline(page, "refusal")) == 10 and not timeline(page, "queued")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler's pdftotext")
def test_a_printed_report_has_whole_tables_and_charts(cbench, visit):
    page = visit(cbench.simulate("--kv-tokens", 1100, **LOAD, classes=[{"name": "a"}, {"name": "b"}]).folder)
    page.pdf(path="report.pdf", format="A4")
    sheets = subprocess.check_output(["pdftotext", "report.pdf", "-"], text=True).split("\f")
    assert "E2E p95" in sheets[0] + sheets[1]  # the last column of the widest table
    assert all(text in "".join(sheets) for text in ("hand-written", "--token-budget", "Glossary"))
    assert not page.locator(".fold[open]").count()
    for title, at_its_foot in (("Timeline of requests", "requests in this range"), ("Batch and queue", "waiting")):
        assert at_its_foot in next(sheet for sheet in sheets if title in sheet)


@pytest.mark.slow
def test_the_report_of_100_000_requests_is_under_10_mb_and_finds_the_slowest(cbench, visit):
    lengths = {"dist": "lognormal", "median": 20, "sigma": 0.5}
    load = {"requests": 100_000, "arrival": {"rate": 500}, "prompt_tokens": lengths, "output_tokens": lengths}
    done = cbench.simulate("--max-seqs", 120, **LOAD | load, terms={"sequence_ms": 0.003})
    assert (done.folder / "report.html").stat().st_size < 10e6
    page, ttft = visit(done.folder, unfolded=True), done.requests["first_token_s"] - done.requests["scheduled_s"]
    assert ttft.idxmax() in page.get_by_label("TTFT by arrival").evaluate("c => c.data.flatMap(t => t.customdata)")
    page.get_by_role("button", name=re.compile("^E2E")).click()
    first_row = page.locator("#requests tbody th").first.inner_text()
    assert first_row == f"#{(done.requests['last_token_s'] - done.requests['scheduled_s']).idxmax()}"
