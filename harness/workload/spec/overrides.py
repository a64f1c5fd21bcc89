"""Changes that the command line makes to a workload file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cbench.harness.errors import BadInput
from cbench.harness.workload.spec.distributions import IMPLIED_PROCESS, PROCESS_KEYS
from cbench.harness.workload.spec.slo import Slo
from cbench.harness.workload.spec.units import parse_rate
from cbench.harness.workload.spec.validation import validate
from cbench.harness.workload.spec.workload import Workload
from cbench.harness.workload.spec.yaml_text import parse_yaml

_SHORTHANDS = {"trace": "path", "lengths": "path", "prompts": "path", "prefix": "tokens", "turns": "count"}


@dataclass(frozen=True)
class Overrides:
    rate: str | None = None
    requests: str | None = None
    duration: str | None = None
    seed: str | None = None
    slo: str | None = None
    settings: Sequence[str] = ()

    def apply(self, content: dict[str, Any]) -> None:
        """All but the rate, which needs a valid workload."""
        if self.requests is not None or self.duration is not None:  # the file's own end would cut them short
            content |= {"requests": self.requests, "duration": self.duration, "min_requests": None}
        if self.seed is not None:
            content["seed"] = self.seed
        if self.slo is not None:
            content["slo"] = _parse_slo(self.slo)
            for own in content["classes"] if isinstance(content.get("classes"), list) else ():
                if isinstance(own, dict):
                    own.pop("slo", None)
        for setting in self.settings:
            path, equals, value = setting.partition("=")
            if not equals or not _split_key(path):
                raise BadInput(f"--set {setting}: write KEY=VALUE, like arrival.cv=3")
            _assign(content, _split_key(path), parse_yaml(value, f"--set {setting}"), setting)


def with_rate(workload: Workload, rate: str) -> Workload:
    if rate.strip().lower() == "inf":  # vLLM's spelling of offline
        content = workload.model_dump(exclude_defaults=True)
        for section in content.get("classes", [content]):
            section["arrival"] = {"process": "offline"}
        return validate(Workload, content, "--rate inf")
    try:
        return workload.at_rate(parse_rate(rate))
    except ValueError as error:
        raise BadInput(f"--rate: {error}") from error


def _parse_slo(text: str) -> dict[str, str] | None:
    if text.strip().lower() == "none":
        return None
    pairs = [re.split("[:=]", part, maxsplit=1) for part in text.split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise BadInput(f"--slo {text}: write limits like ttft:500ms,tpot:50ms, or none")
    limits = {name.strip().lower(): limit for name, limit in pairs}
    if len(limits) < len(pairs):
        raise BadInput(f"--slo {text}: a limit is repeated; keep one")
    validate(Slo, limits, "--slo")
    return limits


def _split_key(key: str) -> list[str]:
    """Dots separate the parts, except within a percentile such as `slo.p99.9_ttft`."""
    return re.findall(r"p\d+\.\d+_\w+|[^.]+", key.strip())


def _assign(section: Any, path: list[str], value: Any, setting: str) -> None:
    name, rest = path[0], path[1:]
    key: Any = name
    if isinstance(section, list):
        names = [str(item.get("name")) if isinstance(item, dict) else None for item in section]
        key = names.index(name) if name in names else int(name) if name.isdecimal() else len(section)
        if key >= len(section):
            raise BadInput(f"--set {setting}: the list has no entry {name}; give a class's name, or a number from 0")
    if not rest:
        section[key] = value
        return
    inner = section[key] if isinstance(section, list) else section.get(key)
    if not isinstance(inner, dict | list):
        inner = {_SHORTHANDS[name]: inner} if inner is not None and name in _SHORTHANDS else {}
    section[key] = inner = inner.copy()  # it may be an alias, which other sections share
    _assign(inner, rest, value, setting)
    if name == "arrival" and isinstance(inner, dict):
        _follow_process(inner, rest[0])


def _follow_process(arrival: dict[str, Any], changed: str) -> None:
    """Setting `cv` makes the process gamma, and a new process sheds the keys of the old one."""
    process = arrival["process"] if changed == "process" else IMPLIED_PROCESS.get(changed)
    if isinstance(process, str) and process in PROCESS_KEYS:
        rivals = {"cv": "burstiness", "burstiness": "cv"}
        kept = set(re.split("[ |]", " ".join(PROCESS_KEYS[process]))) - {rivals.get(changed)}
        for key in set(arrival) - kept:
            del arrival[key]
        arrival["process"] = process
