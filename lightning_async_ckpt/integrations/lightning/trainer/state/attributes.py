"""What `on_train_epoch_start` has set up: a temperature, an unfrozen layer, a dataset's epoch, the accumulation.

Running the hook again would repeat all else that it does, such as halving the learning rate. So it runs once. The
attributes that it has changed go into each checkpoint, and a resume sets them.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_async_ckpt._util.reporting import log

from ...classes import is_a, is_library, script_overrides

DATA, SCRIPT = ("loaders",), ("module", "datamodule", "hparams", "callbacks")
OTHERS = (*SCRIPT, "trainer", "fit_loop", "optimization")

_HOOK = "on_train_epoch_start"
_LIGHTNINGS = ("GradientAccumulationScheduler", "BaseFinetuning", "StochasticWeightAveraging")  # that set some
_OF_TRAINER = (
    *("accumulate_grad_batches", "gradient_clip_val", "limit_train_batches", "limit_val_batches"),
    *("check_val_every_n_epoch", "val_check_interval", "val_check_batch"),
)
_IGNORED = ("_current_fx_name", "_metric_attributes")  # Lightning's own, on the module
_FLAGS = ("training", "requires_grad")
# Each save pays for these values, so larger ones belong in a `state_dict`.
_MAX_ITEMS, _MAX_ELEMENTS = 1024, 1 << 18
_MAX_CHILDREN = 32  # in a list of datasets or transforms
_ABSENT = object()

Key = tuple[str, str]  # an object's path, and the name of its attribute


class Attributes:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._before: list[dict[str, dict[str, Any]]] = []  # a finder may run epochs inside the hook
        self._changed: dict[Key, tuple[Any, Any]] = {}  # the object, and the stored form of what the hook left
        self._lost: list[Key] = []

    def before_hooks(self) -> None:
        trainer = self._trainer
        is_shipped = any(is_a(callback, kind) for callback in trainer.callbacks for kind in _LIGHTNINGS)
        is_scripts = any(script_overrides(each, _HOOK) for each in (trainer.lightning_module, *trainer.callbacks))
        owners = _owners(trainer) if is_shipped or is_scripts else {}
        self._before.append({path: _values(path, owner) for path, owner in owners.items()})

    def after_hooks(self) -> None:
        before = self._before.pop() if self._before else {}
        for path, owner in _owners(self._trainer).items() if before else ():
            for name, value in _values(path, owner).items() if path in before else ():
                if value is not before[path].get(name, _ABSENT) and name not in _IGNORED:
                    self._note((path, name), owner, value)

    def _note(self, key: Key, owner: Any, value: Any) -> None:
        if stored := _stored(value):
            self._changed[key] = owner, stored
        elif key not in self._lost:
            self._lost.append(key)

    def capture(self) -> dict[str, Any]:
        """Their values of now, since steps add to a sum that the hook has reset."""
        values = {
            key: _stored(getattr(owner, key[1], _ABSENT)) or stored
            for key, (owner, stored) in self._changed.items()
            if key not in self._lost
        }
        return {"values": values, "lost": list(self._lost)}

    def restore(self, state: dict[str, Any] | None, roots: tuple[str, ...]) -> None:
        """Those of the objects whose paths begin with one of the `roots`."""
        if not (state and (state["values"] or state["lost"])):
            return
        owners, self._lost = _owners(self._trainer), list(state["lost"])
        incomplete = {path for path, _ in self._lost}  # a flag of theirs may promise an object that is missing
        for (path, name), stored in state["values"].items():
            if path.startswith(roots) and path in owners and (path not in incomplete or name in _FLAGS):
                setattr(owners[path], name, _loaded(stored, self._trainer.strategy.root_device))
                self._changed[path, name] = owners[path], stored

    def say_what_is_lost(self) -> None:
        if self._lost and self._trainer.is_global_zero:
            log.warning(
                "The resumed run may differ from an unbroken one: %s has set %s, which a checkpoint cannot hold. "
                "Set that in on_train_start too, from trainer.current_epoch.",
                *(_HOOK, ", ".join(map(".".join, self._lost))),
            )


def _owners(trainer: Any) -> dict[str, Any]:
    """By paths that are the same in each start."""
    fit_loop, module = trainer.fit_loop, trainer.lightning_module
    found = {"trainer": trainer, "fit_loop": fit_loop, "optimization": fit_loop.epoch_loop.automatic_optimization}
    found["hparams"] = module.hparams
    roots = {f"loaders.{index}": each for index, each in enumerate(getattr(fit_loop._combined_loader, "flattened", ()))}
    roots |= {"module": module, "datamodule": trainer.datamodule}
    for callback in filter(_is_scripts_own, trainer.callbacks):
        path = f"callbacks.{callback.state_key}"
        roots[path + "+" * sum(other.startswith(path) for other in roots)] = callback
    seen: set[int] = set()
    for path, root in roots.items():
        found.update(_walk(path, root, seen))
    return found


def _is_scripts_own(callback: Any) -> bool:
    """Lightning's own, and their subclasses, have a `state_dict`, or else the module `callbacks` sees to them."""
    return next(kind for kind in type(callback).__mro__ if is_library(kind.__module__)).__name__ == "Callback"


