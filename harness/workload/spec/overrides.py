"""Changes that the command line makes to a workload."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from cbench.harness.errors import BadInput
from cbench.harness.values import Assignment, as_text, split_assignment
from cbench.harness.workload.spec.curve_settings import class_shares, take_share
from cbench.harness.workload.spec.distributions import IMPLIED_PROCESS, PROCESS_KEYS, Arrival
from cbench.harness.workload.spec.slo import Slo
from cbench.harness.workload.spec.units import Count, SpecModel, TokenCount, parse_rate
from cbench.harness.workload.spec.validation import validate
from cbench.harness.workload.spec.workload import FIXED_LENGTHS, Workload
from cbench.harness.workload.spec.yaml_text import parse_yaml

DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN = 1024, 128  # as in vllm bench serve
_REQUESTS_PER_USER, _MIN_REQUESTS, _OPEN_LOOP_DURATION = 10, 20, "60s"
_SHORTHANDS = {"trace": "path", "lengths": "path", "prompts": "path", "prefix": "tokens", "turns": "count"}


class _Sizes(SpecModel):
    input_len: TokenCount | None = None
    output_len: TokenCount | None = None
    concurrency: Count | None = None


@dataclass(frozen=True)
class Overrides:
    """Values are as the user typed them, or as Python gave them."""

    rate: str | float | None = None
    requests: str | int | None = None
    duration: str | None = None
    seed: str | int | None = None
    slo: str | Mapping[str, object] | None = None
    settings: Sequence[Assignment] = ()
    input_len: str | int | None = None
    output_len: str | int | None = None
    concurrency: str | int | None = None  # a closed loop; with a rate, a cap on the open loop
    verbatim: bool = False
    tokenizer: str | None = None  # counts the tokens of real prompts

    @property
    def needs_no_file(self) -> bool:
        return any(value is not None for value in (self.input_len, self.output_len, self.concurrency))

    @property
    def changes_keys(self) -> bool:
        return bool(self.settings) or replace(self, rate=None, settings=(), tokenizer=None) != Overrides()

    def fixed_lengths(self) -> dict[str, object]:
        """The workload that these options change when no file is given."""
        users = self._sizes().concurrency or 1
        content: dict[str, object] = {"name": FIXED_LENGTHS}
        if is_offline(self.rate):
            content["requests"] = max(_REQUESTS_PER_USER * users, _MIN_REQUESTS)
        else:
            content["duration"] = _OPEN_LOOP_DURATION
        lengths = {"prompt_tokens": DEFAULT_INPUT_LEN, "output_tokens": DEFAULT_OUTPUT_LEN}
        return content | {"arrival": {"process": "closed", "concurrency": users}} | lengths

    def apply(self, content: dict[str, object]) -> None:
        """Everything but the rate and the concurrency, which need a valid workload."""
        sizes = self._sizes()
        if self.requests is not None or self.duration is not None:  # the file's end would cut them short
            content |= {"requests": self.requests, "duration": self.duration, "min_requests": None}
        if self.seed is not None:
            content["seed"] = self.seed
        is_new_schedule = (self.requests, self.duration, self.seed) != (None, None, None)
        if is_new_schedule and content.get("exact_rate") is None:  # there is no stored schedule left to repeat
            content["exact_rate"] = True
        if self.slo is not None:
            _set_for_all_classes(content, "slo", parse_slo(self.slo))
        if sizes.input_len:
            _set_for_all_classes(content, "prompt_tokens", sizes.input_len)
        if sizes.output_len:
            _set_for_all_classes(content, "output_tokens", sizes.output_len)
        settings = []
        for entry in self.settings:
            setting = as_text(entry)
            key, value = split_assignment(entry, f"--set {setting}: write KEY=VALUE, like arrival.cv=3")
            # A lone comma is no YAML value, but it is how one writes trace.decimal.
            if isinstance(value, str) and value not in (",", "."):
                value = parse_yaml(value, f"--set {setting}")
            settings.append((_split_key(key), value, setting))
        self._apply_settings(content, settings)

    def _apply_settings(self, content: dict[str, Any], settings: list[tuple[list[str], object, str]]) -> None:
        """A curve for a workload with classes is shared among them, in the proportions of their rates."""
        is_shared = any(path[:1] == ["arrival"] and _gives_curve(path, value) for path, value, _ in settings)
        shares = class_shares(content) if is_shared else {}
        if shares:
            content["classes"] = classes = list(content["classes"])
            for index in shares:
                classes[index] = {"arrival": content.get("arrival")} | classes[index]
            places = [["classes", str(classes[index].get("name", index))] for index in shares]
            settings = [
                ([*place, *path], value, setting)
                for path, value, setting in settings
                for place in (places if path[:1] == ["arrival"] else [[]])
            ]
        for path, value, setting in settings:
            if _gives_curve(path, value):
                self._clear_for_curve(content, path[: path.index("arrival")], setting)
        for path, value, setting in settings:
            _assign(content, path, value, setting)
        for index, share in shares.items():
            with suppress(LookupError, TypeError, ValueError):  # another setting has replaced the class
                content["classes"][index]["arrival"] = arrival = dict(content["classes"][index]["arrival"])
                take_share(arrival, share)

    def _clear_for_curve(self, content: dict[str, object], place: list[str], setting: str) -> None:
        """The file's rate would rescale a new curve, and its end would cut it short."""
        if self.requests is None and self.duration is None:
            content |= dict.fromkeys(("requests", "duration", "min_requests"))
        if place:
            _assign(content, [*place, "requests"], None, setting)
        for key in ("rate", "scale"):
            _assign(content, [*place, "arrival", key], None, setting)

    def apply_load(self, workload: Workload) -> Workload:
        concurrency = self._sizes().concurrency
        if self.rate is None:
            return workload.at_concurrency(concurrency) if concurrency else workload
        workload = with_rate(workload, self.rate)
        return workload.model_copy(update={"max_concurrency": concurrency}) if concurrency else workload

    def _sizes(self) -> _Sizes:
        given = {name: getattr(self, name) for name in _Sizes.model_fields}
        for name, value in given.items():
            validate(_Sizes, {name: value}, "", field_name=f"--{name.replace('_', '-')}")
        return _Sizes(**given)


