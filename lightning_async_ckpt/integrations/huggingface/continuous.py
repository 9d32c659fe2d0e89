"""One call of `Trainer.train` that also saves continuously, and resumes exactly.

A continuous checkpoint is taken right after an optimizer step. What the Trainer had yet to do for that step (log,
evaluate, save, end the epoch) is noted in it, and the resumed job does that first.
"""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch

from lightning_async_ckpt._util.patching import shadowed, wrap
from lightning_async_ckpt.checkpointer.base import BaseCheckpointer
from lightning_async_ckpt.checkpointer.policies.policy import Policy
from lightning_async_ckpt.checkpointer.position import randomness
from lightning_async_ckpt.checkpointer.position.buckets import GradientBuckets
from lightning_async_ckpt.checkpointer.position.tracker import KEY
from lightning_async_ckpt.checkpointer.record import folds
from lightning_async_ckpt.checkpointer.series import Series
from lightning_async_ckpt.checkpointer.subject import Extras, Options, Subject
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.distributed.votes import Vote
from lightning_async_ckpt.lineage.line import Saved
from lightning_async_ckpt.lineage.record import Record
from lightning_async_ckpt.settings import Place
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.base import Store

from ..ray.worker import new_notice
from . import internals, resuming, setups
from .figures import tell_integrations
from .loaders import LoaderPlace
from .logs import continue_logs
from .training import Training
from .writers import SavedOnce

_HYPERPARAMETERS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm", "seed", "data_seed"),
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
)
_FLAGS = ("should_log", "should_evaluate", "should_save", "should_epoch_stop", "should_training_stop")


class _WithScriptsSaves(Series):
    """The script's `checkpoint-N` may be newer than any continuous checkpoint, so a run resumes those too."""

    def __init__(self, series: Series, scripts: Callable[[], list[Saved]]) -> None:
        super().__init__(series.folder, series.splits_folds)
        self._scripts = scripts

    def saved_in(self, store: Store, folder: str, record: Record) -> list[Saved]:
        return super().saved_in(store, folder, record) + self._scripts()


class _Checkpointer(BaseCheckpointer):
    def finite_check(self) -> Options:
        return {"must_be": self._goodness.must_be, "trained": self._goodness.tensors()}

    def during_evaluation(self, step: int, go_back: Callable[[], None]) -> None:
        """Ahead of each of its batches. On a notice it commits the step, and exits."""
        self.watch.note_validation_batch()
        self._agreed |= self._votes.result(self.notice.vote) & (Vote.STOP | Vote.REQUEUE)
        if self._agreed:
            go_back()
            self._finish(step)
            self._leave()
        self._votes.cast(self._vote(time.monotonic()))


