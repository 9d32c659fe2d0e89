"""Call the rest of a hook: that of the callbacks which had not had their turn when a checkpoint was saved."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_async_ckpt._util.patching import shadowed
from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.errors import CheckpointError

from ..classes import is_a, module_of, script_overrides


def call(trainer: Any, hook: str, *arguments: Any) -> None:
    """The callbacks' hook, and then the module's."""
    calls = module_of(trainer, "trainer.call")
    calls._call_callback_hooks(trainer, hook, *arguments)
    calls._call_lightning_module_hook(trainer, hook, *arguments)


@contextmanager
def only_after(trainer: Any, hook: str, state_key: str) -> Iterator[None]:
    """In the block, `hook` does nothing for the callback of that key, and for all that come before it."""
    keys = [callback.state_key for callback in trainer.callbacks]
    done = trainer.callbacks[: keys.index(state_key) + 1 if state_key in keys else None]
    if hook == "on_train_epoch_end":  # where the module comes before the checkpoints
        done.append(trainer.lightning_module)
    with silenced(done, hook), forgiving(trainer, hook):
        yield


@contextmanager
def forgiving(trainer: Any, *hooks: str) -> Iterator[None]:
    """For hooks that end what an earlier job began. What they expect may have gone with it, such as a list of outputs.

    An error there would come again at every restart, so it becomes a warning.
    """

    def forgive(method: Any) -> Callable[..., None]:
        def attempt(*arguments: Any, **keywords: Any) -> None:
            try:
                method(*arguments, **keywords)
            except CheckpointError:
                raise
            except Exception as error:
                log.warning(
                    "The run may differ from an unbroken one: %s has raised %r, and is passed over this once. If it "
                    "needs something from earlier batches, keep that in a state_dict or a TorchMetrics metric.",
                    *(getattr(method, "__qualname__", method), error),
                )

        return attempt

    owners = [trainer.lightning_module, *(each for each in trainer.callbacks if not is_a(each, "Checkpoint"))]
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(_replaced([each for each in owners if script_overrides(each, hook)], hook, forgive))
        yield


def silenced(owners: Iterable[Any], hook: str) -> ExitStack:
    return _replaced(owners, hook, lambda _: lambda *_, **__: None)


def _replaced(owners: Iterable[Any], hook: str, replace: Callable[[Any], Any]) -> ExitStack:
    stack = ExitStack()
    for owner in owners:
        stack.enter_context(shadowed(owner, **{hook: replace(getattr(owner, hook))}))
    return stack
