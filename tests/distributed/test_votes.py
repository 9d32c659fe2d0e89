"""The package's own connections fail no job whose default group works."""

import os
import subprocess
import sys

import pytest
import torch.distributed as dist

from harness import forks
from lightning_async_ckpt.distributed import votes
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.distributed.votes import Vote, Votes
from tests.support import PROGRAMS

pytestmark = pytest.mark.slow

# Two network namespaces with a cable between them, and none to anywhere else.
TWO_NODES = """
set -e
hostname localhost
ip link set lo up
ip link add name node0 type veth peer name node1
ip address add 10.0.0.1/24 dev node0
ip link set node0 up
unshare --net sh -ec '
    touch ready
    until ip link set node1 up 2> /dev/null; do sleep 0.05; done
    ip link set lo up
    ip address add 10.0.0.2/24 dev node1
    exec "$@" 1' sh "$@" &
until [ -e ready ]; do sleep 0.05; done
ip link set node1 netns $!
"$@" 0
wait $!
"""


def test_ranks_connect_where_the_host_name_stands_for_loopback():
    enter = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "sh", "-c"]
    trial = [*enter, "hostname localhost && ip link add name node0 type veth peer name node1"]
    if sys.platform != "linux" or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("this user may not make network namespaces, or has no `ip`")
    command = [*enter, TWO_NODES, "sh", sys.executable, PROGRAMS / "two_nodes.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and done.stdout.count("connected") == 2, done.stderr
    assert "Gloo cannot connect" not in done.stderr


def where_gloo_fails_on_one_rank():
    dist.init_process_group("gloo")
    rank, votes._CONNECT_SECONDS = dist.get_rank(), 1
    if rank == 1:
        votes.interface_of = lambda address: "absent0"
    ballot = Votes(Ranks.current())
    for own in (Vote.NONE, max(Vote), Vote.STOP):
        ballot.cast(own if rank else Vote.DUE)
        dist.barrier()  # training's own collectives come in between
        assert ballot.result(Vote.NONE) == own | Vote.DUE
    ballot.close()
    dist.barrier(dist.new_group())  # the script's later groups still match


def test_ranks_agree_through_the_default_group_where_gloo_cannot_connect_them(tmp_path):
    with forks.ranks(2, tmp_path, dict(os.environ), where_gloo_fails_on_one_rank) as job:
        assert job.wait() == [0, 0], job.output()
    assert job.output().count("Gloo cannot connect the ranks") == 1
