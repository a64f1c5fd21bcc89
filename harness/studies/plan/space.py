"""What a plan chooses among: types of replica, their prices, and the settings that each may have."""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import chain, product
from pathlib import Path

from cbench.engine.core.config import LAYOUT_OPTIONS, OFFLOAD_OPTIONS, PREFILL_OPTIONS, PRICED_OPTIONS, EngineOptions
from cbench.engine.sim.cost.profile import Profile
from cbench.engine.sim.machine import find_simulated
from cbench.engine.sim.model.deployment import Pool
from cbench.engine.sim.model.hardware import GPU
from cbench.engine.sim.model.hf_config import find_architecture
from cbench.engine.sim.model.layout import Layout
from cbench.harness.errors import BadInput
from cbench.harness.formatting import as_flags, flag
from cbench.harness.options.server_flags import runtime_has
from cbench.harness.results.config import Setting
from cbench.harness.search.space import RANGES, Settings, ladder, useful_offload, useful_policies, useful_routers
from cbench.harness.studies.plan.demand import Demand
from cbench.harness.studies.plan.layouts import layouts
from cbench.harness.studies.plan.replica_type import ReplicaType, Value
from cbench.harness.targets.engine_options import engine_options
from cbench.harness.values import Assignment, as_text, is_list, split_list
from cbench.harness.workload.spec.workload import Workload

# An unasked prefill pool must save so much. The simulator cannot tell the two kinds of fleet apart more finely.
POOL_SAVING = 0.05
MAX_REPLICAS = 1024
ANY_COUNT = range(1, MAX_REPLICAS + 1)
_MIN_WIDE_BUDGET = 256  # a step that exchanges tokens among GPUs has too high a fixed cost for less
_MAX_TYPES = 200
_MIN_PREFIX_REUSE = 0.02  # for the prefix router to be worth trying
_FOR_POOLS = {"batching": "continuous", "eager": False}  # a server that is run otherwise is not disaggregated unasked


def parse_gpus(texts: Sequence[str], prices: Sequence[Assignment]) -> dict[str, float | None]:
    """Each GPU's price. Without --gpu, the prices name the GPUs."""
    entries = [[price] if isinstance(price, tuple) else split_list("price", price) for price in prices]
    by_name = dict(map(_parse_price, chain.from_iterable(entries)))
    gpus = [str(gpu) for text in texts for gpu in split_list("gpu", text)] or list(filter(None, by_name))
    gpus = list(dict.fromkeys(gpu if Path(gpu).expanduser().is_file() else gpu.lower() for gpu in gpus))
    if not gpus:
        raise BadInput(
            "plan needs GPUs or cost profiles to choose among, like --gpu h100,h200 --price h100=2.5,h200=3.5"
        )
    if "" in by_name and len(gpus) + len(by_name) > 2:
        raise BadInput(
            f"--price: name the GPU of each price, like --price {gpus[0]}=2.5, with a point before any cents"
        )
    found: dict[str, float | None] = {}
    by_lower_name = {name.lower(): price for name, price in by_name.items()}
    for gpu in gpus:
        find_simulated(gpu, "--gpu")
        names = (name.lower() for name in (gpu, Path(gpu).name, Path(gpu).stem, ""))
        found[gpu] = next((by_lower_name[name] for name in names if name in by_lower_name), None)
        if by_name and found[gpu] is None:
            raise BadInput(f"{gpu} has no price; add --price {gpu}=DOLLARS, or give no prices to rank by GPUs")
    return found


def _parse_price(entry: object) -> tuple[str, float]:
    name, amount = entry if isinstance(entry, tuple) else str(entry).rpartition("=")[::2]
    try:
        price = float(amount.strip().removeprefix("$") if isinstance(amount, str) else amount)
    except (ValueError, TypeError):
        price = math.nan
    if not 0 < price < math.inf:
        raise BadInput(
            f"--price {as_text(entry)}: write the dollars that one GPU costs for an hour, like --price h100=2.5"
        )
    return str(name).strip(), price


