"""What a page holds gzipped and in Base64: its arrays, and most of its scripts. templates/page.js unpacks them."""

import gzip
from base64 import b64encode
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class PackedArray(Struct):
    dtype: str
    data: str


def pack_array(values: NDArray[Any], dtype: str) -> PackedArray:
    """Every value's first byte, then every second one, and so on: the high bytes are alike, and compress well."""
    by_byte = values.astype(dtype).view(np.uint8).reshape(-1, np.dtype(dtype).itemsize).T
    return PackedArray(dtype, _pack(by_byte.tobytes(), level=1))


def pack_counts(values: NDArray[Any]) -> PackedArray:
    """Whole numbers, in as few bytes as the largest needs."""
    counts = values.clip(0, 2**32 - 1)
    return pack_array(counts, np.min_scalar_type(int(counts.max(initial=0))).name)


def pack_script(script: bytes) -> str:
    return _pack(script, level=4)


@cache
def packed_plotly() -> Future[str]:
    """The first call begins it on a thread. It takes a tenth of a second, and compression releases the GIL."""
    return ThreadPoolExecutor(1).submit(_pack_plotly)


def _pack_plotly() -> str:
    package = find_spec("plotly")  # importing it is slow, and only its script is needed
    assert package and package.origin
    script = (Path(package.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    return f'/* plotly.js (MIT licence), gzipped */ window.packedPlotly = "{pack_script(script)}";'


def _pack(data: bytes, level: int) -> str:
    return b64encode(gzip.compress(data, level, mtime=0)).decode()
