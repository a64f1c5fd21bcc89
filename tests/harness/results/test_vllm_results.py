import json

import pytest

from cbench.harness.errors import BadInput
from cbench.harness.results.vllm_results import read_vllm_results

RESULT = {"duration": 1.0, "input_lens": [16, 16], "output_lens": [2, 2], "ttfts": [0.1, 0.2], "itls": [[0.02], [0.03]]}


@pytest.fixture
def read(tmp_path):
    def load(*results, encoding="utf-8"):
        (tmp_path / "v.json").write_text("\n".join(map(json.dumps, results)), encoding)
        return read_vllm_results(tmp_path / "v.json")

    return load


@pytest.mark.parametrize(
    "more",
    [
        {"burstiness": float("inf"), "request_rate": "inf"},
        {"burstiness": "inf", "request_rate": float("inf"), "mean_itl_ms": float("nan")},
        {"generated_texts": ['{"limit": Infinity}', "\ud83d"]},
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_whatever_vllm_writes_is_read(read, more, encoding):
    [run] = read(RESULT | more, encoding=encoding)
    assert (run.requests["first_token_s"] - run.requests["sent_s"]).tolist() == pytest.approx([0.1, 0.2])


def test_appended_results_with_the_last_one_s_settings_are_repeats_and_the_rest_are_counted(read):
    runs = read({"duration": 1}, RESULT | {"request_rate": 2}, RESULT, RESULT)
    assert len(runs) == 2 and "left out 2 results" in runs[-1].info.warnings[0].message


@pytest.mark.parametrize(
    "results", [[], [{"duration": 1}], [[1]], [RESULT | {"itls": []}], [RESULT | {"ttfts": [0.1, float("nan")]}]]
)
def test_a_file_without_details_is_refused(read, results):
    with pytest.raises(BadInput, match="--save-detailed"):
        read(*results)
