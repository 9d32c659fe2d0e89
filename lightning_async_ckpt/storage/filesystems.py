"""Tell the user's fsspec and pyarrow filesystems apart."""

import pickle
from functools import cache
from typing import Any

from .._util.reporting import log
from ..errors import SettingsError

_SAME_STORE = (("s3", "s3a"), ("gs", "gcs"), ("abfs", "az", "abfss"))


def is_pyarrow(fs: Any) -> bool:
    return hasattr(fs, "open_output_stream") and hasattr(fs, "type_name") and not hasattr(fs, "protocol")


def options_of_pyarrow(fs: Any) -> dict[str, Any]:
    """It shows them only to pickle."""
    return dict(fs.__reduce__()[1][0])


def portable(fs: Any) -> bytes | None:
    """Its pickle, if that gives another process the same filesystem."""
    try:
        payload = pickle.dumps(fs)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return None if b"__main__" in payload or b"fsspec.implementations.memory" in payload else payload


@cache
def say_unused(*options: str) -> None:
    if options:
        log.warning("These options of the filesystem have no effect on checkpoints: %s.", ", ".join(options))


def unwrap(fs: Any) -> tuple[Any, str]:
    """The filesystem inside all wrappers that only pass calls on, and the folder there to which they add paths."""
    if fs is not None and not (is_pyarrow(fs) or hasattr(fs, "protocol")):
        raise SettingsError(f"filesystem must be an fsspec or pyarrow filesystem, not {type(fs).__name__}.")
    kind = type(fs).__name__
    if is_pyarrow(fs) and hasattr(getattr(fs, "handler", None), "fs"):
        return unwrap(fs.handler.fs)
    if kind == "ArrowFSWrapper":
        return unwrap(fs.fs)
    if kind in ("SubTreeFileSystem", "DirFileSystem"):
        inner, path = (fs.base_fs, fs.base_path) if is_pyarrow(fs) else (fs.fs, fs.path)
        inner, root = unwrap(inner)
        if any(set(names) & set(schemes_of(inner)) for names in _SAME_STORE):
            return inner, f"{root}{path.strip('/')}/"
    return fs, ""


def same_store(scheme: str) -> tuple[str, ...]:
    return next((names for names in _SAME_STORE if scheme in names), (scheme,))


def schemes_of(fs: Any) -> tuple[str, ...]:
    """The URL schemes that mean this filesystem; none if it is the local one."""
    if fs is None:
        return ()
    names = fs.type_name.replace("::", "-") if is_pyarrow(fs) else fs.protocol
    schemes = (names,) if isinstance(names, str) else tuple(names)
    return () if {"file", "local"} & set(schemes) else (*schemes, *same_store(schemes[0]))


def as_fsspec(fs: Any) -> Any:
    from fsspec.implementations.arrow import ArrowFSWrapper

    return ArrowFSWrapper(fs) if is_pyarrow(fs) else fs
