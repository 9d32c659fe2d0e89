"""The metadata services are a stand-in on loopback, which insists on what each cloud documents."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lightning_async_ckpt import Checkpointer
from lightning_async_ckpt.checkpointer.notices import cloud
from lightning_async_ckpt.checkpointer.notices.cloud_services import SERVICES
from tests import support
from tests.integrations.torch.test_checkpointer import Job
from tests.noisy import shuffled
from tests.support import eventually

ACTION, REBALANCE = "/latest/meta-data/spot/instance-action", "/latest/meta-data/events/recommendations/rebalance"
PREEMPTED, MAINTENANCE = (f"/computeMetadata/v1/instance/{name}" for name in ("preempted", "maintenance-event"))
SCHEDULED = "/metadata/scheduledevents"


def scheduled(kind, *machines):
    return {SCHEDULED: json.dumps({"Events": [{"EventType": kind, "Resources": machines}]})}


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        is_right = self.path == "/latest/api/token" and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self.answer(*(200, self.server.token) if is_right and self.server.token else (400, ""))

    def do_GET(self):
        path, _, query = self.path.partition("?")
        is_allowed = {
            "latest": self.headers["X-aws-ec2-metadata-token"] == self.server.token,
            "computeMetadata": self.headers["Metadata-Flavor"] == "Google",
            "metadata": self.headers["Metadata"] == "true" and "api-version=" in query,
        }[path.split("/")[1]]
        text = self.server.documents.get(path)
        self.answer(401 if not is_allowed else 404 if text is None else 200, text or "")

    def answer(self, status, text):
        self.server.requests += 1
        self.send_response(self.server.status or status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(cloud, "PERIOD", 0.005)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    for name in ("no_proxy", "NO_PROXY", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.token, server.requests, server.status = "first", 0, None
        server.documents = {PREEMPTED: "FALSE", MAINTENANCE: "NONE", "/metadata/instance/compute/name": "gpu_1"}
        server.documents |= {SCHEDULED: '{"Events": []}'}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def watchers():
    return [thread for thread in threading.enumerate() if thread.name == "async-ckpt-cloud"]


def train(service, watch, change=lambda: None):
    """Three steps, with the `change` in the second. Returns the steps that are stored."""

    def wait_for_polls():
        seen = service.requests
        assert not watchers() or eventually(lambda: service.requests > seen + 12 or not watchers())

    job, policy = Job(), {"watch": watch, "watch_endpoint": f"http://127.0.0.1:{service.server_port}"}
    with suppress(SystemExit), Checkpointer("run", job.state, upload_interval="1h", keep=9, **policy) as run:
        for batch in run.continuous(shuffled(), steps=3):
            job.train(batch)
            if job.steps == 2:
                change()
            wait_for_polls()
    assert eventually(lambda: not watchers())
    return sorted(int(path.stem.split("-")[1]) for path in Path("run").glob("*.ckpt"))


STOPS, SAVES, IGNORES = [2], [2, 3], [3]


@pytest.mark.parametrize(
    ("watch", "documents", "stored"),
    [
        ("aws", {ACTION: '{"action": "terminate", "time": "2030-01-01T00:00:00Z"}'}, STOPS),
        ("aws", {REBALANCE: '{"noticeTime": "2030-01-01T00:00:00Z"}'}, SAVES),
        ("gcp", {PREEMPTED: "TRUE"}, STOPS),
        ("gcp", {MAINTENANCE: "TERMINATE_ON_HOST_MAINTENANCE"}, STOPS),
        ("gcp", {MAINTENANCE: "MIGRATE_ON_HOST_MAINTENANCE"}, IGNORES),
        ("azure", scheduled("Preempt", "gpu_0", "gpu_1"), STOPS),
        ("azure", scheduled("Preempt", "gpu_10"), IGNORES),
        ("azure", scheduled("Freeze", "gpu_1"), IGNORES),
    ],
)
def test_an_event_for_this_machine_gives_the_notice(service, caplog, watch, documents, stored):
    def announce():
        service.token = "the first has expired"
        service.documents |= documents

    assert train(service, watch, announce) == stored
    assert "no usable answer" not in caplog.text


def test_aws_is_heard_where_no_token_arrives_but_another_clouds_404_is_no_answer(service, caplog):
    def announce():
        service.documents |= {ACTION: '{"action": "stop"}', "/latest/meta-data/instance-id": "i-1"}

    service.token = None
    assert train(service, "aws", announce) == STOPS and caplog.text.count("no usable answer") == 1


def test_on_azure_any_machines_event_counts_if_this_one_has_no_name(service):
    del service.documents["/metadata/instance/compute/name"]
    assert train(service, "azure", lambda: service.documents.update(scheduled("Preempt", "gpu_7"))) == STOPS


def test_a_job_that_starts_after_maintenance_was_announced_saves_and_goes_on(service):
    service.documents |= scheduled("Reboot", "gpu_1")
    assert train(service, "azure") == [1, 3]


@pytest.mark.parametrize("watch", SERVICES)
def test_a_service_that_fails_is_said_once_and_heard_when_it_is_back(service, caplog, watch):
    def recover():
        service.documents |= {ACTION: '{"action": "stop"}', PREEMPTED: "TRUE"} | scheduled("Terminate", "gpu_1")
        service.status = None

    service.status = 503
    assert train(service, watch, recover) == STOPS and caplog.text.count("no usable answer") == 1


@pytest.mark.slow
def test_what_one_rank_hears_stops_all_at_one_step(service, warm_python):
    policy = {"watch": "gcp", "watch_endpoint": f"http://127.0.0.1:{service.server_port}"}
    with support.job("with_peers.py", 2, steps=10**6, policy=policy) as started:
        started.await_output("@@start")
        service.documents[PREEMPTED] = "TRUE"
        assert started.wait() == [143, 143], started.output()
    assert ["has preempted" in started.output(rank) for rank in (0, 1)] == [True, False]
    assert list(Path("run").glob("continuous-*.ckpt"))


def test_it_is_off_unless_asked_for_and_only_a_nodes_first_rank_asks(service, monkeypatch):
    assert train(service, None) == IGNORES
    monkeypatch.setenv("LOCAL_RANK", "1")
    watch = cloud.CloudWatch(None, "aws", f"http://127.0.0.1:{service.server_port}")
    watch.start()
    assert not watchers() and service.requests == 0


def test_the_default_addresses_are_those_that_the_clouds_document():
    link_local = "http://169.254.169.254"
    addresses = {name: service.ADDRESS for name, service in SERVICES.items()}
    assert addresses == {"aws": link_local, "gcp": "http://metadata.google.internal", "azure": link_local}
