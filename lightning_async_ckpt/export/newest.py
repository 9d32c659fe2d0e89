"""Which checkpoint a URL means. A run's folder means its newest good one."""

import os
import re
from collections.abc import Callable
from typing import TypeVar

from .._util.reporting import log
from ..checkpointer.record.model import Model
from ..errors import CheckpointError, CorruptCheckpointError, NoCheckpointError, NotFoundError, ObjectChangedError
from ..format import catalog
from ..format.catalog import Checkpoint
from ..lineage import attempts, listing
from ..lineage.line import Line
from ..lineage.names import RAY_FILE, path_of
from ..storage import urls
from ..storage.base import Store

T = TypeVar("T")

_SCRIPTS_OWN = re.compile(r".*\.ckpt|checkpoint_\d+")  # a ModelCheckpoint's, or Accelerate's
_MOST_RACES = 10


def read(store: Store, url: str, tag: str | None, action: Callable[[Checkpoint], T]) -> T:
    """Run `action` on the checkpoint that `url` means. It starts over if the run removes or replaces that one."""
    damaged: dict[str, CheckpointError] = {}
    races = 0
    while True:
        places = _places(store, url) if tag is None else [url]
        if (place := next((place for place in places if place not in damaged), None)) is None:
            raise next(iter(damaged.values()))
        found = None
        try:
            found = catalog.examine(store, place) if tag is None else catalog.find_deepspeed(store, url, tag)
            if found is None:
                raise _nothing_at(store, place)
            return action(found.require_whole())
        except (CorruptCheckpointError, NotFoundError, ObjectChangedError) as error:
            if place == url:
                raise
            now = catalog.examine(store, place)
            if not (found and now and now.stamp == found.stamp) and races < _MOST_RACES:
                races += 1
                continue
            if not isinstance(error, CorruptCheckpointError):
                raise
            damaged[place] = error
            log.warning("Passing over a damaged checkpoint: %s", error)


def _places(store: Store, url: str) -> list[str]:
    """Newest first."""
    entries = store.children(url)  # first: a policy for `folder/*` forbids asking whether `folder` is a file
    names = [urls.name(entry.url) for entry in entries]
    if RAY_FILE in names:
        return [urls.join(url, RAY_FILE)]
    paths = {*filter(_SCRIPTS_OWN.fullmatch, names), *filter(None, map(path_of, names))}
    others = sorted(path for path in paths if not catalog.CONTINUOUS.fullmatch(path))
    if not (others or attempts.FOLDER in names or any(map(catalog.CONTINUOUS.fullmatch, names))):
        return [url]
    record = attempts.newest(store, url)
    line = Line(record, listing.saved_in(store, url, record) + listing.examine_all(store, url, others))
    places = [urls.join(url, saved.name) for saved in line.candidates()]
    # Hugging Face saves the final model beside the checkpoints.
    if (own := catalog.examine(store, url)) and own.state == "committed":
        newest = catalog.examine(store, places[0]) if places else None
        if not newest or newest.taken <= own.taken:
            return [url]
    if not places and record.origin:
        return [urls.join(url, record.origin)]
    if not places and (start := line.record.start):
        return [start.place if "/" in start.place else urls.join(url, start.place)]
    return places or [urls.join(url, saved.name) for saved in line.damaged()] or [url]


def _nothing_at(store: Store, url: str) -> NoCheckpointError:
    hint = "`ls` lists those below it." if store.children(url) else "Check the path."
    if not (urls.scheme(url) or os.path.exists(url)):
        hint = "If Ray has given this path, put the store's scheme, such as s3://, in front of it."
    return NoCheckpointError(f"There is no checkpoint at {url}. {hint}")


def model_of(store: Store, found: Checkpoint) -> Model | None:
    """What the record of its run says of the model, if it lies in a run's folder."""
    folder = urls.parent(urls.parent(found.url) if urls.name(found.url) == RAY_FILE else found.url)
    attempt = found.stamp.attempt if found.stamp else 0
    try:
        record = (attempt and attempts.read(store, folder, attempt)) or attempts.newest(store, folder)
    except CheckpointError:
        if attempt:
            raise
        return None  # a checkpoint of no run needs no access to its folder
    return Model.decode(record.experiment.get("model"))
