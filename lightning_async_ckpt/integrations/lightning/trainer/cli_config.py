"""Mixed into LightningCLI's SaveConfigCallback, which would refuse a restart because its file exists."""

import itertools
import os
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from lightning_async_ckpt._util.patching import shadowed

from ..classes import Mixin


class SaveConfigMixin(Mixin):
    parser: Any
    config: Any
    config_filename: str
    overwrite: bool
    already_saved: bool
    save_to_log_dir: bool

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        resumes = stage == "fit" and any(hasattr(callback, "newest_checkpoints") for callback in trainer.callbacks)
        if not resumes or self.overwrite or self.already_saved or not self.save_to_log_dir:
            self.stock.setup(trainer, pl_module, stage)
            return
        folder = trainer.log_dir  # a collective
        name = self._harmless_name(folder) if trainer.is_global_zero else self.config_filename
        with shadowed(self, overwrite=True, config_filename=name):
            self.stock.setup(trainer, pl_module, stage)

    def _harmless_name(self, folder: str) -> str:
        """The first of `config.yaml`, `config-v1.yaml` and so on that is free, or holds this configuration."""
        filesystem, text = get_filesystem(folder), self.parser.dump(self.config, skip_none=False).encode()
        stem, suffix = os.path.splitext(self.config_filename)
        names = (f"{stem}-v{version}{suffix}" if version else self.config_filename for version in itertools.count())

        def is_harmless(name: str) -> bool:
            path = os.path.join(folder, name)
            return not filesystem.isfile(path) or filesystem.cat_file(path) == text

        return next(filter(is_harmless, names))
