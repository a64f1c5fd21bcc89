import numpy as np
import pytest
from scipy import stats

from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.schedule.dispatch import Dispatcher, Shard
from cbench.harness.workload.schedule.prompts import PromptGenerator
from cbench.harness.workload.schedule.stats import schedule_stats
from cbench.harness.workload.spec.files import dump_workload, load_workload, shipped_workloads, workload_from

BASE = {"requests": 50_000, "arrival": {"rate": 10}, "prompt_tokens": 100, "output_tokens": 10}
SPREAD = {"dist": "lognormal", "median": 200, "sigma": 0.8}


def schedule(**keys):
    return build_schedule(workload_from(BASE | keys, "test"))


@pytest.mark.parametrize(
    ("arrival", "cv"),
    [
        ({"process": "poisson"}, 1),
        ({"process": "constant"}, 0),
        ({"cv": 0.5}, 0.5),
        ({"cv": 3}, 3),
        ({"burstiness": 0.25}, 2),
    ],
)
def test_a_process_has_its_rate_cv_and_quantiles(arrival, cv):
    made = schedule(arrival=arrival | {"rate": 10})
    described = schedule_stats(made)
    assert (described.rate_per_s, described.gap_cv) == (pytest.approx(10, rel=0.04), pytest.approx(cv, rel=0.04))
    if cv:
        quantiles = np.quantile(np.diff(made.arrivals()), [0.75, 0.95])
        assert quantiles == pytest.approx(stats.gamma(cv**-2, scale=0.1 * cv**2).ppf([0.75, 0.95]), rel=0.08)


def test_onoff_keeps_its_mean_rate_and_its_silences():
    times = schedule(arrival={"process": "onoff", "rate": 10, "on": "2s", "off": "6s"}).arrivals()
    assert len(times) / times[-1] == pytest.approx(10, rel=0.02) and (times % 8 <= 2).all()


@pytest.mark.parametrize(("start", "end"), [(10, 90), (90, 10)])
@pytest.mark.parametrize("length", [{"requests": None, "duration": "1000s"}, {}])
def test_a_ramp_moves_its_rate_in_a_line(start, end, length):
    times = schedule(arrival={"process": "ramp", "start_rate": start, "end_rate": end}, **length).arrivals()
    assert np.histogram(times, 4, (0, 1000))[0] / 250 == pytest.approx(np.linspace(start, end, 9)[1::2], rel=0.05)


@pytest.mark.parametrize(
    ("length", "law"),
    [
        (SPREAD, stats.lognorm(0.8, scale=200)),
        ({"dist": "lognormal", "mean": 200, "sigma": 0.5}, stats.lognorm(0.5, scale=200 * np.exp(-0.125))),
        ({"dist": "normal", "mean": 500, "std": 50}, stats.norm(500, 50)),
        ({"dist": "uniform", "min": 100, "max": 300}, stats.randint(100, 301)),
        ({"dist": "exponential", "mean": 400}, stats.expon(scale=400)),
        ({"dist": "zipf", "alpha": 0.7, "min": 11, "max": 1010}, stats.zipfian(0.7, 1000, loc=10)),
        (
            {"dist": "empirical", "values": [5, 50, 500], "weights": [1, 7, 2]},
            stats.rv_discrete(values=([5, 50, 500], [0.1, 0.7, 0.2])),
        ),
        ({"dist": "empirical", "quantiles": {0: 10, 0.5: 100, 1: 1000}}, stats.loguniform(10, 1000)),
        (
            {
                "dist": "mixture",
                "parts": [
                    {"dist": "uniform", "min": 1, "max": 300, "weight": 3},
                    {"dist": "uniform", "min": 301, "max": 400},
                ],
            },
            stats.randint(1, 401),
        ),
    ],
    ids=lambda value: value["dist"] if isinstance(value, dict) else "",
)
def test_a_distribution_has_its_mean_and_quantiles(length, law):
    got = schedule_stats(schedule(prompt_tokens=length)).prompt_tokens
    assert [getattr(got, name) for name in ("mean", "p50", "p95", "p99")] == pytest.approx(
        [law.mean(), *law.ppf([0.5, 0.95, 0.99])], rel=0.04
    )


def test_min_and_max_bound_a_length():
    lengths = schedule(prompt_tokens=SPREAD | {"min": 100, "max": 300}).lengths()[0]
    assert (lengths.min(), lengths.max()) == (100, 300)


def arrays(made, name="default"):
    [stream] = [stream for stream in made.measured if stream.name == name]
    return np.array([stream.arrivals, stream.prompt_tokens])


def test_a_seed_fixes_the_schedule_and_other_changes_leave_its_requests_alone():
    keys = {"requests": 500, "prompt_tokens": SPREAD}
    first = arrays(schedule(**keys))
    assert (first == arrays(schedule(**keys))).all() and (first != arrays(schedule(**keys, seed=1))).mean() > 0.9
    assert (first == arrays(schedule(**keys, warmup="5s"))).all()
    assert (first[1, :100] == arrays(schedule(**keys | {"requests": 100}))[1]).all()
    assert np.allclose(first / [[2], [1]], arrays(schedule(**keys, arrival={"rate": 20})))


