"""Checkpoint addresses. They are plain text: `?`, `#`, `%`, `[` and `*` mean nothing special."""

import re
import uuid

# Every temporary file and folder that this package makes in a store starts with this.
BOOKKEEPING = ".async_ckpt"

_SCHEME = re.compile(r"([\w+.:-]{2,}?)://")


def scheme(url: str) -> str:
    """Empty for a local path."""
    match = _SCHEME.match(url)
    return match.group(1).lower() if match else ""


def temporary_name(folder: str) -> str:
    return join(folder, f"{BOOKKEEPING}.{uuid.uuid4().hex}.partial")


def is_temporary(url: str) -> bool:
    return name(url).startswith(f"{BOOKKEEPING}.") and url.endswith(".partial")


def parent(url: str) -> str:
    return url.rpartition("/")[0] or "/"


def name(url: str) -> str:
    return url.rpartition("/")[2]


def is_bucket(url: str) -> bool:
    return parent(url).endswith(":/")


def join(url: str, *names: str) -> str:
    return "/".join((url.removesuffix("/"), *names))


def descend(url: str, name: str) -> str:
    """Like `join`, but an empty name stands for `url` itself."""
    return join(url, name) if name else url


def is_inside(url: str, folder: str) -> bool:
    return url.startswith(join(folder, ""))


def is_within(url: str, folder: str) -> bool:
    """Inside `folder`, or `folder` itself."""
    return is_inside(url + "/", folder)


def relative(url: str, folder: str) -> str:
    return url[len(join(folder, "")) :]


def is_safe_name(relative_name: object) -> bool:
    """Whether a name read from storage stays inside the folder that it is joined to."""
    if not isinstance(relative_name, str) or not relative_name.isprintable() or "\\" in relative_name:
        return False
    return all(piece not in ("", ".", "..") for piece in relative_name.split("/"))
