"""Rules for the proxy that make MinIO refuse what another store is known to refuse."""

from .proxy import Reply


def s3_express(request):
    if "content-md5" in request.headers:
        return Reply(501, "NotImplemented")
    prefix = request.query.get("prefix", [""])[0]
    return Reply(400, "InvalidRequest") if prefix and not prefix.endswith("/") else None


def without_if_match(request):
    """As VAST."""
    return Reply(501, "NotImplemented") if any(name.endswith("if-match") for name in request.headers) else None
