"""From `--simulate` and the engine's options to a cost profile and the limits that the scheduler works within."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from cbench.engine.core.config import BLOCK_SIZE, DEPLOYMENT_OPTIONS, PREFILL_OPTIONS, SCALING_OPTIONS, EngineOptions
from cbench.engine.core.description import EngineDescription, describe_engine
from cbench.engine.core.errors import OptionError
from cbench.engine.core.footprint import token_bytes
from cbench.engine.core.limits import Limits, PreemptionCosts
from cbench.engine.core.outputs import Step
from cbench.engine.core.wording import flag
from cbench.engine.sim.cost.constants import Constants, fitted_constants
from cbench.engine.sim.cost.error_bands import find_band, held_out_errors, mode_of
from cbench.engine.sim.cost.profile import Profile, Source
from cbench.engine.sim.cost.roofline import estimate_profile
from cbench.engine.sim.files import read_simulated
from cbench.engine.sim.model.deployment import Deployment, Pool
from cbench.engine.sim.model.formats import WEIGHT_BYTES
from cbench.engine.sim.model.hardware import GPU, GPUS
from cbench.engine.sim.model.hf_config import find_architecture
from cbench.engine.sim.model.layout import Layout
from cbench.engine.sim.model.runtimes import find_runtime
from cbench.engine.sim.model.server import Server, describe_server
from cbench.engine.user_policy import policy_digest

VOCAB = 32_000
_AMPLE_TOKENS = 1 << 22  # the cache and the context of a profile that names neither
_SGLANG_RANK_TOKENS = 256  # the least default budget of a data-parallel rank, and its default batch


@dataclass(frozen=True)
class Machine:
    options: EngineOptions  # with the simulated server's defaults filled in
    profile: Profile
    limits: Limits
    refusals: tuple[str, ...] = ()  # why the real server would not start, a line for each reason
    doubts: tuple[str, ...] = ()  # why it might not
    server: Server | None = None  # on a GPU. A cost profile says nothing of the server's memory
    pool: Pool = ""
    prefill: "Machine | None" = None  # the prefill pool. This one is then the decode pool

    @property
    def pools(self) -> list["Machine"]:
        return [self.prefill, self] if self.prefill else [self]

    @property
    def gpus(self) -> int:
        return sum(pool.layout.gpus for pool in self.pools)

    @property
    def starts(self) -> bool:
        return not any(pool.refusals for pool in self.pools)

    @property
    def layout(self) -> Layout:
        return Layout.of(self.options)

    def describe(self) -> EngineDescription:
        source = self.profile.source
        runtime = {"dtype": source.dtype, "overlap": self.limits.depth > 1, "profile": self.profile.model_dump()}
        description = describe_engine(self.options, self.limits, VOCAB, runtime | policy_digest(self.options))
        description.options["model"] = source.model
        description.kv_bytes *= self.layout.dp
        if self.prefill:
            own = self.prefill.describe().options
            description.options |= {
                name: own.get(name.removeprefix("prefill_"), self.options.prefill_gpu) for name in PREFILL_OPTIONS
            }
            description.options["offload_tokens"] = own["offload_tokens"]
        if self.server:  # with any pool that the scheduler does not share out
            description.kv_bytes = self.server.memory.cache_bytes * self.layout.replica_gpus
        return description


def find_simulated(name: str, given_as: str = "--simulate") -> GPU | Profile:
    """`name` is a built-in GPU, a GPU's file or a cost profile's file."""
    path = Path(name).expanduser()
    found = read_simulated(path) if path.is_file() else GPUS.get(name.lower())
    if found is None:
        raise OptionError(f"{given_as} {name} is neither a cost profile's or GPU's file nor one of {', '.join(GPUS)}")
    return found


def find_machine(
    name: str, options: EngineOptions, constants: Constants | None = None, version: str | None = None
) -> Machine:
    """The fit gives its own `constants`, and the `version` of the runtime that a measurement was made with."""
    if not options.prefill_replicas:
        if scaling := options.changed(name for name in SCALING_OPTIONS if name in PREFILL_OPTIONS):
            raise OptionError(f"{flag(scaling[0])} needs --prefill-replicas, which makes a prefill pool")
        return find_pool(name, options, "", constants, version)
    decode = find_pool(name, options, "decode", constants, version)
    try:
        prefill = find_pool(options.prefill_gpu or name, options.of_prefill_pool(), "prefill", constants, version)
    except OptionError as error:
        raise type(error)(f"the prefill pool: {as_prefill_flags(str(error))}") from error
    return disaggregated(prefill, decode)


def _with_first_replicas(options: EngineOptions) -> EngineOptions:
    """A scaled pool begins with `replicas`, all of them ready."""
    replicas, autoscale = options.replicas, options.autoscale
    if options.timetable and autoscale:
        raise OptionError("--autoscale and --timetable both set the number of replicas; keep one")
    if options.timetable:
        replicas = int(options.timetable["0s"])
    elif autoscale:
        if not (autoscale.max and autoscale.target):
            raise OptionError("--autoscale needs max and target, like max=16,target=24; cbench plan finds them")
        replicas = min(max(replicas, autoscale.min), autoscale.max)
    return options.model_copy(update={"replicas": replicas}) if options.is_scaled else options


def find_pool(
    name: str, options: EngineOptions, pool: Pool, constants: Constants | None = None, version: str | None = None
) -> Machine:
    """A prefill pool does not plan a step ahead, which would only hold its slots for longer. It alone offloads."""
    found = find_simulated(name, "--prefill-gpu" if pool == "prefill" else "--simulate")
    options = _with_first_replicas(options)
    if isinstance(found, GPU):
        machine = gpu_machine(found, options, constants or fitted_constants(), version, pool)
    else:
        machine = profile_machine(found, options, name)
    own = {"prefill": replace(machine.limits, depth=1), "decode": replace(machine.limits, offload_blocks=0)}
    return replace(machine, pool=pool, limits=own.get(pool, machine.limits))


def as_prefill_flags(text: str) -> str:
    """What is said of the prefill pool, with the names of its own options."""
    names = "|".join(flag(name.removeprefix("prefill_"))[2:] for name in PREFILL_OPTIONS)
    return re.sub(rf"--({names})(?![\w-])", r"--prefill-\1", text)


def disaggregated(prefill: Machine, decode: Machine) -> Machine:
    if decode.options.batching != "continuous":
        raise OptionError(f"--prefill-replicas needs continuous batching, not --batching {decode.options.batching}")
    for pool in (prefill, decode):
        if pool.profile.transfer_gb_ms and not pool.profile.source.kv_token_bytes:
            raise OptionError("the profile has transfer_gb_ms, so it needs source.kv_token_bytes or --model")
    vendors = {pool.server.deployment.gpu.vendor for pool in (prefill, decode) if pool.server}
    doubts = ("No measured deployment moves a KV cache between NVIDIA's GPUs and AMD's.",) * (len(vendors) > 1)
    return replace(decode, prefill=prefill, doubts=decode.doubts + doubts)


def gpu_machine(
    gpu: GPU, options: EngineOptions, constants: Constants, version: str | None = None, pool: Pool = ""
) -> Machine:
    """One pool."""
    server = describe_server(replace(find_deployment(gpu, options, version), pool=pool), options)
    deployment, specs = server.deployment, server.pools.specs
    resolved = {
        "token_budget": deployment.token_budget,
        "max_seqs": deployment.max_seqs,
        "quantization": deployment.quantization,
        "kv_dtype": "fp8" if deployment.kv_bytes == 1 else options.kv_dtype,
        "gpu_memory_utilization": server.share,
    }
    options = with_defaults(options, deployment.server.defaults).model_copy(update=resolved)
    profile = estimate_profile(deployment, constants.kernels, constants.runtimes[deployment.server.costs])
    source = Source(
        kind="data sheet",
        hardware=gpu.name,
        model=options.model,
        dtype="bfloat16" if options.dtype == "auto" else options.dtype,
        max_context=server.max_context,
        kv_tokens=server.kv_tokens,
        error_band=find_band(deployment, mode_of(options, pool), held_out_errors(), _unmeasured_options(options)),
        kv_token_bytes=round(token_bytes(specs) * deployment.tp),
        cache=specs,
    )
    if options.eager:  # without graphs and overlap, the host launches every kernel of every step
        profile = profile.model_copy(update={"host_ms": profile.host_ms + profile.launch_ms, "launch_ms": 0})
    machine = _machine(profile.model_copy(update={"source": source}), options)
    return replace(machine, server=server, refusals=server.said("refusal"), doubts=server.said("doubt"))


def _unmeasured_options(options: EngineOptions) -> list[str]:
    drafts = options.speculate and options.drafter != "mtp"
    in_use = {f"--drafter {options.drafter}": drafts, "--eager": options.eager, "swapping": options.may_swap}
    return [name for name, is_used in in_use.items() if is_used]


def find_deployment(gpu: GPU, options: EngineOptions, version: str | None = None) -> Deployment:
    """With the runtime's default limits. It refuses what could not be honoured."""
    model = find_architecture(options.model)
    quantization = model.quantization if options.quantization == "auto" else options.quantization
    if quantization not in WEIGHT_BYTES:
        raise OptionError(
            f"--model {options.model} is quantized with {quantization}, which the cost model does not cover; "
            f"name the nearest format with --quantization: {', '.join(WEIGHT_BYTES)}"
        )
    if options.dtype == "float32":
        raise OptionError("--dtype float32 is not modelled on a simulated GPU; use bfloat16, float16 or --quantization")
    defaults, images = dict(find_runtime(options.runtime, version).settings(gpu)), model.packaging.images
    if options.runtime == "vllm" and images.is_indivisible:
        defaults["token_budget"] = max(int(defaults["token_budget"]), images.item_tokens)
    if options.runtime == "sglang" and options.dp > 1:  # its default budget is for all ranks together
        budget = int(defaults["token_budget"]) >> (options.dp - 1).bit_length()
        defaults |= {"token_budget": max(budget, _SGLANG_RANK_TOKENS), "max_seqs": _SGLANG_RANK_TOKENS}
    return Deployment(
        gpu,
        model.quantized(quantization),
        options.runtime,
        Layout.of(options),
        quantization,
        1 if (model.kv_dtype if options.kv_dtype == "auto" else options.kv_dtype) == "fp8" else 2,
        *with_defaults(options, defaults).step_limits(gpu=True),
        model.quantization,
        version,
        options.drafter,
        options.assumed_drafts,
    )


