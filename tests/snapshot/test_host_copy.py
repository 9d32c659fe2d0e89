import os
import threading
from contextlib import closing

import pytest
import torch

from lightning_async_ckpt import Saver
from lightning_async_ckpt.snapshot import arena, host_copy
from tests.support import MIB, assert_same


@pytest.fixture
def state(monkeypatch):
    monkeypatch.setattr(host_copy, "usable_cores", lambda: 3)
    return [torch.rand(size // 4) for size in (40 * MIB + 4, 400, 9 * MIB)]


def moving_with(monkeypatch, action):
    move = host_copy.HostCopy._move
    monkeypatch.setattr(host_copy.HostCopy, "_move", lambda self, piece: (action(piece), move(self, piece)))


def test_a_large_copy_uses_several_cores_though_torch_has_one_thread(state, monkeypatch):
    threads, have_met = set(), threading.Event()

    def meet(piece):
        threads.add(threading.current_thread())
        if len(threads) == 3:
            have_met.set()
        assert have_met.wait(30)

    moving_with(monkeypatch, meet)
    expected = [tensor.clone() for tensor in state]
    with Saver() as saver:
        saver.save(state, "x.ckpt")
        for tensor in state:
            tensor.zero_()
    assert_same(torch.load("x.ckpt"), expected)


def test_no_thread_writes_to_the_arena_after_an_interrupted_copy(state, monkeypatch):
    helpers, is_helping = set(), threading.Event()

    def interrupt(piece):
        if threading.current_thread() is threading.main_thread():
            assert is_helping.wait(30)
            raise KeyboardInterrupt
        helpers.add(threading.current_thread())
        is_helping.set()
        threading.Event().wait(0.1)

    moving_with(monkeypatch, interrupt)
    with Saver() as saver:
        with pytest.raises(KeyboardInterrupt):
            saver.save(state, "x.ckpt")
        assert helpers and not any(helper.is_alive() for helper in helpers)


def test_several_threads_warm_the_memory_of_the_first_snapshot(monkeypatch):
    threads, have_met, advise = set(), threading.Event(), arena.advise

    def meet(*arguments):
        threads.add(threading.current_thread())
        if len(threads) == 2 or not have_met.wait(30):
            have_met.set()
        return advise(*arguments)

    monkeypatch.setattr(arena, "usable_cores", lambda: 2)
    monkeypatch.setattr(arena, "advise", meet)
    with closing(arena.Arena(256 * MIB)) as memory:
        memory.warm(130 * MIB, None, spare=22 * MIB)
        memory.await_warm()
        assert len(threads) == 2 and os.fstat(memory.descriptor).st_blocks * 512 == 152 * MIB
