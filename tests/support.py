"""What tests in several folders share."""

import io
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from harness import forks, free_port, ray_cluster, warm
from lightning_async_ckpt import Saver, Settings, Shard, new_run_id
from lightning_async_ckpt.checkpointer.record import folds
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.snapshot.capture import Capture, RankFiles

MIB = 1 << 20
PROGRAMS = Path(__file__).parent / "programs"


class Bucket:
    """The package reaches it through the proxy. The methods here look at it directly, with a stock client."""

    def __init__(self, server, proxy):
        self.server, self.proxy, self.client, self.name = server, proxy, server.client, server.make_bucket()
        self.url, self.options, self.env = f"s3://{self.name}", proxy.server.options, proxy.server.env

    def __enter__(self):
        return self

    def __exit__(self, *details):
        for key in self.keys():
            self.delete(key)

    def saver(self, **settings):
        return Saver(Settings.read(storage_options=self.options, **settings))

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", ()) if item["Key"][-1] != "/")

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def load(self, key):
        return torch.load(io.BytesIO(self.read(key)), weights_only=False)

    def flip_bit(self, key, where=0.3):
        data = bytearray(self.read(key))
        data[int(len(data) * where)] ^= 1
        self.write(key, bytes(data))

    def uploads(self):
        # By key: without one, MinIO lists the uploads of all buckets.
        keys = sorted({request.key for request in self.proxy.requests if request.operation == "Create"})
        pages = ((key, self.client.list_multipart_uploads(Bucket=self.name, Prefix=key)) for key in keys)
        return [key for key, page in pages for item in page.get("Uploads", ()) if item["Key"] == key]

    def download(self, prefix, folder):
        for key in self.keys(prefix + "/"):
            path = Path(folder, key.removeprefix(prefix + "/"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.read(key))
        return Path(folder)


def new_process():
    """The next `fit` is a restart, not the script's next fold."""
    folds._finished.clear(), folds.searched.clear()


@contextmanager
def offline_wandb(folder, monkeypatch):
    """The library, which then sends nothing anywhere. The test is skipped where it is not installed."""
    places = {f"{name}DIR": str(folder) for name in ("", "CONFIG_", "CACHE_", "DATA_")}
    quiet = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9", "CONSOLE": "off"}
    for name, value in (places | quiet).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    wandb.setup(wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True))
    try:
        yield wandb
    finally:
        wandb.teardown()


def state(seed, mib=0.1, tensors=4):
    generator = torch.Generator().manual_seed(seed)
    count = int(mib * MIB / 4 / tensors)
    return {"seed": seed, **{f"w{index}": torch.rand(count, generator=generator) for index in range(tensors)}}


def stock_bytes(value, **keywords):
    buffer = io.BytesIO()
    torch.save(value, buffer, **keywords)
    return buffer.getvalue()


def assert_same(actual, expected, path="state"):
    """Equal in type, structure and bits."""
    assert type(actual) is type(expected), path
    if isinstance(expected, torch.Tensor):
        for name in ("dtype", "shape", "layout", "requires_grad", "device"):
            assert getattr(actual, name) == getattr(expected, name), f"{path}.{name}"
        assert torch.equal(_bits(actual), _bits(expected)), path
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    elif hasattr(expected, "tobytes"):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes()), (
            path
        )
    else:
        assert actual == expected or repr(actual) == repr(expected), path


def _bits(tensor):
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    flat = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg().reshape(-1)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8) if flat.numel() else torch.empty(0)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def uploaders_of(pid):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if "lightning_async_ckpt.uploader" in child.cmdline():
                found.append(child.pid)
    return found


def part_of(name):
    """For the proxy: the requests that carry the bytes of a file whose key contains `name`."""
    return lambda request: request.operation in ("UploadPart", "Put") and name in request.key and request.size > 1000


def stock_fp32(checkpoint):
    script = (
        "import sys, torch; sys.path.insert(0, sys.argv[1]); import zero_to_fp32 as z;"
        "torch.save(dict(z.get_fp32_state_dict_from_zero_checkpoint(sys.argv[1])), 'fp32.pt')"
    )
    with warm.python():
        subprocess.run([sys.executable, "-c", script, checkpoint], check=True)
    return {key: value.detach() for key, value in torch.load("fp32.pt").items()}


class Job:
    """A program in tests/programs, which is given `config` as JSON. Each rank is `warm`, unless it is `cold`."""

    def __init__(self, program, config, ranks, env, cwds, cold):
        self.processes, self._logs, port = [], [], free_port()
        server = None if cold else ray_cluster.SERVERS.get((env or {}).get("RAY_ADDRESS"), warm.chosen())
        for rank in range(ranks or 1):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "GROUP_RANK": 0, "MASTER_PORT": port}
            place = {name: str(value) for name, value in place.items()} if ranks else {}
            argv, cwd = [str(PROGRAMS / program), json.dumps(config)], cwds[rank] if cwds else Path.cwd()
            self._logs.append(Path(cwd, f"job{port}-{rank}.log").absolute())
            with warm.python(server):
                self.processes.append(forks.Script(argv, cwd, os.environ | place | (env or {}), self._logs[-1]))
        self.pid = self.processes[0].pid

    def output(self, rank=None):
        return "\n".join(log.read_text() for log in (self._logs if rank is None else [self._logs[rank]]))

    def failure(self):
        """The end of what the ranks that failed have written."""
        return "\n".join(self.output(rank)[-4000:] for rank, process in enumerate(self.processes) if process.poll())

    def said(self, label, rank=0):
        """What the program has passed to `say(label, value)`."""
        lines = self.output(rank).split(f"@@{label} ")[1:]
        return [json.loads(line.partition("\n")[0]) for line in lines if "\n" in line]

    def await_output(self, text, rank=0, seconds=300):
        eventually(lambda: text in self.output(rank) or self.processes[rank].poll() is not None, seconds)
        assert text in self.output(rank), self.output()[-6000:]

    def wait(self, seconds=500):
        return [process.wait(seconds) for process in self.processes]

    def succeed(self):
        eventually(lambda: any(codes := [p.poll() for p in self.processes]) or None not in codes, 550)
        assert all(process.poll() == 0 for process in self.processes), self.failure()
        return self


@contextmanager
def job(program, ranks=0, env=None, cwds=None, cold=False, **config):
    started = Job(program, config, ranks, env, cwds, cold)
    try:
        yield started
    finally:
        for process in started.processes:
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()


def run(program, ranks=0, env=None, **config):
    with job(program, ranks, env, **config) as started:
        return started.succeed()


class Ranks:
    """The savers of one sharded job, each with an uploader of its own."""

    def __init__(self, count, options=None, **settings):
        self.savers, run_id = (
            [Saver(Settings.read(storage_options=options, **settings)) for _ in range(count)],
            new_run_id(),
        )
        for saver in self.savers:
            saver.join_run(run_id)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        for saver in self.savers:
            saver.close()

    def save(self, url, seed, only=None, tag="checkpoint", mib=0.1, disposable=False):
        tickets = []
        for rank in range(len(self.savers)) if only is None else only:
            files = {f"rank{rank}.pt": [Capture.of(state(seed * 100 + rank, mib))]}
            shard = Shard(rank, len(self.savers), "deepspeed", tag)
            saver, options = self.savers[rank], SaveOptions(seed, disposable=True)
            if disposable:
                tickets.append(saver.submit(RankFiles(files, shard), url, options))
            else:
                tickets.append(saver.save_shard(files, url, shard, step=seed))
        return tickets

    def commit(self, url, seed, **keywords):
        for ticket in self.save(url, seed, **keywords):
            ticket.wait(120)
