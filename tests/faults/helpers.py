"""Trials in which three nodes upload one file together, and one of rank 0's helpers lets it down."""

import io
import os
import signal
import tempfile
import threading
import zipfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from harness import forks
from harness.proxy import RESET, Proxy
from lightning_async_ckpt import Checkpointer
from tests.support import Bucket, assert_same, eventually, uploaders_of

NODES = 3


def _node(endpoints, target, *arguments):
    rank = os.environ["RANK"]
    os.environ.update(LOCAL_RANK="0", GROUP_RANK=rank, NODE_RANK=rank, AWS_ENDPOINT_URL=endpoints[int(rank)])
    os.environ["LIGHTNING_ASYNC_CKPT_CONCURRENCY"] = "4"  # which leaves parts for a helper that is late
    target(*arguments)


class Cluster:
    """Each node reaches the store through a proxy of its own."""

    def __init__(self, server, stack, count):
        self.proxies = [stack.enter_context(Proxy(server)) for _ in range(count)]
        self.s3 = stack.enter_context(Bucket(server, self.proxies[0]))
        self.folder, self._stack = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack

    def start(self, target, *arguments):
        endpoints = [proxy.server.endpoint for proxy in self.proxies]
        ranks = forks.ranks(len(endpoints), self.folder, self.s3.env, _node, endpoints, target, *arguments)
        self.job = self._stack.enter_context(ranks)
        return self.job

    def parts_from(self, node):
        return [
            (request.key, request.query["partNumber"][0]) for request in self.proxies[node].requests if is_part(request)
        ]

    def hold_rank_0_until(self, condition):
        """Or it might send a file this small before a helper has started."""

        def rule(request):
            if is_part(request):
                eventually(condition, 60)

        self.proxies[0].rule = rule


@contextmanager
def cluster(server, count=NODES):
    with ExitStack() as stack:
        yield Cluster(server, stack, count)


def is_part(request):
    return request.operation == "UploadPart" and request.size > 1 << 20


def train(url, differs=None, **settings):
    """It saves once, at the end. The rank that `differs` has one other number in each MiB, which no sample hits."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(5)))
    optimizer = torch.optim.Adam(model.parameters())
    with Checkpointer(url, {"model": model, "optimizer": optimizer}, upload_interval=1000, **settings) as run:
        for _ in range(run.restore(), 1):
            for parameter in model.parameters():
                parameter.grad = torch.rand_like(parameter)
            optimizer.step()
            for tensor in run.run.state.trained() if dist.get_rank() == differs else ():
                tensor.data.view(-1)[100 :: 1 << 18] += 1
            run.after_step()
        if dist.get_rank() == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "expected.pt")


def check_file(nodes, key="continuous-1.ckpt"):
    data = nodes.s3.read(key)
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    stored = torch.load(io.BytesIO(data))
    for name, expected in torch.load(nodes.folder / "expected.pt").items():
        assert_same(stored[name], expected)
    assert not nodes.s3.uploads()


def _train(url, differs, is_encrypted):
    options = {"s3_additional_kwargs": {"ServerSideEncryption": "aws:kms"}} if is_encrypted else None
    train(url, differs, storage_options=options)


def _kill(nodes, victim, with_trainer, served):
    def rule(request):
        if not is_part(request):  # the file's last part is tiny, and may come first
            return None
        if not first.acquire(blocking=False):
            return RESET
        rank = nodes.job.processes[victim].pid
        for pid in [*uploaders_of(rank), *[rank] * with_trainer]:
            os.kill(pid, signal.SIGKILL)
        return None if served else RESET

    first, nodes.proxies[victim].rule = threading.Lock(), rule


def _delay(nodes, victim):
    """The worst moment: its parts reach the store after rank 0's own, and just before the upload is completed."""
    gate, usual = nodes.proxies[victim].hold(is_part), nodes.proxies[0].rule

    def rule(request):
        if request.operation == "Complete" and gate.reached.is_set():
            gate.open()
            eventually(lambda: all(r.is_answered for r in nodes.proxies[victim].requests))
        return usual(request)

    nodes.proxies[0].rule = rule


def run_trial(plan, server, is_encrypted=False):
    victim, healthy = (1, 2) if plan.victim % 2 else (2, 1)
    differs, with_trainer = plan.fault == "helper has other bytes", plan.fault == "helper dies" and plan.times > 1
    with cluster(server) as nodes:
        nodes.hold_rank_0_until(lambda: nodes.parts_from(healthy) and (differs or nodes.parts_from(victim)))
        if plan.fault == "helper dies":
            _kill(nodes, victim, with_trainer, plan.served)
        elif plan.fault == "helper lags":
            _delay(nodes, victim)
        job = nodes.start(_train, nodes.s3.url, victim if differs else None, is_encrypted)
        statuses = job.wait()
        assert with_trainer or statuses == [0] * NODES, f"{plan}\n{statuses}\n{job.output()[-4000:]}"
        check_file(nodes)
        own, lost = set(nodes.parts_from(0)), set(nodes.parts_from(victim))
        assert bool(lost) != differs and lost <= own and nodes.parts_from(healthy), f"{plan}\n{own}\n{lost}"
        starts = [r for r in nodes.proxies[0].requests if r.operation == "Create" and r.key.endswith(".ckpt")]
        assert len(starts) == 1, "the whole upload was made again"
    return "completed"
