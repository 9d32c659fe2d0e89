"""Two real ranks, each with a tier of its own."""

import os
import signal
import socket
import threading
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from harness import forks
from lightning_async_ckpt import CorruptCheckpointError, Saver, Settings
from lightning_async_ckpt.tiers import connection
from lightning_async_ckpt.tiers.local import LocalTier
from lightning_async_ckpt.tiers.peers import Peers
from tests.support import eventually, state

pytestmark = pytest.mark.slow


def join():
    """Returns this rank, its tier, and the entry that rank 0's tier holds."""
    dist.init_process_group("gloo")
    if (rank := dist.get_rank()) == 0:
        with Saver(Settings.read(spill_dir="tier0")) as saver:
            saver.save(state(1, 9), "x.ckpt")
    dist.barrier()
    return rank, LocalTier(os.path.abspath(f"tier{rank}"), 1 << 30), LocalTier(os.path.abspath("tier0")).entries()[0]


def with_a_keeper_that_freezes():
    rank, tier, entry = join()
    connection.PATIENCE_SECONDS = 2
    peers = Peers(tier, [1 - rank])
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        eventually(Path("frozen").exists)
        peers.copy(entry.folder)
        forks.note(gave_up=True)
        connection.PATIENCE_SECONDS = 60
        eventually(lambda: peers.copy(entry.folder) or LocalTier("tier1").entries(), 20)
    dist.barrier()
    tier.entries()[0].verify()
    peers.close()


def test_copies_go_on_after_a_peer_has_stalled(tmp_path):
    with forks.ranks(2, tmp_path, dict(os.environ), with_a_keeper_that_freezes) as job:
        keeper = psutil.Process(job.processes[1].pid)
        eventually(lambda: not job.is_running() or keeper.status() == psutil.STATUS_STOPPED, 200)
        Path("frozen").touch()
        eventually(lambda: job.notes("gave_up") or not job.is_running())
        job.signal(signal.SIGCONT)
        assert job.wait() == [0, 0], job.output()
    assert job.output().count("has no copy on another node") == 1


def with_several_fits():
    rank, tier, entry = join()
    process = psutil.Process()
    before = set(threading.enumerate()), process.num_fds()
    for _ in range(3):
        peers = Peers(tier, [1 - rank])
        if rank == 1:
            assert peers.open(0, entry, "", "x").read(5, 99) == Path(entry.path("")).read_bytes()[5:104]
        dist.barrier()
        peers.close()
    eventually(lambda: set(threading.enumerate()) <= before[0] and process.num_fds() <= before[1], 10)


def test_a_fit_leaves_no_thread_or_socket_behind(tmp_path):
    with forks.ranks(2, tmp_path, dict(os.environ), with_several_fits) as job:
        assert job.wait() == [0, 0], job.output()


def with_reads_that_cannot_be_served():
    rank, tier, entry = join()
    peers = Peers(tier, [])
    address, port, key = peers._link._ranks[0]
    assert address == "127.0.0.1"
    with socket.create_connection((address, port)) as stranger:
        stranger.sendall(bytes(len(key)))
        assert stranger.recv(1) == b""
    dist.barrier()
    if rank == 0:
        peers.close()
    dist.barrier()
    with pytest.raises(CorruptCheckpointError, match="x.ckpt cannot be read from another node's tier: rank 0"):
        peers.open(0, entry, "", "x.ckpt").read(0, 9)


def test_only_the_jobs_ranks_are_served_and_a_lost_peer_lets_a_resume_fall_back(tmp_path):
    with forks.ranks(2, tmp_path, dict(os.environ), with_reads_that_cannot_be_served) as job:
        assert job.wait() == [0, 0], job.output()
