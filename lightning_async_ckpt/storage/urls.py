"""Checkpoint addresses. They are plain text: `?`, `#`, `%`, `[` and `*` mean nothing special."""

import os
import re

from ..errors import SettingsError

# Every temporary file and folder that this package makes in a store starts with this.
BOOKKEEPING = ".async_ckpt"

_SCHEME = re.compile(r"([\w+.:-]{2,}?)://")


def scheme(url: str) -> str:
    """Empty for a local path."""
    match = _SCHEME.match(url)
    return match.group(1).lower() if match else ""


def canonical(place: str | os.PathLike[str]) -> str:
    """One spelling for each place: `s3://bucket/key`, an absolute path, or another URL without its last slash."""
    url = os.fspath(place)
    if re.match(r"s3a?:/[^/]", url):  # pathlib drops one slash
        url = url.replace(":/", "://", 1)
    kind = scheme(url)
    rest = url[len(kind) + 3 :] if kind else url
    if kind in ("", "file", "local"):
        return os.path.abspath(os.path.expanduser(rest))
    if kind in ("s3", "s3a"):
        if not rest.strip("/"):
            raise SettingsError(f"{url} names no bucket. Write it as s3://bucket/folder.")
        return "s3://" + re.sub("/+", "/", rest).strip("/")
    return f"{kind}://{rest.rstrip('/')}"


def parent(url: str) -> str:
    return url.rpartition("/")[0] or "/"


def name(url: str) -> str:
    return url.rpartition("/")[2]


def join(url: str, *names: str) -> str:
    return "/".join((url.removesuffix("/"), *names))


def is_inside(url: str, folder: str) -> bool:
    return url.startswith(join(folder, ""))


def relative(url: str, folder: str) -> str:
    return url[len(join(folder, "")) :]


def is_safe_name(relative_name: object) -> bool:
    """Whether a name read from storage stays inside the folder that it is joined to."""
    if not isinstance(relative_name, str) or not relative_name.isprintable() or "\\" in relative_name:
        return False
    return all(piece not in ("", ".", "..") for piece in relative_name.split("/"))
