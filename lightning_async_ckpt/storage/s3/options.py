"""Turn an s3fs or pyarrow S3 filesystem into plain values that another process can connect with."""

from dataclasses import dataclass, field
from typing import Any

from ...errors import SettingsError
from . import sessions


@dataclass(frozen=True, slots=True, repr=False)
class S3Options:
    client: dict[str, Any] = field(default_factory=dict)  # for botocore's create_client
    config: dict[str, Any] = field(default_factory=dict)  # for botocore's Config
    request: dict[str, Any] = field(default_factory=dict)  # for every request that takes them
    profile: str | None = None
    anonymous: bool = False
    session: int | None = None  # for `sessions.credentials`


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
    return S3Options(client, dict(fs.config_kwargs), fs.s3_additional_kwargs | fs.req_kw, profile, fs.anon, lender)


def from_pyarrow(fs: Any) -> S3Options | None:
    """None where pyarrow assumes a role or uses a proxy, which only pyarrow itself can repeat."""
    # pyarrow shows its options only to pickle.
    options = fs.__reduce__()[1][0]
    if options.get("role_arn") or (options.get("proxy_options") or {}).get("host"):
        return None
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
    config = {"s3": {"addressing_style": "virtual"}} if options.get("force_virtual_addressing") else {}
    return S3Options(client, config, anonymous=bool(options["anonymous"]))
