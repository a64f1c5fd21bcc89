"""The reports of studies, in a browser that is offline."""

import re
import shutil

import pytest

LOAD = {
    "requests": 60,
    "arrival": {"rate": 6},
    "prompt_tokens": 100,
    "output_tokens": 50,
    "slo": {"ttft": "300ms", "tpot": "20ms"},
}


def chart(page, title):
    """The data from which a chart is drawn."""
    figure = page.locator("figure", has=page.locator(f".chart[aria-label='{title}']"))
    return figure.evaluate("figure => embeddedJson(figure)")


def sweep(cbench, *flags, **keys):
    return cbench.simulate(*flags, "--workers", 1, "--capacity-time", "0s", command="sweep", **keys)


def test_a_sweep_links_to_its_points_and_has_no_dead_link_when_sent_alone(cbench, visit):
    done = sweep(cbench, "--max-seqs", "2,16", "--token-budget", "64,512", "--rate", "1,12", **LOAD)
    page = visit(done.folder, width=390)
    assert page.inner_text("#verdict").startswith("The SLO is met at") and "--max-seqs 16" in page.inner_text(
        "#verdict"
    )

    # With two sequences, the higher rate has more goodput but only the lower one meets the SLO.
    assert any(point["met"] is False for point in done.json("sweep")["points"])
    assert not [label for row in chart(page, "Goodput/s")["heat_map"]["labels"] for label in row if "✗" in label]
    assert min(plot.bounding_box()["height"] for plot in page.locator(".nsewdrag").all()) > 180

    page.locator("table a").first.click()
    page.wait_for_selector("nav a")
    assert "--max-seqs 2" in page.title() and page.wait_for_selector(".main-svg")
    page.click("nav a")
    page.wait_for_url(re.compile(f"{done.folder.name}/report.html$"))

    (alone := cbench.home / "alone").mkdir()
    shutil.copy(done.folder / "report.html", alone)
    page = visit(alone, charts=False)
    assert all(page.locator(link.get_attribute("href")).count() == 1 for link in page.locator("a").all())
    page.locator("table a").nth(2).click()
    assert "was not sent with this file" in page.wait_for_selector("#point-3[open]").inner_text()


def test_a_point_stands_alone_once_it_is_reported_again(cbench):
    point = next(sweep(cbench, "--max-seqs", "2,4").folder.glob("1-*"))
    assert 'src="../plotly.packed.js"' in (point / "report.html").read_text()
    cbench("report", point)
    assert "<script src" not in (point / "report.html").read_text()


@pytest.mark.slow
def test_a_sweep_of_20_points_of_1000_requests_fits_in_15_mb(cbench):
    grid = ("--max-seqs", "8,16,32,64", "--token-budget", "256,512,1024,2048,4096", "--capacity-time", "0s")
    load = ("--workload", "chat", "--requests", 1000, "--simulate", "h100", "--model", "llama-3.1-8b")
    done = cbench.into_folder("sweep", *load, *grid)
    assert len(done.json("sweep")["points"]) == 20
    assert sum(path.stat().st_size for path in done.folder.rglob("*")) < 15e6


def test_a_capacity_report_has_the_deciding_limit_and_draws_no_collapse(cbench, visit):
    load = LOAD | {"output_tokens": 3, "slo": {"e2e": "100ms"}}
    done = cbench.simulate("--max-seqs", 1, "--rate", 60, "--precision", "30%", command="capacity", **load)
    page, probes = visit(done.folder, width=390), done.json("capacity")["probes"]
    assert re.match(r"Capacity is [\d.]+ requests/s \(95% interval", page.inner_text("#verdict"))
    assert "breaks first is E2E" in page.inner_text(".verdict") and page.locator("td[data-label='E2E p95']").count()
    stopped = [probe["rate_per_s"] for probe in probes if probe["stopped_early"]]
    assert stopped and not set(stopped) & set(chart(page, "Goodput")["series"][0]["x"])


def test_a_comparison_leads_with_its_largest_regression_and_links_to_both_runs(cbench, visit):
    runs = [cbench.simulate("--token-budget", n, "--max-seqs", n // 16, **LOAD).folder for n in (512, 32)]
    done = cbench.into_folder("compare", *runs)
    page, text = visit(done.folder, width=390), (done.folder / "report.html").read_text()
    assert done.json("compare")["comparisons"][0]["regression_details"][0]["message"] in page.inner_text("#verdict")
    assert "Too few samples" in page.text_content("#caveats") and "hand-written" in text
    settings = page.get_by_label("What differs").locator("tbody th").all_inner_texts()
    assert sorted(settings) == ["--max-seqs", "--token-budget"]
    page.get_by_label("Runs").locator("a").nth(1).click()
    page.wait_for_url((runs[1] / "report.html").as_uri())


@pytest.mark.slow
def test_a_plan_gives_its_answer_in_a_sentence_and_says_why_each_loser_lost(cbench, visit):
    for name, step_ms in (("slow", 100), ("fast", 50)):
        (cbench.home / f"{name}.json").write_text(f'{{"step_ms": {step_ms}}}')
    load = {"arrival": {"process": "constant", "rate": 35}, "prompt_tokens": 4, "output_tokens": 1}
    space = ("--price", "slow.json=1,fast.json=2.5", "--max-seqs", 1, "--router", "round-robin", "--workers", 1)
    done = cbench.run(*space, command="plan", **load, slo={"p90_ttft": "500ms"})
    page = visit(done.folder, width=390, unfolded=True)
    assert re.match(r"Serve 35 requests/s .* 4 replicas of slow.json.*\$4(.00)? an hour", page.inner_text("#verdict"))
    star = chart(page, "Cost against latency")["series"][-1]
    assert (star["name"], star["x"]) == ("the plan", [4]) and star["y"][0] < 1
    reasons = page.locator("td[data-label='why it lost']").all_inner_texts()
    assert reasons[0] == "chosen" and all(reasons) and any("$1.00 an hour more" in reason for reason in reasons)
    page.get_by_role("link", name="as simulated").click()
    page.wait_for_url((done.folder / "fleet" / "report.html").as_uri())


def test_a_plan_for_a_curve_draws_its_day_in_hours(cbench, visit):
    load = {"arrival": {"rates": {"0s": 5, "3h": 15}, "cv": 0.01}, "requests": None, "output_tokens": 1}
    space = ("--gpu", cbench.profile(step_ms=100), "--max-seqs", 1, "--router", "round-robin", "--workers", 1)
    page = visit(cbench.run(*space, command="plan", **load, slo={"p90_ttft": "500ms"}).folder)
    timetable = chart(page, "Replicas")["series"][0]
    assert (timetable["x"], timetable["y"]) == ([0, 10_620, 10_620, 21_600], [1, 1, 2, 2])
    page.locator(".xtick", has_text="03:00").nth(1).wait_for()
