import json

import pytest

from tests.support import run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


def test_restarted_workers_go_on_with_the_rows_that_the_epoch_has_not_seen(cluster, tmp_path):
    run("ray_data.py", env=cluster, folder=str(tmp_path))
    workers = [[*map(json.loads, (tmp_path / f"rows{rank}").read_text().splitlines())] for rank in range(2)]
    assert [[is_first for is_first, _ in steps] for steps in workers] == [[True] * 11 + [False] * 5] * 2
    assert sorted(row for steps in workers for _, rows in steps[8:] for row in rows) == list(range(64))
