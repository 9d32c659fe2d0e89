"""What FUSE and NFS mounts are known to do, simulated at the system calls."""

import errno
import os

import pytest

from lightning_async_ckpt import CheckpointError, Saver
from lightning_async_ckpt.storage.base import Features, Part
from lightning_async_ckpt.storage.local import LocalStore
from tests.support import assert_same, state


def fail(monkeypatch, name, code, when=lambda *arguments: True):
    original = getattr(os, name)

    def failing(*arguments):
        if when(*arguments):
            raise OSError(code, os.strerror(code))
        return original(*arguments)

    monkeypatch.setattr(os, name, failing)


@pytest.mark.parametrize(("call", "code"), [("pwritev", errno.EINVAL), ("replace", errno.ENOSYS)])
def test_a_mount_that_only_appends_is_refused_at_the_start(monkeypatch, call, code):
    fail(monkeypatch, call, code)
    with pytest.raises(CheckpointError, match="such as mountpoint-s3.*Give the bucket's URL"):
        Saver().check("run")
    assert os.listdir() == []


def test_a_mount_without_hard_links_works(monkeypatch):
    fail(monkeypatch, "link", errno.ENOTSUP)
    assert LocalStore().check(os.getcwd()) == Features(exclusive_create=False) and os.listdir() == []


def test_a_file_is_opened_once_for_all_its_parts(monkeypatch):
    upload = LocalStore().begin(os.path.abspath("x"), 2, Features())
    os.rename(upload.partial, "elsewhere")
    for offset in (600, 0):
        upload.write(Part(1, offset, 600, 0, [memoryview(bytes([offset // 600]))] * 600), lambda size: None)
    os.rename("elsewhere", upload.partial)
    upload.commit()
    assert LocalStore().get("x") == bytes(600) + b"\1" * 600


def test_a_stale_handle_is_opened_again(monkeypatch):
    with Saver() as saver:
        saver.save(state(1), "x.ckpt").wait()
        left = [True]
        fail(monkeypatch, "preadv", errno.ESTALE, lambda *arguments: left and left.pop())
        assert_same(saver.load("x.ckpt"), state(1))
    assert not left
