"""What each API and each target can do with a workload's requests, and what is said of the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cbench.harness.client.options import ClientOptions
from cbench.harness.errors import BadInput
from cbench.harness.formatting import listed
from cbench.harness.results.config import TargetConfig
from cbench.harness.results.folder import RunWarning
from cbench.harness.workload.requests import IMAGES, PROMPT_FIELDS, SCHEMA, TOOLS, Api
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.schedule.source import RowFacts, verbatim_facts
from cbench.harness.workload.spec.slo import limit_metric
from cbench.harness.workload.spec.workload import TrafficClass, Workload

NO_SIMULATED_EMBEDDINGS = "the simulator has no model of embeddings; measure a server with --url"
_FEATURES: dict[Api, tuple[str, ...]] = {"completions": (SCHEMA,), "embeddings": ()}  # the other APIs carry all


def client_for(workload: Workload, client: ClientOptions, urls: Sequence[str]) -> ClientOptions:
    """With the API that the workload's verbatim rows were written for. Raises if the API cannot carry the workload."""
    api, rows, classes = client.stated_api(urls), verbatim_facts(workload), workload.all_classes()
    if rows:
        api = _api_of_rows(rows, api)
    for traffic in classes:
        _check_class(traffic, api)
    models = [traffic.model[0] if traffic.model else traffic.is_verbatim and rows and rows.model for traffic in classes]
    return replace(client, api=api, fallback_model=str(models[0]) if all(models) else None)


def check_bundled(workload: Workload, api: Api | None) -> None:
    if api not in (None, "completions", "chat"):
        raise BadInput(f"the bundled engine has no {api} API, only completions and chat; name a server with --url")
    rows, classes = verbatim_facts(workload), workload.all_classes()
    lacking = {name for c in classes for name in _features(c) if name != TOOLS or c.tool_choice != "none"}
    if lacking := lacking | (rows.features if rows else set()):
        raise BadInput(
            f"the bundled engine generates plain text, and cannot serve {listed(sorted(lacking))}; "
            "name a server with --url"
        )
    if len({model for traffic in classes for model in traffic.model or ()}) > 1:
        raise BadInput("the bundled engine serves one model and no LoRA adapters; name a server with --url")


def check_simulated(workload: Workload) -> None:
    rows = verbatim_facts(workload)
    if (rows and rows.apis == ["embeddings"]) or any(traffic.batch_size for traffic in workload.all_classes()):
        raise BadInput(NO_SIMULATED_EMBEDDINGS)


def unrepresented(config: TargetConfig, workload: Workload, schedule: Schedule) -> Iterator[RunWarning]:
    """For what a simulation leaves out of the workload's requests."""
    if not config.simulated:
        return
    streams = schedule.measured
    features = {name for stream in streams for name in stream.features}
    rows = [row for stream in streams if stream.keeps_limits for row in stream.verbatim or ()]
    left_out = {
        "the tokens of tool definitions": any(stream.extras.tools for stream in streams),
        "constrained decoding": SCHEMA in features or any(stream.extras.constrains_output for stream in streams),
        "the tokens and the encoding of images": IMAGES in features,
        "LoRA adapters or several models": len({model for stream in streams for model in stream.models}) > 1,
        "extra_body": any(stream.extras.extra_body for stream in streams),
        "when a verbatim request's response ends": bool(rows),
    }
    if names := [name for name, applies in left_out.items() if applies]:
        message = (
            f"The simulator cannot represent {listed(names)}, so a real server may differ; check it with --verify."
        )
        yield RunWarning("not_represented", message)
    for traffic in workload.all_classes():
        if traffic.slo and "first_answer" in map(limit_metric, traffic.slo.all_limits) and traffic.reasoning is None:
            message = (
                "The simulator cannot know how long the model reasons, so its first answer token is its first token. "
                "Give the share of a response that is reasoning, like --set reasoning=80%."
            )
            yield RunWarning("no_reasoning", message)
            break


def _api_of_rows(rows: RowFacts, stated: Api | None) -> Api:
    if not rows.apis:
        raise BadInput("the classes' verbatim rows are written for different APIs, and a run speaks one")
    if stated and PROMPT_FIELDS[stated] != PROMPT_FIELDS[rows.apis[0]]:
        raise BadInput(
            f"the verbatim rows are written for the {rows.apis[0]} API, and --api or --url names the {stated} API; "
            "leave that out, or leave out --verbatim"
        )
    if not stated and rows.apis == ["responses", "embeddings"]:
        raise BadInput("the verbatim rows have only an input, which two APIs take; add --api embeddings or responses")
    return stated or rows.apis[0]


def _features(traffic: TrafficClass) -> list[str]:
    given = {TOOLS: traffic.tools, SCHEMA: traffic.json_schema, IMAGES: traffic.images}
    return [name for name, value in given.items() if value]


def _check_class(traffic: TrafficClass, api: Api | None) -> None:
    if api in _FEATURES and (lacking := [name for name in _features(traffic) if name not in _FEATURES[api]]):
        raise BadInput(f"the {api} API cannot carry {listed(lacking)}; use --api chat, responses or messages")
    if api != "embeddings":
        if traffic.batch_size:
            raise BadInput("batch_size is for embeddings; add --api embeddings, or remove it")
    elif traffic.slo and (keys := [key for key in traffic.slo.all_limits if limit_metric(key) != "e2e"]):
        raise BadInput(
            f"the SLO limits {keys[0]}, and embeddings have only an E2E; use --slo e2e:200ms, p99_e2e:200ms or none"
        )
