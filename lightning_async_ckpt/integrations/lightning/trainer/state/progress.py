"""Where a `fit` stands on this rank: it goes into each checkpoint, and a resume goes on from there.

A checkpoint is saved after a batch, ahead of its validation; between two epochs; or by a ModelCheckpoint inside one of
the `HOOKS`, whose rest the resume then runs.
"""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from lightning_async_ckpt.checkpointer.position import randomness, wrappers
from lightning_async_ckpt.checkpointer.position.tracker import KEY, Position, Record

from ...logs.run_logs import RunLogs
from ..batches import FitBatches
from . import buffers, callbacks, metrics, pruning
from .attributes import DATA, OTHERS, Attributes
from .gradients import Gradients
from .setups import LoaderSetup

BATCH_END, VALIDATION_END, EPOCH_END = HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
_ON_DEVICE = ("logged", "attributes", "gradients", "buffers", "callbacks", "hook")


class Progress:
    def __init__(self, trainer: Any, position: Position, logs: RunLogs) -> None:
        self._trainer, self.position, self._logs = trainer, position, logs
        self.attributes, self.gradients = Attributes(trainer), Gradients(trainer)
        self.training_setup = LoaderSetup(trainer, trainer.fit_loop, "train", self.attributes)
        self.validation_setup = LoaderSetup(trainer, trainer.fit_loop.epoch_loop.val_loop, "val", self.attributes)
        self.has_trained = False  # in this job
        self.ahead_of_validation: Record = {}
        self._unfinished: dict[str, Any] = {}
        self._pruning: dict[str, Any] = {}

    @property
    def batches(self) -> FitBatches:
        return FitBatches(self._trainer, self.position)

    @property
    def is_resuming_in_epoch(self) -> bool:
        record = self.position.loaded
        return bool(record and (record["batches"] is not None or record.get("hook")))

    def before_batch(self) -> None:
        self.has_trained, self._unfinished = True, {}
        self.gradients.before_batch()

    def note_validated(self) -> None:
        self._trainer._last_val_time = time.monotonic()

    def take_unfinished(self, hook: str) -> dict[str, Any]:
        """Once: who had saved the loaded checkpoint, if that was inside this `hook`."""
        if self._unfinished.get("name") != hook:
            return {}
        unfinished, self._unfinished = self._unfinished, {}
        return unfinished

    def mark(
        self, is_between_epochs: bool = False, hook: str | None = None, saver: Any = None, outputs: Any = None
    ) -> Record:
        """This moment. With a `hook`, the callback `saver` is in the middle of it. It makes no collective."""
        trainer, batches = self._trainer, self.batches
        fit_loop, val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        own = {
            "logged": metrics.capture(trainer, is_between_epochs),
            "logs": self._logs.ends(),
            "attributes": self.attributes.capture(),
            "gradients": self.gradients.capture(),
            "buffers": buffers.capture(trainer),
            "callbacks": {key: adapter.capture() for key, adapter in callbacks.adapters(trainer)},
            "setups": [self.training_setup.capture(), self.validation_setup.capture()],
            "validation_batches": dict(val_loop._seen_batches_per_dataloader),
            "since_validation": time.monotonic() - getattr(trainer, "_last_val_time", time.monotonic()),
            "is_restarting": fit_loop.restarting,  # for the first epoch after a finder, or after a stock checkpoint
            "finished_with": callbacks.limits(trainer) if trainer.should_stop else None,
            "hook": hook and {"name": hook, "saver": saver.state_key, "outputs": _scalars(outputs)},
            "prefetched": batches.prefetched_to_store,
        }
        if hook == VALIDATION_END:
            ahead = self.ahead_of_validation
            own["logged"]["place"] = ahead["logged"]["place"]
            modes = {key: value for key, value in ahead["attributes"]["values"].items() if key[1] == "training"}
            own["attributes"]["values"] |= modes
        return self.position.mark(
            batches.loaders, None if is_between_epochs or hook == EPOCH_END else batches.used, **own
        )

    def extras(self, mark: Record) -> dict[str, Any]:
        """On every rank. What goes into the checkpoint."""
        trainer = self._trainer
        # One rank leaves tensors to the snapshot's copy. Several pickle them for rank 0, in a collective that waits.
        if trainer.world_size > 1:
            mark = mark | metrics.moved({name: mark[name] for name in _ON_DEVICE}, "cpu")
        return {KEY: self.position.record(self.batches.loaders, **mark)} | pruning.capture(trainer)

    def before_weights(self, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        pruning.take_masks_out(trainer, checkpoint)
        if KEY in checkpoint and trainer.precision == "64-true":  # or they would be rounded to 32 bits on their way
            trainer.precision_plugin.convert_module(trainer.lightning_module)

    def load(self, checkpoint: dict[str, Any]) -> Record | None:
        """On every rank, from `on_load_checkpoint`."""
        for _, adapter in callbacks.adapters(self._trainer):
            adapter.before_load()
        if not (record := self.position.loaded or self.position.load(checkpoint.get(KEY))):
            return None
        self._pruning, loop = checkpoint.get(pruning.KEY, {}), checkpoint["loops"]["fit_loop"]
        loop["state_dict"].pop("combined_loader", None)  # which is rank 0's alone
        for span in ("total", "current"):
            batches, epochs = loop["epoch_loop.batch_progress"][span], loop["epoch_progress"][span]
            batches["completed"] = batches["processed"]
            epochs["completed"] = epochs["processed"] = epochs[
                "completed" if self.is_resuming_in_epoch else "processed"
            ]
        return record

    def before_fit_start(self) -> None:
        if record := self.position.loaded:
            for key, adapter in callbacks.adapters(self._trainer):
                adapter.before_fit_start(record.get("callbacks", {}).get(key, {}))

    def before_loops(self) -> None:
        """When Lightning has loaded all of its own."""
        trainer, record = self._trainer, self.position.loaded
        self.gradients.watch()
        if record and not self.is_resuming_in_epoch:
            trainer.should_stop |= self._has_stopped(record)
        if record and "setups" in record:
            self.training_setup.restore(record["setups"][0])
        if record and "setups" in record and trainer.enable_validation:
            trainer.validating = True
            self.validation_setup.restore(record["setups"][1])
            trainer.training = True

    def _has_stopped(self, record: Record) -> bool:
        saved = record.get("finished_with")  # an earlier release noted only the first two
        return bool(saved) and saved == callbacks.limits(self._trainer)[: len(saved or ())]

    def restore(self, with_data: bool = True) -> None:
        """After `on_train_start`. From here on, Lightning's loops take the run for an unbroken one."""
        trainer, record, is_in_epoch = self._trainer, self.position.loaded, self.is_resuming_in_epoch
        assert record
        fit_loop, val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        self._restore_objects(record)
        if with_data:
            self._restore_data(record)
        else:
            randomness.restore(record["random"])
        for loop in (fit_loop, fit_loop.epoch_loop, val_loop):
            loop.on_iteration_done()
        if "validation_batches" in record:
            val_loop._seen_batches_per_dataloader = defaultdict(int, record["validation_batches"])
            trainer._last_val_time = time.monotonic() - record["since_validation"]
        if is_in_epoch:
            fit_loop._restarting, trainer.should_stop = record.get("is_restarting", False), self._has_stopped(record)
        self._unfinished = record.get("hook") or {}

    def _restore_objects(self, record: Record) -> None:
        trainer = self._trainer
        pruning.restore(trainer, self._pruning)
        self._pruning = {}
        self.attributes.restore(record.get("attributes"), OTHERS)
        self.attributes.say_what_is_lost()
        for key, adapter in callbacks.adapters(trainer):
            adapter.restore(record.get("callbacks", {}).get(key, {}))
        buffers.restore(trainer, record.get("buffers"))
        metrics.restore(trainer, record.get("logged"))
        self.gradients.restore(record.get("gradients", {}))

    def _restore_data(self, record: Record) -> None:
        """Workers that started ahead of the first `on_train_epoch_start` have never seen what it sets."""
        batches, is_first = self.batches, self._trainer.current_epoch == 0
        with_workers = [loader for loader in wrappers.members(batches.loaders) if getattr(loader, "num_workers", 0)]
        if not any(is_first or getattr(loader, "persistent_workers", False) for loader in with_workers):
            self.attributes.restore(record.get("attributes"), DATA)
        self.position.restore(batches)
        self.attributes.restore(record.get("attributes"), DATA)


def _scalars(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return {name: value for name, each in outputs.items() if (value := _scalars(each)) is not None}
    if type(outputs) is torch.Tensor:
        return outputs.detach() if outputs.numel() == 1 else None
    return outputs if type(outputs) in (bool, int, float) else None
