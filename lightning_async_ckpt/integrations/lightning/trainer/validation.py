"""Mixed into the validation loop of a `fit`, so that a notice need not wait for its end.

The checkpoint then holds the moment ahead of the validation, and the restart runs all of it. Going on from its middle
would lose what scripts gather in lists of their own.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.distributed.votes import Vote
from lightning_async_ckpt.snapshot.ownership import local_part

from ..checkpoint_io import checkpointers_of
from ..classes import Mixin, script_overrides
from . import hook_calls
from .checkpointer import progress_of
from .state.buffers import SMALL
from .state.progress import VALIDATION_END

_END_HOOKS = ("on_validation_epoch_end", "on_validation_end")
_HOOKS = (
    *("on_validation_start", "on_validation_epoch_start", "on_validation_batch_start", "on_validation_batch_end"),
    *_END_HOOKS,
)
_SAMPLED_PARAMETERS, _SAMPLED_ELEMENTS = 8, 64


class ValidationLoopMixin(Mixin):
    trainer: Any
    own_attributes = ("_ahead",)
    _ahead: "_Ahead | None" = None

    def setup_data(self) -> None:
        if progress := progress_of(self.trainer):
            setups = (progress.position.loaded or {}).get("setups")
            if setups and setups[1] is None:
                return  # the earlier job had none yet, and would have asked for them only at a validation
            progress.validation_setup.before_setup()
        self.stock.setup_data()

    def run(self) -> Any:
        trainer, progress = self.trainer, progress_of(self.trainer)
        if progress is None or trainer.sanity_checking:
            return self.stock.run()
        progress.ahead_of_validation = progress.mark()
        for checkpointer in checkpointers_of(trainer):
            checkpointer.watch.before("validation")
        if hook := progress.take_unfinished(VALIDATION_END):
            trainer._logger_connector.epoch_end_reached()
            with torch.no_grad(), hook_calls.only_after(trainer, VALIDATION_END, hook["saver"]):
                self.stock._on_evaluation_model_eval()
                self.stock._on_evaluation_end()
                self.stock._on_evaluation_model_train()
            progress.note_validated()
            return []
        with shadowed(self, _ahead=_Ahead(trainer, self)):
            outputs = self.stock.run()
            self._wait_for_others(Vote.VALIDATING, own=Vote.NONE)  # if this rank has no batches
        return outputs

    def _evaluation_step(self, *arguments: Any, **keywords: Any) -> None:
        self.stock._evaluation_step(*arguments, **keywords)
        self._vote(Vote.VALIDATING | Vote.IN_LOADER)

    def _store_dataloader_outputs(self) -> None:
        self._wait_for_others(Vote.IN_LOADER, own=Vote.VALIDATING)
        self.stock._store_dataloader_outputs()

    def on_run_end(self) -> Any:
        self._wait_for_others(Vote.VALIDATING, own=Vote.NONE)
        self._ahead = None
        return self.stock.on_run_end()

    def _wait_for_others(self, while_any: Vote, own: Vote) -> None:
        """Ahead of Lightning's collectives. A rank whose loader is shorter keeps voting, or the others would hang."""
        if self._ahead and self.trainer.world_size > 1:
            self._vote(own)  # whose result is from before this rank had come here
            while self._vote(own) & while_any:
                pass

    def _vote(self, own: Vote) -> Vote:
        checkpointers = checkpointers_of(self.trainer) if self._ahead else ()
        results = [checkpointer.during_validation(own, self._ahead) for checkpointer in checkpointers]
        return results[0] if results else Vote.NONE


class _Ahead:
    """What a validation may change, as it was before."""

    def __init__(self, trainer: Any, loop: Any) -> None:
        self._trainer, self._loop, self._counts = trainer, loop, copy.deepcopy(loop.batch_progress)
        self._states = [
            (callback, apply_to_collection(callback.state_dict(), torch.Tensor, _copy_if_small))
            for callback in trainer.callbacks
            if script_overrides(callback, "state_dict") and any(script_overrides(callback, hook) for hook in _HOOKS)
        ]
        self._buffers = [
            (module, {name: _copy_if_small(buffer) for name, buffer in module._buffers.items()})
            for module in trainer.lightning_module.modules()
            if module._buffers
        ]
        self._weights = self._sample_weights()

    def _sample_weights(self) -> list[torch.Tensor]:
        trained = [parameter for parameter in self._trainer.lightning_module.parameters() if parameter.requires_grad]
        sampled = trained[:: -max(1, len(trained) // _SAMPLED_PARAMETERS)]
        return [_corner(local_part(parameter.detach())).clone() for parameter in sampled]

    def has_same_weights(self) -> bool:
        """On every rank. Weight averaging swaps them for the length of a validation."""
        now = self._sample_weights()
        is_same = len(now) == len(self._weights) and all(map(torch.equal, now, self._weights))
        return not Ranks.current(self._trainer.world_size).any(not is_same)

    def abandon(self) -> bool:
        """On every rank. Returns whether the trained weights are in place.

        Only the hooks that end a validation can swap them back. They run as after a sanity check, which counts for
        nothing.
        """
        if self.has_same_weights():
            return True
        self._trainer.sanity_checking = True
        with hook_calls.forgiving(self._trainer, *_END_HOOKS):
            for hook in _END_HOOKS:
                hook_calls.call(self._trainer, hook)
        self._loop._on_evaluation_model_train()
        return self.has_same_weights()

    @contextmanager
    def shown(self) -> Iterator[None]:
        """To a save in the block."""
        with ExitStack() as stack:
            stack.enter_context(shadowed(self._loop, batch_progress=self._counts))
            for callback, state in self._states:
                stack.enter_context(shadowed(callback, state_dict=lambda state=state: state))
            for module, buffers in self._buffers:
                stack.enter_context(shadowed(module, _buffers=buffers))
            yield


def _copy_if_small(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return tensor.detach().clone() if type(tensor) is torch.Tensor and tensor.numel() <= SMALL else tensor


def _corner(tensor: torch.Tensor) -> torch.Tensor:
    while tensor.dim() > 1 and len(tensor):
        tensor = tensor[-1]
    return tensor[:_SAMPLED_ELEMENTS] if tensor.dim() else tensor
