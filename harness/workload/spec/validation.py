"""Turns pydantic's errors into one message with the file, the field and the fix."""

from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from cbench.harness.errors import BadInput
from cbench.harness.formatting import suggestion
from cbench.harness.metrics import REQUEST_LIMITS
from cbench.harness.workload.spec.slo import Slo, UnknownSloKey, limit_metric

Model = TypeVar("Model", bound=BaseModel)


def validate(model: type[Model], content: Any, source: str, field_name: str | None = None) -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        field, problem = explain(model, error)
        raise BadInput(": ".join(filter(None, [source, field_name or field, problem]))) from error


def explain(model: type[BaseModel], error: ValidationError) -> tuple[str, str]:
    """The field and its problem. A misspelt key comes first, since it also makes the right one go missing."""
    first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    path = [str(part) for part in first["loc"] if part != "[key]"]
    if path[-1:] == ["value"] and first["type"] != "extra_forbidden":  # the long form of a plain number
        path.pop()
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, UnknownSloKey):
        path.append(cause.key)
    return ".".join(path), _problem(model, first)


_OR_INSTEAD: dict[tuple[int | str, ...], str] = {
    ("trace", "path"): ". The keys under trace change only a trace; other sessions are set under turns",
    ("turns", "count"): ". A trace's own sessions are changed under trace, as with trace.max_prompt",
}


_SAMPLING = ("temperature", "top_p", "top_k", "stop", "response_format", "reasoning_effort", "chat_template_kwargs")
_KEYS_OF_APIS = {name: f"extra_body.{name}" for name in _SAMPLING} | {"max_tokens": "output_tokens"}
_KEYS_OF_APIS |= dict.fromkeys(("lora", "lora_modules", "adapter", "adapters"), "model")


def _problem(model: type[BaseModel], details: ErrorDetails) -> str:
    given, context = repr(details["input"])[:60], details.get("ctx", {})
    match details["type"]:
        case "extra_forbidden":
            return _unknown_key(model, details["loc"])
        case "value_error":
            return str(context["error"])
        case "missing":
            return f"is missing; add it{_OR_INSTEAD.get(details['loc'][-2:], '')}"
        case "literal_error":
            choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            return f"{given} is not known; {suggestion(str(details['input']), choices)}"
        case "model_type" | "dict_type":
            section = _section_at(model, details["loc"])
            example = "temperature" if details["loc"][-1:] == ("extra_body",) else None
            example = example or (REQUEST_LIMITS[0] if section is Slo else next(iter(section.model_fields)))
            return f"must be keys with values, like {{{example}: ...}}, not {given}"
        case "less_than_equal":
            return f"must be at most {context['le']:,.10g}, not {given}"
        case "greater_than_equal":
            return f"must be at least {context['ge']:,.10g}, not {given}"
    return f"{details['msg'].replace('Input should', 'must').split(', unable')[0]}, not {given}"


def _unknown_key(model: type[BaseModel], path: tuple[int | str, ...]) -> str:
    section, key = _section_at(model, path[:-1]), str(path[-1])
    if "extra_body" in section.model_fields and key in _KEYS_OF_APIS:
        return f"unknown key; did you mean {_KEYS_OF_APIS[key]}?"
    for name in section.model_fields:
        inner = _section_in(section.model_fields[name].annotation)
        if inner and (key in inner.model_fields or (inner is Slo and limit_metric(key) in REQUEST_LIMITS)):
            return f"unknown key; did you mean {name}.{key}?"
    return f"unknown key; {suggestion(key, section.model_fields)}"


def _section_at(model: type[BaseModel], path: tuple[int | str, ...]) -> type[BaseModel]:
    for part in path:
        if part in model.model_fields:
            model = _section_in(model.model_fields[str(part)].annotation) or model
    return model


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)
