"""One call of `Trainer.train`, with the script's own checkpoints saved in the background."""

import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_async_ckpt._util.patching import shadowed, wrap
from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.checkpointer.subject import Options
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import redact
from lightning_async_ckpt.recovery.fallback import load_first_whole
from lightning_async_ckpt.settings import Place
from lightning_async_ckpt.snapshot.capture import Capture
from lightning_async_ckpt.storage import urls

from . import internals, loading, setups
from .folders import NumberedFolders, exists, fetched, place_in_run
from .writers import TRAINER_STATE, StockSave

PREFIX = "checkpoint-"
_ARGUMENTS = "training_args.bin"


class Training:
    """Make it on every rank, and call `train` once."""

    def __init__(self, trainer: Any, saver: Saver) -> None:
        self._trainer, self._saver, self._ranks = trainer, saver, Ranks.current()
        self.run = TrainingRun(saver, self._ranks, setups.trainers_state(trainer))
        self._hooks, self._loading = ExitStack(), ExitStack()
        self._stock_save = getattr(trainer, internals.SAVE)
        self._best: str | None = None  # the URL behind the state's `best_model_checkpoint`
        self._local: Path | None = None  # the copy of the checkpoint that is being loaded
        self._step = 0
        self._epoch: dict[str, Any] = {}  # the keywords of the epoch under way, as the Trainer gets them
        self._has_begun = self._has_named_readers = self.is_saving = False

    def train(self, folder: str, stock_train: Callable[[str | None], Any], resume: Place | bool | None) -> Any:
        self._folders = NumberedFolders(self.run, folder, PREFIX, TRAINER_STATE)
        try:
            with self._hooks:
                self._set_up()
                self._hooks.enter_context(self._loading)
                self._ranks.from_first(self._folders.survey)
                result = stock_train(self._resume(resume))
        except BaseException as error:
            self.run.exception = error
            self._abandon()
            raise
        self.run.close(keep_warm=True)
        return result

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        self._hooks.callback(wrap(self._trainer, name, wrapper))

    def _set_up(self) -> None:
        self.run.prepare(self._folders.folder)
        self._wrap(internals.INIT_STATE, self._init_state)
        self._wrap(internals.AFTER_LOAD, self._after_load)
        self._wrap(internals.RUN_EPOCH, self._run_epoch)
        self._wrap(internals.LOG_EVALUATE_SAVE, self._log_evaluate_save)
        self._wrap(internals.SAVE, self._save_checkpoint)
        self._wrap(internals.LOAD_BEST, self._load_best)
        self._wrap(internals.FINALIZE, self._finalize)

    def _abandon(self) -> None:
        self.run.abandon()

    # Resuming.

    def _resume(self, resume: Place | bool | None) -> str | None:
        if not resume:
            return None
        candidates = self._ranks.from_first(lambda: self._newest() if resume is True else self._named(resume))
        if not candidates:
            raise ValueError(f"No valid checkpoint found in output directory ({redact(self._folders.folder)})")
        return load_first_whole(self._saver, self._ranks, iter(candidates), self._fetch, self.run.tiers)

    def _newest(self) -> list[str]:
        """Then those that the script has saved in `output_dir` before it had a store."""
        local = NumberedFolders(self.run, os.path.abspath(self._trainer.args.output_dir), PREFIX, TRAINER_STATE)
        if not self._folders.whole:
            local.survey()
        return self._folders.highest_first() + local.highest_first()

    def _named(self, place: Place) -> list[str]:
        """transformers' `get_last_checkpoint` also names a folder whose save never ended. That means the one before."""
        folders, own = (
            self._folders,
            place_in_run(self._saver, place, self._trainer.args.output_dir, self._folders.folder),
        )
        url = own if own and exists(self._saver, own) else self._saver.access.locate(place)
        number, older = folders.number_of(url), folders.highest_first()
        is_newest = number is not None and all((folders.number_of(other) or 0) < number for other in older)
        if not (is_newest and exists(self._saver, url)):
            return [url]
        log.warning("Passing over %s, whose save never ended.", redact(url))
        return older

    def _fetch(self, url: str) -> str:
        with ExitStack() as stack:
            local = stack.enter_context(fetched(self._saver, self._ranks, url))
            state = self._ranks.from_first(lambda: loading.read_state(local, url))
            self._best = self._ranks.from_first(lambda: self._find_best(url, state.get("best_model_checkpoint")))
            # The Trainer would look for the best checkpoint on the local disk.
            (own := local / f"{TRAINER_STATE}.{self._ranks.rank}").write_text(
                json.dumps(state | {"best_model_checkpoint": None})
            )
            own.replace(local / TRAINER_STATE)
            self._loading.enter_context(stack.pop_all())
        self._local = local
        return str(local)

    def _find_best(self, resumed: str, stored: str | None) -> str | None:
        if stored is None:
            return None
        for url in (urls.join(urls.parent(resumed), urls.name(stored)), self._saver.access.locate(stored)):
            if url in self._folders or (self._folders.number_of(url) is None and exists(self._saver, url)):
                return url
        log.warning("The best checkpoint so far, %s, is gone. The run goes on without it.", stored)
        return None

    def _show_best(self) -> None:
        """In the script's own spelling, where it lies in `output_dir`."""
        best, output_dir = self._best, self._trainer.args.output_dir
        is_in_output_dir = best and urls.parent(best) == os.path.abspath(output_dir)
        shown = os.path.join(output_dir, urls.name(best or "")) if is_in_output_dir else best and redact(best)
        self._trainer.state.best_model_checkpoint = shown

    def _init_state(self, original: Callable[..., tuple[int, int]], *arguments: Any) -> tuple[int, int]:
        start = original(*arguments)
        self._show_best()
        return start

    def _after_load(self, original: Callable[..., None], result: Any) -> None:
        assert self._local
        original(loading.load_converted(self._trainer.model, self._local, result))

    def _load_best(self, original: Callable[[], None]) -> None:
        trainer = self._trainer
        self.run.drain()
        url = self._best or self._saver.access.locate(trainer.state.best_model_checkpoint)
        weights = fetched(self._saver, self._ranks, url, lambda name: not name.startswith("optimizer"))
        with weights as self._local, shadowed(trainer.state, best_model_checkpoint=str(self._local)):
            original()

    # The loop.

    def _run_epoch(self, original: Callable[..., None], **keywords: Any) -> None:
        self._epoch = keywords
        if not self._has_begun:
            self._step = self._trainer.state.global_step
            self.run.start(self._step)
            self._begin(keywords)
            self._has_begun = True
        original(**keywords)

    def _begin(self, epoch: dict[str, Any]) -> None:
        """Ahead of the first epoch, whose keywords it may change."""

    def _log_evaluate_save(self, original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        self._count_step()
        original(*arguments, **keywords)

    def _count_step(self) -> bool:
        """False at the end of an epoch."""
        is_new, self._step = self._step != self._trainer.state.global_step, self._trainer.state.global_step
        if not self._trainer.args.auto_find_batch_size:  # which may start over, and load the copy again
            self._loading.close()
        self.run.step(self._step)
        return is_new

    def _finalize(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self.run.drain()
        if self._best and self._best in self._folders and self._trainer.args.save_total_limit == 1:
            self._folders.keep(1, {self._best})
        self.run.drain()
        with internals.without_final_rotation():
            return original(*arguments, **keywords)

    # Saving.

    def _save_checkpoint(self, original: Callable[..., None], model: Any, trial: Any) -> None:
        trainer, url = self._trainer, self._folders.url(self._trainer.state.global_step)
        best = self._folders.url(trainer.state.best_global_step or 0)
        if trainer.state.best_global_step:  # only rank 0 knows what is stored
            self._best = best if self._ranks.any(best == url or best in self._folders) else self._best
        ticket = self._save(url, self._scripts_options() | {"name_was_free": url in self._folders.spared}, model)
        if ticket and self._ranks.rank == 0:
            self._folders.follow(ticket, trainer.args.save_total_limit, self._best)
        # A logger may be set up on rank 0 alone.
        if self._ranks.any(bool(readers := internals.folder_readers(trainer))):
            self._serve_readers(readers, url, model)

    def _scripts_options(self) -> Options:
        return {}

    def _serve_readers(self, readers: list[str], url: str, model: Any) -> None:
        trainer, local = self._trainer, os.path.join(self._trainer.args.output_dir, urls.name(url))
        if not self._has_named_readers and self._ranks.rank == 0:
            self._has_named_readers = True
            log.info("Each save waits until its files are in %s, for %s.", trainer.args.output_dir, ", ".join(readers))
        if os.path.abspath(local) != url:
            with shadowed(self, is_saving=True):
                self._stock_save(model, None)
            self._show_best()
            return
        self.run.drain()
        if trainer.args.push_to_hub:
            getattr(trainer, internals.PUSH)(local)

    def _save(self, url: str, options: Options, model: Any) -> Ticket | None:
        trainer, run, args = self._trainer, self.run, self._trainer.args
        usual = SaveOptions(trainer.state.global_step, barrier_follows=True, started=time.perf_counter())
        engine = trainer.model_wrapped if trainer.is_deepspeed_enabled else None
        with StockSave(run.state, self._ranks, engine, internals.has_own_save(trainer)) as save:
            (output_dir := save.scratch / (Path(args.output_dir).name or "output")).mkdir()
            (folder := output_dir / f"{PREFIX}{trainer.state.global_step}").mkdir()
            self._show_best()
            shown = trainer.state.best_model_checkpoint
            with (
                shadowed(self, is_saving=True),
                shadowed(args, output_dir=str(output_dir)),
                self._saving(),
                internals.without(trainer, internals.PUSH),
                internals.without_progress_bars(),
                save.capturing(),
            ):
                self._stock_save(model, None)
            # These two have seen the scratch folder.
            if (folder / _ARGUMENTS).exists():
                save.add(folder / _ARGUMENTS, Capture.of(args))
            if trainer.state.best_model_checkpoint != shown:
                self._show_best()
                if args.should_save:
                    trainer.state.save_to_json(str(folder / TRAINER_STATE))
            self._add_to(folder)
            _copy_files(output_dir, args.output_dir)
            files = save.files(folder, self._ranks.collect)
        ticket = run.save(files, url, replace(usual, **options)) if files else None
        self._ranks.barrier()
        return ticket

    def _saving(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _add_to(self, folder: Path) -> None:
        """On every rank, once the stock save has run."""


def _copy_files(source: Path, target: str) -> None:
    """What a subclass writes beside the checkpoint, as TRL does its model card."""
    for path in source.iterdir():
        if path.is_file():
            os.makedirs(target, exist_ok=True)
            shutil.copyfile(path, os.path.join(target, path.name))
