"""The flags of `vllm bench serve`: those that `cbench run` takes, and those that it refuses."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import typer

from cbench.harness.errors import BadInput

_flag: Any = partial(typer.Option, rich_help_panel="As in vllm bench serve", show_default=False)
_unlisted: Any = partial(typer.Option, hidden=True)  # docs/migrating.md lists these


@dataclass(frozen=True)
class VllmFlags:
    backend: Annotated[
        str | None, _flag(metavar="NAME", help="openai, vllm, openai-chat, openai-responses or openai-embeddings.")
    ] = None
    host: Annotated[str | None, _flag(metavar="NAME", help="Default: 127.0.0.1.")] = None
    port: Annotated[int | None, _flag(metavar="N", min=1, max=65535, help="Default: 8000.")] = None
    endpoint: Annotated[str | None, _flag(metavar="PATH", help="Like /v1/chat/completions.")] = None
    served_model_name: Annotated[str | None, _flag(metavar="NAME", help="The API's name for --model.")] = None
    dataset_name: Annotated[str | None, _flag(metavar="NAME", help="random, random-mm, sharegpt or custom.")] = None
    dataset_path: Annotated[str | None, _flag(metavar="FILE", help="For sharegpt and custom.")] = None
    random_input_len: Annotated[int | None, _flag(metavar="N", min=1, help="Default: 1024.")] = None
    random_output_len: Annotated[int | None, _flag(metavar="N", min=1, help="Default: 128.")] = None
    random_range_ratio: Annotated[str | None, _flag(metavar="R", help="Lengths vary by up to this fraction.")] = None
    random_prefix_len: Annotated[int | None, _flag(metavar="N", min=0, help="Shared tokens before each prompt.")] = None
    max_concurrency: Annotated[int | None, _flag(metavar="N", min=1, help="A cap on requests in flight.")] = None
    burstiness: Annotated[float | None, _flag(metavar="X", help="1 is Poisson, less is burstier, inf is even.")] = None
    goodput: Annotated[list[str] | None, _flag(metavar="KEY:MS ...", help="Like ttft:500 tpot:50 e2el:9000.")] = None
    lora_modules: Annotated[list[str] | None, _flag(metavar="NAME ...", help="Each request goes to one of these.")] = (
        None
    )
    save_result: Annotated[bool, _flag("--save-result", help="Also write vLLM's result file.")] = False

    lora_assignment: Annotated[str | None, _unlisted()] = None
    random_batch_size: Annotated[int | None, _unlisted(min=1)] = None
    random_mm_base_items_per_request: Annotated[int | None, _unlisted(min=0)] = None
    random_mm_num_mm_items_range_ratio: Annotated[float | None, _unlisted(min=0, max=1)] = None
    random_mm_limit_mm_per_prompt: Annotated[str | None, _unlisted()] = None
    random_mm_bucket_config: Annotated[str | None, _unlisted()] = None
    sharegpt_output_len: Annotated[int | None, _unlisted(min=1)] = None
    custom_output_len: Annotated[int | None, _unlisted(min=-1)] = None
    skip_chat_template: Annotated[bool, _unlisted("--skip-chat-template")] = False
    disable_shuffle: Annotated[bool, _unlisted("--disable-shuffle")] = False
    skip_tokenizer_init: Annotated[bool, _unlisted("--skip-tokenizer-init")] = False
    tokenizer_mode: Annotated[str | None, _unlisted()] = None
    num_warmups: Annotated[int | None, _unlisted(min=0, max=100_000)] = None
    ready_check_timeout_sec: Annotated[int | None, _unlisted(min=0)] = None

    temperature: Annotated[float | None, _unlisted()] = None
    top_p: Annotated[float | None, _unlisted()] = None
    top_k: Annotated[int | None, _unlisted()] = None
    min_p: Annotated[float | None, _unlisted()] = None
    frequency_penalty: Annotated[float | None, _unlisted()] = None
    presence_penalty: Annotated[float | None, _unlisted()] = None
    repetition_penalty: Annotated[float | None, _unlisted()] = None
    logprobs: Annotated[int | None, _unlisted()] = None

    save_detailed: Annotated[bool, _unlisted("--save-detailed")] = False
    append_result: Annotated[bool, _unlisted("--append-result")] = False
    result_dir: Annotated[str | None, _unlisted()] = None
    result_filename: Annotated[str | None, _unlisted()] = None
    label: Annotated[str | None, _unlisted()] = None
    metadata: Annotated[list[str] | None, _unlisted()] = None
    percentile_metrics: Annotated[str | None, _unlisted()] = None
    metric_percentiles: Annotated[str | None, _unlisted()] = None

    # cbench always behaves as these ask, or has nothing for them to change.
    disable_tqdm: Annotated[bool, _unlisted("--disable-tqdm")] = False
    enable_multimodal_chat: Annotated[bool, _unlisted("--enable-multimodal-chat")] = False
    trust_remote_code: Annotated[bool, _unlisted("--trust-remote-code")] = False
    prompt_token_ids: Annotated[bool, _unlisted("--prompt-token-ids")] = False
    no_stream: Annotated[bool, _unlisted("--no-stream")] = False  # about loading a dataset, not about responses


OTHER_DATASETS = {
    "burstgpt": "replay the file with --workload FILE",
    "timed_trace": "replay the file with --workload FILE",
    "hf": "download the dataset's Parquet or JSON file, and give it to --workload with --rate",
    "sonnet": "use --dataset-name random with --random-prefix-len",
    "prefix_repetition": "use --input-len with --set prefix.tokens=256 --set prefix.groups=10",
    "spec_bench": "give the file to --workload with --rate and --output-len",
    "speed_bench": "give the file to --workload with --rate and --output-len",
}
# By a pattern for the flag's name, what to do instead.
_REFUSED = {
    "ramp-up-.*": "use --set arrival.end_rate=B --set arrival.start_rate=A (linear in time), or cbench capacity",
    "hf-.*|blazedit-.*": OTHER_DATASETS["hf"],
    "sonnet-.*": OTHER_DATASETS["sonnet"],
    "prefix-repetition-.*|random-cache-.*": OTHER_DATASETS["prefix_repetition"],
    "(spec|speed)-bench-.*": OTHER_DATASETS["spec_bench"],
    "timed-trace-.*|(no-)?self-timed": OTHER_DATASETS["timed_trace"],
    "random-mm-video-.*|asr-.*|no-reranker": "cbench measures no video, audio or reranking; leave it out",
    "multi-turn.*|per-turn-input-len": "use --set turns.count=4 --set turns.think=2s",
    "sweep-.*": "use cbench sweep --concurrency 4,16,64 or --rate 1,2,4",
    "num-runs": "use --repeats",
    "compare": "use cbench compare A B",
    "dry-run": "use cbench workload show",
    "reset-prefix-cache": "use --reset-cache",
    "(no-)?steady-state.*": "leave it out; summary.json always has steady_state",
    "plot-.*|timeline-.*": "leave it out; report.html has the timeline and the lengths",
    "use-beam-search": "leave it out; beam search does not stream tokens",
    "profile(-.*)?": "POST to the server's /start_profile before the run and /stop_profile after it",
    "probe-request-rate": "add a class of one-token requests to a workload file",
    "request-id-prefix": "leave it out; requests.parquet has the server's id of each request",
    "insecure": "name the server's certificate in SSL_CERT_FILE",
    "chat-template-kwargs": """use --extra-body '{"chat_template_kwargs": {...}}'""",
    "no-oversample": "give the file to --workload, which sends each row once",
    "endpoint-type": "use --backend",
}
_SEVERAL_VALUES = ("--goodput", "--metadata", "--header", "--lora-modules")


def refuse_unsupported(flag: str) -> None:
    for pattern, instead in _REFUSED.items():
        if re.fullmatch(pattern, flag.removeprefix("--")):
            raise BadInput(f"vllm bench serve's {flag} is not supported; {instead}")


def normalize_words(words: Sequence[str]) -> list[str]:
    """The words after `cbench run`, without the spellings that vLLM's parser takes and ours does not."""
    has_command = list(words[:3]) == ["vllm", "bench", "serve"]
    normal, flags, flag, num_values = list[str](), set[str](), "", 0
    for word in words[3 * has_command :]:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            flag, num_values = name.replace("_", "-"), len(equals)
            refuse_unsupported(flag)
            flags.add(flag)
            normal.append(flag + equals + value)
        else:
            normal += [flag, word] if num_values and flag in _SEVERAL_VALUES and not word.startswith("-") else [word]
            num_values += 1
    if "--dataset-name" not in flags and (has_command or _has_only_shared_flags(flags)):
        normal += ["--dataset-name", "random"]
    return normal


def _has_only_shared_flags(flags: set[str]) -> bool:
    """Whether a line is vLLM's though all its flags are ours too, so that it takes vLLM's defaults."""
    if flags & {"--workload", "--like", "--concurrency", "--duration", "--rate", "--requests", "--probe"}:
        return False
    if flags & {"--input-len", "--output-len"}:
        return bool(flags & {"--num-prompts", "--request-rate"})
    return {"--base-url", "--num-prompts"} <= flags and "--request-rate" not in flags
