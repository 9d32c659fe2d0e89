"""Azurite and a GCS emulator, each for the length of a `with` block. Neither is the real store."""

import base64
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pyarrow.fs
import requests

from . import ROOT, free_port

ACCOUNT, KEY = "harness", base64.b64encode(b"harness-secret-4c9e").decode()


@dataclass
class Emulator:
    """Like `Server`, so that a proxy or a slow link can stand in front of it."""

    scheme: str
    endpoint: str
    pid: int = 0

    def through(self, front):
        return Emulator(self.scheme, front.endpoint, front.pid)

    @property
    def options(self):
        if self.scheme == "gs":
            return {"token": "anon", "endpoint_url": self.endpoint}
        return {"connection_string": f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={self.endpoint}/{ACCOUNT}"}

    @property
    def env(self):
        if self.scheme == "gs":
            return {"FSSPEC_GS_TOKEN": "anon", "STORAGE_EMULATOR_HOST": self.endpoint}
        return {"AZURE_STORAGE_CONNECTION_STRING": self.options["connection_string"]}

    @property
    def filesystem(self):
        """The library's own."""
        return fsspec.filesystem(self.scheme, use_listings_cache=False, **self.options)

    @property
    def pyarrow(self):
        address = self.endpoint.removeprefix("http://")
        if self.scheme == "gs":
            return pyarrow.fs.GcsFileSystem(anonymous=True, scheme="http", endpoint_override=address)
        places = {f"{api}_storage_authority": address for api in ("blob", "dfs")}
        return pyarrow.fs.AzureFileSystem(
            ACCOUNT, account_key=KEY, blob_storage_scheme="http", dfs_storage_scheme="http", **places
        )

    def make_bucket(self):
        name = f"b{uuid.uuid4().hex[:12]}"
        if self.scheme == "gs":
            requests.post(f"{self.endpoint}/storage/v1/b", json={"name": name}, timeout=30).raise_for_status()
        else:
            self.filesystem.mkdir(name)
        return name


def _command(scheme, port):
    if scheme == "gs":
        return [
            sys.executable,
            "-m",
            "gcp_storage_emulator",
            "start",
            "-H",
            "127.0.0.1",
            "--port",
            str(port),
            "-M",
            "-q",
        ]
    options = ["--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence", "--silent"]
    return ["azurite-blob", *options, "--blobHost", "127.0.0.1", "--blobPort", str(port)]


@contextmanager
def emulator(scheme):
    """`scheme` is "gs" or "az"."""
    env = {"PATH": f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}", "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with tempfile.TemporaryDirectory(prefix=f"{scheme}-") as folder, open(Path(folder, "log"), "w") as log:
        port = free_port()
        process = subprocess.Popen(_command(scheme, port), cwd=folder, env=os.environ | env, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The emulator did not start:\n{Path(folder, 'log').read_text()[-2000:]}")
                time.sleep(0.1)
            yield Emulator(scheme, f"http://127.0.0.1:{port}", process.pid)
        finally:
            process.kill()
            process.wait()


def _is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
