"""The Trainer's way through its training loaders, as `Position` drives it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt.checkpointer.position.tracker import Position


class FitBatches:
    def __init__(self, trainer: Any, position: Position) -> None:
        self._position = position
        self._combined, self.fetcher = trainer.fit_loop._combined_loader, trainer.fit_loop._data_fetcher
        self.loaders: Sequence[Any] = self._combined.flattened

    @property
    def prefetched(self) -> list[Any]:
        """Lightning reads one batch ahead where it does not know the length."""
        return list(getattr(self.fetcher, "batches", ()))

    @property
    def prefetched_to_store(self) -> list[Any]:
        """A loader's own state is already past a batch that was read ahead."""
        return self.prefetched if all(hasattr(loader, "state_dict") for loader in self.loaders) else []

    @property
    def used(self) -> int:
        return int(self.fetcher.fetched - len(self.prefetched))

    def before_iterator(self, is_first: bool) -> None:
        self._position.before_iterator(self.loaders, is_first)

    def stop_workers(self) -> None:
        self._combined.reset()

    def start_epoch(self) -> None:
        with shadowed(self.fetcher, prefetch_batches=0):
            iter(self.fetcher)

    def fetch(self) -> None:
        next(self.fetcher.iterator, None)

    def go_on_after(self, record: dict[str, Any]) -> None:
        fetcher, count, prefetched = self.fetcher, record["batches"], record["prefetched"]
        if fetcher.length is None and hasattr(fetcher, "batches"):
            fetcher.batches = list(prefetched)
            if not prefetched:
                with suppress(StopIteration):  # `iter` would start Lightning's iterator over
                    fetcher.batches.append(next(fetcher.iterator))
            fetcher.done = not fetcher.batches
        else:
            fetcher.done = fetcher.length is not None and count >= fetcher.length
        fetcher.fetched = count + len(self.prefetched)