def split_lists(settings: Settings, workload: Workload) -> tuple[Settings, dict[str, list[Setting]]]:
    """The options with one value, and those with a list. Each value is checked, and numbers are in order."""

    def checked(name: str, value: object) -> Setting:
        parsed = getattr(engine_options({name: value}), name)
        return value if isinstance(parsed, float | dict) else parsed  # type: ignore[return-value]  # a time keeps its unit

    in_file = {name.replace("-", "_"): value for name, value in workload.engine.items()}
    engine_options({}, in_file, f"the workload {workload.name}")
    given = in_file | settings
    lists = {name: [checked(name, one) for one in split_list(name, v)] for name, v in settings.items() if is_list(v)}
    for name in lists.keys() & {prefix + name for prefix in ("", "prefill_") for name in ("replicas", *RANGES)}:
        lists[name].sort(key=lambda value: int(str(value)))
    return {name: checked(name, value) for name, value in given.items() if name not in lists}, lists


def replica_types(
    prices: Mapping[str, float | None],
    prefill_prices: Mapping[str, float | None],
    fixed: Settings,
    lists: Mapping[str, list[Setting]],
    workload: Workload,
    demand: Demand,
) -> list[ReplicaType]:
    """Those that do both prefill and decode, and those for each pool. They have yet to be told the longest request."""
    workload = workload.model_copy(update={"engine": {}})  # `fixed` has the file's options
    given, counts = fixed.keys() | lists.keys(), lists.get("prefill_replicas") or [fixed.get("prefill_replicas")]
    is_asked = bool(prefill_prices or given & set(PREFILL_OPTIONS))
    own = _without(fixed, "replicas", *PREFILL_OPTIONS), _without(lists, "replicas", *PREFILL_OPTIONS)
    prefill = _of_prefill_pool(fixed, given), _of_prefill_pool(lists, given)
    if len(prices) * math.prod(len(values) for name, values in lists.items() if name in PRICED_OPTIONS) > _MAX_TYPES:
        flags = ", ".join(flag(name) for name in lists if name in PRICED_OPTIONS)
        raise BadInput(f"--gpu and {flags} give over {_MAX_TYPES} types of replica")
    types = []
    for gpu, price in prices.items():
        pools: list[tuple[Pool, str, float | None]] = [] if all(counts) else [("", gpu, price)]
        if counts != [0] and (is_asked or _may_disaggregate(gpu, fixed, lists)):
            pools += [
                ("decode", gpu, price),
                *(("prefill", *other) for other in (prefill_prices or {gpu: price}).items()),
            ]
        for pool, name, dollars in pools:
            options, listed = prefill if pool == "prefill" else own
            for kind in _types_of(name, dollars, options, listed, workload):
                kind = replace(
                    kind, pool=pool, family=f"{gpu} {kind.family}", min_saving=POOL_SAVING * bool(pool and not is_asked)
                )
                types.append(_with_choices(kind, _without(listed, *PRICED_OPTIONS), demand))
    return types


def _without(settings: Mapping[str, Value], *names: str) -> dict[str, Value]:
    return {name: value for name, value in settings.items() if name not in names}


def _of_prefill_pool(settings: Mapping[str, Value], given: Set[str]) -> dict[str, Value]:
    """Its own options under their plain names. With no layout of its own, it has the decode pool's to choose from."""
    own = {name.removeprefix("prefill_"): settings[name] for name in PREFILL_OPTIONS if name in settings}
    not_shared = LAYOUT_OPTIONS if given & {f"prefill_{name}" for name in LAYOUT_OPTIONS} else ()
    return _without(_without(settings, *RANGES, "kv_tokens", *not_shared, *PREFILL_OPTIONS) | own, "replicas", "gpu")


def _may_disaggregate(gpu: str, fixed: Settings, lists: Mapping[str, list[Setting]]) -> bool:
    is_plain = all(fixed.get(name, usual) == usual and name not in lists for name, usual in _FOR_POOLS.items())
    return is_plain and fixed.get("runtime") != "cbench" and isinstance(find_simulated(gpu, "--gpu"), GPU)


