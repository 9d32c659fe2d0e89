import subprocess
import sys

import pytest

from harness import ROOT
from lightning_async_ckpt import Settings
from lightning_async_ckpt.errors import CheckpointError, SettingsError


def test_every_simple_setting_is_a_variable_and_arguments_win(monkeypatch):
    values = {
        "url": ("s3://b/run", "s3://b/run"),
        "memory_budget": ("1.5 GiB", 3 << 29),
        "when_full": ("supersede", "supersede"),
        "defer": ("NONE", "none"),
        "on_error": ("warn", "warn"),
        "consolidate": ("true", True),
        "part_size": ("8MiB", 8 << 20),
        "concurrency": ("3", 3),
        "bandwidth": ("11MB/s", 11_000_000),
        "reuse": ("0", False),
        "retry_timeout": ("1.5", 1.5),
        "commit_timeout": ("7", 7.0),
        "grace": ("0", 0.0),
        "spill_dir": ("/scratch", "/scratch"),
        "spill_limit": ("2g", 2_000_000_000),
        "device_clone": ("off", False),
        "peer_copies": ("2", 2),
        "upload_together": ("no", False),
    }
    assert set(values) == set(Settings.__dataclass_fields__) - {"storage_options", "filesystem"}
    for name, (text, _) in values.items():
        monkeypatch.setenv(f"LIGHTNING_ASYNC_CKPT_{name.upper()}", text)
    assert Settings.read() == Settings(**{name: value for name, (_, value) in values.items()})
    assert Settings.read(concurrency=9, reuse=True).concurrency == 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memory_buget": 1}, "Did you mean memory_budget"),
        ({"part_size": "1MiB"}, "at least 5.0 MiB"),
        ({"memory_budget": "lots"}, "such as '64MiB'"),
        ({"concurrency": 0}, "from 1 to 512"),
        ({"grace": float("nan")}, "seconds"),
        ({"defer": True}, "'none' or 'optimizer'"),
        ({"spill_dir": "s3://b"}, "a local directory"),
        ({"storage_options": "key"}, "must be a dict"),
        ({"storage_options": {"key": "k"}, "filesystem": object()}, "not both"),
    ],
)
def test_a_bad_argument_names_the_cure(arguments, message):
    with pytest.raises(SettingsError, match=message):
        Settings.read(**arguments)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("LIGHTNING_ASYNC_CHECKPOINT", "1", r"Did you mean LIGHTNING_ASYNC_CKPT\?"),
        ("LIGHTING_ASYNC_CKPT", "1", r"Did you mean LIGHTNING_ASYNC_CKPT\?"),
        ("IGHTNING_ASYNC_CKPT", "1", r"Did you mean LIGHTNING_ASYNC_CKPT\?"),
        ("LIGHTNING_ASYNC_CKPT_BANDWITH", "1", "Did you mean LIGHTNING_ASYNC_CKPT_BANDWIDTH"),
        ("LIGHTNING_ASYNC_CKPT", "ture", "Use 1"),
        ("LIGHTNING_ASYNC_CKPT_GRACE", "soon", "LIGHTNING_ASYNC_CKPT_GRACE='soon'"),
    ],
)
def test_a_misspelt_variable_names_the_right_one(monkeypatch, name, value, message):
    from lightning_async_ckpt.env.entry_points import lightning_callbacks

    if name.endswith("GRACE"):
        monkeypatch.setenv("LIGHTNING_ASYNC_CKPT", "1")
    monkeypatch.setenv(name, value)
    with pytest.raises(SettingsError, match=message):
        lightning_callbacks()


def test_credentials_stay_out_of_reprs_and_errors():
    assert "hunter2" not in repr(Settings.read(storage_options={"secret": "hunter2"}))
    assert "hunter2" not in str(CheckpointError("sftp://me:hunter2@host/x and https://h/x?X-Amz-Signature=hunter2"))


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        *(("bandwidth", text, 12_500_000) for text in ("100Mb/s", "100 Mbps", "100mbit/s", "12.5MB/s", "12.5 mb")),
        ("memory_budget", '"64MiB"\r\n', 64 << 20),
        ("when_full", " 'Supersede' ", "supersede"),
        ("spill_dir", '"/scratch/my spill"', "/scratch/my spill"),
        *(("spill_dir", text, None) for text in ("none", " 'None' ", "OFF")),
        ("defer", None, "none"),
    ],
)
def test_a_setting_as_people_type_it(monkeypatch, name, typed, meant):
    assert getattr(Settings.read(**{name: typed}), name) == meant
    monkeypatch.setenv(f"LIGHTNING_ASYNC_CKPT_{name.upper()}", str(typed))
    assert getattr(Settings.read(), name) == meant


@pytest.mark.parametrize("value", ["", "0", "false", "off", "No", " FALSE ", '"0"', "1", "on", "'True'"])
def test_everything_agrees_on_whether_the_variable_is_on(monkeypatch, value):
    from lightning_async_ckpt.env.entry_points import lightning_callbacks

    monkeypatch.setenv("LIGHTNING_ASYNC_CKPT", value)
    script = f"exec({(ROOT / 'lightning_async_ckpt.pth').read_text()!r}); print('RAY_RUNTIME_ENV_HOOK' in os.environ)"
    at_startup = subprocess.run([sys.executable, "-S", "-c", script], capture_output=True, text=True).stdout
    is_on = value in ("1", "on", "'True'")
    assert (bool(lightning_callbacks()), at_startup.strip()) == (is_on, str(is_on))
