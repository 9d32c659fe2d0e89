"""Mixed into each ModelCheckpoint of a Trainer that has the plugin."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.checkpointer.saving.folders import NotSharedError
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.storage import urls

from ..checkpoint_io import PluginBase, plugin_of, run_of
from ..classes import Mixin, implements, is_a, is_library
from . import readers
from .best_files import BestFiles
from .destination import destination, is_redirected
from .last import author_of, depth_of, last_files
from .loggers import notify_on_commit

_NOTES = "async_ckpt"  # in the callback's state, where stock Lightning ignores it


class ModelCheckpointMixin(Mixin):
    own_attributes = ("_plugin", "_link_hold", "_best_files", "_trainer", "_outputs")
    _best_files: BestFiles | None = None  # in a continuous run
    _link_hold: int | None = None
    _outputs: Any = None  # of `training_step`, during `on_train_batch_end`

    best_model_path, kth_best_model_path = readers.AwaitedPaths(), readers.AwaitedPaths()
    last_model_path, best_k_models = readers.AwaitedPaths(), readers.AwaitedPaths()
    dirpath = readers.AwaitedPaths(only_under_the_variable=True)  # it mostly serves to write other files there
    save_top_k: int
    save_last: Any
    monitor: str | None
    mode: str

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        readers.mark_methods(cls)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        io = plugin_of(trainer)
        if io is None:
            self.stock.setup(trainer, pl_module, stage)
            return
        self._plugin, self._trainer, self._best_files = io, trainer, None
        unnamed, target = self.dirpath is None, destination(io, self, trainer)
        if target:
            self.dirpath = "."
        # Stock set-up would list the folder with default credentials, and refuse links on a store.
        with shadowed(self, save_top_k=0, save_last=True):
            self.stock.setup(trainer, pl_module, stage)
        if target or urls.scheme(str(self.dirpath)):
            self.dirpath = trainer.strategy.broadcast(target or str(self.dirpath))
        folder = io.saver.access.locate(self.dirpath)
        self._fs = io.saver.access.filesystem(folder)
        run = io.fit
        if run is None or trainer.fast_dev_run or not (self.save_top_k or self.save_last):
            return
        try:
            run.prepare(folder)
        except NotSharedError as error:
            if not (unnamed and any(hasattr(other, "make_plugin") for other in trainer.callbacks)):
                raise
            log.warning(
                "%s Lightning's default ModelCheckpoint is turned off; other checkpoints are unaffected.", error
            )
            self.save_top_k, self.save_last = 0, False
            return
        if trainer.is_global_zero and run.names.survey(folder, depth_of(self)) and self.save_top_k:
            warnings.warn(f"Checkpoint directory {self.dirpath} exists and is not empty.", stacklevel=1)
        if io.checkpointer and io.checkpointer.series.is_rotated:
            self._best_files = BestFiles(run, io.checkpointer.attempt.folder, self)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self.stock.on_fit_end(trainer, pl_module)
        if self._best_files:
            self._best_files.close()

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self.stock.state_dict()
        if self._best_files and self._plugin.options.number:  # which only a continuous save has
            step, own = self._trainer.global_step, vars(self)
            state[_NOTES] = self._best_files.note_state(step, state)
            state[_NOTES]["has_this_step"] = own["_last_global_step_saved"] == step
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """From the run's own checkpoint it goes on as if unbroken, though its folder has moved or is empty."""
        checkpointer = self._plugin.checkpointer if self._best_files else None
        resumed = str(self._trainer.ckpt_path) if checkpointer else ""
        is_own = checkpointer and checkpointer.attempt.is_on_line(resumed)
        if not (is_own and self._best_files and state_dict.get("dirpath")):
            self.stock.load_state_dict(state_dict)
            return
        notes = state_dict.get(_NOTES, {})
        self.stock.load_state_dict(self._best_files.restore(state_dict, notes))
        if self.monitor:
            self._rank_again()
        elif notes.get("has_this_step") and not self.best_model_path and not urls.is_within(resumed, self.dirpath):
            self.best_model_path = resumed  # the same weights as in the file that another machine has

    def _rank_again(self) -> None:
        """In case a file is gone."""
        scores, (better, worse) = self.best_k_models, (min, max) if self.mode == "min" else (max, min)
        self.best_model_path = better(scores, key=scores.get, default="")
        self.best_model_score = scores.get(self.best_model_path)
        if scores and len(scores) >= self.save_top_k:
            self.kth_best_model_path = worse(scores, key=scores.get)
            self.kth_value = scores[self.kth_best_model_path]

    def file_exists(self, filepath: Any, trainer: Any) -> bool:
        run = run_of(trainer)
        if run is None:
            return bool(self.stock.file_exists(filepath, trainer))
        url = run.saver.access.locate(filepath)
        exists = trainer.is_global_zero and url in run.names
        if exists and self._best_files:
            exists = not self._best_files.is_free(url, trainer.global_step)
        return bool(trainer.strategy.reduce_boolean_decision(exists, all=False))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *arguments: Any, **keywords: Any) -> None:
        with self._saving_hook(trainer), shadowed(self, _outputs=outputs):
            self.stock.on_train_batch_end(trainer, pl_module, outputs, *arguments, **keywords)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        with self._saving_hook(trainer):
            self.stock.on_train_epoch_end(trainer, pl_module)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        with self._saving_hook(trainer):
            self.stock.on_validation_end(trainer, pl_module)

    @contextmanager
    def _saving_hook(self, trainer: Any) -> Iterator[None]:
        """Between the saves of consecutive stock callbacks no code of the user's runs, so they can share one copy."""
        run, keep_sharing = run_of(trainer), False
        try:
            if run and _is_stock(self) and saving_changes_nothing(trainer):
                run.share_copies()
            yield
            following = [after for before, after in pairwise(trainer.callbacks) if before is self]
            keep_sharing = any(map(_is_stock, following)) and trainer.lightning_module.automatic_optimization
        finally:
            if run:
                self._release_link_hold(run)
                if not keep_sharing:
                    run.stop_sharing()

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        io = plugin_of(trainer)
        if not (io and io.fit):
            self.stock._save_checkpoint(trainer, filepath)
            return
        checkpointer: Any = None if vars(self)["save_weights_only"] else io.checkpointer
        with ExitStack() as stack:
            if checkpointer:
                after = {"_last_global_step_saved": trainer.global_step, "_last_checkpoint_saved": filepath}
                if trainer.validating:
                    after["_defer_save_until_validation"] = False
                with shadowed(self, **after):  # as stock Lightning will have it after this save
                    stack.enter_context(checkpointer.adding_position(self, self._outputs))
            self._save_in_run(trainer, io, io.fit, filepath)

    def _save_in_run(self, trainer: Any, io: PluginBase, run: TrainingRun, filepath: str) -> None:
        url = io.saver.access.locate(filepath)
        listeners = [logger for logger in trainer.loggers if implements(logger, "after_save_checkpoint")]
        if self.save_last == "link" and self._link_hold is None:
            self._link_hold = io.saver.operations.ledger.hold()  # the link still shows the checkpoint that goes next
        # Only with one place on the list does each checkpoint remove the one before it.
        is_replaced = _is_stock(self) and self.save_top_k == 1 and filepath != self.last_model_path
        is_new = vars(self)["_enable_version_counter"] and trainer.is_global_zero and url not in run.names
        with ExitStack() as stack:
            author = self._best_files.author if self._best_files else author_of(self)
            options = {"series": str(id(self)) if is_replaced else None, "author": author}
            is_new = is_new and not run.names.is_own(url)
            tickets = stack.enter_context(io.saving(overlap=self._overlaps(io, url), name_was_free=is_new, **options))
            for logger in listeners:
                stack.enter_context(shadowed(logger, after_save_checkpoint=lambda callback: None))
            readers.with_reads(self.stock._save_checkpoint, waiting=True)(trainer, filepath)  # the script's hooks
        if listeners and trainer.is_global_zero:
            notify_on_commit(run, tickets[-1] if tickets else None, self, listeners)
        if self._best_files and filepath in self.best_k_models:
            self._best_files.note_save(url, tickets + self._save_copy(trainer, self._best_files.copy_of(url), author))

    def _save_copy(self, trainer: Any, url: str | None, author: str) -> list[Ticket]:
        with self._plugin.saving(overlap=True, author=author) as tickets:
            if url:
                readers.with_reads(trainer.save_checkpoint, waiting=True)(url, vars(self)["save_weights_only"])
        return tickets

    def _overlaps(self, io: PluginBase, url: str) -> bool:
        """A script that does not know of us may open a file in its own local folder, and its subclass any file."""
        return not io.toggled or (_is_stock(self) and (bool(urls.scheme(url)) or is_redirected(self)))

    def _save_last_checkpoint(self, trainer: Any, *arguments: Any) -> None:
        self.stock._save_last_checkpoint(trainer, *arguments)
        if run := run_of(trainer):
            self._release_link_hold(run)

    def _release_link_hold(self, run: TrainingRun) -> None:
        if self._link_hold is not None:
            hold, self._link_hold = self._link_hold, None
            run.saver.operations.release(hold, after_last_write=True)

    def _link_checkpoint(self, trainer: Any, filepath: str, linkpath: str) -> None:
        run = run_of(trainer)
        if run is None:
            self.stock._link_checkpoint(trainer, filepath, linkpath)
        elif trainer.is_global_zero:
            run.link(*map(run.saver.access.locate, (filepath, linkpath)))
            io = plugin_of(trainer)
            if io and not self._overlaps(io, run.saver.access.locate(linkpath)):
                run.saver.settle(linkpath)

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        io, files = plugin_of(trainer), self._best_files
        if io and files and files.postpones_removal(io.saver.access.locate(filepath)):
            return
        self.stock._remove_checkpoint(trainer, filepath)
        if io and io.fit and not self._overlaps(io, io.saver.access.locate(filepath)):
            io.saver.settle(filepath)
        if io and files and trainer.is_global_zero and (in_store := files.copy_of(io.saver.access.locate(filepath))):
            io.remove_checkpoint(in_store)

    def _should_remove_checkpoint(self, trainer: Any, previous: str, current: str) -> bool:
        io = plugin_of(trainer)
        if io is None or not urls.scheme(previous):
            return bool(self.stock._should_remove_checkpoint(trainer, previous, current))
        # Stock Lightning applies these rules to local paths only.
        locate = io.saver.access.locate
        kept = {locate(current), trainer.ckpt_path and io.redirected(trainer.ckpt_path)}
        return locate(previous) not in kept and urls.is_inside(locate(previous), locate(self.dirpath))

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        io = plugin_of(trainer)
        return last_files(io.saver, self) if io and self.dirpath else self.stock._find_last_checkpoints(trainer)


def _is_stock(callback: Any) -> bool:
    return is_a(callback, "ModelCheckpoint") and is_library(type(callback).__module__)


def saving_changes_nothing(trainer: Any) -> bool:
    others = (callback for callback in trainer.callbacks if not getattr(callback, "only_adds_to_checkpoints", False))
    return not any(implements(thing, "on_save_checkpoint") for thing in (trainer.lightning_module, *others))