def with_rate(workload: Workload, rate: str | float) -> Workload:
    if not is_offline(rate):
        try:
            return workload.at_rate(parse_rate(rate))
        except ValueError as error:
            raise BadInput(f"--rate: {error}") from error
    offline = workload.with_classes(lambda _: {"arrival": Arrival(process="offline")})
    if not all(workload.requests or traffic.requests or traffic.trace for traffic in workload.all_classes()):
        raise BadInput("--rate inf: offline arrivals need a count; add one like --requests 500")
    return offline


def class_sections(content: dict[str, object]) -> list[dict[str, object]]:
    """The entries of `classes` in a file that has not been validated yet."""
    classes = content.get("classes")
    return [section for section in classes if isinstance(section, dict)] if isinstance(classes, list) else []


def is_offline(rate: str | float | None) -> bool:
    """As in vllm bench serve, where no rate is an infinite one."""
    return rate is None or str(rate).strip().lower() in ("inf", "infinity")


def _set_for_all_classes(content: dict[str, object], key: str, value: object) -> None:
    content[key] = value
    for section in class_sections(content):
        section.pop(key, None)


def parse_slo(given: object) -> Mapping[str, object] | None:
    if isinstance(given, Mapping):
        validate(Slo, dict(given), "--slo")
        return dict(given)
    text = as_text(given)
    if text.strip().lower() == "none":
        return None
    pairs = [re.split("[:=]", part, maxsplit=1) for part in text.split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise BadInput(f"--slo {text}: write limits like ttft:500ms,tpot:50ms or p99_ttft:1s, or none")
    limits = {name.strip().lower(): limit for name, limit in pairs}
    if len(limits) < len(pairs):
        raise BadInput(f"--slo {text}: a limit is repeated; keep one")
    validate(Slo, limits, "--slo")
    return limits


def _gives_curve(path: list[str], value: object) -> bool:
    is_whole = path[-1:] == ["arrival"] and isinstance(value, dict) and "rates" in value
    return is_whole or (path[-2:] == ["arrival", "rates"] and value is not None)


def _split_key(key: str) -> list[str]:
    """Dots separate the parts, except within a percentile such as `slo.p99.9_ttft`."""
    return re.findall(r"p\d+\.\d+_\w+|[^.]+", key.strip())


def _assign(section: Any, path: list[str], value: object, setting: str) -> None:
    name, rest = path[0], path[1:]
    key: Any = _index_of(name, section, setting) if isinstance(section, list) else name
    if not rest:
        section[key] = value
        return
    inner = section[key] if isinstance(section, list) else section.get(key)
    if not isinstance(inner, dict | list):
        inner = {_SHORTHANDS[name]: inner} if inner is not None and name in _SHORTHANDS else {}
    section[key] = inner = inner.copy()  # it may be a YAML alias, which other sections share
    _assign(inner, rest, value, setting)
    if name == "arrival" and isinstance(inner, dict):
        _follow_process(inner, rest[0])


def _index_of(name: str, items: list[object], setting: str) -> int:
    names = [str(item.get("name")) if isinstance(item, dict) else None for item in items]
    if name in names:
        return names.index(name)
    if name.isdecimal() and int(name) < len(items):
        return int(name)
    raise BadInput(f"--set {setting}: the list has no entry {name}; give a class's name, or a number from 0")


def _follow_process(arrival: dict[str, object], changed: str) -> None:
    """Setting `cv` makes the process gamma, and a new process drops the keys of the old one."""
    process = arrival["process"] if changed == "process" else IMPLIED_PROCESS.get(changed)
    if process == "gamma" and changed != "process" and arrival.get("rates"):
        process = "curve"
    if isinstance(process, str) and process in PROCESS_KEYS:
        alternatives = {"cv": "burstiness", "burstiness": "cv"}
        kept = set(re.split("[ |]", " ".join(PROCESS_KEYS[process]))) - {alternatives.get(changed)}
        for key in set(arrival) - kept:
            del arrival[key]
        arrival["process"] = process
