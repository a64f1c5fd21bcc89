"""From `--simulate` and the engine's options to a profile and the limits that the scheduler works within."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cbench.engine.checkpoint import find_shape
from cbench.engine.core.config import BLOCK_SIZE, EngineOptions, Limits, PreemptionCosts
from cbench.engine.core.description import describe_engine
from cbench.engine.core.errors import OptionError
from cbench.engine.core.outputs import Step
from cbench.engine.sim.data_sheets import CARDS, estimate_profile
from cbench.engine.sim.profile import Profile, read_profile

VOCAB = 32_000
_AMPLE_TOKENS = 1 << 22  # the cache and the context of a profile that names neither


@dataclass(frozen=True)
class Machine:
    options: EngineOptions
    profile: Profile
    limits: Limits

    def describe(self) -> dict[str, Any]:
        source = self.profile.source
        runtime = {"dtype": source.dtype, "overlap": self.limits.depth > 1, "profile": self.profile.model_dump()}
        description = describe_engine(self.options, self.limits, VOCAB, runtime)
        description["options"]["model"] = source.model
        return description


def find_machine(name: str, options: EngineOptions) -> Machine:
    profile = _find_profile(name, options)
    source = profile.source
    token_budget, max_seqs = options.step_limits(gpu=source.gpu)
    kv_blocks = (options.kv_tokens or source.kv_tokens or _AMPLE_TOKENS) // BLOCK_SIZE
    swap_tokens = min(4 * kv_blocks * BLOCK_SIZE, _AMPLE_TOKENS) if options.swap_tokens is None else options.swap_tokens
    prompt = Step(sequences=1, prefill_tokens=token_budget, context_tokens=token_budget)
    limits = Limits(
        token_budget,
        max_seqs,
        source.max_context or _AMPLE_TOKENS,
        kv_blocks,
        swap_blocks=swap_tokens // BLOCK_SIZE if options.may_swap else 0,
        block_bytes=source.kv_token_bytes * BLOCK_SIZE,
        depth=2 if profile.overlap and options.may_overlap else 1,
        costs=PreemptionCosts(
            swap_token_s=2 * source.kv_token_bytes * profile.swap_gb_ms * 1e-12,
            recompute_token_s=profile.device_s(prompt) / token_budget,
        ),
    )
    return Machine(options, profile, limits)


def _find_profile(name: str, options: EngineOptions) -> Profile:
    path = Path(name).expanduser()
    if not path.is_file():
        if card := CARDS.get(name.lower()):
            return estimate_profile(card, options.model, find_shape(options.model))
        raise OptionError(f"--simulate {name} is neither a cost profile's file nor one of {', '.join(CARDS)}")
    profile = read_profile(path)
    if "model" not in options.model_fields_set or options.model == profile.source.model:
        return profile
    if profile.source.model:
        raise OptionError(f"{name} describes {profile.source.model}; leave out --model, or calibrate {options.model}")
    shape = find_shape(options.model)
    named = {"model": options.model, "max_context": shape.max_context, "kv_token_bytes": 2 * shape.kv_values_per_token}
    return profile.model_copy(update={"source": profile.source.model_copy(update=named)})
