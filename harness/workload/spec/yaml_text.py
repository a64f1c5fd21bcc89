"""Reads and writes YAML 1.2, in which `on` and `1:30` are text and `1e3` is a number."""

import io
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from cbench.harness.errors import BadInput

MAX_VALUES = 50_000
MAX_DEPTH = 20
_YAML_1_1_BOOLEANS = ("on", "off", "yes", "no", "y", "n")


class _Constructor(SafeConstructor):
    """Keeps a name like 2025-03-04 as text."""


class _Representer(SafeRepresenter):
    """Writes no aliases, and quotes what PyYAML would take for a boolean."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: Any) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "'" if data.lower() in _YAML_1_1_BOOLEANS else None)


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
_Representer.add_representer(str, _Representer.represent_str)


def parse_yaml(text: str, source: str, max_values: int = MAX_VALUES) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.max_depth = _Constructor, MAX_DEPTH
    try:
        root = yaml.compose(text.replace("\xa0", " "))  # text pasted from a web page has no-break spaces
        if root is None:
            return None
        _check_expanded_size(root, max_values)
        return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{source}{line}: not valid YAML: {_problem(error)}") from error
    except (YAMLError, ValueError, TypeError, KeyError) as error:
        raise BadInput(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from error


def dump_yaml(content: object) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.width, yaml.sort_base_mapping_type_on_output = _Representer, 110, False  # type: ignore[assignment]
    yaml.dump(content, text)
    return text.getvalue()


def _problem(error: MarkedYAMLError) -> str:
    problem = str(error.problem)
    if isinstance(error, MaxDepthExceededError):
        return f"it nests deeper than {MAX_DEPTH} levels"
    if isinstance(error, DuplicateKeyError):
        key = problem.split('"')[1]
        return f"the key {key} is repeated; keep one"
    return f"{problem}; indent with spaces" if "\\t" in problem else problem


def _check_expanded_size(root: Node, max_values: int) -> None:
    """Walks the document as it would be with its aliases expanded, to refuse a YAML bomb."""
    pending, num_values = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        num_values += 1
        if depth > MAX_DEPTH or num_values > max_values:
            raise ValueError(f"with aliases expanded it has over {max_values:,} values or {MAX_DEPTH} levels")
        if isinstance(node, SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, MappingNode):
            if any(isinstance(key, SequenceNode | MappingNode) for key, _ in node.value):
                raise ValueError(f"a key near line {node.start_mark.line + 1} is not a plain name")
            pending += [(child, depth + 1) for _, child in node.value]
