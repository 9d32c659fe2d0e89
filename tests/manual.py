"""The manual's pages and their examples."""

import re
import shlex

from harness import ROOT
from lightning_async_ckpt.cli.main import main
from tests.support import run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language, bucket="my-bucket"):
    text = (ROOT / page).read_text().replace("my-bucket", bucket)
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def run_python(page, s3, env=None, ranks=0):
    examples = blocks(page, "python", s3.name)
    assert examples
    run("manual.py", ranks, s3.env | (env or {}), blocks=examples, deepspeed=bool(ranks))


def run_commands(page, s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    commands = [shlex.split(line) for block in blocks(page, "sh", s3.name) for line in block.splitlines()]
    assert {(command[0], main(command[1:])) for command in commands} == {("lightning-async-ckpt", 0)}
