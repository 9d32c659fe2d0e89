import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import warm
from harness.forks import Fork


@pytest.mark.slow
def test_trials_that_run_side_by_side_each_get_their_true_exit_status():
    bare = warm.Server("multiprocessing.spawn", "harness.forks", "pytest")

    def status(_):
        fork = Fork(target=time.sleep, args=(0.005,))
        with warm.python(bare):
            fork.start()
        fork.join(60)
        return fork.exitcode

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(status, range(300))) == {0}
    bare.close()
