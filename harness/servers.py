"""A real S3 server, for the length of a `with` block."""

import json
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import botocore.exceptions
import botocore.session
from botocore.config import Config

from . import ROOT, free_port

KEY, SECRET = "harness-key", "harness-secret-7d1f"
PROGRAMS = {"minio": "minio", "seaweedfs": "weed"}


def _send_at_once(request, **_):
    request.headers.pop("Expect", None)  # with it and no body, older botocore hangs in its next request


@dataclass
class Server:
    endpoint: str
    pid: int = 0
    certificate: str | None = None  # to trust, if it speaks TLS

    @property
    def options(self):
        return {"key": KEY, "secret": SECRET, "endpoint_url": self.endpoint}

    @property
    def env(self):
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
        } | dict.fromkeys(("AWS_CA_BUNDLE", "SSL_CERT_FILE") if self.certificate else (), self.certificate)

    @cached_property
    def client(self):
        """A client that shares no code with the package."""
        config = Config(
            retries={"total_max_attempts": 1}, read_timeout=30, request_checksum_calculation="when_required"
        )
        session = botocore.session.Session()
        session.register("before-send.s3", _send_at_once)
        return session.create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=config,
            verify=self.certificate,
        )

    def make_bucket(self):
        name = f"b{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        # SeaweedFS makes a bucket's volumes at its first write, which can outlast the start-up check's timeout.
        self.client.put_object(Bucket=name, Key="ready", Body=b"ready")
        self.client.delete_object(Bucket=name, Key="ready")
        return name


def find_program(kind):
    path = shutil.which(PROGRAMS[kind], path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        raise RuntimeError(
            f"`{PROGRAMS[kind]}` is not installed. Run scripts/setup, which takes it from conda-forge, "
            "or put it on the PATH."
        )
    return path


def _minio(folder, port):
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    env["MINIO_KMS_SECRET_KEY"] = "harness:" + "A" * 43 + "="  # for server-side encryption
    return ["server", "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", "certs", str(folder / "data")], env


def _seaweedfs(folder, port):
    identity = {"name": "harness", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    arguments = ["server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.config=s3.json"]
    arguments += [f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0", "-master.telemetry=false"]
    for part in ("master", "volume", "filer"):
        arguments += [f"-{part}.port={free_port()}", f"-{part}.port.grpc={free_port()}"]
    return [*arguments, "-volume.max=5000", "-master.volumeSizeLimitMB=256"], {}


def _certify(folder):
    folder.mkdir()
    files = ["-keyout", folder / "private.key", "-out", folder / "public.crt"]
    names = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1,DNS:127.0.0.1"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *files, *names], check=True, capture_output=True
    )
    return str(folder / "public.crt")


@contextmanager
def s3_server(kind="minio", tls=False, home=None):
    """Only MinIO is set up for `tls`. Its data lies below `home`, or in the temporary directory."""
    with tempfile.TemporaryDirectory(prefix=f"{kind}-", dir=home) as name, open(Path(name, "log"), "w") as log:
        port, certificate = free_port(), _certify(Path(name, "certs")) if tls else None
        arguments, env = {"minio": _minio, "seaweedfs": _seaweedfs}[kind](Path(name), port)
        command = [find_program(kind), *arguments]
        process = subprocess.Popen(command, cwd=name, env=os.environ | env, stdout=log, stderr=log)
        try:
            server = Server(f"{'https' if tls else 'http'}://127.0.0.1:{port}", process.pid, certificate)
            _await_start(server, process, Path(name, "log"))
            yield server
        finally:
            process.kill()
            process.wait()


def _await_start(server, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            server.make_bucket()
            return
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            time.sleep(0.1)
    raise RuntimeError(f"The S3 server did not start:\n{log.read_text()[-2000:]}")
