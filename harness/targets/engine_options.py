"""Engine options as users spell them, in flags and under `engine:` in a workload file."""

from collections.abc import Callable, Iterator, Mapping

from pydantic import ValidationError

from cbench.engine.core.config import PREFILL_OPTIONS, SCALING_OPTIONS, TIME_OPTIONS, EngineOptions, Trait, options_with
from cbench.engine.core.description import EngineDescription
from cbench.harness.errors import BadInput
from cbench.harness.formatting import flag
from cbench.harness.results.config import TargetConfig
from cbench.harness.results.folder import RunWarning
from cbench.harness.targets.scaling_options import parse_autoscale, parse_timetable, with_key
from cbench.harness.values import is_list
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.spec.units import parse_seconds
from cbench.harness.workload.spec.validation import explain

_PARSERS: dict[str, Callable[[object], object]] = dict.fromkeys(TIME_OPTIONS, parse_seconds)
_PARSERS |= {name: parse_autoscale if name.endswith("autoscale") else parse_timetable for name in SCALING_OPTIONS}


def engine_options(
    flags: Mapping[str, object], defaults: Mapping[str, object] | None = None, source: str = ""
) -> EngineOptions:
    given = {str(name).replace("-", "_"): value for name, value in (defaults or {}).items()} | dict(flags)

    def refuse(path: str, problem: str) -> BadInput:
        name = path.partition(".")[0]
        if name in SCALING_OPTIONS and name in flags:
            problem = ": ".join(filter(None, [path.partition(".")[2], problem]))
        elif is_list(flags.get(name)):
            problem += "; lists are for cbench sweep"
        return BadInput(f"{flag(name) if name in flags else f'{source}: engine.{path}'}: {problem}")

    if "policy" not in flags and ".py:" in str(given.get("policy")):
        raise refuse("policy", "a workload file never runs code; name the file with --policy")
    for name, parse in _PARSERS.items():
        try:
            for key in [key for key in given if parse is parse_autoscale and key.startswith(f"{name}.")]:
                given[name] = with_key(given.get(name), key.partition(".")[2], given.pop(key))
            if given.get(name) is not None:
                given[name] = parse(given[name])
        except ValueError as error:
            raise refuse(name, str(error)) from error
    try:
        options = EngineOptions.model_validate(given)
    except ValidationError as error:
        raise refuse(*explain(EngineOptions, error)) from error
    is_marked = isinstance(tokens := given.get("kv_tokens"), int) and type(tokens) is not int
    return options.model_copy(update={"kv_tokens": tokens}) if is_marked else options  # it keeps MeasuredTokens


def engine_config(description: EngineDescription) -> TargetConfig:
    """From what an engine says of itself."""
    options = description.options
    weights = " (random weights)" if options["random_weights"] else ""
    return TargetConfig(
        model=f"{options['model']}{weights}" if options["model"] else None,
        runtime=description.runtime,
        engine_options=options,
        kv_bytes=description.kv_bytes or None,
    )


def ignored_options(config: TargetConfig, schedule: Schedule) -> Iterator[RunWarning]:
    """For the options that were given and cannot change this run."""
    options, streams = config.engine_options or {}, schedule.streams
    idle = dict.fromkeys(options_with(Trait.REAL_ONLY), "is for the bundled engine, and a simulation ignores it")
    if not options.get("speculate"):
        idle |= dict.fromkeys(("drafter", "accepted_length"), "does nothing without --speculate")
    if not options.get("prefill_replicas"):
        idle |= dict.fromkeys(PREFILL_OPTIONS, "does nothing without --prefill-replicas")
    for name, why in idle.items() if config.simulated else ():
        if options[name] != EngineOptions.model_fields[name].default:
            yield RunWarning("option_ignored", f"{flag(name)} {why}.")
    offloads = options.get("offload_tokens") or options.get("offload_gb")
    if offloads and not options.get("prefix_cache"):
        yield RunWarning("option_ignored", "Offload keeps cached prefixes, so it does nothing with --no-prefix-cache.")
    lacking = {
        "priority": len({stream.priority or 0 for stream in streams}) == 1 and "classes that differ in `priority`",
        "deadline": not any(stream.deadline_s for stream in streams) and "a `deadline`",
        "fair": len({stream.tenant or stream.name for stream in streams}) == 1 and "classes of several tenants",
    }
    if needed := lacking.get(policy := str(options.get("policy"))):
        yield RunWarning("option_ignored", f"--policy {policy} needs a workload with {needed}, so it acted as fcfs.")