def _types_of(
    gpu: str, price: float | None, fixed: Settings, lists: Mapping[str, list[Setting]], workload: Workload
) -> Iterator[ReplicaType]:
    found = find_simulated(gpu, "--gpu")
    if isinstance(found, Profile):
        ranks = [None] if "dp" in found.source.options else lists.get("dp") or [fixed.get("dp")]
        yield from (_profile_type(gpu, found, price, fixed, dp, workload) for dp in ranks)
        return
    type_lists = {name: values for name, values in lists.items() if name in PRICED_OPTIONS}
    for values in product(*type_lists.values()):
        chosen = dict(zip(type_lists, values, strict=True))
        options, varied = {"runtime": "vllm"} | fixed | chosen, as_flags(_without(chosen, *LAYOUT_OPTIONS))
        if "model" not in options:
            raise BadInput("plan needs the model to serve, like --model llama-3.3-70b")
        model, server = find_architecture(str(options["model"])), str(options["runtime"])
        for layout in layouts(found, model, options):
            sizes = {name: size for name in LAYOUT_OPTIONS if (size := getattr(layout, name)) > 1 or name == "tp"}
            label = f"{layout.replica_gpus} × {found.name.removeprefix('NVIDIA ')}{_spread(layout)} {varied}".strip()
            yield ReplicaType(gpu, label, layout, price, server, options | sizes, workload, model, family=varied)


def _spread(layout: Layout) -> str:
    return f" ({layout})" if max(layout.dp, layout.ep) > 1 else ""


def _profile_type(
    path: str, profile: Profile, price: float | None, fixed: Settings, dp: Setting, workload: Workload
) -> ReplicaType:
    """A profile describes one deployment, or one rank, so the options that choose another are for named GPUs."""
    source, options = profile.source, _without(fixed, *PRICED_OPTIONS) | ({"dp": dp} if dp else {})
    if "model" in fixed and not source.model:
        options["model"] = fixed["model"]
    server = str(source.options.get("runtime") or fixed.get("runtime") or "vllm")
    kind = ReplicaType(path, Path(path).name, Layout(), price, server, options, workload)
    layout = kind.machine({}).layout
    return replace(kind, label=kind.label + _spread(layout), layout=layout, device="GPU" if source.gpu else "machine")


def _with_choices(kind: ReplicaType, lists: Mapping[str, list[Setting]], demand: Demand) -> ReplicaType:
    """A list that the user gave is searched in place of the usual values. A single value stays fixed."""
    machine = kind.fit({name: values[0] for name, values in _without(lists, *RANGES).items()}).machine
    # Where the server's own limits leave no room for a cache, the search starts from the engine's.
    defaults = (
        (machine.limits.token_budget, machine.limits.max_seqs) if machine else EngineOptions().step_limits(gpu=True)
    )
    shares_prefixes = demand.prefix_reuse > _MIN_PREFIX_REUSE
    usual: dict[str, list[Setting]] = {
        "router": [*useful_routers(shares_prefixes=shares_prefixes, has_sessions=demand.has_long_histories)],
        "policy": [name for name in useful_policies(kind.workload) if runtime_has(kind.server, {"policy": name})],
    }
    may_offload = kind.pool != "decode" and not (kind.fixed.keys() | lists.keys()) & set(OFFLOAD_OPTIONS)
    machine_to_size = machine or kind.fit({"token_budget": defaults[0], "max_seqs": 1}).machine
    if may_offload and machine_to_size and demand.may_gain_from_offload:
        usual |= {name: [size] for name, size in useful_offload(machine_to_size).items()}
    start: Settings = {name: values[0] for name, values in usual.items()}
    for name, default in zip(("token_budget", "max_seqs"), defaults, strict=True):
        start[name] = default
        # A calibration has measured no step beyond the server's own limits.
        highest = default if machine and name in machine.profile.source.options else math.inf
        lowest = _MIN_WIDE_BUDGET if kind.is_wide and name == "token_budget" else 0
        usual[name] = [*sorted({default, *(value for value in ladder(name) if lowest <= value < highest)})]
    choices = _without(usual, *kind.fixed) | dict(lists)
    start = {name: _nearest(name, values, start.get(name)) for name, values in choices.items()}
    return replace(kind, start=start, choices=choices, history_tokens=demand.history_tokens)


def _nearest(name: str, values: list[Setting], usual: Setting) -> Setting:
    if name in RANGES:
        return min(values, key=lambda value: abs(math.log(int(str(value)) / int(str(usual)))))
    return usual if usual in values else values[0]