def test_adding_a_class_leaves_the_others_unchanged():
    keys = {"requests": None, "duration": "60s", "prompt_tokens": SPREAD}
    alone, beside = (schedule(**keys, classes=[{"name": name} for name in names]) for names in ("a", "ba"))
    assert (arrays(alone, "a") == arrays(beside, "a")).all() and arrays(beside, "b")[0, 1] != arrays(beside, "a")[0, 1]


@pytest.mark.parametrize(
    ("keys", "count", "span_s"),
    [
        ({"requests": 30}, 30, 3),
        ({"requests": 30, "duration": "2s"}, 20, 2),
        ({"requests": 30, "duration": "9s"}, 30, 3),
        ({"requests": None, "duration": "2s", "min_requests": 50}, 50, 5),
        ({"requests": 10, "turns": 4}, 10, 0.3),
        ({"requests": 30, "classes": [{"name": "a", "requests": 5}, {"name": "b"}]}, 30, 2.5),
    ],
)
def test_the_first_end_reached_ends_the_arrivals(keys, count, span_s):
    made = schedule(arrival={"process": "constant", "rate": 10}, **keys)
    assert (made.num_requests, made.offered_s) == (count, pytest.approx(span_s))


def played(made, shard=None, service_s=1.0):
    dispatcher, requests, open_ = Dispatcher(made, shard), [], []
    while not dispatcher.done:
        if open_ and open_[0][0] <= dispatcher.next_due:
            now, request = open_.pop(0)
            dispatcher.finish(request, now)
        else:
            now = dispatcher.next_due
        taken = dispatcher.pop_due(now)
        requests += taken
        open_ += [(now + service_s, request) for request in taken]
    return requests


def test_a_closed_loop_follows_its_predecessors_and_leaves_its_warm_up_unmeasured():
    made = schedule(requests=None, duration="4s", warmup="1500ms", arrival={"concurrency": 2, "think": "500ms"})
    assert [(r.scheduled_s, r.measured) for r in played(made)[::2]] == [
        (-1.5, False),
        (0, True),
        (1.5, True),
        (3, True),
    ]


def test_one_cap_can_span_classes():
    made = schedule(
        requests=4, arrival={"process": "offline"}, max_concurrency=2, classes=[{"name": "a"}, {"name": "b"}]
    )
    assert [(r.stream.name, r.scheduled_s, r.due_s) for r in played(made)] == [
        ("a", 0, 0),
        ("b", 0, 0),
        ("a", 0, 1),
        ("b", 0, 1),
    ]


@pytest.mark.parametrize("arrival", [{"rate": 10}, {"concurrency": 6}])
def test_shards_divide_a_schedule_exactly(arrival):
    made = schedule(requests=100, arrival=arrival)
    assert sorted(request.index for number in range(3) for request in played(made, Shard(number, 3))) == list(
        range(100)
    )


def test_prompts_have_their_length_and_share_only_their_prefix():
    made = schedule(
        requests=200, prompt_tokens={"dist": "uniform", "min": 1, "max": 150_000}, prefix={"tokens": 20, "groups": 3}
    )
    prompts, requests = PromptGenerator([bytes([n]) for n in range(200)], "salt"), played(made)
    texts = [prompts.new_tokens(request) for request in requests]
    assert [len(text) for text in texts] == [request.prompt_tokens + 20 for request in requests]
    assert (len({text[:20] for text in texts}), len({text[:25] for text in texts})) == (3, 200)


@pytest.mark.parametrize(("prefix", "distinct"), [(200, 2), ({"tokens": 200, "name": "system"}, 1)])
def test_classes_share_a_prefix_only_when_it_is_named(prefix, distinct):
    made = schedule(requests=10, prefix=prefix, classes=[{"name": "a"}, {"name": "b"}])
    prompts = PromptGenerator([bytes([n]) for n in range(200)], "salt")
    assert len({prompts.prefix(request) for request in played(made)}) == distinct
    assert schedule_stats(made).prefix_reuse == (10 - distinct) * 200 / 3000


def test_the_declared_share_of_users_cancel():
    assert schedule(cancel={"share": "30%", "after": "1s"}).streams[0].cancels.mean() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("name", shipped_workloads())
def test_a_shipped_workload_runs_and_survives_being_written(cbench, name):
    workload = load_workload(name)
    (cbench.home / "copy.yaml").write_text(dump_workload(workload))
    assert (
        load_workload("copy.yaml") == workload and "minute" in shipped_workloads()[name].read_text().split("name:")[0]
    )
    done = cbench.into_folder(
        "run", "--workload", name, "--simulate", cbench.profile(), "--max-seqs", 16, "--requests", 40
    )
    counts = done.summary["requests"]
    assert counts["ok"] + counts["cancelled"] == 40 and "Output tokens" in cbench("workload", "show", name).out
