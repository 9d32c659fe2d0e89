"""Tell the user's fsspec and pyarrow filesystems apart."""

from typing import Any

from ..errors import SettingsError


def is_pyarrow(fs: Any) -> bool:
    return hasattr(fs, "open_output_stream") and hasattr(fs, "type_name") and not hasattr(fs, "protocol")


def unwrap(fs: Any) -> Any:
    """Take off pyarrow's wrapper around an fsspec filesystem."""
    if is_pyarrow(fs):
        return getattr(getattr(fs, "handler", None), "fs", fs)
    if fs is not None and not hasattr(fs, "protocol"):
        raise SettingsError(f"filesystem must be an fsspec or pyarrow filesystem, not {type(fs).__name__}.")
    return fs


def schemes_of(fs: Any) -> tuple[str, ...]:
    """The URL schemes that mean this filesystem; none if it is the local one."""
    if fs is None:
        return ()
    names = fs.type_name.replace("::", "-") if is_pyarrow(fs) else fs.protocol
    schemes = (names,) if isinstance(names, str) else tuple(names)
    if "gcs" in schemes and "gs" not in schemes:
        schemes += ("gs",)
    return () if {"file", "local"} & set(schemes) else schemes


def as_fsspec(fs: Any) -> Any:
    from fsspec.implementations.arrow import ArrowFSWrapper

    return ArrowFSWrapper(fs) if is_pyarrow(fs) else fs
