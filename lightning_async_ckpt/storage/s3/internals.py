"""The one use of botocore's and urllib3's private names: reading a reply straight into the caller's memory.

Their public `readinto` copies each byte twice more while it holds the GIL, which costs half as much CPU again.
"""

from collections.abc import Iterable
from http.client import HTTPResponse
from typing import Any

_CHUNK = 256 << 10  # stays in the CPU's cache on its way to the tensor


def socket_stream(body: Any) -> HTTPResponse | None:
    stream = getattr(getattr(body, "_raw_stream", None), "_fp", None)
    return stream if isinstance(stream, HTTPResponse) else None


def fill(body: Any, views: Iterable[memoryview]) -> bool:
    """Spread a whole `StreamingBody` over `views`. Returns False if it ends early."""
    stream = socket_stream(body)
    for view in views:
        while view:
            count = stream.readinto(view) if stream else _copy_chunk(body, view)
            if not count:
                return False
            view = view[count:]
    if stream:
        body._raw_stream.release_conn()  # urllib3 has not seen the end, and would close the connection
    return True


def _copy_chunk(body: Any, view: memoryview) -> int:
    chunk = body.read(min(len(view), _CHUNK))
    view[: len(chunk)] = chunk
    return len(chunk)
