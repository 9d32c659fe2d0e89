"""The commit protocol with many simulated ranks, each a thread that stores one small file, on a real server."""

import argparse
import multiprocessing
import os
import time
import uuid
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from harness.servers import s3_server
from lightning_async_ckpt.archive.stamp import Stamp
from lightning_async_ckpt.patching import wrap
from lightning_async_ckpt.sharded.manifest import StoredFile
from lightning_async_ckpt.sharded.rendezvous import Receipt, Rendezvous, Shard
from lightning_async_ckpt.storage.access import Access
from lightning_async_ckpt.storage.retry import Retry
from lightning_async_ckpt.storage.s3.client import Client

from .common import print_table

ARRIVAL_SECONDS = 20


def play(ranks, world_size, url, options, features, stamp):
    """Returns the key of every request, with the time of its answer. Ranks arrive evenly, as uploads end."""
    requests = []

    def counted(original, client, operation, url, **parameters):
        try:
            return original(client, operation, url, **parameters)
        finally:
            requests.append((operation, url, time.time()))

    wrap(Client, "call", counted)
    store = Access(options).store(url).with_retry(Retry(300))
    if 0 not in ranks:
        os.nice(10)  # the other ranks would be on machines of their own

    def one_rank(rank):
        time.sleep(ARRIVAL_SECONDS * rank / world_size)
        rendezvous = Rendezvous(store, features, url, stamp, Shard(rank, world_size, "deepspeed", "checkpoint"))
        folder, name = rendezvous.choose_folder(), f"rank{rank}.pt"
        store.put(f"{url}/{folder}/{name}", b"shard")
        receipt = Receipt(folder, {name: StoredFile(5, zlib.crc32(b"shard"))}, 600)
        rendezvous.hand_in(receipt)
        rendezvous.settle(receipt)

    with ThreadPoolExecutor(len(ranks)) as pool:
        list(pool.map(one_rank, ranks))
    return requests


def measure(server, world_size):
    url = f"s3://{server.make_bucket()}/x.ckpt"
    features = Access(server.options).store(url).check(url)
    shared = (world_size, url, server.options, features, Stamp(f"{uuid.uuid4().hex[:12]}-1", 1, time.time()))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        parts = [pool.submit(play, ranks, *shared) for ranks in (range(1), range(1, world_size))]
        requests = [request for part in parts for request in part.result()]
    last_receipt, commit = (
        max(at for operation, url, at in requests if operation == "PutObject" and name in url)
        for name in ("receipt-", "/latest")
    )
    return [world_size, len(requests), f"{len(requests) / world_size:.1f}", f"{commit - last_receipt:.2f} s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 256, 1024])
    with s3_server() as server:
        rows = [measure(server, world_size) for world_size in parser.parse_args().ranks]
    print_table(["Ranks", "Requests", "Per rank", "Commit after the last receipt"], rows)


if __name__ == "__main__":
    main()
