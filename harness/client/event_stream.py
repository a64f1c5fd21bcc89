"""Server-sent events, as the HTML standard defines them, from bytes that may be cut anywhere."""

import codecs

Event = tuple[bytes, bytes]  # its type and its data


class EventStream:
    __slots__ = ("_after_cr", "_data", "_is_new", "_partial", "_type")

    def __init__(self) -> None:
        self._partial = b""
        self._data: list[bytes] = []
        self._type = b""
        self._after_cr = False
        self._is_new = True

    def feed(self, chunk: bytes) -> list[Event]:
        is_clear = not (self._partial or self._data or self._type)
        if (
            is_clear
            and chunk.find(b"\n") == len(chunk) - 2
            and chunk[:6] == b"data: "
            and chunk[-1] == 10
            and 13 not in chunk
        ):
            self._after_cr = self._is_new = False
            return [(b"", chunk[6:-2])]  # nearly every read is one whole event
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        *lines, self._partial = (self._partial + chunk).replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        events = []
        for line in lines:
            if self._is_new:
                line, self._is_new = line.removeprefix(codecs.BOM_UTF8), False
            name, _, value = line.partition(b":")
            if name in (b"data", b"error"):  # llama.cpp has sent errors in a field of that name
                self._data.append(value.removeprefix(b" "))
                self._type = name if name == b"error" else self._type
            elif name == b"event":
                self._type = value.strip()
            elif not line:
                events += [(self._type, b"\n".join(self._data))] if self._data else []
                self._data, self._type = [], b""
        return events

    def end(self) -> list[Event]:
        """The standard drops a last event that lacks its blank line. Servers send such, and it may hold an error."""
        return self.feed(b"\n\n\n")
