"""Text to tokens and back, with the checkpoint's chat template."""

import json
from datetime import datetime
from pathlib import Path
from typing import NoReturn, Protocol

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cbench.engine.checkpoint import Checkpoint, read_json
from cbench.engine.core.errors import OptionError


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """Raises ValueError for messages that the template refuses."""

    def decode(self, tokens: list[int]) -> str: ...


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.folder and (Path(checkpoint.folder) / "tokenizer.json").exists():
        return CheckpointTokenizer(Path(checkpoint.folder))
    return StandInTokenizer(checkpoint.shape.vocab)


class StandInTokenizer:
    """For a model that has none: a prompt's bytes are its tokens, and a reply spells out its token ids."""

    def __init__(self, vocab: int) -> None:
        self._vocab = vocab

    def encode(self, text: str) -> list[int]:
        return [byte % self._vocab for byte in text.encode()]

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        return self.encode("\n".join(message["content"] for message in messages))

    def decode(self, tokens: list[int]) -> str:
        return "".join(f" {token}" for token in tokens)


class CheckpointTokenizer:
    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "tokenizer_config.json")
        template_file = folder / "chat_template.jinja"
        source = template_file.read_text("utf-8") if template_file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = next((named["template"] for named in source if named["name"] == "default"), None)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise OptionError(f"{folder / 'tokenizer.json'} cannot be read: {error}") from error
        self._tokenizer.no_truncation()
        self._template_source = source
        self._template: jinja2.Template | None = None
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        # Unlike `encode`, this lets other threads run.
        return list(self._tokenizer.encode_batch([text], add_special_tokens=add_special)[0].ids)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self._template_source:
            raise ValueError("the model has no chat template; use /v1/completions")
        try:
            self._template = self._template or _environment().from_string(self._template_source)
            text = self._template.render(messages=messages, add_generation_prompt=True, **self._special)
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template refuses them: {error}") from error
        return self.encode(text, add_special=False)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def _environment() -> jinja2.Environment:
    """What Hugging Face chat templates expect. They come with the checkpoint, so they run in a sandbox."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
    environment.globals |= {
        "raise_exception": raise_exception,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return environment
