"""The files of one ModelCheckpoint in a continuous run, which a restart must find as its checkpoint names them.

A file stays until no checkpoint that a restart would load names it. A run in a store has a copy of each monitored one.
"""

import os
import shutil
import uuid
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt._util.units import MIB
from lightning_async_ckpt.checkpointer.saving.run import TrainingRun
from lightning_async_ckpt.commit import retention
from lightning_async_ckpt.core.ticket import Ticket
from lightning_async_ckpt.errors import CheckpointError, redact
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.format.catalog import Checkpoint
from lightning_async_ckpt.storage import urls
from lightning_async_ckpt.storage.base import Store

from .last import author_of

_PIECE = 64 * MIB
_RESUMED = -1  # stands for the step of the checkpoint that was loaded

State = dict[str, Any]
"""As from `ModelCheckpoint.state_dict`."""


class BestFiles:
    """Make it on every rank. Only rank 0 knows of the files."""

    def __init__(self, run: TrainingRun, run_folder: str, callback: Any) -> None:
        self._run, self._dirpath = run, str(callback.dirpath)
        self._run_folder = run_folder
        self._folder, self._plain_author = run.saver.access.locate(callback.dirpath), author_of(callback)
        # The same in each start, and in no other run that shares the folder.
        self.author = f"{self._plain_author}:{run.ranks.gather(uuid.uuid4().hex[:12])[0]}"
        self._has_copies = bool(callback.monitor and urls.scheme(run_folder) and not urls.scheme(self._folder))
        self._named: dict[int, dict[str, Any]] = {}  # the files and scores in each step's continuous checkpoint
        self._retired: dict[str, Any] = {}  # files that the callback has removed, and their scores
        self._newest: list[Ticket] = []
        if run.ranks.rank == 0:
            run.saver.operations.hooks[BestFiles, self._plain_author] = self._after_save

    def close(self) -> None:
        self._run.saver.operations.hooks.pop((BestFiles, self._plain_author), None)

    def copy_of(self, url: str, folder: str | None = None) -> str | None:
        """Where the run's store has the file `url` of `folder`."""
        home: str = folder or self._folder
        if not (self._has_copies and urls.is_inside(url, home)):
            return None
        return urls.join(self._run_folder, "best", self._plain_author, urls.relative(url, home))

    def note_save(self, url: str, tickets: list[Ticket]) -> None:
        self._newest = tickets
        self._retired.pop(url, None)
        self._retired.pop(self.copy_of(url) or url, None)

    def note_state(self, step: int, state: State) -> State:
        """As it goes into a continuous checkpoint. Returns what `restore` needs besides."""
        self._named[step] = self._files_in(state, self._folder)
        return {"author": self.author, "run": self._run_folder, "retired": dict(self._retired)}

    def _files_in(self, state: State, folder: str) -> dict[str, Any]:
        files = {self._run.saver.access.locate(path): score for path, score in state["best_k_models"].items()}
        return files | {copy: None for url in files if (copy := self.copy_of(url, folder))}

    def postpones_removal(self, url: str) -> bool:
        if not (scores := [named[url] for named in self._named.values() if url in named]):
            return False
        self._retired[url] = scores[-1]
        if copy := self.copy_of(url):
            self._retired[copy] = None
        return True

    def _after_save(self, ticket: Ticket) -> None:
        is_continuous = catalog.CONTINUOUS.fullmatch(urls.relative(ticket.url, self._run_folder))
        if ticket.state == "committed" and is_continuous and ticket.step in self._named:
            self._named = {step: named for step, named in self._named.items() if step >= ticket.step}
        if all(newest.state == "committed" for newest in self._newest):  # a save on a notice overtakes them
            for url in [url for url in self._retired if not any(url in named for named in self._named.values())]:
                del self._retired[url]
                self._run.remove(url)

    def is_free(self, url: str, step: int) -> bool:
        """Whether a name that is taken would be free in an unbroken run: a killed job had come further than `step`."""
        if url in self._retired:
            return True
        if self._run.names.is_own(url) or not self._named:
            return False
        found = self._examine(url)
        return bool(found and self._is_own(found) and _step(found) >= step and url not in self._named.get(_RESUMED, ()))

    def restore(self, state: State, notes: State) -> State:
        """On every rank. Returns `state` for today's folder, to which its files are brought. It names no lost one."""
        self.author = notes.get("author", self.author)
        return self._run.ranks.from_first(lambda: self._restore(state, notes))

    def _restore(self, state: State, notes: State) -> State:
        locate = self._run.saver.access.locate
        before, scores = locate(state["dirpath"]), state["best_k_models"]
        paths = filter(None, dict.fromkeys([*scores, state["best_model_path"], state["last_model_path"]]))
        moved = {path: self._bring(locate(path), before) for path in paths}
        kept = {new: score for path, score in scores.items() if (new := moved[path])}
        retired = notes.get("retired", {})
        # What was to replace these has never been committed.
        for url in [url for url in reversed(retired) if retired[url] is not None]:
            if len(kept) < len(scores) and (new := self._bring(url, before)):
                kept[new] = retired[url]
        for path in (path for path in scores if not moved[path]):
            log.warning("%s", redact(f"{path} is gone, so ModelCheckpoint goes on without it and its score."))
        new_state = state | {"dirpath": self._dirpath, "best_k_models": kept}
        for key in ("best_model_path", "kth_best_model_path", "last_model_path"):
            new_state[key] = moved.get(state[key]) or ""
        left = {locate(path): None for path, new in moved.items() if new and locate(new) != locate(path)}
        in_use = self._files_in(new_state, self._folder)
        self._named, self._retired = {_RESUMED: left | self._files_in(state, before) | in_use}, {}
        if notes.get("run") == self._run_folder:  # a copy of a run leaves the original's files alone
            for url, score in (retired | left).items():
                if url not in in_use and self._is_own(self._examine(url)):
                    self._retired[url] = score
        return new_state

    def _bring(self, url: str, before: str) -> str | None:
        """The path at which the callback finds `url`, a file of its folder `before`."""
        name = urls.relative(url, before) if urls.is_inside(url, before) else None
        target = urls.join(self._folder, name) if name else url
        found = {
            place: self._examine(place) for place in dict.fromkeys([target, url, self.copy_of(url, before)]) if place
        }
        usable = [each for place, each in found.items() if each and (place == url or self._is_own(each))]
        if not usable:
            return None
        # Under a fixed name, a machine that has run this job before holds an older best.
        source = max(usable, key=lambda each: (self._is_own(each), _step(each))).url
        if source != target:
            is_taken = found[target] and not self._is_own(found[target])
            if not name or is_taken or urls.scheme(target) not in ("", urls.scheme(source)):
                return source
            store = self._run.saver.store(source)
            with self._run.saver.waiting_for(f"{source} to be copied to {target}"):
                (retention.copy if urls.scheme(target) else _download)(store, source, target)
            self._run.names.add(target)
        return os.path.join(self._dirpath, name) if name else url

    def _examine(self, url: str) -> Checkpoint | None:
        found = catalog.examine(self._run.saver.store(url), url)
        return found if found and found.state == "committed" else None

    def _is_own(self, found: Checkpoint | None) -> bool:
        return bool(found and found.stamp and found.stamp.author == self.author)


def _step(found: Checkpoint) -> int:
    return (found.stamp and found.stamp.step) or 0


def _download(store: Store, source: str, path: str) -> None:
    """A file or a folder, which appears at `path` whole or not at all."""
    temporary = urls.temporary_name(urls.parent(path))
    with suppress(OSError):  # on one disk, a second name is enough
        if os.path.isfile(source):
            os.makedirs(urls.parent(path), exist_ok=True)
            os.link(os.path.realpath(source), path)
            return
    try:
        for url in [source] if store.stat(source) else [entry.url for entry in store.walk(source)]:
            file = Path(temporary + url.removeprefix(source))
            file.parent.mkdir(parents=True, exist_ok=True)
            with closing(store.open(url)) as reader, file.open("wb") as output:
                for offset in range(0, reader.size, _PIECE):
                    output.write(reader.read(offset, min(_PIECE, reader.size - offset)))
                output.flush()
                os.fsync(output.fileno())
        shutil.rmtree(path, ignore_errors=True)
        os.replace(temporary, path)
    except OSError as error:
        raise CheckpointError(
            f"Could not copy {source} to {path}: {error}. Make room there, or give ModelCheckpoint another dirpath."
        ) from None
