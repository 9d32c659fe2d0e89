"""The variable reaches frameworks as they are imported, and one that it cannot serve says so."""

import os
import subprocess
import sys
from importlib import import_module

import pytest

from lightning_async_ckpt.env import import_hook

PLAIN = "import torch; torch.save({}, 'a.pt'); torch.save({}, 'b.pt')"


def warnings_of(script, variable):
    env = os.environ | {"LIGHTNING_ASYNC_CKPT": variable}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [line.partition("no effect on ")[2] for line in done.stderr.splitlines() if "LIGHTNING_ASYNC_CKPT" in line]


@pytest.mark.slow
def test_it_is_said_once():
    (warning,) = warnings_of(PLAIN, "s3://bucket/run")
    assert warning.startswith("torch.save")


@pytest.mark.slow
@pytest.mark.parametrize(("script", "variable"), [(PLAIN, "off"), (f"import lightning.fabric; {PLAIN}", "1")])
def test_nothing_is_said_while_it_is_off_or_beside_lightning(script, variable):
    assert warnings_of(script, variable) == []


def test_each_row_is_called_once_whether_its_module_is_imported_before_or_after(tmp_path, monkeypatch):
    seen, names = [], ("imported_before", "imported_after")
    for name in names:
        (tmp_path / f"{name}.py").write_text("name = __name__")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(import_hook, "AFTER_IMPORT", dict.fromkeys(names, lambda module: seen.append(module.name)))
    for name in names:
        import_module(name)
        import_hook.install()
    assert seen == list(names)