def profile_machine(profile: Profile, options: EngineOptions, name: str) -> Machine:
    """A profile's terms are fixed, so the options that would change them must agree with it."""
    source = profile.source
    for option in options.changed(DEPLOYMENT_OPTIONS):
        # A profile that names no --dp prices the step of one rank, of any number.
        if getattr(options, option) != source.options.get(option, options.dp if option == "dp" else None):
            raise OptionError(
                f"{flag(option)} cannot change the costs in the profile {name}; "
                "leave it out, or simulate a GPU, such as --simulate h100"
            )
    if options.dtype not in ("auto", source.dtype):
        raise OptionError(f"--dtype cannot change the costs in the profile {name}; leave it out")
    if "model" in options.model_fields_set and options.model != source.model:
        if source.model:
            raise OptionError(f"{name} describes {source.model}; leave out --model, or calibrate {options.model}")
        model = find_architecture(options.model)
        specs = model.cache_specs(1, 2)
        named: dict[str, object] = {"model": options.model, "max_context": model.max_context}
        named |= {"kv_token_bytes": round(token_bytes(specs)), "cache": specs}
        profile = profile.model_copy(update={"source": source.model_copy(update=named)})
    try:
        return _machine(profile, with_defaults(options, source.options))
    except ValidationError as error:
        first = error.errors()[0]
        raise OptionError(f"{name}: source.options.{first['loc'][0]}: {first['msg']}") from error


