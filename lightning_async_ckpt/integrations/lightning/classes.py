"""Recognise Lightning's objects in both of its packages, and give single objects more behaviour."""

import sys
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

_LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
_OURS = __name__.partition(".")[0] + "."


def is_a(thing: Any, class_name: str) -> bool:
    """`isinstance` by name, which holds for `lightning` and `pytorch_lightning` alike."""
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)


def is_library(module_name: str) -> bool:
    """Whether a module is Lightning's or ours, and so not the script's."""
    return module_name.startswith((*_LIGHTNING, _OURS))


def module_of(trainer: Any, name: str) -> Any:
    """A module of the package that the Trainer is from: `module_of(trainer, "trainer.call")`."""
    return import_module(f"{type(trainer._signal_connector).__module__.partition('.trainer.')[0]}.{name}")


def _defining_class(thing: Any, method: str) -> type:
    return next(kind for kind in type(thing).__mro__ if method in vars(kind))


def script_overrides(thing: Any, method: str) -> bool:
    return method in vars(thing) or not is_library(_defining_class(thing, method).__module__)


def implements(thing: Any, hook: str) -> bool:
    """Whether a hook does more than the empty one of its base class."""
    return hook in vars(thing) or _defining_class(thing, hook).__name__ not in ("Callback", "CheckpointHooks", "Logger")


def also_for_pytorch_lightning(callback_class: T) -> T:
    """pytorch_lightning 2.5 takes only subclasses of its own Callback."""
    other = sys.modules.get("pytorch_lightning")
    return _with_base(callback_class, other.Callback) if other else callback_class  # type: ignore[return-value]


@cache
def _with_base(kind: type, base: type) -> type:
    return kind if issubclass(kind, base) else _class_named_like(kind, (kind, base))


class Mixin:
    """Its methods come between a script's subclass and Lightning's class. A copy or a pickle is a stock object."""

    stock_class: type
    own_attributes: tuple[str, ...] = ()  # which a pickle leaves out

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        kept = {name: value for name, value in state.items() if name not in self.own_attributes}  # type: ignore[attr-defined]
        return object.__new__, (self.stock_class,), kept

    @property
    def stock(self) -> Any:
        """Lightning's own methods."""
        return super()


def mix_in(thing: Any, mixin: type[Mixin]) -> None:
    if not isinstance(thing, Mixin):
        thing.__class__ = mixed_class(type(thing), mixin)  # type: ignore[arg-type]


def unmix(thing: Any) -> None:
    if isinstance(thing, Mixin):
        for name in thing.own_attributes:
            vars(thing).pop(name, None)
        thing.__class__ = thing.stock_class


@cache
def mixed_class(kind: type, mixin: type[Mixin]) -> type:
    stock = next(base for base in kind.__mro__ if base.__module__.startswith(_LIGHTNING))
    # The first base decides an object's layout, which must stay as it is.
    first = _class_named_like(stock, (stock,))
    layer = _class_named_like(stock, (first, *mixin.__mro__[:-1], stock))
    mixed: Any = layer if kind is stock else _class_named_like(kind, (kind, layer))
    mixed.stock_class = kind
    return mixed


def _class_named_like(kind: type, bases: tuple[type, ...]) -> type:
    """Lightning puts the names of classes in checkpoints."""
    return type(kind)(kind.__name__, bases, {"__module__": kind.__module__, "__qualname__": kind.__qualname__})
