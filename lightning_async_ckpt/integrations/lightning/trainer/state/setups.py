"""When a loop last asked the script for its loaders, which may depend on the epoch and on random draws."""

from typing import Any

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.checkpointer.position import randomness

from .attributes import SCRIPT, Attributes


class LoaderSetup:
    """`stage` is "train" or "val", as in the names of the loop's attributes."""

    def __init__(self, trainer: Any, loop: Any, stage: str, attributes: Attributes) -> None:
        self._trainer, self._loop, self._attributes = trainer, loop, attributes
        self._should_reload, self._reloaded_at = f"_should_reload_{stage}_dl", f"_last_{stage}_dl_reload_epoch"
        self._made: dict[str, Any] | None = None

    def before_setup(self) -> None:
        trainer = self._trainer
        if self._loop._combined_loader is None or getattr(self._loop, self._should_reload):
            self._made = {"epoch": trainer.current_epoch}
            if trainer.reload_dataloaders_every_n_epochs:
                self._made |= {"random": randomness.capture(), "attributes": self._attributes.capture()}

    def capture(self) -> dict[str, Any] | None:
        if self._made is None or self._loop._combined_loader is None:
            return None
        return self._made | {"reloaded_at": getattr(self._loop, self._reloaded_at)}

    def restore(self, saved: dict[str, Any] | None) -> None:
        """It changes the RNG state."""
        loop = self._loop
        if saved is None or self._made is None or saved["epoch"] != self._made["epoch"] or "random" in saved:
            loop._combined_loader = None
        if saved:
            if "random" in saved:
                self._attributes.restore(saved["attributes"], SCRIPT)
                randomness.restore(saved["random"])
            with shadowed(self._trainer.fit_loop.epoch_progress.current, completed=saved["epoch"]):
                loop.setup_data()
            setattr(loop, self._reloaded_at, saved["reloaded_at"])
