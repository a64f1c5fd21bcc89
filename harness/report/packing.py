"""What a page holds gzipped and in Base64: its arrays, and the chart library. templates/page.js unpacks them."""

import gzip
from base64 import b64encode
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import Struct
from numpy.typing import NDArray


class PackedArray(Struct):
    dtype: str
    data: str


def pack_array(values: NDArray[Any], dtype: str) -> PackedArray:
    return PackedArray(dtype, _pack(values.astype(dtype).tobytes(), level=1))


@cache
def packed_plotly() -> Future[str]:
    """The first call begins it on a thread. It takes a tenth of a second, and compression releases the GIL."""
    return ThreadPoolExecutor(1).submit(_pack_plotly)


def _pack_plotly() -> str:
    package = find_spec("plotly")  # importing it is slow, and only its script is needed
    assert package and package.origin
    script = (Path(package.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    return f'/* plotly.js (MIT licence), gzipped */ window.packedPlotly = "{_pack(script, level=4)}";'


def _pack(data: bytes, level: int) -> str:
    return b64encode(gzip.compress(data, level, mtime=0)).decode()
