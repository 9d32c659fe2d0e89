"""What the callbacks that save a run have in common: they bring a Trainer's hooks to its checkpointer."""

from collections.abc import Iterable
from typing import Any

from lightning_async_ckpt.checkpointer.subject import Extras
from lightning_async_ckpt.errors import CheckpointError

from ..checkpoint_io import PluginBase, plugin_of
from ..logs.run_logs import open_plainly
from ..trainer.checkpointer import TrainerCheckpointer, progress_of
from . import fits
from .installer import NeedsPlugin


class CheckpointerCallback(NeedsPlugin):
    only_adds_to_checkpoints = True
    checkpointer: TrainerCheckpointer | None = None  # during a `fit`
    resumed: dict[str, Any] | None = None  # this rank's record in the checkpoint that was loaded

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"checkpointer": None, "resumed": None}

    def parts(self, io: PluginBase, trainer: Any) -> dict[str, Any] | None:
        """The keywords of `BaseCheckpointer` for this `fit`, or None if it is to save nothing."""
        raise NotImplementedError

    def notes(self, trainer: Any) -> Extras:
        """To store with a checkpoint. They come back in `resumed`."""
        return {}

    def newest_checkpoints(self, trainer: Any) -> Iterable[str]:
        """On rank 0: what `ckpt_path="last"` means in `validate`, `test` and `predict`."""
        return ()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        io, self.checkpointer, self.resumed = plugin_of(trainer), None, None
        if io is None or (stage == "fit" and io.fit is None):
            raise CheckpointError(
                f"Pass {type(self).__name__} to the Trainer itself: `configure_callbacks` is too late."
            )
        if io.fit and not fits.is_search(trainer) and (parts := self.parts(io, trainer)):
            known = fits.numbers(trainer), fits.searched(trainer)
            self.checkpointer = TrainerCheckpointer(trainer, io, *known, lambda: self.notes(trainer), **parts)
            io.add_checkpointer(self.checkpointer)
            self.checkpointer.set_up()
        if not fits.is_search(trainer):
            open_plainly(trainer.loggers)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self.checkpointer:
            checkpoint.update(self.checkpointer.extras)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        progress = progress_of(trainer)
        self.resumed = progress.load(checkpoint) if progress else None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.checkpointer:
            self.checkpointer.begin(trainer.global_step)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self.checkpointer:
            self.checkpointer.close()
            fits.note_finished(trainer, self.checkpointer.series.folder)
