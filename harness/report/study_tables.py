"""A sweep, a capacity search or a comparison in words and tables."""

from typing import Any

from cbench.harness.formatting import UNKNOWN, as_flags, milliseconds, number, percent, pluralize
from cbench.harness.report.content import Cell, Overview, Table, Tone
from cbench.harness.report.run_tables import LABELS, describe_target, spelt

Study = dict[str, Any]
Point = dict[str, Any]
_CAUTIONS = {
    "client_behind": "the client fell behind",
    "busy_machine": "other processes used the CPU",
    "busy_gpu": "other processes held the GPU",
    "unasked_cache_hits": "the prefix cache was hit unasked",
    "output_length_drift": "replies were not of the length asked",
    "prompt_length_drift": "prompts were not of the length asked",
    "eager_fallback": "the CUDA fast path failed",
    "rate_drift": "the rate sent was more than 10% from the declared one",
    "few_samples": "samples were too few for p99",
    "uncalibrated": "costs are estimated from a data sheet, uncalibrated",
}


def _warnings(study: Study, points: list[Point], noun: str) -> list[str]:
    found = (
        []
        if study["status"] == "complete"
        else [f"Partial: it {'failed' if study['status'] == 'failed' else 'was interrupted'} before its end."]
    )
    for code, text in _CAUTIONS.items():
        if count := sum(code in point.get("warnings", ()) for point in points):
            found.append(f"In {count} of {pluralize(len(points), noun)}, {text}.")
    return found + list(study["notes"])


def _subtitle(study: Study) -> str:
    return describe_target(study["contract"]) if study["contract"] else ""


def _limits(study: Study) -> str:
    each = {
        name: ", ".join(f"{LABELS.get(k, k)} {milliseconds(v)}" for k, v in own.items())
        for name, own in study["limits_ms"].items()
        if own
    }
    text = "; ".join(f"{name}: {own}" if len(study["limits_ms"]) > 1 else own for name, own in each.items())
    return f"Limits: {text}." if text else ""


def _figures(point: Point) -> list[Cell | str]:
    if not point["latency_ms"]:
        return [UNKNOWN] * 6
    latencies = [
        milliseconds(point["latency_ms"][name][p]) for name, p in (("ttft", "p95"), ("tpot", "p95"), ("itl", "p99"))
    ]
    return [
        number(point["goodput_per_s"]),
        percent(point["attainment"]),
        number(point["output_tokens_per_s"]),
        *latencies,
    ]


_FIGURES = ["goodput/s", "attainment", "tokens/s", "TTFT p95", "TPOT p95", "ITL p99"]


def _standing(point: Point, best: Point | None) -> Cell:
    if point["status"] != "complete":
        return Cell(point["status"], "bad" if point["error"] else "plain", point["error"] or "")
    if best and point["folder"] == best["folder"]:
        return Cell("★ best", "good")
    if point["met"] is False:
        return Cell("✗ misses", "bad", point["top_cause"] or "")
    if point["met"] and point["starved"]:
        return Cell("✗ starves", "bad")
    return Cell("≈ tie", "good") if point.get("tie") else Cell("✓ keeps" if point["met"] else "")


def point_table(title: str, points: list[Point], best: Point | None, note: str) -> Table:
    names = list(points[0]["settings"]) if points else []
    rows: list[list[Cell | str]] = []
    for point in points:
        label = ", ".join(number(v) if isinstance(v, float) else spelt(v) for v in point["settings"].values())
        link = f"{point['runs'][0]}/report.html" if point["runs"] else ""
        rows.append([Cell(label, link=link), _standing(point, best), *_figures(point)])
    return Table(title, [", ".join(name.replace("_", " ") for name in names), "", *_FIGURES], rows, note)


