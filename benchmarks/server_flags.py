"""Checks every flag and value that cbench can print for vLLM and SGLang against the sources in their wheels.

    python -m benchmarks.server_flags [--vllm WHEEL] [--sglang WHEEL]

A wheel that is not given is downloaded with pip, at the version that is simulated. Neither is installed or imported:
their sources are parsed. It exits with 1 if a flag is missing, takes no such value, or cannot be checked.
"""

import argparse
import ast
import json
import operator
import re
import shlex
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks.common import print_table
from cbench.engine.sim.model.runtimes import RUNTIMES
from cbench.harness.options.serve_command import PROGRAMS
from cbench.harness.options.server_flags import SERVER_FLAGS

# The values to try where a flag takes its option's own: the edges of what cbench can print, and a usual one.
_VALUES: dict[str, list[Any]] = {
    "tp": [2, 8],
    **{name: [2, 64] for name in ("dp", "ep", "nodes", "local_ranks", "first_rank", "verified_tokens", "draft_steps")},
    "node": [0, 7],
    **{name: [1, 1500] for name in ("host_gib", "host_gb")},
    "pool": ["prefill", "decode"],
    "all_to_all_mode": ["normal", "low_latency"],
    "transfer_port": [8998],
    **{name: ["node-0"] for name in ("head", "head_of_ranks")},
    "dtype": ["bfloat16", "float16", "float32"],
    "max_context": [2, 131_072],
    "gpu_memory_utilization": [0.001, 0.98, 1.0],
    "cache_bytes": [1 << 36],
    "kv_tokens": [16, 1 << 26],
    "token_budget": [1, 1 << 20],
    "prefill_chunk": [1, 2048],
    "max_seqs": [1, 1 << 14],
    "max_queue": [0, 1000],
}
_OWN_VALUES: dict[str, dict[str, list[Any]]] = {
    "vllm": {
        "all_to_all": ["deepep_high_throughput", "deepep_low_latency", "mori"],
        "spare_experts": ['{"num_redundant_experts":32}'],
        "speculation": [
            '{"method":"ngram","prompt_lookup_max":4,"num_speculative_tokens":3}',
            '{"method":"mtp","num_speculative_tokens":1}',
            '{"method":"eagle3","model":"EAGLE_HEAD","num_speculative_tokens":3}',
        ],
        "kv_transfer": [
            f'{{"kv_connector":"NixlConnector","kv_role":"kv_{role}"}}' for role in ("producer", "consumer")
        ],
    },
    "sglang": {"all_to_all": ["deepep", "mori"], "spare_experts": [32], "kv_transfer": ["nixl", "mori"]},
}
_BOUNDS = {"gt": operator.gt, "ge": operator.ge, "lt": operator.lt, "le": operator.le}
_SOURCES = {
    "vllm": (
        *("vllm/engine/arg_utils.py", "vllm/entrypoints/common/cli_args.py", "vllm/config/*.py"),
        "vllm/model_executor/layers/quantization/__init__.py",
    ),
    "sglang": ("sglang/srt/server_args.py", "sglang/srt/arg_groups/fields/*.py", "sglang/srt/arg_groups/choices.py"),
}
_VARIABLES = {"vllm": "vllm/envs.py", "sglang": "sglang/srt/environ.py"}


@dataclass
class Flag:
    types: set[str]  # the names in its annotation, such as bool or int
    choices: set[str] = field(default_factory=set)
    bounds: dict[str, float] = field(default_factory=dict)
    keys: dict[str, "Flag"] = field(default_factory=dict)  # of a flag that takes JSON

    def problem(self, value: str | None) -> str | None:
        if value is None:
            return None if "bool" in self.types else "it needs a value"
        if self.keys:
            given = json.loads(value).items()
            problems = (self.keys[key].problem(str(v)) if key in self.keys else f"it has no {key}" for key, v in given)
            return next(filter(None, problems), None)
        if self.choices:
            return None if value in self.choices else f"it takes {', '.join(sorted(self.choices))}"
        if "str" in self.types:
            return None
        if not self.types & {"int", "float"}:
            return "it takes no value" if "bool" in self.types else "its values could not be read"
        try:
            number = float(value) if "float" in self.types else int(value)
        except ValueError:
            return f"it takes {'a number' if 'float' in self.types else 'a whole number'}"
        broken = [f"{name}={bound}" for name, bound in self.bounds.items() if not _BOUNDS[name](number, bound)]
        return f"it has the bound {broken[0]}" if broken else None


