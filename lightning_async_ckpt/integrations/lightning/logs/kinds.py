"""How each of Lightning's loggers goes on with an earlier log. None has a public way once it has been made."""

import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.errors import redact
from lightning_async_ckpt.storage import urls

from ..classes import Mixin, is_a, mix_in

_MARKER = f"{urls.BOOKKEEPING}.log"
_unnamed: "weakref.WeakSet[Any]" = weakref.WeakSet()


def note_unnamed(loggers: Iterable[Any]) -> None:
    """As a `fit` starts. Lightning then gives each the next free version, long before it writes there."""
    for logger in loggers:
        if (is_a(logger, "CSVLogger") or is_a(logger, "TensorBoardLogger")) and logger._version is None:
            _unnamed.add(logger)


class Log:
    """One logger's log, for the `run` in that folder."""

    keyword = "version"  # by which a script names it

    def __init__(self, logger: Any, run: str) -> None:
        self._logger, self._run = logger, run

    def open(self, earlier: Any) -> Any:
        """On rank 0. It takes the `earlier` log unless the script has chosen one, and returns the name of its own."""
        raise NotImplementedError

    def take(self, name: Any) -> None:
        """On the other ranks: the name that rank 0 has."""

    def go_back(self, end: Any, next_step: int) -> None:
        """Take back what earlier jobs have logged beyond their checkpoint."""


class FolderLog(Log):
    """It is in a `version_N`. On another machine that may be another run's, so a file in it names the run."""

    def open(self, earlier: Any) -> Any:
        logger = self._logger
        if (is_unnamed := self._is_unnamed()) and earlier is not None:
            following, logger._version = logger._version, earlier
            if not self._is_free_or_own():
                logger._version = following
        _unnamed.discard(logger)
        self._open_writer()
        if is_unnamed and get_filesystem(logger.log_dir).isdir(logger.log_dir):
            get_filesystem(logger.log_dir).pipe_file(os.path.join(logger.log_dir, _MARKER), self._run.encode())
        return logger.version

    def _is_unnamed(self) -> bool:
        return self._logger._version is None or (self._logger in _unnamed and self._logger._experiment is None)

    def _is_free_or_own(self) -> bool:
        folder = self._logger.log_dir
        files, marker = get_filesystem(folder), os.path.join(folder, _MARKER)
        return not files.exists(folder) or (files.isfile(marker) and files.cat_file(marker) == self._run.encode())

    def _open_writer(self) -> None:
        _ = self._logger.experiment

    def take(self, name: Any) -> None:
        if self._is_unnamed():
            self._logger._version = name
        _unnamed.discard(self._logger)


class TensorBoardLog(FolderLog):
    _goes_on = False

    def open(self, earlier: Any) -> Any:
        name = super().open(earlier)
        self._goes_on = name == earlier
        return name

    def go_back(self, end: Any, next_step: int) -> None:
        """What `SummaryWriter(purge_step=...)` does. The step was not known when the writer was made."""
        writer = self._logger.experiment
        module = sys.modules[type(writer).__module__]  # torch's or tensorboardX's
        if self._goes_on and hasattr(module, "SessionLog"):
            for _ in range(2):  # TensorBoard takes the first that it reads for the run's beginning
                start = module.Event(session_log=module.SessionLog(status=module.SessionLog.START))
                writer._get_file_writer().add_event(start, next_step)


class _ServiceLog(Log):
    """It is a run of a tracking service, which may have lost it."""

    def open(self, earlier: Any) -> Any:
        if earlier and self._is_unnamed():
            self._name(earlier)
            try:
                self._reopen()
            except Exception as error:  # the service's own
                log.warning("%s", redact(f"{type(self._logger).__name__} cannot go on with run {earlier}: {error}"))
                self._name(None)
        _ = self._logger.experiment
        name = self._logger.version
        return name if isinstance(name, str) else None

    def _is_unnamed(self) -> bool:
        raise NotImplementedError

    def _name(self, name: str | None) -> None:
        raise NotImplementedError

    def _reopen(self) -> None:
        _ = self._logger.experiment


class WandbLog(_ServiceLog):
    keyword = "id"

    def _is_unnamed(self) -> bool:
        logger, keywords = self._logger, self._logger._wandb_init
        is_named = logger._experiment is not None or logger._id or os.environ.get("WANDB_RUN_ID")
        has_own_way = keywords.get("resume") != "allow" or keywords.get("resume_from") or keywords.get("fork_from")
        return not (is_named or has_own_way)

    def _name(self, name: str | None) -> None:
        self._logger._id = self._logger._wandb_init["id"] = name


class _ParametersOnce(Mixin):
    """MLflow refuses a new value for a run's parameter, and a restart may have one, such as a temporary path."""

    def log_hyperparams(self, params: Any) -> None:
        from mlflow.exceptions import MlflowException

        try:
            self.stock.log_hyperparams(params)
        except MlflowException:
            for name, value in dict(params if hasattr(params, "items") else vars(params)).items():
                try:
                    self.stock.log_hyperparams({name: value})
                except MlflowException as error:
                    log.warning("MLflow keeps what the run's first job has logged for %s: %s", name, redact(str(error)))


class MlflowLog(_ServiceLog):
    keyword = "run_id"

    def _is_unnamed(self) -> bool:
        return self._logger._run_id is None

    def _name(self, name: str | None) -> None:
        self._logger._run_id, self._logger._initialized = name, False

    def _reopen(self) -> None:
        self._logger.experiment.update_run(self._logger.run_id, status="RUNNING")  # which fails for a deleted one
        mix_in(self._logger, _ParametersOnce)


def name_of(logger: Any) -> Any:
    """`logger.name`, for which MLflow's would begin a new run."""
    if is_a(logger, "MLFlowLogger") and logger._run_id is None:
        found = logger._mlflow_client.get_experiment_by_name(logger._experiment_name)
        if found and found.lifecycle_stage != "deleted":
            return found.experiment_id
    return logger.name