def sweep_overview(study: Study) -> Overview:
    points, best, by_goodput = study["points"], study["best"], study["ranked_by"] == "goodput"
    done = [point for point in points if point["status"] == "complete"]
    tone: Tone = "good" if best else "bad"
    if best:
        speed = f"{number(best['output_tokens_per_s'])} output tokens/s"
        figure = (
            f"goodput {number(best['goodput_per_s'])}/s at {percent(best['attainment'])} attainment"
            if by_goodput
            else speed
        )
        verdict = f"Best by {study['ranked_by']}: {as_flags(best['settings'])}, with {figure}."
        ties = [as_flags(point["settings"]) for point in points if point["tie"]]
        more = f"; and {len(ties) - 4} more" if len(ties) > 4 else ""
        explanation = f"Within noise of it: {'; '.join(ties[:4])}{more}." if ties else ""
    elif done:
        closest = max(done, key=lambda point: (point["attainment"] or 0, point["goodput_per_s"] or 0))
        verdict = "No point keeps the SLO" + (" without starving a request." if any(p["met"] for p in done) else ".")
        explanation = (
            f"The closest is {as_flags(closest['settings'])}, with goodput {number(closest['goodput_per_s'])}/s at "
            f"{percent(closest['attainment'])} attainment. Try a lower --rate; cbench capacity finds the highest."
        )
    else:
        verdict, explanation = (
            "No point was measured.",
            next((point["error"] for point in points if point["error"]), ""),
        )
    tables = [point_table("Points", points, best, _limits(study))]
    if pairs := [(point, point["predicted"]) for point in done if point["predicted"]]:
        rows: list[list[Cell | str]] = []
        for point, predicted in pairs:
            rows += [
                [as_flags(point["settings"]), "measured", *_figures(point)],
                ["", "simulated", *_figures(predicted)],
            ]
        tables.append(Table("Predicted beside measured", ["", "", *_FIGURES], rows))
    warnings = _warnings(study, points, "point")
    return Overview(
        f"{study['name']}: sweep",
        _subtitle(study),
        verdict,
        tone,
        study["simulated"],
        explanation,
        [],
        warnings,
        tables,
    )


def capacity_overview(study: Study) -> Overview:
    low, high, probes = study["low"], study["high"], study["probes"]
    failure = next((probe for probe in reversed(probes) if (probe["concurrency"] or probe["rate_per_s"]) == high), None)
    explanation, tiles = "", []
    if failure:
        cause = f" The main cause of misses there: {failure['top_cause']}." if failure["top_cause"] else ""
        explanation = f"At {number(high)} requests/s it fails ({failure['reason']}).{cause}"
    if low:
        verdict = f"Capacity is {'' if high else 'at least '}{number(low)} requests/s."
        at = next(probe for probe in reversed(probes) if (probe["concurrency"] or probe["rate_per_s"]) == low)
        tiles = [
            ("Bracket", Cell(f"{number(low)} to {number(high)}/s", detail="highest pass, lowest failure")),
            ("Attainment there", Cell(percent(at["attainment"]), detail=f"goodput {number(at['goodput_per_s'])}/s")),
            ("Output there", Cell(f"{number(at['output_tokens_per_s'])} tokens/s")),
        ]
    else:
        verdict = (
            "No rate keeps the SLO." if study["status"] == "complete" else "No rate had passed when the search ended."
        )
    results = {True: ("✓ passes", "good"), False: ("✗ fails", "bad"), None: ("repeated", "plain")}
    rows: list[list[Cell | str]] = [
        [
            Cell(number(probe["rate_per_s"]), link=f"{probe['folder']}/report.html"),
            Cell(*results[probe["passed"]], probe["reason"] or ""),  # type: ignore[arg-type]
            *_figures(probe),
        ]
        for probe in sorted(probes, key=lambda probe: probe["rate_per_s"])
    ]
    table, warnings = (
        Table("Probes", ["requests/s", "", *_FIGURES], rows, _limits(study)),
        _warnings(study, probes, "probe"),
    )
    title = f"{study['name']}: capacity"
    return Overview(
        title,
        _subtitle(study),
        verdict,
        "good" if low else "bad",
        study["simulated"],
        explanation,
        tiles,
        warnings,
        [table],
    )


