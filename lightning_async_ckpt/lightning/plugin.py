"""The `CheckpointIO`."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.fabric.plugins import CheckpointIO

from .. import catalog
from ..saver import Place, Saver
from ..settings import Settings
from ..snapshot.ownership import Ownership
from ..storage import urls
from ..ticket import Ticket
from .fit import Fit

# Lightning has left this to torch since it has had the argument. Before, it loaded everything.
_WEIGHTS_ONLY = None if "weights_only" in inspect.signature(CheckpointIO.load_checkpoint).parameters else False


def _keep_on_cpu(storage: Any, location: str) -> Any:
    return storage


class AsyncS3CheckpointIO(CheckpointIO):
    """Saves checkpoints while training goes on. Outside `fit` and `Fabric.save`, a save returns once committed.

    `url` is where checkpoints go when the script names no place of its own. `storage_options` are
    fsspec's; `filesystem` is an fsspec or pyarrow filesystem. docs/settings.md lists the other settings.
    """

    def __init__(
        self,
        url: Place | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        filesystem: Any = None,
        **settings: Any,
    ) -> None:
        self.saver = Saver(Settings.read(url=url, storage_options=storage_options, filesystem=filesystem, **settings))
        self.toggled = False  # installed by the environment variable, in a script that does not know of it
        self.redirects: dict[str, str] = {}  # the script's own folders, and where the toggle sends them
        self.fit: Fit | None = None
        self.last_ticket: Ticket | None = None
        self.consolidates = self.saver.settings.consolidate
        self.overlap: bool | None = None  # None leaves it to the circumstances
        _install_hooks()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"fit": None, "last_ticket": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _install_hooks()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Place, storage_options: Any = None) -> None:
        """`storage_options` replace the plugin's own for this one save."""

        def start(ownership: Ownership, step: int | None) -> Ticket:
            series = self.fit.series if self.fit else None
            return self.saver.save(
                checkpoint, path, step=step, ownership=ownership, series=series, storage_options=storage_options
            )

        step = checkpoint.get("global_step") if isinstance(checkpoint, dict) else None
        self.submit(path, start, step if type(step) is int else None)

    def submit(self, path: Place, start: Callable[[Ownership, int | None], Ticket], step: int | None) -> Ticket:
        """Start a save of any format, and wait for it if this is not a moment to overlap."""
        fit, overlap = self.fit, self.overlaps(path)
        try:
            ticket = self.last_ticket = fit.save(start, step, overlap) if fit else start(Ownership(), step)
            if not overlap:
                self.saver.settle(path)
            elif not (fit and fit.exception):  # which must not be masked
                self.saver.poll()
        finally:
            if not (fit or overlap or self.saver.pending()):
                self.saver.close()
        return ticket

    def overlaps(self, path: Place) -> bool:
        if self.overlap is not None:
            return self.overlap
        # A script that does not know of us will open its own local file next.
        return self.fit is not None and not (self.toggled and not urls.scheme(self.saver.access.locate(path)))

    @contextmanager
    def overlapped(self, overlap: bool = True) -> Iterator[None]:
        """Saves in the block return at once, or with `False` once committed, whether in `fit` or not."""
        outer = self.overlap
        self.overlap = overlap if outer is None else outer
        try:
            yield
        finally:
            self.overlap = outer

    def save_consolidated(self, trainer: Any, path: Place) -> None:
        """Save one file of full weights, also under DeepSpeed. Call it on every rank."""
        outer, self.consolidates = self.consolidates, True
        try:
            trainer.save_checkpoint(path, weights_only=True)
        finally:
            self.consolidates = outer

    def redirected(self, path: Place) -> str:
        """Where the toggle has sent a path in one of the script's own checkpoint folders."""
        url = self.saver.access.locate(path)
        for folder, target in self.redirects.items():
            if urls.is_inside(url + "/", folder) and not urls.is_inside(url + "/", target):
                return urls.canonical(urls.join(target, urls.relative(url, folder)))
        return url

    def locate_for_loading(self, path: Place) -> str:
        """Also waits for what is pending there."""
        url, moved = self.saver.access.locate(path), self.redirected(path)
        self.saver.settle(moved)
        if moved != url and os.path.exists(url) and catalog.examine(self.saver.store(moved), moved) is None:
            return url
        return moved

    def load_checkpoint(
        self, path: Place, map_location: Any = _keep_on_cpu, weights_only: bool | None = _WEIGHTS_ONLY
    ) -> Any:
        if urls.scheme(os.fspath(path)) in ("http", "https"):
            from lightning.fabric.plugins import TorchCheckpointIO

            trust = {} if _WEIGHTS_ONLY is False else {"weights_only": weights_only}
            return TorchCheckpointIO().load_checkpoint(os.fspath(path), map_location, **trust)
        return self.saver.load(self.locate_for_loading(path), map_location, weights_only)

    def remove_checkpoint(self, path: Place) -> None:
        if self.fit:
            self.fit.remove(self.saver.access.locate(path))
            return
        self.saver.remove(path)
        if not self.overlap:
            self.saver.settle(path)

    def wait(self, timeout: float | None = None) -> None:
        """Return when all that was handed over is committed. Raises CheckpointError otherwise."""
        self.saver.wait(timeout, progress=True)

    def fence(self) -> None:
        """Afterwards, any tensor may be changed in any way without touching a pending checkpoint."""
        if self.fit:
            self.fit.guard.fence()

    def teardown(self) -> None:
        if self.fit is None:
            self.saver.finish()
        elif self.fit.exception is not None:
            fit, self.fit = self.fit, None
            fit.abandon()


def plugin_of(owner: Any) -> AsyncS3CheckpointIO | None:
    """Of a Trainer, a Fabric or a strategy."""
    io = getattr(owner, "strategy", owner).checkpoint_io
    return io if isinstance(io, AsyncS3CheckpointIO) else None


def _install_hooks() -> None:
    from .hooks import install

    install()
