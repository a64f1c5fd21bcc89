"""Translates the flags of `vllm bench serve` into a workload and a target with the same meaning."""

import json
import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, cast

from cbench.harness.client.http.address import api_of_url
from cbench.harness.errors import BadInput
from cbench.harness.formatting import flag
from cbench.harness.options.study import StudyOptions
from cbench.harness.options.target import TargetFlags
from cbench.harness.options.vllm_flags import OTHER_DATASETS, VllmFlags
from cbench.harness.options.vllm_images import random_images
from cbench.harness.options.workload import parsed
from cbench.harness.tokenizer import load_tokenizer
from cbench.harness.workload.requests import ROUTES, Api, route_api
from cbench.harness.workload.spec.overrides import DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN, is_offline, parse_slo

_DEFAULT_PROMPTS, _DEFAULT_CUSTOM_OUTPUT_LEN = 1000, 256
_BACKEND_APIS = {
    "openai": "completions",
    "vllm": "completions",
    "openai-chat": "chat",
    "openai-responses": "responses",
    "openai-embeddings": "embeddings",
}
_GOODPUT_LIMITS = {"ttft": "ttft", "tpot": "tpot", "e2el": "e2e"}
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "logprobs"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_SERVER_FLAGS = ("backend", "host", "port", "endpoint", "served_model_name", *_SAMPLING)
_RANDOM_FLAGS = ("random_input_len", "random_output_len", "random_range_ratio", "random_prefix_len")
_DATASET_FLAGS = {
    "random": (*_RANDOM_FLAGS, "random_batch_size"),
    "random-mm": (*_RANDOM_FLAGS, *(option.name for option in fields(VllmFlags) if "_mm_" in option.name)),
    "sharegpt": ("dataset_path", "sharegpt_output_len", "disable_shuffle"),
    "custom": ("dataset_path", "custom_output_len", "disable_shuffle", "skip_chat_template"),
}


def translate(options: StudyOptions, log: Callable[[str], None]) -> StudyOptions:
    """With a workload file, the flags change it. Without one, vLLM's defaults fill in the rest."""
    vllm = options.vllm
    given = [option.name for option in fields(vllm) if _is_given(getattr(vllm, option.name))]
    if not given:
        return options
    if vllm.tokenizer_mode not in (None, "auto", "hf", "slow"):
        raise BadInput(f"--tokenizer-mode {vllm.tokenizer_mode} is not supported; give --tokenizer a tokenizer.json")
    if vllm.burstiness is not None and not vllm.burstiness > 0:
        raise BadInput("--burstiness must be above 0")
    if vllm.metadata:
        options = replace(options, source=replace(options.source, tag=[*vllm.metadata, *(options.source.tag or ())]))
    options = _with_adapters(options)
    dataset_flags = [name for name in given if any(name in names for names in _DATASET_FLAGS.values())]
    source, overrides = options.source, options.overrides
    if source.workload or source.like or options.inline_workload is not None:
        if vllm.dataset_name or dataset_flags:
            raise BadInput(f"{flag([*dataset_flags, 'dataset_name'][0])} and the workload both give prompts; keep one")
        return _with_server(_with_goodput(_change_workload(options)), None, given)

    dataset = vllm.dataset_name or "random"
    if dataset not in _DATASET_FLAGS:
        instead = OTHER_DATASETS.get(dataset.replace("-", "_"), "use random, random-mm, sharegpt or custom")
        raise BadInput(f"--dataset-name {dataset} is not supported; {instead}")
    is_random = dataset.startswith("random")
    if is_random == bool(vllm.dataset_path):
        raise BadInput("--dataset-path goes with --dataset-name sharegpt or custom, and each of those needs it")
    unused = [name for name in dataset_flags if name not in _DATASET_FLAGS[dataset]]
    unused += ["input_len"] if overrides.input_len and not is_random else []
    if unused:
        log(f"As in vllm bench serve, the {dataset} dataset ignores {', '.join(map(flag, unused))}.")
    content: dict[str, object] = {"name": dataset, "requests": _DEFAULT_PROMPTS, **_load(options)}
    content |= _random_lengths(options, dataset) if is_random else _real_prompts(options, dataset)
    if dataset == "random-mm":
        content["images"] = random_images(vllm)
    if (batch_size := vllm.random_batch_size or 1) > 1 and dataset == "random":  # --num-prompts counts the inputs
        prompts = parsed("--num-prompts", str(overrides.requests or _DEFAULT_PROMPTS), _length)
        content["batch_size"], overrides = batch_size, replace(overrides, requests=str(math.ceil(prompts / batch_size)))
    overrides = replace(overrides, input_len=None, output_len=None)
    if is_offline(overrides.rate):
        overrides = replace(overrides, rate=None)
    options = replace(options, overrides=overrides, inline_workload=content)
    return _with_server(_with_goodput(options), dataset, given)


