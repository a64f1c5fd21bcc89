"""Reads a class's models, tools, schema and images into the plain data that its requests are made from."""

import json
from pathlib import Path
from typing import Any

from cbench.harness.errors import BadInput
from cbench.harness.formatting import suggestion
from cbench.harness.workload.requests import TOOL_CHOICES, Extras
from cbench.harness.workload.schedule.seed import Seed
from cbench.harness.workload.spec.workload import TrafficClass
from cbench.harness.workload.traces.encoding import open_text

_MAX_FILE_CHARACTERS = 1 << 24
_PARAMETERS = ("parameters", "input_schema", "inputSchema")  # OpenAI's name, Anthropic's and MCP's
_OTHER_KEYS = ("type", "name", "description", "strict", "title", "annotations", "cache_control")


def class_extras(traffic: TrafficClass, seed: Seed) -> Extras:
    tools, images = _tools(traffic.tools) if traffic.tools else (), traffic.images
    choices = [*TOOL_CHOICES, *(tool["name"] for tool in tools if tool["type"] == "function")]
    if traffic.tool_choice and traffic.tool_choice not in choices:
        raise BadInput(f"tool_choice {traffic.tool_choice} is not known; {suggestion(traffic.tool_choice, choices)}")
    model = (traffic.extra_body or {}).get("model")
    return Extras(
        seed=seed,
        models=(model,) if isinstance(model, str) else tuple(traffic.model or ()),
        is_round_robin=traffic.model_order == "round-robin",
        extra_body=traffic.extra_body or {},
        tools=tools,
        tool_choice=traffic.tool_choice,
        json_schema=None if traffic.json_schema is None else _json_schema(traffic.json_schema),
        image_counts=(images.count.min, images.count.max) if images else (0, 0),
        image_sizes=images.weights if images else {},
        batch_size=traffic.batch_size or 1,
        reasoning=traffic.reasoning or 0.0,
    )


def _tools(given: str | list[dict[str, Any]]) -> tuple[dict[str, Any], ...]:
    """They may be written for any API, and a file may be a whole request, or an MCP server's list."""
    where, tools = (given, _read_json(given)) if isinstance(given, str) else ("tools", given)
    tools = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
    if not (isinstance(tools, list) and tools):
        raise BadInput(f"{where} must hold a list of tools")
    return tuple(_tool(tool, f"{where}: tool {number}") for number, tool in enumerate(tools, 1))


def _tool(given: object, where: str) -> dict[str, Any]:
    """A tool that is no function, such as a server's own search, stays as it is."""
    tool = given if isinstance(given, dict) else {}
    if tool.get("type", "function") != "function" and "input_schema" not in tool:
        return tool
    tool = tool["function"] if isinstance(tool.get("function"), dict) else tool
    if not isinstance(tool.get("name"), str):
        raise BadInput(f"{where} has no name; write it like {{name: search, description: ..., parameters: {{...}}}}")
    if tool.keys().isdisjoint(_PARAMETERS) and (unknown := [key for key in tool if key not in _OTHER_KEYS]):
        raise BadInput(
            f"{where} has no parameters, and {unknown[0]} is not known; {suggestion(str(unknown[0]), _PARAMETERS)}"
        )
    parameters = next((tool[key] for key in _PARAMETERS if tool.get(key)), {"type": "object", "properties": {}})
    kept = {key: tool[key] for key in ("name", "description", "strict") if tool.get(key) is not None}
    return {"type": "function", **kept, "parameters": parameters}


def _json_schema(given: str | dict[str, Any]) -> dict[str, Any]:
    """A bare schema, or one as any API wraps it."""
    schema = _read_json(given) if isinstance(given, str) else given
    if not isinstance(schema, dict):
        raise BadInput(f"{given} must hold a JSON schema, which is an object")
    schema = schema["json_schema"] if isinstance(schema.get("json_schema"), dict) else schema
    if not isinstance(schema.get("schema"), dict):
        return {"name": "response", "schema": schema}
    return {"name": "response"} | {key: value for key, value in schema.items() if key != "type"}


def _read_json(path: str) -> Any:
    with open_text(Path(path)) as file:
        text = file.read(_MAX_FILE_CHARACTERS + 1)
    if len(text) > _MAX_FILE_CHARACTERS:
        raise BadInput(f"{path} is longer than {_MAX_FILE_CHARACTERS:,} characters")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON: {error}") from error
