import gc
import logging
import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, settings

from harness import LOOPBACK_ONLY, ROOT, warm
from harness.emulators import emulator
from harness.proxy import Proxy
from harness.ray_cluster import ray_cluster
from harness.servers import s3_server
from lightning_async_ckpt.core import lifecycle
from lightning_async_ckpt.snapshot import node_memory
from tests.support import Bucket, job, new_process

for name in [
    name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "FSSPEC_", "LIGHTNING_ASYNC"))
]:
    del os.environ[name]
os.environ.update(LOOPBACK_ONLY)
# A client that forgets its options must meet a closed local port, not Amazon.
os.environ.update(
    AWS_ENDPOINT_URL="http://127.0.0.1:1", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull
)
os.environ.update(STORAGE_EMULATOR_HOST="http://127.0.0.1:1")
os.environ.update(PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1")
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # DeepSpeed runs ninja
node_memory._PREFIX += f"-{os.getpid()}"  # or a large job of another worker leaves this one's saves no memory
warm.start_uploaders_warm()
warm.TRAINING.modules += ["harness.preload_uploader", "pytest", "setuptools"]  # DeepSpeed imports the last

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores it, for every job of the tests too

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--scripts", type=int, default=12, help="how many scripts the differential test draws")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "seaweedfs" in item.name:
            item.add_marker(pytest.mark.slow)
    if hasattr(config, "workerinput"):  # the quick tests go last, so that all workers end together
        items.sort(key=lambda item: not item.get_closest_marker("slow"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks' imports make millions of objects, which every later garbage collection would visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def minio():
    with s3_server("minio") as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs():
    with s3_server("seaweedfs") as server:
        yield server


@pytest.fixture(scope="session")
def gs():
    with emulator("gs") as server:
        yield server


@pytest.fixture(scope="session")
def az():
    with emulator("az") as server:
        yield server


@pytest.fixture
def s3(minio):
    """A new bucket on MinIO, behind a proxy."""
    with Proxy(minio) as proxy, Bucket(minio, proxy) as bucket:
        yield bucket


@pytest.fixture(params=["minio", "seaweedfs"])
def any_s3(request):
    server = request.getfixturevalue(request.param)
    with Proxy(server) as proxy, Bucket(server, proxy) as bucket:
        yield bucket


@pytest.fixture
def warm_python():
    """Every Python that the test starts has made the slow imports."""
    with warm.python():
        yield


@pytest.fixture
def cold_uploaders():
    """For a test of the uploader's own start."""
    warm.start_uploaders_warm(False)
    yield
    warm.start_uploaders_warm()


@pytest.fixture(scope="module")
def cluster():
    """The variables that lead a driver to real Ray, on two nodes that have separate temporary directories."""
    env = {"DS_ACCELERATOR": "cpu", "RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    env |= {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
    polls = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5", "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "0.5"}
    with ray_cluster(nodes=2, cpus=2, env=env | polls, warm_workers=True) as variables:
        yield variables | polls


@pytest.fixture
def driver(cluster, s3, tmp_path):
    """Starts programs/ray_driver.py on the cluster."""

    @contextmanager
    def start(case=None, env=None, **config):
        defaults = {"s3": s3.options, "path": s3.name, "reports": str(tmp_path / "reports")}
        case = {"notes": str(tmp_path / "notes")} | (case or {})
        with job("ray_driver.py", env=cluster | (env or {}), case=case, **defaults | config) as started:
            yield started

    return start


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "lightning_async_ckpt")
    yield
    lifecycle.close_parked()
    new_process()
    if (
        multiprocessing.active_children()
    ):  # a loader's persistent workers, which keep old copies of this process's pages
        gc.collect()
