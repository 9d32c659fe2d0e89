"""One of two nodes whose host names stand for loopback. Only the default group knows the network, as NCCL would."""

import os
import sys

import torch.distributed as dist

from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.distributed.votes import Vote, Votes
from lightning_async_ckpt.tiers.connection import Link, receive

rank = int(sys.argv[1])
os.environ["GLOO_SOCKET_IFNAME"] = f"node{rank}"
dist.init_process_group("gloo", f"tcp://{'10.0.0.1' if rank else 'localhost'}:29500", rank=rank, world_size=2)
del os.environ["GLOO_SOCKET_IFNAME"]

votes = Votes(Ranks.current())
votes.cast(Vote.DUE if rank else Vote.STOP)
assert votes.result(Vote.NONE) == Vote.DUE | Vote.STOP and "GLOO_SOCKET_IFNAME" not in os.environ
link = Link(lambda note, connection: connection.sendall(bytes([rank])))
with link.request(1 - rank) as reply:
    assert receive(reply, 1) == bytes([1 - rank])
dist.barrier()
print("connected", flush=True)
os._exit(0)  # gloo's threads can abort a Python that ends right after a collective
