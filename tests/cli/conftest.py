import json

import pytest

from lightning_async_ckpt.cli.main import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Returns the exit status and the JSON."""

    def run(bucket, *arguments):
        for name, value in (bucket.env if bucket else {}).items():
            monkeypatch.setenv(name, value)
        capsys.readouterr()
        status = main([*map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run
