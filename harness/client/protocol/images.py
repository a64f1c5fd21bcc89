"""Images of noise, each different from all others, so that no cache in the server has seen one.

Encoding a large image takes tens of milliseconds, so each size is encoded once, before the run. An image is that JPEG
with its own quantization table, which changes its pixels throughout and only its first bytes.
"""

import io
from base64 import b64encode
from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

from cbench.harness.workload.requests import ImageSize
from cbench.harness.workload.schedule.seed import Seed

_TABLE_MARKER, _TABLE_BYTES = b"\xff\xdb\x00\x43\x00", 64
_LOW_BITS = int.from_bytes(b"\x01" * _TABLE_BYTES)
_HEAD_BYTES = 192  # they hold the table, and a multiple of 3 has a base64 of its own


class ImageGenerator:
    def __init__(self, sizes: Iterable[ImageSize], salt: str) -> None:
        self._salt, self._encoded = salt, {size: _noise(size) for size in set(sizes)}

    def image(self, size: ImageSize, key: object) -> list[bytes]:
        """The base64 of a JPEG, in two parts."""
        head, rest = self._encoded[size]
        start = head.index(_TABLE_MARKER) + len(_TABLE_MARKER)
        end, flips = start + _TABLE_BYTES, int.from_bytes(blake2b(repr((self._salt, key)).encode()).digest())
        table = (int.from_bytes(head[start:end]) ^ (flips & _LOW_BITS)).to_bytes(_TABLE_BYTES)
        return [b64encode(head[:start] + table + head[end:]), rest]


def _noise(size: ImageSize) -> tuple[bytes, bytes]:
    from PIL import Image  # most runs have no images

    pixels, file = Seed(size).generator().integers(256, size=(size.height, size.width, 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()[:_HEAD_BYTES], b64encode(file.getvalue()[_HEAD_BYTES:])
