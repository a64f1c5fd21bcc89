"""Python's values reach a study as they are."""

import numpy as np
import pytest

import cbench as api
from cbench.harness.options.target import TargetFlags
from tests.support.commands import PLAIN


def test_a_run_takes_numbers_lists_and_mappings(cbench):
    lengths = {"dist": "mixture", "parts": [{"dist": "fixed", "value": 7}]}
    options = {"slo": {"ttft": "1s"}, "set": {"prompt_tokens": lengths}, "tags": {"n": 3}, "seed": 0, "max_seqs": [2]}
    result = api.run(PLAIN, simulate=cbench.profile(), requests=np.int64(3), out=cbench.home / "run", **options)
    assert result.requests["prompt_tokens"].tolist() == [7, 7, 7] and result.summary["slo"]["met"]


def test_a_sweep_keeps_an_entry_that_holds_a_comma(cbench):
    slos = [{"ttft": "1s", "e2e": "1s"}, {"ttft": "1s", "e2e": "1ms"}]
    options = {"vary": {"slo": slos, "prefix_cache": [True]}, "max_seqs": np.array([2, 2]), "workers": 1}
    sweep = api.sweep(PLAIN, simulate=cbench.profile(), out=cbench.home / "sweep", price=2, **options)
    assert [point["met"] for point in sweep.summary["points"]] == [True, False]
    assert sweep.best["settings"]["max_seqs"] == 2 and sweep.best["settings"]["prefix_cache"] is True


def test_a_sweep_from_the_command_line_is_resumed_from_python(cbench):
    workload, profile, out = cbench.workload(), cbench.profile(), cbench.home / "sweep"
    lists = "--max-seqs", "1,2", "--vary", "prefix_cache=true"
    cbench("sweep", "--workload", workload, "--simulate", profile, *lists, "--workers", 1, "--out", out)
    options = {"max_seqs": range(1, 3), "vary": {"prefix_cache": [True]}, "workers": 1}
    assert len(api.sweep(workload, simulate=profile, out=out, resume=True, **options).points) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_seqs": [1, 2]}, "lists are for cbench sweep"),
        ({"slo": 5}, "write limits like"),
        ({"slo": {"speed": "1s"}}, "unknown key"),
        ({"rate": 0}, "out of range"),
        ({"input_len": [1, 2]}, "--input-len"),
        ({"set": {".": 1}}, "write KEY=VALUE"),
    ],
    ids=str,
)
def test_a_wrong_value_is_named(cbench, options, message):
    with pytest.raises(api.BadInput, match=message):
        api.run(PLAIN, simulate=cbench.profile(), out=cbench.home / "run", **options)


def test_an_extra_body_is_a_mapping_or_its_json():
    assert TargetFlags(extra_body={"top_k": 1}).body_fields() == TargetFlags(extra_body='{"top_k": 1}').body_fields()
    with pytest.raises(api.BadInput, match="JSON object"):
        TargetFlags(extra_body="[1]").body_fields()
