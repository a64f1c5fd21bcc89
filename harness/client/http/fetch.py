"""Untimed HTTP, for everything but the load itself: model lists, metrics and cache resets."""

import asyncio
import os
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import uvloop

from cbench.harness.client.http.address import Address

Result = TypeVar("Result")
MAX_BODY_BYTES = 16 << 20


class HttpResponse(NamedTuple):
    status: int
    body: bytes


class BodyTooLarge(OSError):
    def __init__(self) -> None:
        super().__init__(f"the response is larger than {MAX_BODY_BYTES >> 20} MiB")


def fetch(
    address: Address, path: str, method: str = "GET", timeout_s: float = 5.0, body: bytes | None = None
) -> HttpResponse:
    """Raises OSError, which includes a timeout. Redirects are not followed, so a key goes to no other host."""
    return run_async(_fetch(address, path, method, timeout_s, body))


async def _fetch(address: Address, path: str, method: str, timeout_s: float, body: bytes | None) -> HttpResponse:
    import aiohttp  # slow to import, and the load workers never need it
    from yarl import URL

    headers = {"User-Agent": "cbench"} | ({"Content-Type": "application/json"} if body else {}) | address.headers
    try:
        async with (
            asyncio.timeout(timeout_s),
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            session.request(
                method,
                URL(address.origin + address.target(path), encoded=True),
                data=body,
                headers=headers,
                proxy=address.proxy.geturl() if address.proxy else None,
                ssl=address.ssl_context() if address.tls else True,
                allow_redirects=False,
            ) as response,
        ):
            received = bytearray()
            async for chunk in response.content.iter_any():
                received += chunk
                if len(received) > MAX_BODY_BYTES:
                    raise BodyTooLarge
            return HttpResponse(response.status, bytes(received))
    except aiohttp.ClientConnectorCertificateError as error:
        raise error.certificate_error from None
    except aiohttp.ClientConnectorError as error:
        raise error.os_error from None
    except aiohttp.ClientHttpProxyError as error:
        raise ConnectionError(f"the proxy refused a tunnel ({error.status})") from None
    except aiohttp.ClientError as error:  # its text may hold the URL, and so a key
        raise ConnectionError(f"no valid HTTP response came ({type(error).__name__})") from None


def describe_os_error(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if type(error).__module__ == "builtins" and error.errno and error.errno > 0:  # SSL and DNS have their own numbers
        return os.strerror(error.errno)
    return error.strerror or str(error) or type(error).__name__


def run_async(work: Coroutine[Any, Any, Result]) -> Result:
    """Runs in a new thread if this one already has an event loop, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(uvloop.run, work).result()
    return uvloop.run(work)
