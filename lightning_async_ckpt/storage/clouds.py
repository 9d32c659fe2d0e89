"""The places of GCS and Azure in the registry. They import their libraries only when they are used."""

import pickle
from abc import abstractmethod
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from ..errors import SettingsError
from .base import Store
from .buckets import BucketBackend, bucket_url
from .filesystems import is_pyarrow, options_of_pyarrow, portable, say_unused


class _LibraryBackend(BucketBackend):
    """An fsspec library resolves the user's options and credentials, and a store of ours makes the requests."""

    connects_at_once = True
    library: str
    unused: tuple[str, ...]  # of its options

    @abstractmethod
    def store_on(self, filesystem: Any) -> Store: ...

    @abstractmethod
    def _translate(self, options: dict[str, Any]) -> dict[str, Any] | None:
        """The library's options for those of a pyarrow filesystem. None leaves the work to pyarrow."""

    def filesystem(self, url: str, storage_options: Mapping[str, Any]) -> Any:
        if not find_spec(self.library):
            raise SettingsError(f"{bucket_url(url)} needs {self.library}: install lightning-async-ckpt[{self.kind}].")
        return super().filesystem(bucket_url(url), storage_options)  # in the rest, `?` and `::` are only text

    def describe(self, filesystem: Callable[[], Any]) -> bytes | None:
        fs = filesystem()
        if is_pyarrow(fs):
            if (options := self._translate(options_of_pyarrow(fs))) is None:
                return None
            fs = self.filesystem(f"{self.schemes[0]}://bucket", options)
        say_unused(*(name for name in self.unused if fs.storage_options.get(name)))
        return portable(fs)

    def open(self, payload: bytes) -> Store:
        return self.store_on(pickle.loads(payload))


class GcsBackend(_LibraryBackend):
    kind, schemes, library = "gcs", ("gs", "gcs"), "gcsfs"
    unused = ("version_aware", "session_kwargs", "requests_timeout", "timeout", "block_size")

    def store_on(self, filesystem: Any) -> Store:
        from .gcs import GcsStore

        return GcsStore(filesystem)

    def _translate(self, options: dict[str, Any]) -> dict[str, Any] | None:
        if options["default_metadata"] or options["target_service_account"] or not find_spec(self.library):
            return None
        endpoint = options["endpoint_override"] and f"{options['scheme']}://{options['endpoint_override']}"
        token = "anon" if options["anonymous"] else options["access_token"] or "google_default"
        return {"token": token, "endpoint_url": endpoint or None}


class AzureBackend(_LibraryBackend):
    kind, schemes, library = "azure", ("az", "abfs", "abfss"), "adlfs"
    unused = ("version_aware", "request_session", "timeout", "blocksize", "max_concurrency")

    def filesystem(self, url: str, storage_options: Mapping[str, Any]) -> Any:
        try:
            return super().filesystem(url, storage_options)
        except SettingsError:
            raise
        except ValueError as error:
            raise SettingsError(
                f"Cannot open {bucket_url(url)}: {error}. Pass connection_string, or account_name with a credential, "
                "in storage_options, or set AZURE_STORAGE_CONNECTION_STRING or AZURE_STORAGE_ACCOUNT_NAME."
            ) from None

    def store_on(self, filesystem: Any) -> Store:
        from .azure import AzureStore

        return AzureStore(filesystem)

    def _translate(self, options: dict[str, Any]) -> dict[str, Any]:
        name, authority = options["account_name"], options["blob_storage_authority"]
        host = name + authority if authority.startswith(".") else f"{authority}/{name}"
        secrets = {
            "AccountKey": options["account_key"],
            "SharedAccessSignature": options.get("sas_token", "").lstrip("?"),
        }
        if given := [f"{field}={value}" for field, value in secrets.items() if value]:
            endpoint = f"BlobEndpoint={options['blob_storage_scheme']}://{host}"
            return {"connection_string": ";".join([endpoint, f"AccountName={name}", *given])}
        principal = {field: options.get(field) for field in ("client_id", "client_secret", "tenant_id")}
        if not principal["client_secret"]:
            principal = {"managed_identity_client_id": principal["client_id"]} if principal["client_id"] else {}
        return {"account_name": name, "account_host": host, "anon": False} | principal
