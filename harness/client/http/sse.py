"""Server-sent events (SSE), as the HTML standard defines them, from bytes that may be split anywhere."""

import codecs

Event = tuple[bytes, bytes]  # its type and its data
MAX_EVENT_BYTES = 16 << 20


class EventTooLarge(ValueError):
    def __init__(self, max_bytes: int = MAX_EVENT_BYTES) -> None:
        super().__init__(f"an event of the response is larger than {max_bytes >> 20} MiB")


class SseParser:
    __slots__ = ("_after_cr", "_data", "_is_between_events", "_is_first_line", "_line", "_type")

    def __init__(self) -> None:
        self._line = bytearray()  # the part of a line that has come so far
        self._data = bytearray()  # the event's data lines, each with a newline
        self._type = b""
        self._after_cr = False
        self._is_first_line = True
        self._is_between_events = False

    def feed(self, chunk: bytes) -> list[Event]:
        # Nearly every chunk is exactly one event, with one line of data.
        if self._is_between_events:
            line, _, rest = chunk.partition(b"\n")
            if rest == b"\n" and line.startswith(b"data: ") and 13 not in line:
                return [(b"", line[6:])]
            if line.startswith(b"event: ") and rest.startswith(b"data: ") and 13 not in chunk:
                data, _, end = rest.partition(b"\n")
                if end == b"\n":
                    return [(line[7:].strip(), data[6:])]
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        *lines, rest = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        events = [event for event in map(self._read_line, lines) if event]
        if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
            raise EventTooLarge
        self._is_between_events = not (self._line or self._data or self._type or self._after_cr or self._is_first_line)
        return events

    def end(self) -> list[Event]:
        """The standard drops a last event that lacks its blank line, but servers send errors that way."""
        return self.feed(b"\n\n\n")

    def _read_line(self, line: bytes) -> Event | None:
        if self._is_first_line:
            line, self._is_first_line = line.removeprefix(codecs.BOM_UTF8), False
        if not line:
            event = (self._type, bytes(self._data[:-1])) if self._data else None
            self._data.clear()
            self._type = b""
            return event
        name, _, value = line.partition(b":")
        if name == b"event":
            self._type = value.strip()
        elif name in (b"data", b"error"):  # llama.cpp has sent errors in a field of that name
            self._data += value.removeprefix(b" ") + b"\n"
            if name == b"error":
                self._type = name
        return None
