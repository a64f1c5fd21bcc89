"""YAML without its traps: `on` and `1:30` stay text, `1e3` is a number, and repeated keys and bombs are refused."""

import re
from typing import Any, ClassVar

import yaml

from cbench.harness.errors import BadInput

MAX_CHARACTERS = 100_000
MAX_VALUES = 50_000
MAX_DEPTH = 20

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,40})",
    "float": r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{kind}", re.compile(f"(?:{pattern})$")) for kind, pattern in _SCALARS.items()]
    }

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        if self.flow_level > MAX_DEPTH:
            raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
        super().fetch_flow_collection_start(token_class)


def parse_yaml(text: str, source: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise BadInput(f"{source} is longer than {MAX_CHARACTERS:,} characters; put long lists of lengths in a trace")
    try:
        loader = _Loader(text.replace("\xa0", " "))
        root = loader.get_single_node()
        if root is not None:
            _check(root)
        return root and loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "; indent with spaces" if "\\t" in str(error.problem) else ""
        raise BadInput(f"{source}{line}: not valid YAML: {error.problem}{fix}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BadInput(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from error


def _check(root: yaml.Node) -> None:
    """Walks the document as it would be with its aliases expanded."""
    pending, values = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH or (values := values + 1) > MAX_VALUES:
            raise ValueError(f"with aliases expanded it has over {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, child in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise yaml.MarkedYAMLError(problem="a key must be a plain name", problem_mark=key.start_mark)
                if key.value in seen:
                    problem = f"the key {key.value} is repeated; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                pending.append((child, depth + 1))


class _Dumper(yaml.SafeDumper):
    """Quotes what either this reader or another would take for a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(f"(?:{_SCALARS['float']})$"), list("-+.0123456789"))


def dump_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=110)
