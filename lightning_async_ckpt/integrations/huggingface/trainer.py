"""The adapter for Hugging Face's Trainer."""

import atexit
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning_async_ckpt._util.patching import wrap
from lightning_async_ckpt.checkpointer.policies.policy import Policy
from lightning_async_ckpt.checkpointer.record import folds
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.checkpointer.series import Series
from lightning_async_ckpt.core.options import SaveOptions
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.errors import SettingsError
from lightning_async_ckpt.settings import Place, Settings
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.registry import as_url

from . import internals, setups
from .continuous import ContinuousTraining
from .folders import place_in_run
from .training import Training
from .writers import TRAINER_STATE, StockSave


class TrainerCheckpoints:
    """What `attach` returns for a Trainer. `url` is the script's own, and a `policy` makes it continuous."""

    def __init__(self, trainer: Any, settings: Settings, url: Place | None, policy: Policy | None) -> None:
        self.saver, self._trainer, self._url, self._policy = Saver(settings), trainer, url, policy
        self._training: Training | None = None
        self._attachment = ExitStack()
        self._attachment.callback(wrap(trainer, "train", self._train))
        self._attachment.callback(wrap(trainer, "save_model", self._save_model))
        self._attachment.callback(wrap(trainer, "push_to_hub", self._push_to_hub))
        self._attachment.callback(wrap(trainer, "save_metrics", partial(self._save_notes, "*_results.json")))
        self._attachment.callback(wrap(trainer, "save_state", partial(self._save_notes, TRAINER_STATE)))
        if as_url(trainer.args.output_dir):  # the Trainer has made a local folder named `s3:`
            atexit.register(_remove_if_empty, os.getcwd(), os.fspath(trainer.args.output_dir))

    def _series(self) -> Series:
        output_dir = self._trainer.args.output_dir
        default = as_url(output_dir) or self.saver.settings.url or output_dir
        return Series.at(self.saver, self._url, "The Trainer", default)

    @property
    def folder(self) -> str:
        """The URL of the run's folder."""
        series = self._series()
        return folds.place(series.folder, folds.numbers([self._trainer]), series.splits_folds)[0]

    def save_and_stop(self) -> None:
        """From any thread of any rank, during a continuous run: do as on SIGTERM."""
        if not isinstance(training := self._training, ContinuousTraining):
            raise SettingsError("save_and_stop needs a Trainer that is training, and continuous=True.")
        training.checkpointer.notice.give()

    def close(self) -> None:
        """Give the Trainer its own methods back."""
        self._attachment.close()

    def _train(
        self,
        original: Callable[..., Any],
        resume_from_checkpoint: Place | bool | None = None,
        trial: Any = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        trainer, series, policy = self._trainer, self._series(), self._policy
        setups.check_trainer(trainer, is_trial=trial is not None, is_continuous=policy is not None)
        if trainer.args.push_to_hub:
            self._check_push()
        training = ContinuousTraining(trainer, self.saver, series, policy) if policy else Training(trainer, self.saver)

        def stock_train(local: str | None) -> Any:
            first = [local, None] if arguments else [local] if local else []  # a subclass may take none
            return original(*first, *arguments, **keywords)

        self._training = training
        try:
            result = training.train(self.folder, stock_train, resume_from_checkpoint)
        finally:
            self._training = None
        folds.note_finished(series.folder, [trainer])
        return result

    def _check_push(self) -> None:
        if self._policy and urls.is_within(self.folder, os.path.abspath(self._trainer.args.output_dir)):
            raise SettingsError(
                "push_to_hub would send the continuous checkpoints in output_dir to the Hub, with the optimizer's "
                "state. Give the run a URL or a folder outside output_dir, or call trainer.model.push_to_hub."
            )

    def _push_to_hub(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._check_push()
        return original(*arguments, **keywords)

    def _stored_at(self, place: Place) -> str | None:
        """Where what the script writes at `place` belongs, unless that is the very local path."""
        url = place_in_run(self.saver, place, self._trainer.args.output_dir, self.folder)
        if as_url(place):
            return url or self.saver.access.locate(place)
        return None if url == os.path.abspath(place) else url

    def _save_model(self, original: Callable[..., None], output_dir: Any = None, _internal_call: bool = False) -> None:
        """It waits for the commit, since scripts read the model next. A local path is written as well as the store."""
        place = self._trainer.args.output_dir if output_dir is None else output_dir
        is_part_of_save = _internal_call or (self._training and self._training.is_saving)
        url = None if is_part_of_save else self._stored_at(place)
        if url:
            self._store_model(partial(original, _internal_call=not as_url(place)), url)
        if not (url and as_url(place)):
            original(output_dir, _internal_call=_internal_call)

    def _store_model(self, stock_save: Callable[[str], None], url: str) -> None:
        trainer, ranks, state = self._trainer, Ranks.current(), setups.trainers_state(self._trainer)
        savers = ranks if state.is_sharded else Ranks()  # without shards, a script may call it on rank 0 alone
        engine = trainer.model_wrapped if trainer.is_deepspeed_enabled else None
        with StockSave(state, ranks, engine, internals.has_own_save(trainer)) as save:
            with save.capturing():
                stock_save(str(save.scratch))
            files = save.files(save.scratch, savers.collect)
        if files and savers.any(bool(files.files)):
            with Saver(self.saver.settings) as saver:
                TrainingRun(saver, savers, state).save(
                    files, url, SaveOptions(trainer.state.global_step, overlap=False)
                )

    def _save_notes(self, pattern: str, original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        original(*arguments, **keywords)
        output_dir = self._trainer.args.output_dir
        if self._trainer.is_world_process_zero() and (folder := self._stored_at(output_dir)):
            for path in Path(output_dir).glob(pattern):
                self.saver.store(folder).put(urls.join(folder, path.name), path.read_bytes())


def _remove_if_empty(root: str, path: str) -> None:
    with suppress(OSError):
        for folder in [Path(path), *Path(path).parents][:-1]:
            Path(root, folder).rmdir()