def metric_label(name: str) -> str:
    kind, _, percentile = name.removesuffix("_ms").partition("_")
    return f"{LABELS[kind]} {percentile}" if name.endswith("_ms") else name.replace("_per_s", "/s").replace("_", " ")


def _comparison_table(comparison: dict[str, Any], confidence: float) -> Table:
    tones: dict[str, Tone] = {"better": "good", "worse": "bad", "unclear": "plain"}
    rows: list[list[Cell | str]] = []
    for name, own in comparison["metrics"].items():
        show = milliseconds if name.endswith("_ms") else percent if name == "attainment" else number
        change = UNKNOWN if own["change"] is None else f"{own['change']:+.1%}"
        verdict = Cell(own["verdict"], tones[own["verdict"]], own["reason"] or "")
        span = UNKNOWN if own["low"] is None else f"{show(own['low'])} to {show(own['high'])}"
        rows.append([metric_label(name), show(own["a"]), show(own["b"]), change, span, verdict])
    how = "paired request by request" if comparison["paired"] else "not paired, since their schedules differ"
    a, b = (
        f"{comparison[side]} ({pluralize(runs, 'run')})" for side, runs in zip("ab", comparison["repeats"], strict=True)
    )
    note = f"A is {a}, and B {b}, {how}."
    note += f" Intervals are at {percent(confidence)}."
    if replies := comparison["replies"]:
        note += f" {replies['identical']:,} of {replies['compared']:,} replies are identical."
    return Table(
        f"{comparison['b']} against {comparison['a']}", ["", "A", "B", "change", "interval of B − A", ""], rows, note
    )


def difference_table(comparison: dict[str, Any]) -> Table:
    rows: list[list[Cell | str]] = [
        [key, spelt(own["a"]), spelt(own["b"])] for key, own in comparison["contract_differences"].items()
    ]
    return Table(f"What differs in {comparison['b']}", ["", "A", "B"], rows, "" if rows else "Nothing.", numeric=False)


def compare_overview(study: Study) -> Overview:
    sentences, warnings, comparisons = [], list(study["notes"]), study["comparisons"]
    for comparison in comparisons:
        metrics, parts = comparison["metrics"], []
        for verdict in ("worse", "better"):
            if names := [name for name, own in metrics.items() if own["verdict"] == verdict]:
                kinds = dict.fromkeys(
                    LABELS[n.partition("_")[0]] if n.endswith("_ms") else metric_label(n) for n in names
                )
                parts.append(f"{verdict} on {', '.join(kinds)}")
        name = comparison["b"].rstrip("/").rpartition("/")[2]
        sentences.append(f"{name} is {' and '.join(parts)}." if parts else f"{name} shows no difference beyond noise.")
        if (replies := comparison["replies"]) and replies["identical"] < replies["compared"]:
            warnings.append(
                f"{replies['compared'] - replies['identical']:,} of {replies['compared']:,} replies differ in {name}."
            )
        if any(own["reason"] for own in metrics.values()):
            warnings.append(f"The rates or limits of {name} differ, so goodput and attainment get no verdict.")
    regressed = dict.fromkeys(r["message"] for comparison in comparisons for r in comparison["regression_details"])
    explanation = f"Worse by more than {percent(study['min_effect'])}: {', '.join(regressed)}." if regressed else ""
    tables = [t for c in comparisons for t in (_comparison_table(c, study["confidence"]), difference_table(c))]
    subtitle = f"against {comparisons[0]['a']}"
    tone: Tone = "bad" if regressed else "plain"
    return Overview(
        "Comparison", subtitle, " ".join(sentences), tone, study["simulated"], explanation, [], warnings, tables
    )


OVERVIEWS = {"sweep": sweep_overview, "capacity": capacity_overview, "compare": compare_overview}
