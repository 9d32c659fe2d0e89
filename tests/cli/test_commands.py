import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from harness.proxy import RESET, Reply
from lightning_async_ckpt.cli.main import main
from tests.support import Ranks, eventually, state, stock_bytes


@pytest.fixture
def filled(any_s3):
    with Ranks(2, any_s3.options) as ranks:
        ranks.savers[0].save(state(1, 6), f"{any_s3.url}/run/one.ckpt", step=7).wait()
        ranks.commit(f"{any_s3.url}/run/many.ckpt", 8, tag="early")
        ranks.commit(f"{any_s3.url}/run/many.ckpt", 9)
        ranks.save(f"{any_s3.url}/run/open.ckpt", 10, only=[1])
        eventually(lambda: any("receipt" in key for key in any_s3.keys()))
        any_s3.write("run/deep/stock.ckpt", stock_bytes(state(2)))
        any_s3.write("run/notes.txt", b"not a checkpoint")
        yield any_s3


@pytest.mark.slow
def test_ls_and_verify_tell_whole_uncommitted_and_corrupt_apart(filled, command):
    status, listed = command(filled, "ls", filled.url)
    assert status == 0 and {(e["url"].rpartition("/")[2], e["step"], e["state"]) for e in listed} == {
        ("one.ckpt", 7, "committed"),
        ("many.ckpt", 8, "committed"),
        ("many.ckpt", 9, "committed"),
        ("open.ckpt", None, "uncommitted"),
        ("stock.ckpt", None, "committed"),
    }
    assert next(entry["size"] for entry in listed if entry["step"] == 7) == len(filled.read("run/one.ckpt"))
    assert command(filled, "verify", filled.url)[0] == 0
    assert command(filled, "verify", f"{filled.url}/run/open.ckpt")[0] == 1
    for count, key in enumerate(
        ("one.ckpt", "many.ckpt/early/rank1.pt", "many.ckpt/checkpoint/rank0.pt", "deep/stock.ckpt")
    ):
        filled.flip_bit(f"run/{key}")
        status, verdicts = command(filled, "verify", filled.url)
        problems = [entry["problem"] for entry in verdicts if entry["verdict"] == "corrupt"]
        assert status == 1 and len(problems) == count + 1 and any(key in problem for problem in problems)


def test_a_command_that_cannot_run_says_why(s3, command):
    assert command(s3, "ls", s3.url) == (0, [])
    assert command(s3, "verify", s3.url)[0] == 2
    status, result = command(s3, "ls", "s3://no-such-bucket/run")
    assert status == 2 and "does not exist" in result["error"]
    status, result = command(s3, "export", f"{s3.url}/nothing", "out.ckpt")
    assert status == 2 and "no checkpoint at" in result["error"]
    status, result = command(s3, "bench", s3.url, "--only", "orus")
    assert status == 2 and "The names are" in result["error"]


@pytest.mark.slow
def test_a_path_that_does_not_exist_fails_and_errors_name_the_commands_own_options(s3, command):
    for path in (f"{s3.url}/nothing", "nothing"):
        status, result = command(s3, "ls", path)
        assert status == 2 and "There is nothing at" in result["error"]
    s3.proxy.spoil(lambda request: True, Reply(403, "InvalidAccessKeyId"))
    error = command(s3, "ls", f"{s3.url}/endpoint_url")[1]["error"]
    assert "--profile" in error and "storage_options" not in error and "/endpoint_url" in error
    s3.proxy.spoil(lambda request: True, RESET)
    assert "Check --endpoint-url" in command(s3, "doctor", s3.url)[1]["findings"][-1]["detail"]


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"lightning-async-ckpt {metadata.version('lightning-async-ckpt')}\n"


@pytest.mark.parametrize("name", ["ls", "verify", "gc", "doctor"])
@pytest.mark.slow
def test_the_installed_command_prints_text_without_importing_torch(s3, name):
    s3.write("a.ckpt", stock_bytes(state(1)))
    env = os.environ | s3.env | {"PYTHONPROFILEIMPORTTIME": "1", "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    arguments = [
        Path(sys.executable).with_name("lightning-async-ckpt"),
        name,
        s3.url,
        "--endpoint-url",
        s3.options["endpoint_url"],
    ]
    result = subprocess.run(arguments, env=env, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "botocore" in imported and "torch" not in imported
    assert {"ls": "committed", "verify": "ok", "gc": "Nothing is left", "doctor": "permissions"}[name] in result.stdout


@pytest.mark.slow
def test_doctor_measures_advises_and_leaves_nothing(s3, command):
    status, report = command(s3, "doctor", f"{s3.url}/run", "--checkpoint-size", "10TiB")
    advice = " ".join(finding["detail"] for finding in report["findings"] if finding["status"] == "advice")
    assert (
        status == 0
        and min(report["bytes_per_second"].values()) > 0
        and "grace=" in advice
        and "exceeds free memory" in advice
    )
    assert not s3.keys() and not s3.uploads()
    s3.proxy.spoil(lambda request: request.operation == "Delete", Reply(403, "AccessDenied"))
    status, report = command(s3, "doctor", f"{s3.url}/run")
    assert status == 1 and "s3:DeleteObject" in report["findings"][-1]["detail"]


@pytest.mark.slow
def test_bench_runs_every_peer_and_leaves_nothing(s3, command, warm_python):
    status, results = command(s3, "bench", f"{s3.url}/run", "--size", "2MiB", "--saves", "2")
    # Older torch cannot run these two peers.
    ran = [result for result in results if not (result["name"].startswith("dcp") and "skipped" in result)]
    assert len(ran) == 6 or torch.__version__ < "2.9"
    assert len(ran) >= (4 if torch.__version__.startswith("2.6.") else 5)
    assert status == 0 and all(len(result["lost"]) == 2 for result in ran), results
    assert len({request.key.split("/")[1] for request in s3.proxy.requests if "1.ckpt" in request.key}) == len(ran)
    assert not s3.keys()
