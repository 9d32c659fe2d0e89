"""The checkpointers that are compared, each as a `CheckpointIO` and a way to ask whether it is still at work."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from lightning_async_ckpt.integrations.lightning.plugin import AsyncS3CheckpointIO
from lightning_async_ckpt.storage import urls

_CONTROL_STEPS = 12


@dataclass(frozen=True, slots=True)
class Peer:
    io: CheckpointIO
    is_busy: Callable[[], bool] = lambda: False
    pause_after_call: Callable[[], float] = lambda: 0.0  # of the newest save, once it has ended
    first_at_step: int | None = None  # by default, once all is warm


def _ours(url: str, **settings: Any) -> Peer:
    class Timed(AsyncS3CheckpointIO):
        in_call = 0.0

        def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
            super().save_checkpoint(*arguments, **keywords)
            self.in_call = self.last_ticket.pause if self.last_ticket else 0.0

    io = Timed(url, **settings)
    return Peer(
        io, lambda: bool(io.saver.pending()), lambda: io.last_ticket.pause - io.in_call if io.last_ticket else 0
    )


def _control(url: str) -> Peer:
    """It saves nothing, and is busy for about as many steps as the others. So it shows the measurement's own error."""

    class Idle(TorchCheckpointIO):
        steps_left = 0

        def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
            self.steps_left = _CONTROL_STEPS

    def is_busy() -> bool:
        io.steps_left -= 1
        return io.steps_left > 0

    io = Idle()
    return Peer(io, is_busy)


def _lightning_async(url: str) -> Peer:
    class Counted(TorchCheckpointIO):
        def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
            try:
                super().save_checkpoint(*arguments, **keywords)
            finally:
                running.pop()

    class Counting(AsyncCheckpointIO):
        def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
            running.append(None)
            super().save_checkpoint(*arguments, **keywords)

    running: list[None] = []
    return Peer(Counting(Counted()), lambda: bool(running))


class _Dcp(TorchCheckpointIO):
    """`async_save` as torch's documentation recommends it: one stager for all saves, with a cached plan."""

    def __init__(self, in_process: bool) -> None:
        self.future: Any = None
        self._options: dict[str, Any] = {}
        if in_process:
            from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
            from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

            os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            cuda = torch.cuda.is_available()
            staging = StagingOptions(
                use_pinned_memory=cuda, use_shared_memory=True, use_async_staging=False, use_non_blocking_copy=cuda
            )
            self._options = {
                "async_checkpointer_type": AsyncCheckpointerType.PROCESS,
                "async_stager": DefaultStager(staging),
            }

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        import torch.distributed.checkpoint as dcp

        if self.future:
            self.future.result()
        state = {"model": checkpoint["state_dict"], "optimizer": checkpoint["optimizer_states"][0]}
        started = dcp.async_save(state, checkpoint_id=str(path), **self._options)
        self.future = getattr(started, "upload_completion", started)

    def teardown(self) -> None:
        if self.future:
            self.future.result()


def _dcp(url: str, in_process: bool) -> Peer:
    if urls.scheme(url) and torch.__version__.startswith("2.6."):
        raise ImportError("torch 2.6 cannot write a distributed checkpoint to a URL")
    io = _Dcp(in_process)
    return Peer(io, lambda: bool(io.future and not io.future.done()))


def _s3_connector(url: str) -> Peer:
    from s3torchconnector import S3ClientConfig
    from s3torchconnector.lightning import S3LightningCheckpoint

    if urls.scheme(url) != "s3":
        raise ImportError("it writes to S3 only")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return Peer(S3LightningCheckpoint(region, S3ClientConfig(force_path_style=bool(endpoint)), endpoint))


# By the names in `runner.PEERS` and `runner.VARIANTS`. ImportError means that one cannot run here.
MAKERS: dict[str, Callable[[str], Peer]] = {
    "stock": lambda url: Peer(TorchCheckpointIO()),
    "AsyncCheckpointIO": _lightning_async,
    "dcp-thread": lambda url: _dcp(url, in_process=False),
    "dcp-process": lambda url: _dcp(url, in_process=True),
    "s3torchconnector": _s3_connector,
    "ours": _ours,
    "control": _control,
    "ours-at-step-2": lambda url: replace(_ours(url), first_at_step=2),
    "ours-defer-none": lambda url: _ours(url, defer="none"),
    "ours-defer-parameters": lambda url: _ours(url, defer="parameters"),
}
