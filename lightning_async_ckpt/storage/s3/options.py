"""Turn an s3fs or pyarrow S3 filesystem into plain values that another process can connect with."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import quote

from lightning_async_ckpt.errors import SettingsError

from ..filesystems import options_of_pyarrow, say_unused
from . import sessions


@dataclass(frozen=True, slots=True, repr=False)
class S3Options:
    client: dict[str, Any] = field(default_factory=dict)  # for botocore's create_client
    config: dict[str, Any] = field(default_factory=dict)  # for botocore's Config
    request: dict[str, Any] = field(default_factory=dict)  # for every request that takes them
    profile: str | None = None
    anonymous: bool = False
    session: int | None = None  # for `sessions.credentials`
    role: dict[str, Any] = field(default_factory=dict)  # for STS's AssumeRole
    version_aware: bool = False


# What takes their place.
_REPLACED = {"retries": "retry_timeout", "max_pool_connections": "concurrency", "max_concurrency": "concurrency"}
_REPLACED["default_block_size"] = "part_size"
_CHECKSUM_MODES = ("request_checksum_calculation", "response_checksum_validation")
_HEADERS = ("ACL", "Cache-Control", "Content-Language", "Content-Type", "Expires")  # that pyarrow sends


def _present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, "")}


def from_s3fs(fs: Any) -> S3Options:
    if unknown := sorted(fs.kwargs.keys() - {"profile"}):
        raise SettingsError(
            f"storage_options has {', '.join(unknown)}, which s3fs does not take. "
            "Its names are key, secret, token, profile, endpoint_url, client_kwargs (region_name goes there), "
            "config_kwargs, s3_additional_kwargs, requester_pays and anon."
        )
    client = _present(
        aws_access_key_id=fs.key,
        aws_secret_access_key=fs.secret,
        aws_session_token=fs.token,
        endpoint_url=fs.endpoint_url,
        use_ssl=fs.use_ssl,
    )
    client.update(fs.client_kwargs)
    profile, lender = fs.kwargs.get("profile"), None
    if session := fs.storage_options.get("session"):
        profile = profile or session.profile
        client = _present(region_name=session.get_config_variable("region")) | client
        if not (fs.anon or "aws_access_key_id" in client):
            lender = sessions.adopt(session)
    config = _usable_config(fs.config_kwargs)
    if is_unsigned := type(config.get("signature_version")).__name__ == "UNSIGNED":  # which cannot be pickled
        del config["signature_version"]
    request = fs.s3_additional_kwargs | fs.req_kw
    unused = [*fs.config_kwargs.keys() - config.keys() - {"signature_version"}, *_REPLACED.keys() & fs.storage_options]
    unused = [name for name in unused if fs.config_kwargs.get(name) != "when_required"]
    unused += [name for name in fs.s3_additional_kwargs if name not in _request_options()]
    say_unused(*(f"{name} (set {_REPLACED[name]})" if name in _REPLACED else name for name in sorted(unused)))
    return S3Options(client, config, request, profile, fs.anon or is_unsigned, lender, version_aware=fs.version_aware)


def _usable_config(config: dict[str, Any]) -> dict[str, Any]:
    from botocore.config import Config

    usable = Config.OPTION_DEFAULTS.keys() - {*_REPLACED, *_CHECKSUM_MODES}
    return {name: value for name, value in config.items() if name in usable}


@cache
def _request_options() -> set[str]:
    import botocore.session

    model = botocore.session.Session().get_service_model("s3")
    shapes = (model.operation_model(name).input_shape for name in ("PutObject", "GetObject", "UploadPartCopy"))
    return {name for shape in shapes for name in shape.members} - {"ChecksumAlgorithm"}


def from_pyarrow(fs: Any) -> S3Options:
    options = options_of_pyarrow(fs)
    endpoint = options["endpoint_override"]
    if endpoint and "://" not in endpoint:
        endpoint = f"{options['scheme']}://{endpoint}"
    client = _present(
        aws_access_key_id=options["access_key"],
        aws_secret_access_key=options["secret_key"],
        aws_session_token=options["session_token"],
        region_name=options["region"],
        endpoint_url=endpoint,
        verify=options.get("tls_ca_file_path"),
    )
    timeouts = {"connect_timeout": options["connect_timeout"], "read_timeout": options["request_timeout"]}
    config: dict[str, Any] = {name: seconds for name, seconds in timeouts.items() if seconds > 0}
    if options.get("force_virtual_addressing"):
        config["s3"] = {"addressing_style": "virtual"}
    if (proxy := options["proxy_options"])["host"]:
        user = proxy["username"] and f"{quote(proxy['username'], '')}:{quote(proxy['password'], '')}@"
        address = f"{proxy['scheme']}://{user}{proxy['host']}:{proxy['port']}"
        config["proxies"] = {"http": address, "https": address}
    metadata = {name.decode(): value.decode() for name, value in (options["default_metadata"] or {}).items()}
    request = {name.replace("-", ""): value for name, value in metadata.items() if name in _HEADERS}
    say_unused(*(f"default_metadata[{name!r}]" for name in metadata if name not in _HEADERS))
    role = _present(
        RoleArn=options["role_arn"],
        RoleSessionName=options["role_arn"] and (options["session_name"] or "lightning-async-ckpt"),
        ExternalId=options["external_id"],
    )
    return S3Options(client, config, request, anonymous=bool(options["anonymous"]), role=role)