class Sources:
    """The files of a wheel that declare its flags."""

    def __init__(self, wheel: Path, patterns: tuple[str, ...]) -> None:
        with zipfile.ZipFile(wheel) as archive:
            names = [name for name in archive.namelist() if any(fnmatch(name, pattern) for pattern in patterns)]
            self.modules = {name: ast.parse(archive.read(name)) for name in names}
        top = [node for module in self.modules.values() for node in module.body]
        self._constants = {_target(node): node.value for node in top if isinstance(node, ast.Assign | ast.AnnAssign)}
        self.fields = {
            (node.name, _target(member)): member
            for node in top
            if isinstance(node, ast.ClassDef)
            for member in node.body
            if isinstance(member, ast.AnnAssign)
        }

    def expanded(self, node: ast.AST | None) -> Iterator[ast.AST]:
        """Every node below this one, and below the constants and type aliases that it names."""
        for child in ast.walk(node) if node else ():
            yield child
            if isinstance(child, ast.Name) and child.id in self._constants:
                yield from self.expanded(self._constants[child.id])

    def strings(self, node: ast.AST | None) -> set[str]:
        return {n.value for n in self.expanded(node) if isinstance(n, ast.Constant) and isinstance(n.value, str)}

    def flag(self, annotation: ast.AST, declaration: ast.AST | None) -> Flag:
        """`declaration` is the call that may give it bounds or choices."""
        nodes = list(self.expanded(annotation))
        literals = [n for n in nodes if isinstance(n, ast.Subscript) and ast.unparse(n.value).endswith("Literal")]
        choices = {text for node in [*literals, _keyword(declaration, "choices")] for text in self.strings(node)}
        limits = {name: _keyword(declaration, name) for name in _BOUNDS}
        bounds = {name: ast.literal_eval(node) for name, node in limits.items() if isinstance(node, ast.Constant)}
        return Flag({node.id for node in nodes if isinstance(node, ast.Name)}, choices, bounds)


def _target(node: ast.Assign | ast.AnnAssign) -> str:
    return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)


def _keyword(call: ast.AST | None, name: str) -> ast.expr | None:
    return next((word.value for word in getattr(call, "keywords", ()) if word.arg == name), None)


def vllm_flags(sources: Sources) -> dict[str, Flag]:
    """It writes `add_argument("--flag", **cache_kwargs["field"])`, where `cache_kwargs = get_kwargs(CacheConfig)`."""
    nodes = [node for name, module in sources.modules.items() if "/config/" not in name for node in ast.walk(module)]
    classes = {
        _target(node): ast.unparse(node.value.args[0])
        for node in nodes
        if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("get_kwargs(")
        if isinstance(node.value, ast.Call)
    }
    flags = {}
    for call in nodes:
        if not (isinstance(call, ast.Call) and ast.unparse(call.func).endswith("add_argument")):
            continue
        lookups = [n for word in call.keywords if not word.arg for n in ast.walk(word) if isinstance(n, ast.Subscript)]
        keys = [(classes.get(ast.unparse(n.value), ""), ast.unparse(n.slice).strip("'")) for n in lookups]
        declared = next((sources.fields[key] for key in keys if key in sources.fields), None)
        if declared:
            flag = sources.flag(declared.annotation, declared.value)
            members = ((key, node) for (owner, key), node in sources.fields.items() if owner in flag.types)
            flag.keys = {key: sources.flag(node.annotation, node.value) for key, node in members}
        else:  # it is written out, with a type or as a switch
            kind = _keyword(call, "type")
            flag = Flag({ast.unparse(kind)} if kind else {"bool"} if _keyword(call, "action") else set())
        for name in (text for argument in call.args for text in sources.strings(argument)):
            flags[name] = flag
            if "bool" in flag.types:
                flags[name.replace("--", "--no-", 1)] = flag
    return flags


