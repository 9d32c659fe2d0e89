"""The `CheckpointIO` that users create."""

from typing import Any, TypeVar

from typing_extensions import Unpack

from lightning_async_ckpt.checkpointer.batches import ContinuousBatches
from lightning_async_ckpt.checkpointer.policies.policy import Policy
from lightning_async_ckpt.errors import SettingsError
from lightning_async_ckpt.settings import Place, PolicyKeywords, Settings, SettingsKeywords

from . import patches
from .checkpoint_io import PluginBase, plugin_of
from .classes import mix_in
from .fabric.mixin import FabricMixin
from .modules import load_module
from .trainer.attach import attach

T = TypeVar("T")


class AsyncS3CheckpointIO(PluginBase):
    """A Lightning plugin that uploads a Trainer's or a Fabric's checkpoints while training continues.

        Trainer(plugins=[AsyncS3CheckpointIO("s3://bucket/run")]).fit(model)

    `url` is where checkpoints go when the script names no folder; it may also be GCS, Azure or a path. The keywords are
    the settings in docs/reference/settings.md, such as `storage_options`. One that is left out comes from its
    environment variable. Outside `fit` and `Fabric.save`, a save returns only once it is committed.
    """

    def __init__(self, url: Place | None = None, **settings: Unpack[SettingsKeywords]) -> None:
        super().__init__(Settings.read(url=url, **settings))
        _install()

    def continuous(
        self,
        fabric: Any,
        state: dict[str, Any],
        loader: Any,
        dirpath: Place | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        start: Place | None = None,
        batches_per_step: int = 1,
        **policy: Unpack[PolicyKeywords],
    ) -> ContinuousBatches:
        """Wraps a DataLoader: restores the last checkpoint, yields the remaining batches, and saves between steps.

            for batch in io.continuous(fabric, {"model": model, "optimizer": optimizer}, loader, epochs=3):

        `state` is as for `fabric.save`. The other keywords are those of `Checkpointer` and its `continuous`.
        """
        read = Policy.read(**policy)
        if plugin_of(fabric) is not self:
            raise SettingsError("This needs the Fabric that has this plugin: Fabric(plugins=[io]).")
        batches: ContinuousBatches = fabric._continuous(
            state, loader, dirpath, read, start, epochs=epochs, steps=steps, batches_per_step=batches_per_step
        )
        return batches

    def load_module(self, module_class: type[T], place: Place, **keywords: Any) -> T:
        """Like `module_class.load_from_checkpoint`, but also for sharded checkpoints, with this plugin's credentials.

            model = io.load_module(MyModule, "s3://bucket/run/last.ckpt", map_location="cpu")

        The `keywords` are those of `load_from_checkpoint`.
        """
        url = self.locate_for_loading(place)
        return load_module(module_class, self.saver.store(url), url, **keywords)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _install()  # in a spawned process

    def _attach_to_trainer(self, owner: Any) -> None:
        attach(owner)

    def _attach_to_fabric(self, owner: Any) -> None:
        mix_in(owner, FabricMixin)


def _install() -> None:
    patches.install()
    patches.accept_as_plugin(AsyncS3CheckpointIO)


patches.defer_filesystems()  # a ModelCheckpoint is often made before the plugin
