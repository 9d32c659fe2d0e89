"""Saves under a limit that the test has set up, and says what became of each save."""

import logging
import os
from pathlib import Path

if "CGROUP" in os.environ:
    Path(os.environ["CGROUP"], "cgroup.procs").write_text(str(os.getpid()))

import torch
from common import config, say

from lightning_async_ckpt import CheckpointError, Saver, Settings

if config.get("strict"):
    logging.getLogger("lightning_async_ckpt").addFilter(lambda record: record.levelno < logging.WARNING or os._exit(3))

for number, (mib, settings) in enumerate(config["saves"]):
    try:
        with Saver(Settings.read(**settings)) as saver:
            saver.save({"number": number, "data": torch.ones(mib << 18)}, config["path"])
        say("outcome", "committed")
    except CheckpointError as error:
        say("outcome", str(error))
    say("stored", torch.load(config["path"], mmap=True)["number"])
say("files", os.listdir(os.path.dirname(config["path"])))