def sglang_flags(sources: Sources) -> dict[str, Flag]:
    """Each field written as `name: A[type, Arg(...)]` is a flag, unless that says `no_cli`."""
    flags: dict[str, Flag] = {}
    for (_, name), declared in sources.fields.items():
        annotation = declared.annotation
        if isinstance(annotation, ast.Subscript) and isinstance(annotation.slice, ast.Tuple):
            kind, about, *_ = annotation.slice.elts
            if ast.unparse(annotation.value) == "A" and not _keyword(about, "no_cli"):
                names = sources.strings(_keyword(about, "cli_name")) or {"--" + name.replace("_", "-")}
                flags |= dict.fromkeys(names | sources.strings(_keyword(about, "aliases")), sources.flag(kind, about))
    return flags


def printed_flags(server: str) -> list[tuple[str, str | None]]:
    """Each flag that cbench can print for that server, with a value if it takes one."""
    texts, values = [f"{PROGRAMS[server]} MODEL"], _VALUES | _OWN_VALUES[server]
    for key, text in SERVER_FLAGS[server].items():
        if text.startswith("--"):
            texts += [text.format(shlex.quote(str(value))) for value in values[key]] if "{}" in text else [text]
    words = shlex.split(" ".join(texts))
    return [
        (word, None if after.startswith("--") else after)
        for word, after in zip(words, [*words[1:], "--"], strict=True)
        if word.startswith("--")
    ]


def check(server: str, wheel: Path) -> list[tuple[str, str | None]]:
    """Each flag with its value, and what is wrong with it."""
    flags = {"vllm": vllm_flags, "sglang": sglang_flags}[server](Sources(wheel, _SOURCES[server]))

    def problem(name: str, value: str | None) -> str | None:
        if name not in flags:
            return "there is no such flag"
        return None if value == "MODEL" else flags[name].problem(value)

    results = [(f"{name} {value or ''}".strip(), problem(name, value)) for name, value in printed_flags(server)]
    declared = Sources(wheel, (_VARIABLES[server],))
    variables = [text.partition("=")[0] for text in SERVER_FLAGS[server].values() if text[:1].isupper()]
    words = {word for module in declared.modules.values() for word in re.findall(r"\w+", ast.unparse(module))}
    return results + [(name, None if name in words else "there is no such environment variable") for name in variables]


def _download(server: str, folder: Path) -> Path:
    wanted = f"{server}=={RUNTIMES[server].version}.*"
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:", "--python-version", "3.12"]
    subprocess.run([*pip, "--quiet", "--dest", str(folder), wanted], check=True)
    return next(folder.glob(f"{server}-*.whl"))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for server in _SOURCES:
        parser.add_argument(f"--{server}", type=Path, metavar="WHEEL")
    wheels, rows = vars(parser.parse_args(arguments)), []
    with tempfile.TemporaryDirectory() as folder:
        for server in _SOURCES:
            try:
                wheel = wheels[server] or _download(server, Path(folder))
                rows += [["-".join(wheel.name.split("-")[:2]), *result] for result in check(server, wheel)]
            except (OSError, zipfile.BadZipFile, subprocess.CalledProcessError) as error:
                parser.error(f"--{server}: {error}")
    print_table(["wheel", "flag", "result"], [[*row[:2], row[2] or "ok"] for row in rows])
    failed = sum(row[2] is not None for row in rows)
    print(f"{len(rows) - failed} of {len(rows)} are right.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
