"""It has no `if __name__` guard, on purpose."""

import os
import signal
import time

from common import config, say

from lightning_async_ckpt import Saver
from tests.support import state

saver = Saver()
saver.warm(config["url"], 12 << 20)
ready, signal_ready = os.pipe()
child = os.fork()
if child == 0:
    os.write(signal_ready, b".")
    time.sleep(120)
    os._exit(0)
os.read(ready, 1)
say("pids", {"uploader": saver.uploader_pids()[0], "child": child})
saver.save(state(1, 11), config["url"])
os.kill(os.getpid(), signal.SIGKILL)
