import pytest

from cbench.harness.errors import BadInput
from cbench.harness.workload.spec.files import dump_workload, load_workload
from cbench.harness.workload.spec.overrides import Overrides
from cbench.harness.workload.spec.slo import PercentileLimit
from cbench.harness.workload.spec.units import Relative


def test_percentile_limits_mix_with_per_request_limits_and_survive_being_written(tmp_path):
    overrides = Overrides(slo="P99_ttft:1s, tpot:50ms,p50_itl:3x", settings=["slo.p99.9_max_itl=2s"])
    workload = load_workload("chat", overrides)
    assert workload.slo.limits == {"tpot": 0.05}
    assert workload.slo.percentile_limits == [
        PercentileLimit("p99_ttft", "ttft", 99, 1.0),
        PercentileLimit("p50_itl", "itl", 50, Relative(3, "3x")),
        PercentileLimit("p99.9_max_itl", "max_itl", 99.9, 2.0),
    ]
    assert workload.has_relative_limits
    resolved = workload.model_copy(update={"slo": workload.slo.with_limits({"p50_itl": 0.03})})
    (tmp_path / "w.yaml").write_text(dump_workload(resolved))
    assert load_workload(str(tmp_path / "w.yaml")).slo == resolved.slo
    assert not resolved.has_relative_limits


@pytest.mark.parametrize(
    ("slo", "message"),
    [
        ("p99_tfft:1s", "did you mean p99_ttft"),
        ("ttft_p95:1s", "did you mean p95_ttft"),
        ("p999_ttft:1s", "p999_ttft: a percentile is above 0 and at most 100"),
        ("itl:20ms", "p99_itl, or max_itl"),
        ("p99_ttft:500", "p99_ttft: 500 has no unit"),
        ("attainment:99%", "needs at least one"),
    ],
)
def test_a_bad_limit_is_named(slo, message):
    with pytest.raises(BadInput, match=message):
        load_workload("chat", Overrides(slo=slo))


def test_slo_none_in_a_file_takes_a_class_out_of_the_slo(cbench):
    assert cbench.simulate(slo="none").summary["slo"]["met"] is None
    classes = [{"name": "chat"}, {"name": "batch", "slo": "None"}]
    stored = cbench.simulate(slo={"ttft": "1s"}, classes=classes).json("run")["classes"]
    assert (stored["chat"]["limits_s"], stored["batch"].get("limits_s") or None) == ({"ttft": 1}, None)
