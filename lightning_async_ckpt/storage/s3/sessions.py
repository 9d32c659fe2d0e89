"""The credentials of a user's session. A session cannot cross processes, so the trainer lends them to the uploader."""

from contextlib import suppress
from typing import Any

from lightning_async_ckpt.errors import TransientStoreError

Credentials = dict[str, str]  # as arguments of botocore's `create_client`

_SESSIONS: dict[int, Any] = {}
_BORROWED: dict[int, Credentials] = {}


def adopt(session: Any) -> int:
    _SESSIONS[id(session)] = session
    return id(session)


def lend() -> dict[int, Credentials]:
    lent = {}
    for key in list(_SESSIONS):
        with suppress(TransientStoreError):  # the borrower keeps what it has, and reports its own trouble
            lent[key] = credentials(key)
    return lent


def borrow(lent: dict[int, Credentials]) -> None:
    _BORROWED.update(lent)


def credentials(key: int) -> Credentials:
    """Empty if the session has none. Raises TransientStoreError."""
    if key not in _SESSIONS:
        if key not in _BORROWED:
            raise TransientStoreError("the session in storage_options has not given credentials.")
        return _BORROWED[key]
    from fsspec.asyn import get_loop, sync

    async def freeze() -> Any:
        found = await _SESSIONS[key].get_credentials()
        return found and await found.get_frozen_credentials()

    try:
        frozen = sync(get_loop(), freeze)
    except Exception as error:  # whatever the session's own source raises
        raise TransientStoreError(f"the session could not fetch credentials: {error}.") from None
    names = {"aws_access_key_id": "access_key", "aws_secret_access_key": "secret_key", "aws_session_token": "token"}
    return {name: value for name, own in names.items() if (value := getattr(frozen, own, None))}
