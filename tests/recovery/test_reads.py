"""A resume reads each byte once, and damage that only the load finds sends all ranks back together."""

import os
from contextlib import contextmanager, suppress

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from harness import LOOPBACK_ONLY, cpu_deepspeed, forks
from harness.proxy import RESET
from lightning_async_ckpt import AsyncS3CheckpointIO, Checkpointer, CorruptCheckpointError
from lightning_async_ckpt.errors import OutageError
from lightning_async_ckpt.storage.s3.store import _S3Reader
from tests.faults.recovery import entries
from tests.support import MIB

pytestmark = pytest.mark.filterwarnings("ignore")
NEVER = {"overhead": 1e-9, "upload_interval": 1e6}


@contextmanager
def dcp_job(url, net, **settings):
    fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    with Checkpointer(url, {"net": net}, **NEVER, **settings) as run:
        yield run.continuous(range(9), epochs=1)


@contextmanager
def fabric_job(url, net, **settings):
    from lightning import Fabric

    io = AsyncS3CheckpointIO(url, **settings)
    (fabric := Fabric(accelerator="cpu", devices=2, strategy="ddp", plugins=[io])).launch()
    with io.saver:
        yield io.continuous(fabric, {"net": fabric.setup(net)}, range(9), epochs=1, **NEVER)


@contextmanager
def engine_job(url, net, **settings):
    import deepspeed

    from lightning_async_ckpt.deepspeed import attach

    cpu_deepspeed.prepare()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1, "reduce_bucket_size": 1e5}}
    engine = deepspeed.initialize(model=net, optimizer=torch.optim.AdamW(net.parameters()), config=config)[0]
    with (attached := attach(engine, url, **settings)).saver:
        yield attached.continuous(range(9), epochs=1, **NEVER)


def resume(job, url, *for_store, **settings):
    """Returns the values in this rank's weights. It then saves a snapshot for each of `for_store`, and crashes."""
    net = torch.nn.Linear(1024, 1024, bias=False)
    with suppress(ZeroDivisionError), job(url, net, **settings) as batches:
        next(steps := iter(batches))  # which resumes
        weight = getattr(net.weight, "to_local", net.weight.detach)().detach()
        found, checkpointer = weight.unique().tolist()[:2], batches._loop
        for step, is_stored in enumerate(for_store, 1):
            weight.fill_(step)
            checkpointer.save_step(step, for_store=is_stored)
            checkpointer.run.drain()
        steps.throw(ZeroDivisionError)
    if dist.is_initialized():
        dist.barrier()
    return found


def newest_files(tier):
    folders = [(fields["origin"]["number"], folder) for folder, fields in entries(tier)]
    return [path for number, folder in folders if number == max(folders)[0] for path in (folder / "files").iterdir()]


def damage(tier):
    """A tensor in the last rank's file, if it has one."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        path = max(newest_files(tier), key=lambda path: ("_1_" in path.name, path.stat().st_size))
        data = bytearray(path.read_bytes())
        data[len(data) // 3] ^= 1
        path.write_bytes(data)
    if dist.is_initialized():
        dist.barrier()


@contextmanager
def counting_reads():
    sizes, preadv, get = [], os.preadv, _S3Reader.read_into
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "preadv", lambda *given: sizes.append(count := preadv(*given)) or count)
        patch.setattr(_S3Reader, "read_into", lambda *given: sizes.append(sum(map(len, given[2]))) or get(*given))
        yield sizes


def on_a_rank(job, url):
    dist.init_process_group("gloo")

    def note_resume(source, **settings):
        with counting_reads() as sizes:
            forks.note(source=source, found=resume(job, url, **settings), read=sum(sizes))

    resume(job, url, True, False, spill_dir="tier")
    forks.note(size=sum(path.stat().st_size for path in newest_files("tier")))
    note_resume("tier", spill_dir="tier")
    damage("tier")
    note_resume("damaged", spill_dir="tier")
    note_resume("store")
    if job is dcp_job:
        resume(job, f"{url}-alone", False, spill_dir="alone")
        damage("alone")
        with pytest.raises(CorruptCheckpointError, match="start the job again"):
            resume(job, f"{url}-alone", spill_dir="alone")
        assert len(resume(job, f"{url}-alone", spill_dir="alone")) > 1  # new weights


@pytest.mark.parametrize(("job", "needed_by_both"), [(dcp_job, 0), (fabric_job, 4 * MIB), (engine_job, 4 * MIB)])
def test_a_resume_reads_once_and_all_ranks_fall_back_together(s3, tmp_path, job, needed_by_both):
    with forks.ranks(2, tmp_path, LOOPBACK_ONLY | s3.env, on_a_rank, job, f"{s3.url}/run") as ranks:
        assert ranks.wait() == [0, 0], ranks.output()[-6000:]
    size, notes = ranks.notes("size", 0)[0]["size"], [ranks.notes("source", rank) for rank in range(2)]
    assert [[note["found"] for note in own] for own in notes] == [[[2], [1], [1]]] * 2
    from_tier, _, from_store = (first["read"] + second["read"] for first, second in zip(*notes, strict=True))
    assert 0.9 * size < from_tier < 1.3 * (size + needed_by_both) and 0.9 * size < from_store < 1.3 * size


@contextmanager
def plain_job(url, net, **settings):
    with Checkpointer(url, {"net": net}, **NEVER, **settings) as run:
        yield run.continuous(range(9), epochs=1)


def test_with_the_store_down_a_resume_reads_once_and_never_begins_anew(s3):
    url, settings = f"{s3.url}/run", {"spill_dir": "tier", "storage_options": s3.options, "retry_timeout": 0.1}
    resume(plain_job, url, False, **settings)
    s3.proxy.spoil(lambda request: True, RESET)
    with counting_reads() as sizes:
        assert resume(plain_job, url, **settings) == [1]
    assert 4 * MIB < sum(sizes) < 5 * MIB
    damage("tier")
    with pytest.raises(OutageError):
        resume(plain_job, url, **settings)
