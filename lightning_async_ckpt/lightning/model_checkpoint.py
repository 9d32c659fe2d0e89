"""Mixed into each ModelCheckpoint of a Trainer that has the plugin."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

from .._util.patching import shadowed
from .._util.reporting import log
from ..core.ticket import Ticket
from ..storage import urls
from ..training.folders import NotSharedError
from ..training.run import TrainingRun
from . import readers
from .checkpoint_io import PluginBase, plugin_of, run_of
from .classes import Mixin, implements, is_a, is_library
from .destination import destination
from .last import author_of, depth_of, last_files
from .reports import refer_to_checkpoints


class ModelCheckpointMixin(Mixin):
    unpickled = ("_plugin", "_link_hold")
    _link_hold: int | None = None

    best_model_path, kth_best_model_path = readers.AwaitedPaths(), readers.AwaitedPaths()
    last_model_path, best_k_models = readers.AwaitedPaths(), readers.AwaitedPaths()
    dirpath = readers.AwaitedPaths(only_under_the_variable=True)  # it mostly serves to write other files there
    save_top_k: int
    save_last: Any
    monitor: str | None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        io = plugin_of(trainer)
        if io is None:
            self.stock.setup(trainer, pl_module, stage)
            return
        self._plugin = io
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

    def file_exists(self, filepath: Any, trainer: Any) -> bool:
        run = run_of(trainer)
        if run is None:
            return bool(self.stock.file_exists(filepath, trainer))
        exists = trainer.is_global_zero and run.saver.access.locate(filepath) in run.names
        return bool(trainer.strategy.reduce_boolean_decision(exists, all=False))

    def on_train_batch_end(self, trainer: Any, *arguments: Any, **keywords: Any) -> None:
        with self._saving_hook(trainer):
            self.stock.on_train_batch_end(trainer, *arguments, **keywords)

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
        run, url = io.fit, io.saver.access.locate(filepath)
        listeners = [logger for logger in trainer.loggers if implements(logger, "after_save_checkpoint")]
        if self.save_last == "link" and self._link_hold is None:
            self._link_hold = io.saver.operations.ledger.hold()  # the link still shows the checkpoint that goes next
        # Only with one place on the list does each checkpoint remove the one before it.
        is_replaced = _is_stock(self) and self.save_top_k == 1 and filepath != self.last_model_path
        is_new = vars(self)["_enable_version_counter"] and trainer.is_global_zero and url not in run.names
        with ExitStack() as stack:
            options = {"series": str(id(self)) if is_replaced else None, "author": author_of(self)}
            is_new = is_new and not run.names.is_own(url)
            tickets = stack.enter_context(
                io.saving(overlap=self._overlaps(io, trainer, url), name_was_free=is_new, **options)
            )
            for logger in listeners:
                stack.enter_context(shadowed(logger, after_save_checkpoint=lambda callback: None))
            self.stock._save_checkpoint(trainer, filepath)
        if listeners and trainer.is_global_zero:
            _notify_on_commit(run, tickets[-1] if tickets else None, self, listeners)

    def _overlaps(self, io: PluginBase, trainer: Any, url: str) -> bool:
        if not io.toggled:
            return True
        if not _is_stock(self):  # it may open the file next
            return False
        if urls.scheme(url):
            return True
        readers.make_opens_wait(io.saver, url)
        return not readers.runs_code_between_steps(trainer)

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
            if io and not self._overlaps(io, trainer, run.saver.access.locate(linkpath)):
                run.saver.settle(linkpath)

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        self.stock._remove_checkpoint(trainer, filepath)
        io = plugin_of(trainer)
        if io and io.fit and not self._overlaps(io, trainer, io.saver.access.locate(filepath)):
            io.saver.settle(filepath)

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


def _notify_on_commit(run: TrainingRun, ticket: Ticket | None, callback: Any, loggers: list[Any]) -> None:
    as_it_was, operations = copy.copy(callback), run.saver.operations
    as_it_was.best_k_models = dict(callback.best_k_models)
    hold = operations.ledger.hold()  # a logger may upload any file that the callback knows now

    def notify(ended: Ticket | None) -> None:
        try:
            for logger in loggers if ended is None or ended.state == "committed" else ():
                logger.after_save_checkpoint(as_it_was)
                refer_to_checkpoints(logger, as_it_was)
        finally:
            operations.release(hold)

    if ticket and ticket in run.saver.operations.tickets:
        ticket.callbacks.append(notify)
    else:
        notify(ticket)
