"""Ask each cloud's metadata service whether this machine is about to go."""

import json
from abc import ABC, abstractmethod
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

FAILURES = (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError)  # no answer, or nonsense
_LARGEST = 1 << 20


class Event(NamedTuple):
    kind: Literal["preemption", "maintenance", "risk"]
    text: str


class Service(ABC):
    ADDRESS = "http://169.254.169.254"
    timeout = 5.0

    def __init__(self, endpoint: str | None = None) -> None:
        self.endpoint = endpoint or self.ADDRESS

    @abstractmethod
    def events(self) -> list[Event]:
        """Those that are announced now. Raises one of FAILURES."""

    def _ask(self, path: str, headers: dict[str, str], method: str = "GET", may_be_absent: bool = False) -> str:
        """`http.client` knows no proxy and follows no redirect."""
        with closing(HTTPConnection(urlsplit(self.endpoint).netloc, timeout=self.timeout)) as connection:
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            if reply.status == 404 and may_be_absent:
                return ""
            if reply.status != 200:
                raise HTTPException(f"status {reply.status} for {path}")
            return reply.read(_LARGEST).decode().strip()


class Aws(Service):
    """IMDSv2, or else v1. Its two documents do not exist until there is something to say."""

    _headers: dict[str, str] | None = None

    def _open_session(self) -> dict[str, str]:
        try:
            token = self._ask("/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}, "PUT")
        except FAILURES:  # with the default hop limit, that reply never reaches a container, but IMDSv1's do
            self._ask("/latest/meta-data/instance-id", {})  # or another cloud's 404 would pass for "no notice"
            return {}
        return {"X-aws-ec2-metadata-token": token}

    def events(self) -> list[Event]:
        known, self._headers = self._headers, None  # after any failure, such as the token's expiry, it starts afresh
        headers, found = self._open_session() if known is None else known, []
        if text := self._ask("/latest/meta-data/spot/instance-action", headers, may_be_absent=True):
            notice = json.loads(text)
            found = [Event("preemption", f"AWS will {notice['action']} this machine at {notice.get('time')}")]
        elif self._ask("/latest/meta-data/events/recommendations/rebalance", headers, may_be_absent=True):
            found = [Event("risk", "AWS says that this machine is likely to be interrupted")]
        self._headers = headers
        return found


class Gcp(Service):
    ADDRESS = "http://metadata.google.internal"

    def events(self) -> list[Event]:
        def value(name: str) -> str:
            return self._ask(f"/computeMetadata/v1/instance/{name}", {"Metadata-Flavor": "Google"})

        if value("preempted") == "TRUE":
            return [Event("preemption", "Google Cloud has preempted this machine")]
        if value("maintenance-event") == "TERMINATE_ON_HOST_MAINTENANCE":  # a live migration stops nothing
            return [Event("maintenance", "Google Cloud will stop this machine for maintenance")]
        return []


class Azure(Service):
    """Scheduled Events, which also lists those of the other machines in a scale set. None is acknowledged."""

    _KINDS: dict[str, Literal["preemption", "maintenance"]] = {  # noqa: RUF012
        "Preempt": "preemption",
        "Terminate": "preemption",
        "Reboot": "maintenance",
        "Redeploy": "maintenance",
    }
    _name = ""

    def events(self) -> list[Event]:
        headers, self.timeout = {"Metadata": "true"}, Service.timeout
        if not self._name:
            path = "/metadata/instance/compute/name?api-version=2021-05-01&format=text"
            self._name = self._ask(path, headers, may_be_absent=True).lower()
            self.timeout = 130.0  # the first request switches the service on, which may take two minutes
        listed = json.loads(self._ask("/metadata/scheduledevents?api-version=2020-07-01", headers))["Events"]
        return [
            Event(self._KINDS[event["EventType"]], f"Azure has scheduled {event['EventType']} for this machine")
            for event in listed
            if event["EventType"] in self._KINDS and self._may_be_among(event["Resources"])
        ]

    def _may_be_among(self, machines: list[str]) -> bool:
        return not self._name or self._name in map(str.lower, machines)


SERVICES: dict[str, type[Service]] = {"aws": Aws, "gcp": Gcp, "azure": Azure}