def with_defaults(options: EngineOptions, defaults: Mapping[str, bool | int | float | str]) -> EngineOptions:
    return EngineOptions.model_validate({**defaults, **options.model_dump(exclude_unset=True, exclude_none=True)})


def _machine(profile: Profile, options: EngineOptions) -> Machine:
    if options.speculate and (options.accepted_length or 0) > options.speculate + 1:
        raise OptionError(
            f"--accepted-length {options.accepted_length:g} is more than the {options.speculate + 1} tokens "
            f"that a step can give with --speculate {options.speculate}"
        )
    source, profile = profile.source, profile.model_copy(update={"ranks": options.dp})
    token_budget, max_seqs = options.step_limits(gpu=source.gpu)
    kv_blocks = (options.kv_tokens or source.kv_tokens or _AMPLE_TOKENS) // BLOCK_SIZE
    swap_tokens = min(4 * kv_blocks * BLOCK_SIZE, _AMPLE_TOKENS) if options.swap_tokens is None else options.swap_tokens
    prompt = Step(sequences=1, prefill_tokens=token_budget, context_tokens=token_budget)
    limits = Limits(
        token_budget,
        max_seqs,
        options.context_limit(source.max_context or _AMPLE_TOKENS),
        kv_blocks,
        swap_blocks=swap_tokens // BLOCK_SIZE if options.may_swap else 0,
        block_bytes=source.kv_token_bytes * BLOCK_SIZE,
        depth=2 if profile.overlap and options.may_overlap else 1,
        cache=tuple(source.cache),
        offload_blocks=options.offload_blocks(source.kv_token_bytes * BLOCK_SIZE, options.dp),
        loads_in_background=True,
        costs=PreemptionCosts(
            swap_token_s=2 * source.kv_token_bytes * profile.swap_gb_ms * 1e-12,
            recompute_token_s=profile.device_s(prompt) / token_budget,
        ),
    )
    return Machine(options, profile, limits)
