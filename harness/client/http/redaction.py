"""Keeps secrets out of everything that is stored or printed.

Any text that a server or a child process produced passes `Redactor.redact` whole, before it is shortened or written.
"""

import html
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

PLACEHOLDER = "[hidden]"
_MIN_SECRET_CHARS = 4  # shorter values would match ordinary words and numbers
_MIN_BASE64_CHARS = 8
_SECRET_NAME = re.compile("keys?$|token$|secret|password|passwd|credential|auth", re.IGNORECASE)


@dataclass(frozen=True)
class Redactor:
    secrets: tuple[str, ...] = field(default=(), repr=False)

    def redact(self, text: str) -> str:
        """Hides each secret, whether it is plain, percent-encoded, escaped for JSON or HTML, in hex or in base64."""
        return self._pattern.sub(PLACEHOLDER, text) if self._pattern else text

    @cached_property
    def _pattern(self) -> re.Pattern[str] | None:
        secrets = {secret for secret in self.secrets if len(secret) >= _MIN_SECRET_CHARS}
        spellings = {spelling for secret in secrets for spelling in (secret, *_binary_encodings(secret))}
        longest_first = sorted(spellings, key=len, reverse=True)
        alternatives = ["".join(map(_any_escape, spelling)) for spelling in longest_first]
        return re.compile("|".join(alternatives), re.IGNORECASE) if alternatives else None


def secrets_in_json(value: object, is_secret: bool = False) -> Iterator[str]:
    """The strings at any depth under a key whose name suggests a secret."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from secrets_in_json(inner, is_secret or _is_secret_name(str(name)))
    elif isinstance(value, list):
        for inner in value:
            yield from secrets_in_json(inner, is_secret)
    elif isinstance(value, str) and is_secret:
        yield value


def secrets_in_command(words: Sequence[str]) -> list[str]:
    """The values in `--api-key A B`, `--api-key=A` and `HF_TOKEN=A`, also inside a quoted `sh -c` script."""
    found, follows_secret_flag = [], False
    for word in _split_scripts(words):
        name, equals, value = word.partition("=")
        if equals and _is_secret_name(name):
            found.append(value.strip("'\""))
        elif follows_secret_flag and not word.startswith("--"):
            found.append(word)
            continue
        follows_secret_flag = word.startswith("-") and not equals and _is_secret_name(word)
    return found


def _split_scripts(words: Sequence[str]) -> Iterable[str]:
    return (part.strip("'\";") for word in words for part in word.split())


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def _binary_encodings(secret: str) -> Iterator[str]:
    """Hex, and the base64 characters that depend on the secret alone, at each of its three alignments."""
    data = secret.encode(errors="replace")
    yield data.hex()
    for offset in range(3):
        start, end = -(-offset * 4 // 3), (offset + len(data)) * 4 // 3
        encoded = b64encode(bytes(offset) + data).decode()[start:end]
        if len(encoded) >= _MIN_BASE64_CHARS:
            yield encoded
            yield encoded.replace("+", "-").replace("/", "_")


def _any_escape(char: str) -> str:
    """A pattern for one character. Encoders leave ASCII letters and digits alone, and differ on the rest."""
    if char.isascii() and char.isalnum():
        return char
    percent = "".join(f"%(?:25)?{byte:02x}" for byte in char.encode(errors="replace"))
    utf16 = char.encode("utf-16-be", errors="replace").hex(" ", 2).split()
    forms = [
        percent,
        "".join(rf"\\{{1,4}}u{unit}" for unit in utf16),
        f"&#0*{ord(char)};",
        f"&#x0*{ord(char):x};",
        re.escape(html.escape(char)),
        r"[\s+]" if char in " +" else rf"\\{{0,3}}{re.escape(char)}",  # a query decodes + as a space
    ]
    return f"(?:{'|'.join(forms)})"
