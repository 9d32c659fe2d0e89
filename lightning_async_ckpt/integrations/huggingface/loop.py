"""Continuous checkpoints for a loop that is written with Accelerate."""

from collections.abc import Iterator
from typing import Any

from lightning_async_ckpt.checkpointer.loop import LoopCheckpointer

from .loaders import LoaderPlace


class PreparedBatches:
    """A prepared loader as a stateful one. `load_state` has put it at its place, unless its pass was used up."""

    def __init__(self, place: LoaderPlace) -> None:
        self.place, self._is_used_up = place, False

    def state_dict(self) -> dict[str, bool]:
        return {"is_used_up": self.place.state()["is_last"]}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._is_used_up = state["is_used_up"]

    def __iter__(self) -> Iterator[Any]:
        is_used_up, self._is_used_up = self._is_used_up, False
        return iter(() if is_used_up else self.place.prepared)


class AccelerateCheckpointer(LoopCheckpointer):
    def after_loop_batch(self) -> None:
        """`accumulate` also steps at a loader's end, and then counts afresh."""
        prepared = self.data.loaders[0].place.prepared
        if prepared.end_of_dataloader and prepared.gradient_state.sync_with_dataloader:
            self.batches += -self.batches % prepared.gradient_state.num_steps
        super().after_loop_batch()
