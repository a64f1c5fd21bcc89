"""What every study that puts load on a target is given."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from cbench.engine.core.config import PRICED_OPTIONS
from cbench.harness.options.target import TargetFlags
from cbench.harness.options.vllm_flags import VllmFlags
from cbench.harness.options.workload import WorkloadFlags, WorkloadOverrides
from cbench.harness.results.config import Setting
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.spec.files import DEFAULT_WORKLOAD
from cbench.harness.workload.spec.overrides import Overrides
from cbench.harness.workload.spec.workload import Workload


@dataclass(frozen=True)
class StudyOptions:
    source: WorkloadFlags = field(default_factory=WorkloadFlags)
    overrides: WorkloadOverrides = field(default_factory=WorkloadOverrides)
    target: TargetFlags = field(default_factory=TargetFlags)
    settings: dict[str, Setting] = field(default_factory=dict)  # engine options, as they were typed
    out: Path | None = None
    inline_workload: dict[str, object] | None = None  # a workload file's content, from Python
    serve_cmd: str | None = field(default=None, repr=False)
    vllm: VllmFlags = field(default_factory=VllmFlags)  # only `run` takes these
    logged: dict[str, Setting] = field(default_factory=dict)  # from --server-log; unlike `settings`, never swept
    starting: dict[str, Setting] = field(default_factory=dict)  # likewise, but a search only starts from these

    @property
    def may_saturate(self) -> bool:
        """Giving a rate, even a relative one, allows the probe that resolves it."""
        return self.source.probe or self.overrides.rate is not None

    def workload(self) -> Workload:
        source = self.source.source() if self.inline_workload is None else self.inline_workload
        overrides = self.overrides
        if self.target.is_for_embeddings:  # they have no output, so none need be given; the default SLO is for tokens
            is_default = source is None and not Overrides(**asdict(overrides)).needs_no_file
            source = DEFAULT_WORKLOAD if is_default else source
            overrides = replace(overrides, output_len="1", slo=overrides.slo or ("none" if is_default else None))
        workload = overrides.load(source, self.target.tokenizer)
        if not self.target.server_log:
            return workload
        # The log describes the deployment, also where it leaves an option at its default.
        kept = {key: value for key, value in workload.engine.items() if key.replace("-", "_") not in PRICED_OPTIONS}
        return workload.model_copy(update={"engine": kept})

    def choice(self) -> TargetChoice:
        return replace(
            self.target.choice(self.logged | self.settings, self.serve_cmd), defaults=self.starting, logged=self.logged
        )