class ContinuousTraining(Training):
    def __init__(self, trainer: Any, saver: Saver, series: Series, policy: Policy) -> None:
        super().__init__(trainer, saver)
        subject = Subject(
            self._save_continuous,
            lambda: [trainer.model],
            lambda: [setups.inner_optimizer(trainer.optimizer)],
            lambda: [trainer.lr_scheduler],
            folds.numbers([trainer]),
            {name: getattr(trainer.args, name) for name in _HYPERPARAMETERS},
        )
        self.checkpointer = _Checkpointer(
            self.run, subject, _WithScriptsSaves(series, self._scripts_saves), policy, new_notice()
        )
        self._loaded: Extras | None = None  # where the interrupted job stood, if it can be resumed exactly
        self._buckets = GradientBuckets()
        self._logs: list[float | None] = []
        self._place_at_end: Extras | None = None  # of the loader, once the epoch's loop is over
        self._place_of_evaluation: Extras | None = None  # of the loader, when a notice has cut an evaluation short
        self._is_continuous_save, self._tokenizer = False, SavedOnce(trainer.processing_class)
        self._stock_load_rng = getattr(trainer, internals.LOAD_RNG)
        self._stock_log_evaluate_save = getattr(trainer, internals.LOG_EVALUATE_SAVE)

    def _set_up(self) -> None:
        self.checkpointer.set_up()
        super()._set_up()
        if self._ranks.rank == 0:
            continue_logs(self._trainer.callback_handler.callbacks, self.checkpointer.attempt, self._hooks)
        self._wrap("set_initial_training_values", self._plan)
        self._wrap("create_scheduler", self._create_scheduler)
        self._hooks.callback(wrap(*internals.batch_skipper(self._trainer), self._skip_batches))
        self._wrap("training_step", self._needs_stock_loop)
        self._wrap(internals.SAVE, self._needs_stock_loop)
        self._wrap(internals.EVALUATE, self._evaluate)
        self._wrap(internals.LOAD_RNG, lambda original, folder: None if self._loaded else original(folder))

    def _needs_stock_loop(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not self._has_begun:
            problem = f"{type(self._trainer).__name__} has a training loop of its own, which cannot resume exactly"
            setups.refuse(problem, "Leave continuous off")
        return original(*arguments, **keywords)

    def _abandon(self) -> None:
        try:
            self.run.abandon(resumes_by_itself=True)
        finally:
            self.checkpointer.abandon()

    # Resuming.

    def _scripts_saves(self) -> list[Saved]:
        stamps = ((url, stamp) for url, stamp in self._folders.whole.items() if stamp and stamp.attempt)
        return [Saved(urls.name(url), s.step or 0, s.attempt, s.taken, is_rotated=False) for url, s in stamps]

    def _resume(self, resume: Place | bool | None) -> str | None:
        def choose() -> tuple[str | None, list[str]]:
            if not resume or resume is True:
                return None, self._newest() if resume else []
            named = self._named(resume)
            is_whole = len(named) == 1 and urls.name(named[0]) == Path(resume).name
            return (named[0], []) if is_whole else (None, named)

        return self.checkpointer.resume(self._fetch, *self._ranks.from_first(choose))

    def _create_scheduler(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        scheduler = original(*arguments, **keywords)
        self.checkpointer.attempt.note_optimizers()
        return scheduler

    def _plan(self, original: Callable[..., tuple[Any, ...]], args: Any, loader: Any) -> tuple[Any, ...]:
        plan = original(args, loader)
        if self._local and not args.ignore_data_skip:
            data = LoaderPlace(loader, self.checkpointer.position)
            self._loaded = resuming.read_position(self._local, self._trainer, self._ranks, data)
        return resuming.corrected_plan(plan, self._loaded, self._trainer) if self._loaded else plan

    def _init_state(self, original: Callable[..., tuple[int, int]], *arguments: Any) -> tuple[int, int]:
        start, state = super()._init_state(original, *arguments), self._trainer.state
        position, limits = self._loaded, resuming.set_up_of(self._trainer, self._ranks)["limits"]
        is_done, nowhere = state.global_step >= state.max_steps, (state.num_train_epochs, 0)
        if position is None:
            return nowhere if is_done else start
        flags = position["flags"]
        flags["should_training_stop"] = is_done or (flags["should_training_stop"] and position["limits"] == limits)
        if position["has_ended"] and flags["should_training_stop"]:
            return nowhere
        if position["has_ended"] and position["data"]["batches"] is None:
            return position["epoch"] + 1, 0
        return position["epoch"], position["batches"]

    def _skip_batches(self, original: Callable[..., Any], loader: Any, batches: int) -> Any:
        if not self._loaded:
            self._data.skip(self._epoch["epoch"], batches)
        return loader

    def _exportable_callbacks(self) -> dict[str, Any]:
        from transformers.trainer_callback import ExportableState

        found = [each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        kinds = [type(each).__name__ for each in found]
        return {f"{kind}.{kinds[:index].count(kind)}": found[index] for index, kind in enumerate(kinds)}

    def _begin(self, epoch: dict[str, Any]) -> None:
        trainer, position = self._trainer, self._loaded
        self._data = LoaderPlace(epoch["train_dataloader"], self.checkpointer.position)
        self._hooks.enter_context(self._data.following())
        self.checkpointer.begin(self._step)
        self._folders.spared = self.checkpointer.attempt.set_aside()
        self._buckets.find([trainer.model])
        if set_epoch := getattr(getattr(self._data.prepared.batch_sampler, "batch_sampler", None), "set_epoch", None):
            set_epoch(epoch["epoch"])  # as the Trainer is about to
        if position is None:
            return
        if position["epoch"] == epoch["epoch"]:
            resuming.shorten_epoch(epoch, position, trainer)
        self._buckets.restore(position["buckets"])
        for name in position["eval_loaders"]:  # the load finds them, and starts their persistent workers
            trainer.get_eval_dataloader(None if name == "eval" else name)
        self._data.load(position["data"])
        states = json.loads(position["callbacks"])
        for name, callback in self._exportable_callbacks().items():
            for attribute, value in states.get(name, {}).items():
                setattr(callback, attribute, value)
        loss = internals.put_sums(trainer, position["sums"])
        self._stock_load_rng(str(self._local))
        if position["has_ended"]:
            return
        vars(trainer.control).update(position["flags"])
        self._logs = grad_norm, learning_rate = position["logs"]
        context = (epoch[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time"))
        self._has_begun = True
        self._stock_log_evaluate_save(loss, grad_norm, *context, learning_rate=learning_rate)
        control = trainer.control
        if control.should_epoch_stop or control.should_training_stop or position["data"]["batches"] is None:
            epoch["num_update_steps_per_epoch"] = 0  # only the epoch's end is left

    # The loop.

    def _run_epoch(self, original: Callable[..., None], **keywords: Any) -> None:
        self._place_at_end = None
        super()._run_epoch(original, **keywords)

    def _evaluate(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._loaded and not self._has_begun:  # `eval_on_start`, which the run has had
            return {}
        self.checkpointer.watch.before("validation")
        if not self._has_begun or hasattr(setups.inner_optimizer(self._trainer.optimizer), "eval"):
            return original(*arguments, **keywords)  # a schedule-free optimizer evaluates other weights than it trains
        random, place = randomness.capture(), self._place_at_end or self._data.state()

        def go_back() -> None:
            """The resumed job evaluates from the start, and at the end of an epoch it ends that again."""
            randomness.restore(random)
            if self._place_at_end:
                vars(self._trainer.control).update(should_evaluate=False, should_save=False)
            self._place_at_end, self._place_of_evaluation = None, place

        def predict(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            self.checkpointer.during_evaluation(self._step, go_back)
            return original(*arguments, **keywords)

        with ExitStack() as stack:
            stack.callback(wrap(self._trainer, "prediction_step", predict))
            return original(*arguments, **keywords)

    def _log_evaluate_save(self, original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        trainer, self._logs = self._trainer, [arguments[1], keywords.get("learning_rate")]
        is_logged = trainer.control.should_log
        if self._count_step():
            self.checkpointer.after_batch(self._step)
        else:
            self.checkpointer.watch.before("end of epoch")
            # A run that has stopped in mid-epoch goes on there, if it is given more steps.
            self._place_at_end = self._data.state(ends_pass=not trainer.control.should_training_stop)
        original(*arguments, **keywords)
        if is_logged:
            tell_integrations(trainer, self.checkpointer.figures)

    def _finalize(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._trainer.control.should_training_stop |= self._has_begun
        self.checkpointer.end(self._step if self._has_begun else None)
        if self._loaded and not self._has_begun:  # the script draws next what it would have drawn after training
            self._stock_load_rng(str(self._local))
        result = super()._finalize(original, *arguments, **keywords)
        self.checkpointer.close()
        return result

    # Saving.

    def _scripts_options(self) -> Options:
        is_resumable = not self._trainer.args.save_only_model
        return self.checkpointer.finite_check() | {"attempt": self.checkpointer.attempt.number * is_resumable}

    def _save_continuous(self, url: str, extras: Extras, options: Options) -> Ticket | None:
        with shadowed(self, _is_continuous_save=True):
            return self._save(url, options, self._epoch["model"])

    def _saving(self) -> AbstractContextManager[Any]:
        stack, trainer = ExitStack(), self._trainer
        if self._is_continuous_save:
            stack.enter_context(shadowed(trainer.args, save_only_model=False))
            if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:  # whose own files hold the weights too
                stack.enter_context(internals.without(trainer, "save_model"))
            elif trainer.processing_class is not None and not internals.has_own_save(trainer):
                stack.enter_context(shadowed(trainer, processing_class=self._tokenizer))
        return stack

    def _add_to(self, folder: Path) -> None:
        trainer, epoch = self._trainer, self._epoch
        if trainer.args.save_only_model and not self._is_continuous_save:
            return
        flags = {name: bool(getattr(trainer.control, name)) for name in _FLAGS}
        callbacks = {name: each.state().get("attributes", {}) for name, each in self._exportable_callbacks().items()}
        loaded = self._loaded or {}
        position = resuming.set_up_of(trainer, self._ranks) | {
            "step": trainer.state.global_step,
            "extra_steps": loaded.get("extra_steps", 0),
            "lag": loaded["lag"] if loaded.get("epoch") == epoch["epoch"] else 0,
            "epoch": epoch["epoch"],
            "batches": round((trainer.state.epoch - epoch["epoch"]) * epoch["steps_in_epoch"]),
            "has_ended": self._place_at_end is not None,
            "data": self._place_at_end or self._place_of_evaluation or self._data.state(),
            "flags": flags | {"should_save": flags["should_save"] and self._is_continuous_save},
            "logs": [None if value is None else float(value) for value in self._logs],
            "sums": internals.sums_of(trainer),
            "callbacks": json.dumps(callbacks),
            "eval_loaders": internals.persistent_eval_loaders(trainer),
            "buckets": self._buckets.capture(),
        }
        torch.save(position, folder / f"{KEY}_{self._ranks.rank}.pt")
