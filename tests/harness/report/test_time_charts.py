"""What the charts over time draw, against the records that they come from."""

import numpy as np
import pytest

from cbench.harness.report.run import page as run_page
from cbench.harness.targets import thinning

BURSTS = {
    "requests": 600,
    "arrival": {"process": "gamma", "rate": 3, "cv": 4},
    "prompt_tokens": 100,
    "output_tokens": 100,
    "slo": {"ttft": "300ms"},
}
KV_TOKENS = 1104
AXES = """[...document.querySelectorAll('.over-time .chart')].map(chart => {
    const {left, right} = chart.querySelector('.nsewdrag').getBoundingClientRect();
    const ticks = [...chart.querySelectorAll('.xtick')].map(tick => tick.textContent);
    return JSON.stringify([chart.layout.xaxis.range, left, right, ticks]);
})"""


def zoom(page, start, end):
    page.evaluate("range => timeAxis.zoom(range)", [float(start), float(end)])


def drawn(page, title, name=""):
    """The start, the end and the height of each stair of a line."""
    chart = page.get_by_label(title, exact=True)
    line = chart.evaluate("(chart, name) => chart.data.find(trace => trace.name === name)", name)
    return np.array(line["x"][::2]), np.array(line["x"][1::2]), np.array(line["y"][::2], float)


def caption(page, title):
    return page.locator("figure", has=page.get_by_label(title, exact=True)).locator("figcaption").inner_text()


def logged(steps, column, combine):
    """The times at which any step starts or ends, and from each of them what the steps under way have together."""
    starts, ends = steps["start_s"].to_numpy(), (steps["start_s"] + steps["duration_s"]).to_numpy()
    times = np.unique(np.concatenate([starts, ends]).round(7))
    values = np.zeros(len(times))
    for first, end, value in zip(*times.searchsorted([starts.round(7), ends.round(7)]), steps[column], strict=True):
        values[first:end] = combine(values[first:end], value)
    return times, values


def assert_peaks(stairs, log, slack_s, tolerance=0.0):
    """Each stair is as high as the log within it, and no higher than the log within `slack_s` of it."""
    times, values = log

    def peak(start, end):
        return values[max(times.searchsorted(start, "right") - 1, 0) : times.searchsorted(end)].max(initial=0)

    assert stairs[2].max() > 0
    for start, end, height in zip(*stairs, strict=True):
        least = peak(start + 1e-4, end - 1e-4) if end - start > 2e-4 else 0
        assert least - tolerance <= height <= peak(start - slack_s, end + slack_s) + tolerance, (start, end)


@pytest.mark.parametrize("max_rows", [100_000, 600])
@pytest.mark.parametrize(
    ("flags", "pool"),
    [
        ((), ""),
        (("--replicas", 3), ""),
        (("--prefill-replicas", 1, "--replicas", 2), "decode"),
        (("--timetable", "0s=1,60s=3,120s=2,startup=5s"), ""),
    ],
)
def test_the_queue_and_the_fullest_cache_have_the_step_logs_peaks(cbench, visit, monkeypatch, flags, pool, max_rows):
    monkeypatch.setattr(run_page, "_MAX_TRACK_ROWS", max_rows)
    done = cbench.simulate("--kv-tokens", KV_TOKENS, *flags, **BURSTS)
    page, steps = visit(done.folder, unfolded=True), done.steps
    steps = (steps[steps["pool"] == pool] if pool else steps).assign(used=lambda s: s["kv_used_tokens"] / KV_TOKENS)
    batch, cache = (title + f", {pool} pool" * bool(pool) for title in ("Batch and queue", "KV cache usage"))
    running, fullest = logged(steps, "running", np.add), logged(steps, "used", np.maximum)
    end_s, preempted_s = page.evaluate("timeAxis.end"), steps["start_s"][steps["preemptions"] > 0].iloc[3]
    slack_s = 1e-4 if max_rows > 600 else end_s / (max_rows / 2 / (1 + bool(pool)))

    for start, end in ((0, end_s), (preempted_s - 15, preempted_s + 15), (preempted_s - 0.3, preempted_s + 0.3)):
        zoom(page, start, end)
        assert_peaks(drawn(page, batch, "running"), running, slack_s)
        if steps["waiting"][steps["start_s"].between(start, end)].any():
            assert_peaks(drawn(page, batch, "waiting"), logged(steps, "waiting", np.add), slack_s)
        usage = drawn(page, cache, "fullest replica" if flags else "KV cache")
        assert_peaks(usage, (fullest[0], 100 * fullest[1]), slack_s, tolerance=0.051)
        assert usage[2].max() > 95 and len(set(page.evaluate(AXES))) == 1
    assert ("Every change is drawn" if max_rows > 600 else "the finest that this page holds") in caption(page, cache)

    page.get_by_role("button", name="Reset zoom").last.click()
    crosses = page.get_by_label(cache, exact=True).evaluate("chart => chart.data.at(-1).hovertext")
    assert sum(int(text.split("<")[0].split()[1]) for text in crosses) == steps["preemptions"].sum()
    assert "peak in each" in caption(page, cache)