def _is_given(value: object) -> bool:
    return value is not None and value is not False and value not in ([], ())


def _with_adapters(options: StudyOptions) -> StudyOptions:
    vllm, overrides = options.vllm, options.overrides
    if vllm.lora_assignment not in (None, "random", "round-robin"):
        raise BadInput(f"--lora-assignment {vllm.lora_assignment} is not known; use random or round-robin")
    if not vllm.lora_modules:
        return options
    settings = [f"model={json.dumps(vllm.lora_modules)}", f"model_order={vllm.lora_assignment or 'random'}"]
    return replace(options, overrides=replace(overrides, settings=[*settings, *(overrides.settings or ())]))


def _load(options: StudyOptions) -> dict[str, object]:
    """The arrivals. A finite rate is set afterwards, by --request-rate itself."""
    cap, burstiness = options.vllm.max_concurrency, options.vllm.burstiness
    if cap and options.overrides.concurrency:
        raise BadInput("--max-concurrency and --concurrency both limit requests in flight; keep one")
    if is_offline(options.overrides.rate):  # vLLM times a request from its send, as a closed loop does
        return {"arrival": {"process": "closed", "concurrency": cap} if cap else {"process": "offline"}}
    arrival: dict[str, object] = {"process": "constant" if burstiness == math.inf else "poisson", "rate": 1}
    if burstiness not in (None, 1, math.inf):
        arrival |= {"process": "gamma", "burstiness": burstiness}
    return {"arrival": arrival, "max_concurrency": cap}


def _change_workload(options: StudyOptions) -> StudyOptions:
    cap, burstiness = options.vllm.max_concurrency, options.vllm.burstiness
    settings = [f"max_concurrency={cap}"] if cap else []
    if burstiness:
        settings.append("arrival.process=constant" if burstiness == math.inf else f"arrival.burstiness={burstiness}")
    overrides = options.overrides
    return replace(options, overrides=replace(overrides, settings=[*settings, *(overrides.settings or ())]))


def _random_lengths(options: StudyOptions, dataset: str) -> dict[str, object]:
    vllm, overrides = options.vllm, options.overrides
    input_ratio, output_ratio = parsed("--random-range-ratio", vllm.random_range_ratio or "0", _range_ratios)
    input_len = parsed("--input-len", str(overrides.input_len or vllm.random_input_len or DEFAULT_INPUT_LEN), _length)
    output_len = parsed(
        "--output-len", str(overrides.output_len or vllm.random_output_len or DEFAULT_OUTPUT_LEN), _length
    )
    return {
        "prompt_tokens": _uniform(input_len, input_ratio),
        "output_tokens": _uniform(output_len, output_ratio),
        "prefix": vllm.random_prefix_len or None,
        "add_chat_template": _api(vllm, options.target, dataset) in ("chat", "responses", "messages") or None,
    }


