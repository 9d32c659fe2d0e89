"""Each module is a command, run from the project's root: `python -m benchmarks.training`.

See docs/reference/figures.md.
"""

import os

from harness import LOOPBACK_ONLY

# One core trains, as a stand-in for the GPU's host thread. The store and its link share the last core.
os.environ.update(LOOPBACK_ONLY, OMP_NUM_THREADS="1")