def _walk(path: str, thing: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(thing) in seen or not hasattr(thing, "__dict__") or _is_metric(thing):
        return
    seen.add(id(thing))
    if not isinstance(thing, DataLoader):  # whose attributes are fixed
        yield path, thing
    for name, value in _values(path, thing).items():
        is_list = type(value) in (list, tuple) and len(value) <= _MAX_CHILDREN
        for suffix, child in enumerate(value) if is_list else [("", value)]:
            is_part = name in ("dataset", "sampler", "batch_sampler") or _is_part(child)
            if is_part and not name.startswith("__"):  # where Lightning notes a loader's arguments
                yield from _walk(f"{path}.{name}{suffix}", child, seen)


def _is_part(thing: Any) -> bool:
    """Of the model or of the data pipeline, where a transform or a collator is any callable object."""
    if isinstance(thing, torch.nn.Module | torch.nn.Parameter | Dataset | Sampler):
        return True
    return callable(thing) and type(thing).__module__ not in ("builtins", "functools") and not isinstance(thing, type)


def _is_metric(thing: Any) -> bool:
    return isinstance(thing, torch.nn.Module) and any(
        kind.__module__.startswith("torchmetrics.") for kind in type(thing).__mro__
    )


def _values(path: str, owner: Any) -> dict[str, Any]:
    fixed = {"trainer": _OF_TRAINER, "fit_loop": ("max_batches",), "optimization": ("_skip_backward",)}
    if names := fixed.get(path) or ("requires_grad",) * isinstance(owner, torch.Tensor):
        return {name: getattr(owner, name, None) for name in names}
    if isinstance(owner, torch.nn.Module):
        return {**vars(owner), **owner._modules, **owner._parameters}
    return dict(owner if isinstance(owner, Mapping) and path == "hparams" else vars(owner))


class _TooMuchError(Exception):
    pass


def _stored(value: Any) -> tuple[str, Any] | None:
    """In types that `weights_only=True` allows, or None if it is too large or of another type."""
    items = elements = 0

    def convert(part: Any) -> tuple[str, Any]:
        nonlocal items, elements
        items += 1
        if (numpy := sys.modules.get("numpy")) and isinstance(part, numpy.ndarray | numpy.generic):
            elements += part.size
            if part.dtype.kind in "biuf" and elements <= _MAX_ELEMENTS:
                return "array" if isinstance(part, numpy.ndarray) else "number", torch.tensor(numpy.array(part))
        elif items > _MAX_ITEMS:
            pass
        elif type(part) is torch.Tensor and (elements := elements + part.numel()) <= _MAX_ELEMENTS:
            return "cpu" if part.is_cpu else "device", part.detach()
        elif part is None or type(part) in (bool, int, float, str):
            return "plain", part
        elif type(part) in (list, tuple, set, dict):
            return type(part).__name__, list(map(convert, part.items() if type(part) is dict else part))
        raise _TooMuchError

    try:
        return convert(value)
    except _TooMuchError:
        return None


def _loaded(stored: tuple[str, Any], device: torch.device | str) -> Any:
    kind, value = stored
    if container := {"list": list, "tuple": tuple, "set": set, "dict": dict}.get(kind):
        return container(_loaded(part, device) for part in value)
    if kind in ("array", "number"):
        return value.cpu().numpy().copy()[() if kind == "number" else ...]
    return value if kind == "plain" else value.to(device if kind == "device" else "cpu", copy=True)
