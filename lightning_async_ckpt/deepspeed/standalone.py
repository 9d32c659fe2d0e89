"""Overlapped checkpoints for a DeepSpeed engine without Lightning."""

from collections.abc import Callable, Mapping
from typing import Any

from .. import ranks
from ..errors import NoCheckpointError
from ..patching import wrap
from ..reporting import log
from ..saver import Place, Saver
from ..settings import Settings
from ..snapshot.fence import Guard
from ..snapshot.ownership import Ownership, Regions
from ..ticket import Ticket
from .engine import AttachedEngine


def attach(
    engine: Any,
    url: Place | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    filesystem: Any = None,
    **settings: Any,
) -> "EngineCheckpoints":
    """On every rank. Makes `engine.save_checkpoint` return at once, and both it and `load_checkpoint` take URLs.

    If `url` is given, it is checked now, and not at the first save.
    """
    return EngineCheckpoints(
        engine, Settings.read(url=url, storage_options=storage_options, filesystem=filesystem, **settings)
    )


class EngineCheckpoints:
    def __init__(self, engine: Any, settings: Settings) -> None:
        self.saver = saver = Saver(settings)
        self._engine, self._attached, self._guard = engine, AttachedEngine.of(engine, saver), Guard(saver.fence)
        ranks.join_run(saver)
        if settings.url:
            ranks.check_on_all(saver, saver.access.locate(settings.url))
            saver.recover(settings.url)
        saver.warm(settings.url or "/", self._attached.expected_size(), engine.device)
        engine.save_checkpoint = self._save_checkpoint
        wrap(engine, "load_checkpoint", self._load_checkpoint)
        wrap(engine, "step", self._step)

    def _step(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self.saver.poll()
        return original(*arguments, **keywords)

    def _save_checkpoint(
        self,
        save_dir: Place,
        tag: Any = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        start = self._attached.collect(
            save_dir,
            tag,
            save_latest,
            client_state=client_state or {},
            exclude_frozen_parameters=exclude_frozen_parameters,
        )
        optimizers, tensors = (
            ([], []) if self.saver.settings.defer == "none" else self._attached.deferrable(self._guard)
        )
        start(Ownership(Regions(tensors)), self._engine.global_steps)
        self._guard.arm(optimizers)
        self.saver.poll()
        return True

    def _load_checkpoint(
        self, original: Callable[..., Any], load_dir: Place, tag: Any = None, *rest: Any, **keywords: Any
    ) -> tuple[str | None, Any]:
        ranks.together(self.wait)
        url = self.saver.access.locate(load_dir)
        with_optimizer = keywords.get("load_optimizer_states", True) and not keywords.get("load_module_only")
        try:
            with self._attached.restoring(url, None if tag is None else str(tag), with_optimizer) as folder:
                path, client_state = original(folder, None, *rest, **keywords)
        except NoCheckpointError as error:
            if tag is not None:
                raise
            log.warning("%s", error)  # as DeepSpeed does, for scripts that resume if they can
            return None, None
        return path and url, client_state

    def save_consolidated(self, place: Place) -> Ticket | None:
        """On every rank. Saves the module's full state dict as one file; rank 0 gets the ticket."""
        weights = self._attached.full_weights()
        return self.saver.save(weights, place, step=self._engine.global_steps) if ranks.rank() == 0 else None

    def wait(self, timeout: float | None = None) -> None:
        """Return when all of this rank's saves are committed. Raises CheckpointError otherwise."""
        self._guard.fence()
        self.saver.wait(timeout, progress=ranks.rank() == 0)

    def close(self) -> None:
        """Wait, then end the uploader and free its memory. Exiting the process does the same."""
        self._guard.fence()
        self.saver.finish(progress=ranks.rank() == 0)
