"""The logs here are written after the servers' own format strings, and are much shorter than real ones."""

import gzip
import json

import pytest

import cbench as api
from cbench.engine.sim.machine import find_machine
from cbench.harness.errors import BadInput
from cbench.harness.options.server_log import startups
from cbench.harness.options.server_log.logged import read_server_log
from cbench.harness.options.server_log.study import with_server_log
from cbench.harness.options.study import StudyOptions
from cbench.harness.options.target import TargetFlags
from cbench.harness.targets.engine_options import engine_options
from cbench.harness.workload.spec.workload import Workload
from tests.support.commands import PLAIN
from tests.support.machines import machine

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
TAKEN = {
    "model": "llama-3.1-8b",
    "runtime": "vllm",
    "tp": 2,
    "max_context": 8192,
    "token_budget": 8192,
    "max_seqs": 1024,
    "prefix_cache": False,
    "kv_tokens": 1_080_000,
}


def vllm(model=LLAMA, tokens=1_080_000, gib=65.92, config="", **args):
    args = {"model": model, "port": 8001, "tensor_parallel_size": 2, "enable_prefix_caching": False} | args
    return (
        f"(APIServer pid=1) INFO 01-02 10:00:00 [utils.py:96] non-default args: {args}\n"
        "(APIServer pid=1) INFO [scheduler.py:422] Chunked prefill is enabled with max_num_batched_tokens=8192.\n"
        f"(EngineCore pid=7) INFO [core.py:162] Initializing a V1 LLM engine (v0.36.0) with config: model={model!r}, "
        f"dtype=torch.bfloat16, max_seq_len=8192, quantization=None, kv_cache_dtype=auto, {config}"
        "compilation_config={'mode': <CompilationMode.VLLM_COMPILE: 3>, 'sizes': [1, 2]}, enforce_eager=False\n"
        f"(Worker_TP0 pid=8) INFO [gpu_worker.py:905] Available KV cache memory: {gib:.2f} GiB\n"
        f"(Worker_TP1 pid=9) INFO [gpu_worker.py:905] Available KV cache memory: {gib + 0.5:.2f} GiB\n"
        f"(EngineCore pid=7) INFO [kv_cache_utils.py:1200] GPU KV cache size: {tokens:,} tokens, Maximum concurrency\n"
    )


@pytest.fixture
def log(tmp_path):
    def write(content):
        path = tmp_path / "server.log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def adopt(log):
    """The options with the log, and the list that the terminal shows."""

    def adopted(content, gpu="h100", use="simulate", vary=(), **settings):
        target = TargetFlags(server_log=log(content), **{"url": [gpu]} if use == "calibrate" else {"simulate": gpu})
        options, lines = StudyOptions(target=target, settings=settings), []
        options = with_server_log(options, lines.append, use, vary=vary, gpus=lambda: gpu.split(","))
        return options.logged | options.settings, "\n".join(lines)

    return adopted


def test_a_run_has_the_logged_limits_and_its_stored_options_repeat_it(cbench, log):
    secrets = {"api_key": ["sk-secret"], "hf_token": "hf_secret", "enable_lora": True}
    done = cbench.run("--simulate", "h100", "--server-log", log(vllm(**secrets)))
    stored = done.summary["config"]["target"]["engine_options"]
    assert {name: stored[name] for name in TAKEN} == TAKEN
    assert "Not used: --enable-lora\n" in done.err and "port" not in done.err
    assert not done.warnings.keys() & {"would_not_start", "doubtful_start"}
    assert not any(b"secret" in file.read_bytes() for file in done.folder.iterdir())
    assert "secret" not in done.out + done.err

    again = cbench.run("--simulate", "h100", *done.err.splitlines()[0].partition("): ")[2].split())
    assert again.summary["config"]["target"] == done.summary["config"]["target"]


