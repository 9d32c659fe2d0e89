"""Mixed into the loops of a Trainer that has the plugin: the points that callbacks have no hook for.

A position is recorded after a batch, ahead of its validation, or between two epochs. Lightning's own restart logic
skips or repeats some of what follows such a point, so a resume with a position turns it off and goes on from there.
"""

import warnings
from typing import Any

from lightning_async_ckpt.checkpointer.position.tracker import KEY, Position

from ..checkpoint_io import checkpointers_of
from ..classes import Mixin
from . import metrics
from .batches import FitBatches
from .signals import checks_for_sigterm, stop_if_any_rank_has_heard


def _position(trainer: Any) -> Position | None:
    return next((checkpointer.position for checkpointer in checkpointers_of(trainer)), None)


def record_position(trainer: Any, is_between_epochs: bool, **more: Any) -> Any:
    """On every rank. Returns what goes into the checkpoint."""
    position = _position(trainer)
    assert position
    batches = FitBatches(trainer, position)
    more |= {"prefetched": batches.prefetched_to_store, "logged": metrics.capture(trainer, is_between_epochs)}
    return position.record(batches.loaders, None if is_between_epochs else batches.used, **more)


def load_position(trainer: Any, checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """On every rank, from `on_load_checkpoint`."""
    position = _position(trainer)
    record = position and (position.loaded or position.load(checkpoint.get(KEY)))
    if record:
        loop = checkpoint["loops"]["fit_loop"]
        loop["state_dict"].pop("combined_loader", None)  # which is rank 0's alone
        progress = loop["epoch_progress" if record["batches"] is None else "epoch_loop.batch_progress"]
        for counts in (progress["total"], progress["current"]):
            counts["completed"] = counts["processed"]
    return record or None


def _go_on_from(trainer: Any, position: Position) -> None:
    assert position.loaded
    metrics.restore(trainer, position.loaded.get("logged"))
    position.restore(FitBatches(trainer, position))
    fit_loop = trainer.fit_loop
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        loop.on_iteration_done()


class FitLoopMixin(Mixin):
    trainer: Any

    def run(self) -> None:
        self.stock.run()
        if (position := _position(self.trainer)) and position.loaded:  # a finished run, whose results the script reads
            metrics.restore(self.trainer, position.loaded.get("logged"))

    def _load_combined_loader_states(self) -> None:
        """The last call before Lightning makes the first iterator of new loaders."""
        self.stock._load_combined_loader_states()
        if position := _position(self.trainer):
            FitBatches(self.trainer, position).before_iterator(is_first=True)

    def on_advance_start(self) -> None:
        position = _position(self.trainer)
        if position and position.loaded and position.loaded["batches"] is None:
            _go_on_from(self.trainer, position)
        self.stock.on_advance_start()


class EpochLoopMixin(Mixin):
    trainer: Any
    _has_just_resumed = False

    def reset(self) -> None:
        position = _position(self.trainer)
        if not (position and position.loaded):
            self.stock.reset()
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
            self.stock.reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        position, trainer = _position(self.trainer), self.trainer
        if position and trainer.current_epoch > 0 and not trainer.fit_loop.restarting:
            FitBatches(trainer, position).before_iterator(is_first=False)
        self.stock.on_run_start(data_fetcher)
        if position and not position.loaded:
            position.before_first_batch()

    def advance(self, data_fetcher: Any) -> None:
        position = _position(self.trainer)
        if not (position and position.loaded):
            if self.trainer.world_size > 1 and not checks_for_sigterm(self):
                stop_if_any_rank_has_heard(self.trainer)
            self.stock.advance(data_fetcher)
            return
        # In place of the batch after which the checkpoint was saved.
        _go_on_from(self.trainer, position)
        self._has_just_resumed = True

    def on_advance_end(self, data_fetcher: Any) -> None:
        has_just_resumed, self._has_just_resumed = self._has_just_resumed, False
        for checkpointer in () if has_just_resumed else checkpointers_of(self.trainer):
            checkpointer.after_train_batch(validation_follows=self.stock._should_check_val_fx(data_fetcher))
        self.stock.on_advance_end(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        stop_if_any_rank_has_heard(self.trainer)
