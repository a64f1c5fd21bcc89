"""The keys of a config.json, checked as they are read. What no reader asked for is then known too."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from cbench.engine.core.errors import OptionError
from cbench.engine.core.quantization import Json

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]
Ratio = Annotated[float, msgspec.Meta(ge=0, le=1 << 16)]
_REQUIRED: Any = object()


class Keys:
    """Each getter takes the names that families give one key, the preferred first. A dot leads into a section."""

    def __init__(self, content: Json, file: str = "config.json", asked: set[str] | None = None) -> None:
        self._content, self._file = content, file
        self._asked = set() if asked is None else asked

    def get(self, kind: Any, *names: str, default: Any = _REQUIRED) -> Any:
        self._asked.update(name.partition(".")[0] for name in names)
        for name in names:
            value: Any = self._content
            for part in name.split("."):
                value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None:
                try:
                    return msgspec.convert(value, kind, strict=False)
                except msgspec.ValidationError as error:
                    raise OptionError(f"{name} in {self._file}: {error}") from error
        if default is _REQUIRED:
            raise OptionError(f"{self._file} lacks {names[0]}")
        return default

    def size(self, *names: str, default: int = _REQUIRED) -> int:
        return self.get(Size, *names, default=default)

    def count(self, *names: str) -> int:
        """0 where it is absent."""
        return self.get(Count, *names, default=0)

    def flag(self, *names: str) -> bool:
        return self.get(bool, *names, default=False)

    def text(self, *names: str) -> str:
        return self.get(str, *names, default="")

    def entry(self, index: int, *names: str) -> Any:
        """What a list or a pattern with an entry for each layer says of one. None without such a key."""
        for name in names:
            entries = self.get(Any, name, default=None)
            if entries and isinstance(entries, list | str):
                if index >= len(entries):
                    raise OptionError(f"{name} in {self._file} lists only {len(entries)} of the layers")
                return entries[index]
        return None

    def overlaid(self, overrides: Json) -> "Keys":
        """The same keys with some changed. What is read from them counts as read here."""
        return Keys({**self._content, **overrides}, self._file, self._asked) if overrides else self

    def unread(self) -> dict[str, Any]:
        """Those that are set, and that nothing asked for."""
        return {name: value for name, value in self._content.items() if value and name not in self._asked}