def _length(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ValueError(f"must be a whole number above 0, not {text}")
    return int(text)


def _range_ratios(text: str) -> tuple[float, float]:
    try:
        given = json.loads(text) if text.lstrip().startswith("{") else {"input": text, "output": text}
        ratios = float(given["input"]), float(given["output"])
    except (ValueError, TypeError, KeyError):
        raise ValueError("""write a number like 0.2, or '{"input": 0.2, "output": 0.5}'""") from None
    if not all(0 <= ratio < 1 for ratio in ratios):
        raise ValueError(
            "must be at least 0 and below 1; lengths run from len × (1 − R) to len × (1 + R), so 0 is fixed"
        )
    return ratios


def _uniform(length: int, ratio: float) -> object:
    low, high = max(math.floor(length * (1 - ratio)), 1), math.ceil(length * (1 + ratio))
    return {"dist": "uniform", "min": low, "max": high} if ratio else length


def _real_prompts(options: StudyOptions, dataset: str) -> dict[str, object]:
    vllm = options.vllm
    prompts: dict[str, object] = {"path": vllm.dataset_path, "vllm_dataset": dataset}
    if vllm.disable_shuffle:
        prompts["shuffle"] = False
    if dataset == "custom":
        output_len = options.overrides.output_len or vllm.custom_output_len or _DEFAULT_CUSTOM_OUTPUT_LEN
        return {"prompts": prompts, "output_tokens": None if str(output_len) == "-1" else output_len}
    model = options.settings.get("model")
    if model and not options.target.tokenizer and not options.target.simulate and not vllm.skip_tokenizer_init:
        try:
            load_tokenizer(str(model), download=True)
        except BadInput as error:
            raise BadInput(
                f"ShareGPT's lengths need a tokenizer, and --model {model} does not name one; "
                "give --tokenizer, or --skip-tokenizer-init to estimate them"
            ) from error
        prompts["tokenizer"] = model
    return {"prompts": prompts, "output_tokens": options.overrides.output_len or vllm.sharegpt_output_len}


def _with_goodput(options: StudyOptions) -> StudyOptions:
    if not options.vllm.goodput:
        return options
    limits = dict(parse_slo(options.overrides.slo or "none") or {})
    for pair in (pair for value in options.vllm.goodput for pair in value.split()):
        name, _, limit_ms = pair.replace("=", ":").partition(":")
        if name not in _GOODPUT_LIMITS or not limit_ms.replace(".", "", 1).isdecimal():
            raise BadInput(f"--goodput {pair}: write ttft, tpot or e2el with milliseconds, like ttft:500 tpot:50")
        if _GOODPUT_LIMITS[name] in limits:
            raise BadInput(f"--goodput {pair}: that limit is repeated; keep one")
        limits[_GOODPUT_LIMITS[name]] = f"{limit_ms}ms"
    return replace(options, overrides=replace(options.overrides, slo=cast(Any, limits)))


def _with_server(options: StudyOptions, dataset: str | None, given: list[str]) -> StudyOptions:
    vllm, target = options.vllm, options.target
    server_flags = [name for name in given if name in _SERVER_FLAGS]
    if target.simulate:
        if server_flags:
            raise BadInput(f"{flag(server_flags[0])} is for a server, and --simulate has none; leave it out")
        return options
    if target.url and (vllm.host or vllm.port):
        raise BadInput("--base-url and --host or --port both name the server; keep one")
    urls = target.url or []
    has_engine_options = bool(options.settings.keys() - {"model"})
    if not urls and (vllm.host or vllm.port or vllm.endpoint or (dataset and not has_engine_options)):
        host = vllm.host or "127.0.0.1"
        urls = [f"http://{f'[{host}]' if ':' in host else host}:{vllm.port or 8000}"]

    api = _api(vllm, target, dataset)
    if vllm.endpoint and (named := route_api(path := "/" + vllm.endpoint.strip("/"))):  # its route is left to `api`
        prefix = path.removesuffix(ROUTES[named])
        urls = [url.rstrip("/").removesuffix(prefix) + prefix + ROUTES[cast(Api, api)] for url in urls]
    sampling = {name: getattr(vllm, name) for name in _SAMPLING if name in given}
    if sampling:
        target = replace(target, extra_body=cast(Any, sampling | target.body_fields()))
    if dataset and target.ignore_eos is None:
        target = replace(target, ignore_eos=dataset.startswith("random"))
    settings = options.settings | ({"model": vllm.served_model_name} if vllm.served_model_name else {})
    return replace(options, target=replace(target, url=urls, api=api), settings=settings)


def _api(vllm: VllmFlags, target: TargetFlags, dataset: str | None) -> str | None:
    if vllm.backend and vllm.backend not in _BACKEND_APIS:
        raise BadInput(f"--backend {vllm.backend} is not supported; use one of {', '.join(_BACKEND_APIS)}")
    routes = {api_of_url(url, None) for url in target.url or ()} - {"completions", "chat"}
    apis = {target.api, *routes, _BACKEND_APIS.get(vllm.backend or "")} - {None}
    if vllm.endpoint:
        if not (named := route_api("/" + vllm.endpoint.strip("/"))):
            known = ", ".join(f"/v1{route}" for route in ROUTES.values())
            raise BadInput(f"--endpoint {vllm.endpoint} is not supported; use one of {known}")
        apis.add(named)
    if len(apis) > 1:
        raise BadInput("--backend and --endpoint disagree; openai-chat goes with /v1/chat/completions")
    if dataset == "custom" and not vllm.skip_chat_template and apis <= {"completions"}:
        return "chat"  # the server then applies the chat template that vLLM's client would
    return next(iter(apis), "chat" if dataset == "random-mm" else dataset and "completions")
