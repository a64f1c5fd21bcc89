"""Text to tokens and back, with the checkpoint's chat template."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import NoReturn, Protocol

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers.decoders import DecodeStream

from cbench.engine.checkpoint import Checkpoint, read_json
from cbench.engine.core.errors import OptionError

Message = Mapping[str, object]

_CONTEXT_TOKENS = 4  # of the prompt: some tokenizers decode a token differently at the start of a text
_MAX_USUAL_BYTES_PER_TOKEN = 6
_NO_EFFECT = "so it would have no effect; remove it from the request or its chat_template_kwargs"
_PIECE_CHARS = 1 << 14
_MAX_TOKENS_PER_CUT = 16  # what cutting a text in two may add to its count


class Tokenizer(Protocol):
    special_ids: frozenset[int]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def decode_stream(self, prompt: Sequence[int]) -> Callable[[int], str | None]:
        """A function from each next token to its text, or to None while a character is incomplete."""

    def apply_chat_template(
        self, messages: Sequence[Message], variables: Mapping[str, object], *, add_generation_prompt: bool = True
    ) -> str:
        """Raises ValueError where the template fails, or would ignore one of the variables."""


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.folder and (Path(checkpoint.folder) / "tokenizer.json").exists():
        return CheckpointTokenizer(Path(checkpoint.folder))
    return ByteTokenizer(checkpoint.shape.vocab)


def is_far_too_long(tokenizer: Tokenizer, text: str, max_tokens: int) -> bool:
    """Tokenizing takes seconds and 200 MB for each megabyte, so a very long text is counted only up to the limit."""
    if len(text.encode()) <= max_tokens * _MAX_USUAL_BYTES_PER_TOKEN:
        return False
    count = 0
    for start in range(0, len(text), _PIECE_CHARS):
        piece = text[start : start + _PIECE_CHARS]
        count += len(tokenizer.encode(piece, add_special_tokens=False)) - _MAX_TOKENS_PER_CUT
        if count > max_tokens:
            return True
    return False


class ByteTokenizer:
    """For a model with no tokenizer: a prompt's bytes are its tokens, and a response spells out its token ids."""

    def __init__(self, vocab_size: int) -> None:
        self.special_ids: frozenset[int] = frozenset()
        self._vocab_size = vocab_size

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return [byte % self._vocab_size for byte in text.encode()]

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(f" {token}" for token in tokens)

    def decode_stream(self, prompt: Sequence[int]) -> Callable[[int], str | None]:
        return " {}".format

    def apply_chat_template(
        self, messages: Sequence[Message], variables: Mapping[str, object], *, add_generation_prompt: bool = True
    ) -> str:
        if variables:
            raise ValueError(f"the model has no chat template to use {', '.join(variables)}, {_NO_EFFECT}")
        return "\n".join(str(message["content"]) for message in messages)


class CheckpointTokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise OptionError(f"{folder / 'tokenizer.json'} cannot be read: {error}") from error
        # Training scripts leave these in the file, and each would change a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if isinstance(self._tokenizer.model, tokenizers.models.BPE):
            self._tokenizer.model.dropout = None
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

        config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        template_file = folder / "chat_template.jinja"
        sources = template_file.read_text("utf-8-sig") if template_file.exists() else config.get("chat_template")
        if not isinstance(sources, list):
            sources = [{"name": "default", "template": sources}] if sources else []
        self._templates = {source["name"]: ChatTemplate(source["template"]) for source in sources}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, this releases the GIL and computes no offsets.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False)

    def decode_stream(self, prompt: Sequence[int]) -> Callable[[int], str | None]:
        context = list(prompt[-_CONTEXT_TOKENS:])
        if self.decode(context).endswith("\ufffd"):  # DecodeStream would emit the prompt's own text
            context = []
        return partial(DecodeStream(ids=context, skip_special_tokens=False).step, self._tokenizer)

    def apply_chat_template(
        self, messages: Sequence[Message], variables: Mapping[str, object], *, add_generation_prompt: bool = True
    ) -> str:
        name = "tool_use" if "tools" in variables and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise ValueError("the model has no chat template; use /v1/completions")
        template = self._templates[name]
        # As in transformers, `tools` and `documents` are defined even when there are none.
        defaults = {"tools": None, "documents": None, "add_generation_prompt": add_generation_prompt}
        try:
            unused = sorted(variables.keys() - template.variables) if variables else []
            text = template.compiled.render({**self._special_tokens, **defaults, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template failed on these messages: {error}") from error
        if unused:
            raise ValueError(f"the chat template does not use {', '.join(unused)}, {_NO_EFFECT}")
        return text


class ChatTemplate:
    """Compiled on first use, so that a broken template does not stop /v1/completions."""

    def __init__(self, source: str) -> None:
        self._source = source

    @cached_property
    def compiled(self) -> jinja2.Template:
        return _environment().from_string(self._source)

    @cached_property
    def variables(self) -> set[str]:
        return jinja2.meta.find_undeclared_variables(_environment().parse(self._source))


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's tokens for training. Its body is rendered as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    """What Hugging Face chat templates expect. They come with the checkpoint, so they run in a sandbox."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals |= {
        "raise_exception": raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    return environment
