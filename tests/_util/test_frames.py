import subprocess
import sys

COLLECTING_AT_EVERY_POINT = """
import gc, threading
from lightning_async_ckpt._util.frames import frame_of

for threshold in range(1, 50):
    gc.collect()
    gc.set_threshold(threshold)
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    assert frame_of(threading.get_ident()).f_code.co_name == "frame_of" and gc.isenabled()
"""


def test_a_collection_cannot_deadlock_a_look_at_another_thread():
    subprocess.run([sys.executable, "-c", COLLECTING_AT_EVERY_POINT], check=True, timeout=20)
