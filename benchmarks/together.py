"""From a notice to the exit of a DDP job whose nodes each have a capped link of their own to the store."""

import argparse
import os
import signal
import time
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from lightning.pytorch import Callback

from harness import forks
from harness.slow_link import slow_link
from lightning_async_ckpt import AsyncS3CheckpointIO, ContinuousCheckpoint
from lightning_async_ckpt._util.units import parse_size

from .common import MB, print_table, store
from .nodes import fit

_WARM_STEPS = 20


class Steps(Callback):
    def on_train_batch_end(self, trainer, *_):
        forks.note(step=trainer.global_step)


def _node(endpoints, url, size, together):
    rank = os.environ["RANK"]
    os.environ.update(LOCAL_RANK="0", GROUP_RANK=rank, NODE_RANK=rank, AWS_ENDPOINT_URL=endpoints[int(rank)])
    io = AsyncS3CheckpointIO(upload_together=together)
    io.saver.add_hook(lambda ticket: forks.note(upload=ticket.seconds, size=ticket.size, state=ticket.state))
    fit(size, [Steps(), ContinuousCheckpoint(url, upload_interval=3600)], [io], num_nodes=len(endpoints))


def measure(endpoints, url, size, together):
    """The seconds from the notice until every rank has gone, and rank 0's note of the upload."""
    with (
        TemporaryDirectory() as folder,
        forks.ranks(len(endpoints), folder, dict(os.environ), _node, endpoints, url, size, together) as job,
    ):
        while len(job.notes("step", 0)) < _WARM_STEPS:
            assert job.is_running(), job.output()[-4000:]
            time.sleep(0.2)
        started = time.monotonic()
        job.signal(signal.SIGTERM)
        statuses, seconds = job.wait(), time.monotonic() - started
        (note,) = job.notes("upload", 0)
        assert set(statuses) == {143} and note["state"] == "committed", job.output()[-4000:]
        return seconds, note


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="256MiB")
    parser.add_argument("--link", type=parse_size, default="8MB", help="bytes a second, for each node")
    parser.add_argument("--nodes", type=int, default=4)
    arguments = parser.parse_args()
    with store() as (url, server), ExitStack() as stack:
        links = [stack.enter_context(slow_link(server, total=arguments.link)) for _ in range(arguments.nodes)]
        endpoints = [link.endpoint for link in links]
        alone, together = (measure(endpoints, f"{url}/{shares}", arguments.size, shares) for shares in (False, True))
    print(f"A file of {alone[1]['size'] / MB:.0f} MB, and {arguments.nodes} links of {arguments.link / MB:g} MB/s.\n")
    rows = [
        [name, f"{note['upload']:.1f} s", f"{seconds:.1f} s", f"{seconds / alone[1]['upload']:.2f}"]
        for name, (seconds, note) in {"Rank 0 alone": alone, "All nodes": together}.items()
    ]
    print_table(["Uploaded by", "Upload", "From the notice to the exit", "Against one node's upload"], rows)


if __name__ == "__main__":
    main()
