"""The Trainer's way through its training loaders, as `Position` drives it."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.checkpointer.position import wrappers
from lightning_async_ckpt.checkpointer.position.tracker import Position


class FitBatches:
    def __init__(self, trainer: Any, position: Position) -> None:
        self._position, self._loop = position, trainer.fit_loop
        self._combined, self.fetcher = self._loop._combined_loader, self._loop._data_fetcher
        self.loaders: Sequence[Any] = [self._combined]

    @property
    def prefetched(self) -> list[Any]:
        """Lightning reads one batch ahead where it does not know the length."""
        return list(getattr(self.fetcher, "batches", ()))

    @property
    def prefetched_to_store(self) -> list[Any]:
        """A loader's own state is already past a batch that was read ahead."""
        return self.prefetched if wrappers.has_any_state(self.loaders) and not self._position.replays_epoch else []

    @property
    def used(self) -> int:
        return int(self.fetcher.fetched - len(self.prefetched))

    def before_iterator(self, is_first: bool) -> None:
        self._position.before_iterator(self.loaders, is_first)

    def before_first_batch(self) -> None:
        self._follow()
        self._position.before_first_batch()

    def _follow(self) -> None:
        self.fetcher.iterator = self._position.follow(self._combined)

    def stop_workers(self) -> None:
        self._combined.reset()

    def start_epoch(self) -> None:
        """A replay reads ahead as the epoch did."""
        with nullcontext() if self._position.replays_epoch else shadowed(self.fetcher, prefetch_batches=0):
            iter(self.fetcher)
        self._follow()

    def fetch(self) -> None:
        held = getattr(self.fetcher, "batches", [])
        with suppress(StopIteration):  # `iter` would start Lightning's iterator over
            held.append(next(self.fetcher.iterator))
        del held[:1]

    def continue_from(self, record: dict[str, Any]) -> None:
        fetcher, count = self.fetcher, record["batches"]
        if fetcher.length is None and hasattr(fetcher, "batches"):
            fetcher.batches += record["prefetched"]
            if not fetcher.batches:
                with suppress(StopIteration):
                    fetcher.batches.append(next(fetcher.iterator))
            fetcher.done = not fetcher.batches
        else:
            fetcher.done = fetcher.length is not None and count >= fetcher.length
        fetcher.fetched = count + len(self.prefetched)
        if "growth" in record:  # the number of ranks has changed
            progress = self._loop.epoch_loop.batch_progress
            for name in ("ready", "started", "processed", "completed"):
                setattr(progress.current, name, min(count, self._loop.max_batches))
            progress.is_last_batch = fetcher.done