def test_rates_add_up_to_the_requests_tokens_and_misses(cbench, visit):
    curve = {"arrival": {"rates": {"0s": 2, "60s": 12, "120s": 2}}, "requests": None}
    done = cbench.simulate("--max-seqs", 10, **BURSTS | curve)
    page, requests = visit(done.folder, width=390, unfolded=True), done.requests
    for title, expected in (("Load", len(requests)), ("Output tokens", requests["output_tokens"].sum())):
        starts, ends, rates = drawn(page, title)
        assert ((ends - starts) * rates).sum() == pytest.approx(expected) and "mean over each" in caption(page, title)
    for start, end, share in zip(*drawn(page, "Misses, by arrival"), strict=True):
        good = requests["good"][requests["scheduled_s"].between(start, end)].astype(float)
        assert share == pytest.approx(100 - 100 * good.mean(), abs=0.01, nan_ok=True)


def test_a_thinned_run_draws_the_tokens_of_the_whole_one(cbench, visit, monkeypatch):
    load = BURSTS | {"requests": 100, "output_tokens": 300}
    whole = drawn(visit(cbench.simulate(**load).folder), "Output tokens")[2]
    monkeypatch.setattr(thinning, "_MAX_EVENTS", 1000)
    monkeypatch.setattr(thinning, "_KEPT_EVENTS", 1000)
    page = visit(cbench.simulate(**load).folder, unfolded=True)
    assert "spread evenly" in caption(page, "Output tokens")
    assert drawn(page, "Output tokens")[2] == pytest.approx(whole, abs=0.2 * whole.max())


def test_a_server_with_no_step_log_has_its_peak_in_flight_and_its_fullest_replica(cbench, visit, mock):
    servers = [mock(routes={"/metrics": f"sglang:num_queue_reqs 2\nsglang:token_usage {u}"}) for u in (1, 0.2)]
    done = cbench.run(*(word for server in servers for word in ("--url", server.url)))
    page = visit(done.folder, unfolded=True)
    assert drawn(page, "Batch and queue", "in flight")[2].max() == done.summary["client"]["peak_concurrency"]
    assert set(drawn(page, "Batch and queue", "waiting, by the server")[2]) == {4}
    usage = [set(drawn(page, "KV cache usage", name)[2]) for name in ("fullest replica", "mean of the replicas")]
    assert usage == [{100}, {60}] and "samples" in caption(page, "KV cache usage")


def test_a_finger_zooms_sideways_and_scrolls_downwards(cbench, visit):
    page = visit(cbench.simulate(**BURSTS | {"requests": 100}).folder, width=390, touch=True)
    session, plot = page.context.new_cdp_session(page), page.locator(".lead .nsewdrag")

    def drag(right, down):
        plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
        box, top = plot.bounding_box(), page.evaluate("scrollY")
        for step, kind in enumerate(["touchStart", *["touchMove"] * 8]):
            x, y = box["x"] + box["width"] * (0.25 + right * step / 8), box["y"] + 100 + down * step / 8
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
        page.wait_for_timeout(200)  # a finger that lifts while moving flings, and the next tap only stops that
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        return top

    end_s = page.evaluate("timeAxis.end")
    drag(0.25, 0)
    assert page.wait_for_function("timeAxis.zoomed").json_value() == pytest.approx([end_s / 4, end_s / 2], rel=0.03)
    assert not page.locator(".fold[open]").count()  # as a tap on a request would
    page.get_by_role("button", name="Later").tap()
    assert page.evaluate("timeAxis.range") == pytest.approx([end_s * 3 / 8, end_s * 5 / 8], rel=0.03)
    page.get_by_role("button", name="Reset zoom").tap()
    page.wait_for_function("top => scrollY > top + 50", arg=drag(0, -150))
    assert page.evaluate("timeAxis.zoomed") is None


def test_a_frame_that_is_narrower_than_a_chart_s_margins_does_not_hang_the_page(cbench, visit):
    page = visit(cbench.simulate("--kv-tokens", KV_TOKENS, **BURSTS).folder, unfolded=True)
    for width in (60, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        is_redrawn = "width => document.querySelector('.chart').layout.width < 100 === width < 100"
        page.wait_for_function(is_redrawn, arg=width)
    assert len(drawn(page, "KV cache usage", "preemptions")[0])