def test_a_capacity_that_a_real_server_had_is_not_doubted(adopt):
    settings, _ = adopt(vllm(tokens=1_130_000))
    assert machine(**settings).refusals
    options = engine_options(settings)
    assert options.kv_tokens == 1_130_000 and not find_machine("h100", options).server.concerns


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def in_parts(wrap):
    return each_line(
        lambda line: "\n".join(wrap(line[i : i + 90], i + 90 >= len(line)) for i in range(0, len(line), 90))
    )


SAVED = {
    "colours": each_line(lambda line: "\x1b[1;36m" + line.replace(") INFO", ")\x1b[0;0m INFO") + "\x1b[0m"),
    "kubectl": each_line(lambda line: f"[pod/llm-0/vllm] 2027-01-02T10:00:00.1Z {line}"),
    "json": each_line(lambda line: json.dumps({"level": "INFO", "message": line})),
    "docker": in_parts(lambda part, ends: json.dumps({"log": part + "\n" * ends, "stream": "stdout"})),
    "containerd": in_parts(lambda part, ends: f"2027-01-02T10:00:00Z stdout {'F' if ends else 'P'} {part}"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "repeated by ranks": each_line(lambda line: f"{line}\n{line}"),
    "quoted in a prompt": lambda text: text + f"INFO Received request a: prompt: {vllm('other/model')!r}\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_a_log_is_read_however_it_was_saved(adopt, way):
    settings, listed = adopt(SAVED[way](vllm()))
    assert settings == TAKEN and "\n" not in listed and "start-ups" not in listed


def test_the_last_start_up_counts_wherever_it_lies(adopt, monkeypatch):
    monkeypatch.setattr(startups, "_CHUNK", 700)
    requests = 'INFO: "POST /v1/completions HTTP/1.1" 200 OK\n' * 100
    settings, listed = adopt(vllm(max_num_seqs=4) + requests + vllm() + requests)
    assert settings == TAKEN and "the last of its 2 start-ups" in listed
    settings, listed = adopt(vllm() + vllm().partition("(Worker")[0])
    assert "kv_tokens" not in settings and "the log ends before" in listed


def test_an_old_vllm_counts_blocks_and_runs_prompts_whole(adopt):
    settings, listed = adopt(
        "INFO api_server.py:528] vLLM API server version 0.6.3.post1\n"
        f"INFO api_server.py:529] args: Namespace(model_tag='{LLAMA}', api_key='secret', model='facebook/opt-125m', "
        "kv_cache_dtype='auto', block_size=32, gpu_memory_utilization=0.9, max_num_seqs=256, cpu_offload_gb=0, "
        "enable_prefix_caching=False, num_scheduler_steps=8, dispatch_function=<function serve at 0x7f>)\n"
        f"INFO llm_engine.py:237] Initializing an LLM engine (v0.6.3.post1) with config: model='{LLAMA}', "
        "dtype=torch.float16, max_seq_len=4096, quantization=None, chunked_prefill_enabled=False, seed=0)\n"
        "INFO gpu_executor.py:122] # GPU blocks: 14000, # CPU blocks: 2048\n"
    )
    expected = {"kv_tokens": 448_000, "prefill": "first", "token_budget": 4096, "max_seqs": 256, "dtype": "float16"}
    assert settings.items() >= expected.items() and "Not used: --num-scheduler-steps" in listed


@pytest.mark.parametrize("is_old", [True, False])
def test_sglang_counts_all_gpus_and_the_limits_of_one_rank(adopt, is_old):
    args = {"model_path": "deepseek-ai/DeepSeek-V3", "tp_size": 8, "ep_size": 8, "enable_dp_attention": True}
    args |= {"dp_size": 8} if is_old else {"dp_size": 1, "attn_dp_size": 8}
    args |= {"mem_fraction_static": 0.85, "max_running_requests": 512, "disaggregation_mode": "null", "pp_size": 1}
    args |= {"speculative_algorithm": "EAGLE", "speculative_num_draft_tokens": 3, "schedule_policy": "lpm"}
    text = f"ServerArgs({', '.join(f'{name}={value!r}' for name, value in args.items())})" if is_old else args
    limits = "chunked_prefill_size=1024, max_prefill_tokens=16384, max_running_requests=64, context_len=32768"
    settings, listed = adopt(
        f"[2027-01-02 10:00:00] server_args={text}\n"
        f"[2027-01-02 10:01:00 DP0 TP0] max_total_num_tokens=320005, {limits}, available_gpu_mem=9.1 GB\n"
        f"[2027-01-02 10:01:00 DP1 TP1] max_total_num_tokens=320900, {limits}, available_gpu_mem=9.1 GB\n",
        "h200",
    )
    expected = {"runtime": "sglang", "tp": 1, "dp": 8, "ep": 8, "token_budget": 1024, "max_seqs": 64}
    expected |= {"kv_tokens": 320_000, "speculate": 2, "drafter": "mtp", "gpu_memory_utilization": 0.85}
    assert settings == expected | {"model": "deepseek-v3", "max_context": 32_768}
    assert listed.endswith("Not used: --schedule-policy")


def test_a_model_with_windows_takes_its_capacity_from_the_bytes(adopt):
    settings, _ = adopt(vllm("google/gemma-3-27b-it", tokens=900_000, gib=42))
    assert machine(**settings).server.memory.cache_bytes / 2**30 == pytest.approx(42, abs=0.01)
    settings, _ = adopt(vllm("google/gemma-3-27b-it", gib=42) + "INFO Extended KV cache to 9 blocks (43.00 GiB).")
    assert machine(**settings).server.memory.cache_bytes / 2**30 == pytest.approx(43, abs=0.01)


@pytest.mark.parametrize(
    ("change", "keeps"),
    [
        ({"max_seqs": "8", "tp": "2", "quantization": "none", "model": "llama-3.1-8b", "pp": "1"}, True),
        ({"gpu": "a100"}, True),
        ({"gpu": "h200"}, False),
        ({"gpu": "l40s"}, False),
        ({"tp": "2,4"}, False),
        ({"vary": ["kv-dtype=auto,fp8"]}, False),
        ({"quantization": "fp8"}, False),
        ({"gpu_memory_utilization": "0.5"}, False),
        ({"runtime": "sglang"}, False),
        ({"model": "qwen3-8b"}, False),
        ({"gpu": "h100,h200", "use": "plan"}, False),
    ],
)
def test_the_capacity_holds_only_for_the_logged_deployment(adopt, change, keeps):
    settings, listed = adopt(vllm(), **change)
    assert ("kv_tokens" in settings) is keeps is ("Not used" not in listed)
    assert ("max_context" in settings) is (change.get("model") != "qwen3-8b")


def test_given_options_win_and_are_listed(adopt):
    settings, listed = adopt(vllm(), max_seqs="8", kv_tokens="4096")
    assert (settings["max_seqs"], settings["kv_tokens"]) == ("8", "4096")
    assert "Your options win: --max-seqs 8 (the log has 1024); --kv-tokens 4096 (the log has 1080000)" in listed


@pytest.mark.parametrize(
    ("path", "args"),
    [
        ("/models/Meta-Llama-3.1-8B-Instruct/", {}),
        ("/hub/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/0e9e", {}),
        ("s3://key:secret@bucket/llama-3.1-8b/v2?signature=secret", {}),
        ("/models/foo", {"served_model_name": ["default", LLAMA]}),
    ],
)
def test_a_model_that_is_absent_here_is_found_by_name(adopt, path, args):
    settings, listed = adopt(vllm(path, **args))
    assert settings == TAKEN and "secret" not in listed


@pytest.mark.parametrize(
    ("content", "problem", "remedy"),
    [
        (vllm("/models/foo"), "/models/foo cannot be found here; give --model", {"model": "llama-3.1-8b"}),
        (vllm(pipeline_parallel_size=2), "2 pipeline stages", {"pp": "1"}),
        (vllm(config="quantization=compressed-tensors, "), "names no one format", {"quantization": "fp8"}),
        (vllm(runner="pooling"), "embedding server", None),
        ("args: Namespace(epochs=3)\n", "no start-up of vLLM or SGLang", None),
        (bytes(range(256)) * 9, "no start-up of vLLM or SGLang", None),
    ],
    ids=["model", "pipeline", "quantization", "embeddings", "other log", "binary"],
)
def test_what_would_give_a_wrong_result_is_refused(adopt, content, problem, remedy):
    with pytest.raises(BadInput, match=problem):
        adopt(content)
    assert not remedy or adopt(content, **remedy)[0]["token_budget"] == 8192


def test_a_damaged_log_gives_settings_or_a_message(log):
    text = vllm(speculative_config={"method": "ngram", "num_speculative_tokens": 3}, max_num_seqs=-1, dtype=[{}])
    assert read_server_log(log(text)).settings["speculate"] == 3
    for cut in range(80, len(text), 13):
        assert read_server_log(log(text[:cut])).settings["runtime"] == "vllm"


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["run", "--url", "http://127.0.0.1:9"], "is for --simulate, plan and calibrate"),
        (["run"], "like --simulate h100"),
        (["calibrate", "--out", "profile.json"], "that server's --url"),
        (["run", "--simulate", "h100"], "absent.log cannot be read"),
    ],
)
def test_a_log_needs_a_target_that_can_use_it(cbench, words, problem):
    assert problem in " ".join(cbench(*words, "--server-log", "absent.log", code=2).err.split())


