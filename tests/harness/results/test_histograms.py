import numpy as np

from cbench.harness.results.histograms import add_seconds, new_histogram


def test_values_that_are_added_in_bulk_give_the_histogram_of_values_recorded_one_by_one():
    spread = np.random.default_rng(0).lognormal(10, 4, 2000).clip(0, 8e10).astype(int)
    microseconds = np.append(spread, [0, 1, 2047, 2048, 2049, 4095, 4096, 86_400 * 10**6])
    in_bulk, one_by_one = new_histogram(), new_histogram()
    for part in np.array_split(microseconds, 3):
        add_seconds(in_bulk, part / 1e6)
    for value in microseconds.tolist():
        one_by_one.record_value(value)
    assert in_bulk.encode() == one_by_one.encode()
    assert in_bulk.get_value_at_percentile(95) == one_by_one.get_value_at_percentile(95)
