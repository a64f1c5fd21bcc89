import json
from dataclasses import replace

import jsonschema
import pytest
import yaml

from cbench.harness.errors import BadInput
from cbench.harness.workload.spec.files import dump_workload, load_workload, shipped_workloads
from cbench.harness.workload.spec.overrides import Overrides

GOOD = (
    "duration: 10s\narrival: {process: poisson, rate: 4}\nprompt_tokens: 1000\noutput_tokens: 8\nslo: {ttft: 500ms}\n"
)
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    "data",
    [
        *(GOOD.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be")),
        GOOD.replace("\n", "\r\n").encode(),
        ("# Zoë\n" + GOOD).encode("cp1252"),
        GOOD.replace("1000", "1e3").replace("500ms", "500 ms").replace("10s", "10 seconds").encode(),
        GOOD.replace("500ms", "0.5S").replace("4}", "4/s}").replace(": 8", ":\xa08.0").encode(),
        json.dumps(yaml.safe_load(GOOD)).encode(),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, data):
    loaded = []
    for content in (GOOD.encode(), data):
        (tmp_path / "w.yaml").write_bytes(content)
        loaded.append(load_workload(str(tmp_path / "w.yaml")))
    assert loaded[0] == loaded[1]


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        (GOOD.replace("10s", "10"), ["duration", "10s or 10ms"]),
        (GOOD.replace("ttft", "tfft"), ["slo.tfft", "did you mean ttft?"]),
        (GOOD.replace("poisson", "poison"), ["arrival.process", "did you mean poisson?"]),
        (GOOD + "rate: 3\n", ["did you mean arrival.rate?"]),
        (GOOD + "duration: 5s\n", ["line 6", "duration is repeated"]),
        (GOOD.replace("1000", "-5"), ["prompt_tokens: must be at least 1"]),
        (GOOD.replace("1000", "true"), ["prompt_tokens", "whole number"]),
        (GOOD.replace("1000", "{dist: normal, mean: 5}"), ["normal needs std"]),
        (GOOD.replace("1000", "{dist: uniform, min: 9, max: 3}"), ["min (9) is above max (3)"]),
        (GOOD.replace("rate: 4", "rate: 4, cv: 2"), ["cv does not apply to poisson"]),
        (GOOD.replace("rate: 4", "rate: .nan"), ["arrival.rate"]),
        (GOOD.replace("duration: 10s", "requests: 1e9"), ["requests", "10,000,000"]),
        (GOOD.replace("duration: 10s", ""), ["nothing ends the arrivals"]),
        (GOOD + "classes: [{name: a}, {name: a}]", ["classes.1", "used twice"]),
        (GOOD + "format_version: 2", ["upgrade"]),
        (GOOD + "seed:\n\t- 1", ["indent with spaces"]),
        (BOMB, ["aliases expanded"]),
        ("a: &a [*a]", ["aliases expanded"]),
        ("[" * 5000, ["nests deeper"]),
        ("name: !!python/object/apply:os.getcwd []", ["not valid YAML"]),
        ("", ["holds no workload"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_bad_input_gets_one_message_with_the_file_the_field_and_the_fix(cbench, text, messages):
    (cbench.home / "w.yaml").write_text(text)
    error = cbench("run", "--workload", "w.yaml", code=2).err
    assert all(message in error for message in ["w.yaml", *messages]) and error.count("\n") == 1
    assert not (cbench.home / "results").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workload caht", "did you mean chat?"),
        ("--rate 1e6 --duration 1h", "a run holds 10,000,000"),
        ("--rate -1", "--rate"),
        ("--slo ttft=500", "500s or 500ms"),
        ("--slo fast", "ttft:500ms"),
        ("--set arrival", "KEY=VALUE"),
        ("--set engine.kv_token=5", "did you mean kv_tokens?"),
        ("--token-budget 0", "--token-budget: must be at least 1"),
        ("--token-budget 128,256", "--token-budget"),
        ("--policy fiar", "did you mean fair?"),
        ("--max-wait 5", "5s or 5ms"),
        ("--model llama-3.1-8b", "--random-weights"),
        ("--simulate h1000", "h100"),
        ("--simulate t4 --model llama-3.1-8b", "no room"),
        ("--simulate h100 --api chat", "--api"),
        ("--url ftp://127.0.0.1 --rate 1", "not an HTTP URL"),
        ("--url 127.0.0.1:1 --rate 1 --max-seqs 4", "--max-seqs sets the bundled engine"),
        ("--url 127.0.0.1:1 --rate 1 --header nonsense", "Name=value"),
        ("--url 127.0.0.1:1 --rate 1 --extra-body [1]", "JSON object"),
        ("--check --slo none", "needs an SLO"),
        ("--like nowhere", "not a run folder"),
    ],
)
def test_a_bad_option_is_refused_before_anything_starts(cbench, flags, message):
    assert message in cbench("run", *flags.split(), code=2).err and not (cbench.home / "results").exists()


def test_overrides_change_what_they_name():
    workload = load_workload(
        "chat", Overrides("4", "500", None, "7", "ttft:1s,attainment:99%", ["arrival.cv=3", "output_tokens=9"])
    )
    assert (workload.arrival.describe(), workload.requests, workload.duration) == ("gamma (rate 4, cv 3)", 500, None)
    assert (workload.seed, workload.slo.limits, workload.slo.attainment) == (7, {"ttft": 1}, 0.99)
    assert load_workload("chat", Overrides(settings=["trace=t.csv", "trace.decimal=,"])).trace.decimal == ","
    assert load_workload("chat", Overrides("inf", "5")).arrival.process == "offline"


def test_one_rate_is_shared_among_classes_in_their_proportions():
    classes = load_workload("multi-tenant", Overrides("7", settings=["classes.noisy.priority=4"])).classes
    assert [(traffic.arrival.rate, traffic.priority) for traffic in classes] == [(1, 0), (6, 4)]


def test_a_file_in_the_current_folder_wins_over_a_shipped_workload(cbench):
    (cbench.home / "chat.yaml").write_text(GOOD)
    assert json.loads(cbench("workload", "show", "chat", "--json").out)["prompt_tokens"]["max"] == 1000


def test_the_schema_accepts_the_shipped_workloads_and_catches_mistakes(cbench):
    validator = jsonschema.Draft202012Validator(json.loads(cbench("workload", "schema").out))
    for path in shipped_workloads().values():
        validator.validate(json.loads(json.dumps(yaml.safe_load(path.read_text()))))  # JSON's keys are text
    assert not any(map(validator.is_valid, [{"duration": 5}, {"arival": {}}, {"engine": {"policy": "x"}}]))


@pytest.mark.parametrize(
    ("overrides", "arrival", "cap", "requests", "duration"),
    [
        (Overrides(concurrency="8"), "closed (concurrency 8)", None, 80, None),
        (Overrides(), "closed (concurrency 1)", None, 20, None),
        (Overrides(concurrency=4, duration="5s"), "closed (concurrency 4)", None, None, 5),
        (Overrides(rate=3), "poisson (rate 3)", None, None, 60),
        (Overrides(rate="inf", concurrency=4, requests=9), "offline", 4, 9, None),
    ],
)
def test_fixed_lengths_need_no_file(overrides, arrival, cap, requests, duration):
    workload = load_workload(None, replace(overrides, input_len="300", output_len=7))
    assert (workload.prompt_tokens.value, workload.output_tokens.value, workload.slo) == (300, 7, None)
    assert (workload.arrival.describe(), workload.max_concurrency) == (arrival, cap)
    assert (workload.requests, workload.duration) == (requests, duration)


def test_lengths_and_concurrency_change_a_file_too():
    workload = load_workload("chat", Overrides(input_len=50, concurrency=3))
    assert (workload.prompt_tokens.value, workload.output_tokens.median, workload.arrival.concurrency) == (50, 32, 3)
    with pytest.raises(BadInput, match="several classes"):
        load_workload("multi-tenant", Overrides(concurrency=3))
    with pytest.raises(BadInput, match=r"^--input-len: must be at least 1"):
        load_workload(None, Overrides(input_len="0"))


def test_a_run_folder_s_workload_opens_though_it_grew_past_the_limit_when_it_was_stored(tmp_path):
    classes = "".join(f"- {{name: c{n}, tenant: *tenant}}\n" for n in range(500))
    (tmp_path / "w.yaml").write_text(f"{GOOD}tenant: &tenant {'t' * 200}\nclasses:\n{classes}")
    workload, stored = load_workload(str(tmp_path / "w.yaml")), tmp_path / "workload.yaml"
    stored.write_text(dump_workload(workload))
    with pytest.raises(BadInput, match="longer than 100,000 characters"):
        load_workload(str(stored))
    (tmp_path / "run.json").write_text("{}")
    assert load_workload(str(stored)) == workload
