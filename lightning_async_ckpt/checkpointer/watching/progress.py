"""What a rank's training thread has done, as the hang watch sees it from its own thread."""

import threading
from collections.abc import Callable, Iterable

import torch

from ..position import torch_loaders
from . import stacks
from .idleness import Reason

_SLOW_MODULES = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "bdb")  # compilers, and debuggers
_SAVING = "lightning_async_ckpt.core."
_WAITS_FOR_RANKS = {
    "lightning_async_ckpt.distributed.ranks.barrier",
    "lightning_async_ckpt.checkpointer.saving.run.drain",
}


class Progress:
    """Make it on the thread that trains."""

    def __init__(self, modules: Iterable[torch.nn.Module], has_pending_saves: Callable[[], bool]) -> None:
        self.thread, self.batches = threading.get_ident(), 0
        self._modules, self._has_pending_saves = list(modules), has_pending_saves
        self._other_batches = 0
        self._reason = Reason.ONE_OFF  # the first batch also warms up, and finds its place in the data
        self._phases: set[str] = set()

    def note_batch(self) -> None:
        self.batches += 1
        self._reason = Reason.FIRST_OF_ITS_KIND if self.batches == 1 else Reason.NONE
        if self.batches == 1:
            self._modules = [module for module in self._modules if module.training]

    def note_validation_batch(self) -> None:
        self._other_batches += 1

    def note_phase(self, name: str) -> None:
        """Something other than a step begins, and may last until the next batch ends."""
        if name not in self._phases:
            self._phases.add(name)
            self._reason = Reason.FIRST_OF_ITS_KIND

    def look(self) -> tuple[int, int]:
        """It changes with any progress. A loop's own validation shows by its DataLoader, or by `model.eval()`."""
        if self.batches and not all(module.training for module in self._modules):
            self.note_phase("validation")
        return self.batches, self._other_batches + torch_loaders.fetches

    @property
    def expects_delay(self) -> bool:
        return self._reason is not Reason.NONE

    def explain_wait(self) -> Reason:
        frames = stacks.frames(self.thread)
        calls = {(str(frame.f_globals.get("__name__")), frame.f_code.co_name) for frame, _ in frames}
        waits_for_ranks = any(f"{module}.{function}" in _WAITS_FOR_RANKS for module, function in calls)
        is_saving = waits_for_ranks or any(module.startswith(_SAVING) for module, _ in calls)
        if any(module in _SLOW_MODULES for module, _ in calls) or (is_saving and self._has_pending_saves()):
            return Reason.ONE_OFF
        return Reason.OTHER_RANK if waits_for_ranks and not self.expects_delay else self._reason
