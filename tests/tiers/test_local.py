import os
from pathlib import Path

import pytest

from harness.proxy import RESET
from lightning_async_ckpt import CheckpointError
from lightning_async_ckpt.format.stamp import Stamp
from lightning_async_ckpt.tiers.local import LocalTier, Spilled
from tests.support import MIB, assert_same, eventually, state


def spilled_bytes():
    return sum(path.stat().st_size for path in Path("tier").glob("*/files/*"))


@pytest.mark.slow
def test_training_goes_on_through_an_outage_longer_than_retry_timeout(s3, caplog):
    s3.proxy.spoil(lambda request: True, RESET)
    with s3.saver(spill_dir="tier", memory_budget="16MiB", retry_timeout=3) as saver:
        for seed in range(5):  # more than the arena holds
            saver.save(state(seed, 11), f"{s3.url}/{seed}.ckpt")
        eventually(lambda: "is safe in" in caplog.text)
        assert s3.keys() == []
        s3.proxy.rule = lambda request: None
        eventually(lambda: not saver.pending())
    for seed in range(5):
        assert_same(s3.load(f"{seed}.ckpt"), state(seed, 11))


def leave_behind(s3):
    s3.proxy.spoil(lambda request: True, RESET)
    with pytest.raises(CheckpointError, match="It is kept in"), s3.saver(spill_dir="tier", retry_timeout=0.3) as saver:
        saver.save(state(1, 11), f"{s3.url}/run/x.ckpt")
    s3.proxy.rule = lambda request: None


@pytest.mark.slow
def test_the_next_run_uploads_what_was_left(s3):
    leave_behind(s3)
    with s3.saver(spill_dir="tier") as saver:
        saver.recover(f"{s3.url}/run")
    assert_same(s3.load("run/x.ckpt"), state(1, 11))


@pytest.mark.slow
def test_what_was_left_never_replaces_a_newer_checkpoint(s3):
    leave_behind(s3)
    with s3.saver() as saver:
        saver.save(state(2), f"{s3.url}/run/x.ckpt")
    with s3.saver(spill_dir="tier") as saver:
        saver.recover(f"{s3.url}/run")
    assert s3.load("run/x.ckpt")["seed"] == 2 and spilled_bytes() == 0


@pytest.mark.slow
def test_a_local_copy_that_has_rotted_is_not_committed(s3, caplog):
    leave_behind(s3)
    (path,) = Path("tier").glob("*/files/*")
    path.write_bytes(path.read_bytes()[:MIB] + b"rot" + path.read_bytes()[MIB + 3 :])
    with s3.saver(spill_dir="tier") as saver:
        saver.recover(f"{s3.url}/run")
    assert s3.keys() == [] and "is corrupt" in caplog.text


@pytest.mark.parametrize("damaged", [False, True])
def test_restore_uses_the_local_copy_only_if_it_matches(s3, damaged):
    with s3.saver(spill_dir="tier") as saver:
        saver.save(state(1, 11), f"{s3.url}/x.ckpt").wait()
        if damaged:
            with open(next(Path("tier").glob("*/files/*")), "r+b") as file:
                file.seek(MIB)
                file.write(b"damage")
        s3.proxy.requests.clear()
        assert_same(saver.load(f"{s3.url}/x.ckpt"), state(1, 11))
    assert (len(s3.proxy.requests) > 2) == damaged  # a HEAD, and the table of contents


@pytest.mark.slow
def test_the_tier_keeps_to_its_cap(s3, caplog):
    with s3.saver(spill_dir="tier", spill_limit="25MiB") as saver:
        for seed in range(4):
            saver.save(state(seed, 11), f"{s3.url}/{seed}.ckpt").wait()
            assert 0 < spilled_bytes() <= 25 * MIB
        saver.save(state(9, 30), f"{s3.url}/large.ckpt").wait()
        assert "does not fit in spill_limit" in caplog.text
        saver.remove(f"{s3.url}/3.ckpt").wait()
        assert spilled_bytes() < 12 * MIB
    assert_same(s3.load("large.ckpt"), state(9, 30))


def test_a_save_reads_no_more_entries_as_the_tier_fills(monkeypatch, tmp_path):
    tier, reads, read = LocalTier(str(tmp_path), 1 << 40), [], Spilled.read
    monkeypatch.setattr(Spilled, "read", lambda folder: reads.append(folder) or read(folder))
    for number in range(50):
        folder, lock = tier.reserve(str(number), 1)
        Spilled(folder, f"/{number}", Stamp(str(number), number, number), {}, None).write()
        tier.forget(f"/{number}", number)
        os.close(lock)
    assert len(reads) == len(tier.entries()) == 50
