"""The commit protocol with many simulated ranks, each a thread that stores one small file, on a real server."""

import argparse
import multiprocessing
import os
import time
import uuid
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from harness.servers import s3_server
from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt.commit.receipts import RECEIPT, Receipt
from lightning_async_ckpt.commit.rendezvous import Rendezvous, Shard
from lightning_async_ckpt.format.manifest import StoredFile
from lightning_async_ckpt.format.stamp import Stamp
from lightning_async_ckpt.storage.access import Access
from lightning_async_ckpt.storage.retry import Retry
from lightning_async_ckpt.storage.s3.client import Client

from .common import print_table

ARRIVAL_SECONDS = 20


def play(ranks, world_size, url, options, features, stamp):
    """Returns the count of requests, and when each receipt that they listed was stored. Ranks arrive evenly."""
    requests, receipts = [], {}

    def counted(original, client, operation, url, **parameters):
        requests.append(operation)
        reply = original(client, operation, url, **parameters)
        # The server's clock: among a thousand threads, one may hear its answer seconds late.
        receipts.update({o["Key"]: o["LastModified"] for o in reply.get("Contents", ()) if RECEIPT in o["Key"]})
        return reply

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
    return len(requests), receipts


def measure(server, world_size):
    bucket = server.make_bucket()
    url = f"s3://{bucket}/x.ckpt"
    features = Access(server.options).store(url).check(url)
    shared = (world_size, url, server.options, features, Stamp(f"{uuid.uuid4().hex[:12]}-1", 1, time.time()))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        parts = [pool.submit(play, ranks, *shared) for ranks in (range(1), range(1, world_size))]
        (leader_requests, receipts), (follower_requests, _) = (part.result() for part in parts)
    assert len(receipts) == world_size - 1
    (pointer,) = server.client.list_objects_v2(Bucket=bucket, Prefix="x.ckpt/latest")["Contents"]
    delay, requests = pointer["LastModified"] - max(receipts.values()), leader_requests + follower_requests
    return [world_size, requests, f"{requests / world_size:.1f}", f"{delay.total_seconds():.2f} s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 256, 1024])
    with s3_server() as server:
        rows = [measure(server, world_size) for world_size in parser.parse_args().ranks]
    print_table(["Ranks", "Requests", "Per rank", "Commit after the last receipt"], rows)


if __name__ == "__main__":
    main()
