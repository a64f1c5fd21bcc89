"""Decides which of a log's settings hold beside the user's own options, and words the list of them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from cbench.engine.core.config import (
    DEPLOYMENT_OPTIONS,
    LAYOUT_OPTIONS,
    OFFLOAD_OPTIONS,
    PREFILL_OPTIONS,
    PRICED_OPTIONS,
    STORED_OPTIONS,
    EngineOptions,
)
from cbench.engine.sim.cost.profile import Profile
from cbench.engine.sim.machine import find_simulated
from cbench.engine.sim.model.hf_config import find_architecture
from cbench.engine.sim.model.runtimes import RUNTIMES
from cbench.harness.errors import BadInput
from cbench.harness.formatting import as_flags, flag
from cbench.harness.options.server_log import NOT_USED
from cbench.harness.options.server_log.capacity import UnusableError, capacity_on, logged_machine, logged_tokens
from cbench.harness.options.server_log.logged import read_server_log
from cbench.harness.options.server_log.model import find_logged_model, is_same_model, quantization_of, shown_path
from cbench.harness.results.config import Setting
from cbench.harness.targets.engine_options import engine_options
from cbench.harness.values import as_text, split_list

# A KV capacity holds only for the logged model with the logged values of these.
_SIZING = (*DEPLOYMENT_OPTIONS, "drafter")
# The settings that mean nothing once the user has changed the option before them.
_DEPENDENTS = {
    "model": ("max_context", "quantization", "dtype", "speculate", "drafter", "ep"),
    "runtime": ("gpu_memory_utilization", "prefill"),
    "tp": ("ep",),
    "dp": ("ep",),
}


class Adoption:
    """`given` has the user's engine options, of which any may be a list."""

    def __init__(self, path: Path, given: Mapping[str, object]) -> None:
        self._path, self._server, self._given = path, read_server_log(path), given
        self._logged = dict(self._server.settings)  # the server as it ran
        self._left_out, self._pinned = set[str](), dict[str, Setting]()
        self._unused, self._notes = list(self._server.unused), list[str]()
        self._checkpoint: dict[str, str] = {}  # what `auto` means for the logged model
        self._changed: list[str] = []  # the options in which the simulation departs from the log

    @property
    def settings(self) -> dict[str, Setting]:
        """Those that apply, beneath the user's."""
        kept = self._pinned | self._logged
        return {name: value for name, value in kept.items() if name not in self._given and name not in self._left_out}

    def simulate(self, names: Sequence[str]) -> None:
        """On these GPUs or cost profiles."""
        found = [find_simulated(name) for name in names]
        profile = found[0] if len(found) == 1 and isinstance(found[0], Profile) else None
        if self._server.stages > 1 and not profile and "pp" not in self._given:
            raise BadInput(
                f"--server-log {self._path}: the server has {self._server.stages} pipeline stages, which are not "
                "simulated; give --pp 1 and a --tp to simulate it without them, or fit it with cbench calibrate --url"
            )
        if profile:
            self._follow_profile(profile)
        else:
            self._take_model()
        self._changed += [name for name in _SIZING if self._differs(name)]
        self._changed += ["pp"] * (self._server.stages > 1 and not profile)
        for name in self._changed:
            self._leave_out(_DEPENDENTS.get(name, ()), f"{flag(name)} differs")
        self._take_capacity(names, profile)

    def calibrate(self) -> None:
        """The server is measured as it runs, so the profile only has to be told how it schedules."""
        self._left_out = self._logged.keys() - {*STORED_OPTIONS, "max_context"}
        if scheduled := {name: self._logged[name] for name in sorted(self._left_out - {"dtype", "eager"})}:
            self._unused.append(f"{as_flags(scheduled)} (a profile does not keep them)")
        self._changed = [name for name in _SIZING if self._differs(name)]
        self._take_capacity((), None)

    def pin(self, names: Sequence[str]) -> None:
        """A plan searches what is left open. The logged server has one layout, one pool and no cache on the host."""
        machine = next(filter(None, (logged_machine(name, self._logged) for name in names)), None)
        self._pinned = {"policy": "fcfs"}
        if machine:
            self._pinned |= {"token_budget": machine.limits.token_budget, "max_seqs": machine.limits.max_seqs}
        if machine and machine.server and not set(self._changed) & {"model", *LAYOUT_OPTIONS}:
            self._pinned["ep"] = 1
        for name, group in (("prefill_replicas", PREFILL_OPTIONS), ("offload_tokens", OFFLOAD_OPTIONS)):
            self._pinned |= {} if self._given.keys() & group else {name: 0}
        self._left_out.add("replicas")
        self._notes.append("The plan keeps these settings. A list, like --tp 1,2,4, is searched in place of one.")

    def lines(self) -> list[str]:
        server, settings = self._server, self.settings
        title = f"{RUNTIMES[server.runtime].title} {'.'.join(map(str, server.version))}".strip()
        which = f", the last of its {server.startups} start-ups" if server.startups > 1 else ""
        taken = {name: settings[name] for name in self._logged if name in settings}
        lines = [f"From {self._path} ({title}{which}): {as_flags(taken) or 'nothing'}"]
        overruled = [
            f"{self._as_given(name)} (the log has {as_text(self._logged[name])})"
            for name in self._logged
            if self._differs(name) and (name != "model" or name in self._changed)
        ]
        lines += [f"  Your options win: {'; '.join(overruled)}"] if overruled else []
        lines += [NOT_USED + "; ".join(self._unused)] if self._unused else []
        return lines + [f"  {note}" for note in self._notes]

    def _as_given(self, name: str) -> str:
        value = self._given[name]
        return as_flags({name: value if isinstance(value, bool) else as_text(value)})

    def _differs(self, name: str) -> bool:
        if name not in self._given:
            return False
        logged = self._logged.get(name, EngineOptions.model_fields[name].default)
        same = (logged, self._checkpoint.get(name, logged)) if logged == "auto" else (logged,)
        try:
            return any(getattr(engine_options({name: one}), name) not in same for one in self._values(name))
        except BadInput:  # the study says what is wrong with it
            return True

    def _values(self, name: str) -> Sequence[object]:
        return split_list(name, self._given[name])

    def _leave_out(self, names: Iterable[str], why: str) -> None:
        if dropped := {name: value for name, value in self.settings.items() if name in names}:
            self._left_out.update(dropped)
            self._unused.append(f"{as_flags(dropped)} ({why})")

    def _take_model(self) -> None:
        names = self._server.names
        model, path = find_logged_model(names), shown_path(names[0]) if names else "model"
        given = [str(name) for name in self._values("model")] if "model" in self._given else []
        if not model and not given:
            raise BadInput(
                f"--server-log {self._path}: the log's {path} cannot be found here; "
                "give --model with a hub name, a built-in model or a folder that holds its config.json"
            )
        is_other = len(given) > 1 or (model and given and not is_same_model(model, given[0]))
        name = model.name if model and (is_other or not given) else given[0]
        if is_other:
            self._changed.append("model")
        elif not model or model.is_guess:
            self._notes.append(f"The log's {path} is taken to be {name}.")
        self._logged = {"model": name} | self._logged
        architecture = find_architecture(name)
        kv_dtype = "fp8" if architecture.kv_dtype == "fp8" else "bfloat16"
        self._checkpoint = {"quantization": architecture.quantization, "kv_dtype": kv_dtype}
        if int(str(self._logged.get("max_context", 0))) > architecture.max_context:
            self._leave_out(["max_context"], f"{name} has a context of {architecture.max_context:,} tokens")
            del self._logged["max_context"]
        if (method := self._server.quantizer) and architecture.quantization == "none":
            self._take_quantization(method)

    def _take_quantization(self, method: str) -> None:
        """For a model whose configuration does not say it."""
        if known := quantization_of(method):
            self._logged["quantization"] = known
        elif "quantization" in self._given:
            self._logged["quantization"] = str(self._values("quantization")[0])
        elif "model" not in self._changed:
            raise BadInput(
                f"--server-log {self._path}: the weights are quantized with {method}, which names no one format; "
                "give the nearest with --quantization, or the checkpoint with --model"
            )

    def _follow_profile(self, profile: Profile) -> None:
        """Its costs are those of one deployment. A profile that names no --dp prices one rank of any number."""
        source, names = profile.source, self._server.names
        model = find_logged_model(names) if source.model not in names else None
        if model and source.model and (own := find_logged_model([source.model])) and not is_same_model(model, own.name):
            self._changed.append("model")
            self._leave_out(_DEPENDENTS["model"], f"the profile describes {source.model}")
        priced = [name for name in PRICED_OPTIONS if name != "dp" or name in source.options]
        agreed = {name for name in priced if name in source.options and source.options[name] == self._logged.get(name)}
        self._changed += [name for name in _SIZING if name in source.options and name in self._logged.keys() - agreed]
        self._left_out |= agreed
        self._leave_out(priced, "a profile's costs are fixed")
        if int(str(self._logged.get("max_context", 0))) > (source.max_context or float("inf")):
            self._leave_out(["max_context"], f"the profile has a context of {source.max_context:,} tokens")

    def _take_capacity(self, names: Sequence[str], profile: Profile | None) -> None:
        server = self._server
        try:
            if not (server.kv_tokens or server.kv_gib):
                raise UnusableError("the log ends before its line")
            if self._changed:
                raise UnusableError(f"it holds only for the log's {', '.join(map(flag, dict.fromkeys(self._changed)))}")
            if len(names) > 1:
                raise UnusableError("it belongs to one kind of GPU, so all are estimated alike; plan on that one alone")
            if profile or not names:
                tokens = logged_tokens(server, logged_machine(names[0], {}) if names else None)
            elif server.is_cache_moved:
                raise UnusableError("it depends on a setting that is not simulated")
            else:
                tokens = capacity_on(names[0], server, self._logged)
            self._logged["kv_tokens"] = tokens
        except UnusableError as reason:
            self._unused += [f"the KV capacity ({reason})"] * ("kv_tokens" not in self._given)
