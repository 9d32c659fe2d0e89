"""The hooks into torch's DataLoader and its iterators, and all that is used of their private attributes."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_async_ckpt._util.patching import wrap

from .worker_states import WorkerStates

_READ_AHEAD = 2  # the most batches of one worker that a wrapper may hold back
_LISTENER, _STATES = "_async_ckpt_listener", "_async_ckpt_worker_states"  # attributes of an iterator


class Listener(Protocol):
    seed: int | None  # for new workers, in place of the one that is drawn
    has_run_out: bool

    def reset_workers(self, iterator: Any, loader: Any, reset: Callable[[], None], are_new: bool) -> None:
        """`reset` makes the sampler's iterator. The workers get their first tasks after this returns."""

    def after_batch(self, next_task: int) -> None: ...


Iterate = Callable[[Callable[[Any], Any], Any], Any]
_listeners: dict[int, Listener] = {}  # by the loader, while it makes or resets its iterator
fetches = 0  # from all DataLoaders, which tells the hang watch of a script's own validation


def intercept(iterate: Iterate) -> None:
    """From now on, `iter(loader)` calls `iterate(original, loader)`."""
    _wrap_iterators()
    _wrap_loader(DataLoader, iterate)
    if torchdata := sys.modules.get("torchdata.stateful_dataloader"):
        _wrap_loader(torchdata.StatefulDataLoader, iterate)


@cache
def _wrap_loader(kind: type, iterate: Iterate) -> None:
    wrap(kind, "__iter__", iterate)


@cache
def _wrap_iterators() -> None:
    wrap(_BaseDataLoaderIter, "__init__", _init)
    wrap(_BaseDataLoaderIter, "_reset", _reset)
    wrap(_BaseDataLoaderIter, "__next__", _next)


def _init(original: Callable[..., None], iterator: Any, loader: Any) -> None:
    original(iterator, loader)
    if (listener := _listeners.get(id(loader))) and listener.seed is not None:
        iterator._base_seed = listener.seed


def _reset(original: Callable[..., None], iterator: Any, loader: Any, first_iter: bool = False) -> None:
    vars(iterator).pop(_LISTENER, None)
    if listener := _listeners.get(id(loader)):
        listener.reset_workers(iterator, loader, partial(original, iterator, loader, first_iter), first_iter)
    else:
        original(iterator, loader, first_iter)


def _next(original: Callable[[Any], Any], iterator: Any) -> Any:
    global fetches
    attributes, fetches = vars(iterator), fetches + 1
    if not (listener := attributes.get(_LISTENER)):
        return original(iterator)
    try:
        batch = original(iterator)
    except StopIteration:
        listener.has_run_out = True
        raise
    listener.after_batch(attributes.get("_rcvd_idx", 0))
    return batch


@contextmanager
def starting(loader: Any, listener: Listener) -> Iterator[None]:
    _listeners[id(loader)] = listener
    try:
        yield
    finally:
        del _listeners[id(loader)]


def listen(iterator: Any, listener: Listener) -> None:
    setattr(iterator, _LISTENER, listener)


def drop_iterator(loader: Any) -> None:
    loader._iterator = None


def new_iterator(loader: Any, is_kept: bool) -> Any:
    """With new workers, even if the loader has persistent ones."""
    drop_iterator(loader)
    iterator = loader._get_iterator()
    loader._iterator = iterator if is_kept else None
    return iterator


def reset(iterator: Any, loader: Any) -> Any:
    """Begin the next pass of persistent workers."""
    iterator._reset(loader)
    return iterator


def seed_of(iterator: Any) -> int:
    return int(iterator._base_seed)


def has_finished(iterator: Any) -> bool:
    """Only torchdata's knows."""
    return bool(getattr(iterator, "_finished", False))


def has_workers(iterator: Any) -> bool:
    return not getattr(iterator, "_shutdown", True)


def indexes_of(iterator: Any) -> Any:
    return iterator._sampler_iter


def set_indexes(iterator: Any, indexes: Iterator[Any]) -> None:
    iterator._sampler_iter = indexes


def wrap_fetch(iterator: Any, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """Without workers: `wrapper(load)` stands in for loading and collating a batch."""
    fetcher: Any = weakref.proxy(iterator._dataset_fetcher)
    fetch = type(iterator._dataset_fetcher).fetch
    fetcher.fetch = lambda indexes: wrapper(partial(fetch, fetcher, indexes))


def pass_over_workers(iterator: Any, tasks: int) -> None:
    """Workers take turns, so the next task goes to the one that would get it after so many."""
    for _ in range(tasks % (iterator._num_workers or 1)):
        next(iterator._worker_queue_idx_cycle)


def most_tasks_ahead(loader: Any) -> int:
    return int(loader.num_workers * (loader.prefetch_factor or 0))


def begin_recording(iterator: Any, loader: Any, are_new: bool, states: Sequence[bytes]) -> WorkerStates:
    if _STATES not in vars(iterator):
        # The last worker of an iterable gets the turns of all that have run out.
        depth = most_tasks_ahead(loader) if isinstance(loader.dataset, IterableDataset) else loader.prefetch_factor
        setattr(iterator, _STATES, WorkerStates(loader.num_workers, depth + _READ_AHEAD))
    workers: WorkerStates = getattr(iterator, _STATES)
    workers.begin_pass(iterator._index_queues, are_new, states)
    return workers


def are_workers_idle(iterator: Any) -> bool:
    workers = getattr(iterator, _STATES)
    return all(result or workers.has_done(worker, task) for task, (worker, *result) in iterator._task_info.items())


def has_dataset_state(state: Any) -> bool:
    """Whether torchdata's state of an iterable holds more than a count of batches to read again."""
    if not isinstance(state, dict):
        return False
    is_here = any(state.get(key) is not None for key in ("dataset_state", "dataset_iter_state"))
    return is_here or any(map(has_dataset_state, state.values()))