def test_a_sweep_varies_only_what_the_user_gave(cbench, log):
    options = {"simulate": "h100", "server_log": log(vllm(enable_lora=True)), "out": cbench.home / "sweep"}
    with pytest.warns(UserWarning, match="--enable-lora"):
        result = api.sweep(PLAIN, max_seqs=4, workers=1, **options)
    assert [point["settings"] for point in result.summary["points"]] == [{"max_seqs": 4}]


def test_the_log_replaces_the_deployment_of_a_workload_file(cbench, log):
    done = cbench.run("--simulate", "h100", "--server-log", log(vllm()), engine={"kv_dtype": "fp8", "max_queue": 9})
    stored = done.summary["config"]["target"]["engine_options"]
    assert (stored["kv_dtype"], stored["max_queue"]) == ("auto", 9)


def test_tune_starts_from_the_logged_limits(log):
    options = StudyOptions(target=TargetFlags(simulate="h100", server_log=log(vllm(max_num_seqs=24))))
    choice = with_server_log(options, print, "tune").choice()
    assert "max_seqs" not in choice.settings
    assert choice.engine(Workload.model_construct(name="", engine={})).max_seqs == 24


def test_a_plan_keeps_the_logged_server(cbench, log):
    load = {"input_len": 100, "output_len": 4, "rate": 2, "slo": "p95_ttft:2s", "workers": 1, "max_gpus": 2}
    result = api.plan(gpu="h100", server_log=log(vllm()), out=cbench.home / "plan", **load)
    stored = result.config["target"]["engine_options"]
    assert {name: stored[name] for name in TAKEN} == TAKEN and len(result.candidates) == 1


def test_a_calibration_is_told_how_the_server_schedules(adopt):
    settings, _ = adopt(vllm("/models/foo", pipeline_parallel_size=2), "http://127.0.0.1:9", "calibrate")
    assert settings == {name: value for name, value in TAKEN.items() if name != "model"}


def test_a_profile_keeps_its_own_costs(cbench, log):
    done = cbench.simulate("--server-log", log(vllm()))
    stored = done.summary["config"]["target"]["engine_options"]
    assert (stored["tp"], stored["kv_tokens"], stored["max_seqs"]) == (1, 1_080_000, 1024)
    assert "a profile's costs are fixed" in done.err
