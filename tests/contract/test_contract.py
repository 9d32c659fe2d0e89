"""Every adapter keeps the same promises. One run goes through the scenarios in turn, each start in a new process."""

import json
import os
import signal
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
import safetensors.torch

from harness import warm
from lightning_async_ckpt.cli.main import main
from lightning_async_ckpt.format import catalog
from lightning_async_ckpt.storage.access import Access
from tests.checkpointer.watching.loops import status_of
from tests.contract.adapters import ADAPTERS, STEPS
from tests.programs.common import digest
from tests.support import eventually, job, uploaders_of

pytestmark = pytest.mark.slow

RARELY = {"upload_interval": 3600, "keep": 99}
ALWAYS = {"upload_interval": 0, "overhead": 0.999, "keep": 99}


@dataclass
class Outcome:
    status: int
    output: str
    steps: list  # that this start has trained
    weights: str | None
    stored: dict  # afterwards, the step of each committed checkpoint by its URL
    registered: list | None  # the steps that Ray lists
    seen: dict  # afterwards, by `status`
    each_weight: list  # a digest of each

    def facts(self):
        return *(self.seen[key] for key in ("state", "step", "stored_step")), self.seen["attempts"][-1]["ended"]


class Run:
    def __init__(self, adapter, server, folder, env):
        self.adapter, self._server, self._folder, self._env = adapter, server, folder, server.env | env
        self.url, self._numbers = f"s3://{server.make_bucket()}/run", count()
        self.is_in_ray = adapter.startswith("ray")

    def stored(self):
        found = catalog.find_all(Access(self._server.options).store(self.url), self.url)
        return {each.url: each.stamp.step for each in found if each.state == "committed" and each.stamp}

    def published(self):
        return Access(self._server.options).store(self.url).get(f"{self.url}-model/model.safetensors")

    @contextmanager
    def started(self, **plan):
        """Gives what the job has noted so far, and a function that waits for its outcome."""
        (path := self._folder / f"notes{next(self._numbers)}").touch()
        plan = {"notes": str(path), "url": self.url, "policy": RARELY} | plan

        def noted(key):
            return [note[key] for note in map(json.loads, path.read_text().split("\n")[:-1]) if key in note]

        def outcome():
            Path(f"{path}.go").touch()
            (status,) = process.wait()
            weights, registered = (next(iter(each), None) for each in (noted("weights"), process.said("registered")))
            seen = status_of(self.url, self._server.options)
            each = next(iter(noted("each_weight")), [])
            return Outcome(status, process.output(), noted("step"), weights, self.stored(), registered, seen, each)

        config = {"adapter": self.adapter, "plan": plan, "s3": self._server.options}
        with (
            warm.python(warm.TRANSFORMERS if self.adapter in ("hugging_face", "accelerate") else warm.TRAINING),
            job("contract.py", int(not self.is_in_ray), self._env, [self._folder], **config) as process,
        ):
            if plan.get("event") == "stand_still":
                assert eventually(lambda: noted("pid") or process.processes[0].poll(), 300) == noted("pid"), outcome()
            yield noted, outcome

    def command(self, *arguments):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self._server.env.items():
                patch.setenv(name, value)
            return main(list(map(str, arguments)))

    def start(self, **plan):
        with self.started(**plan) as (_, outcome):
            return outcome()


def _in_one_worker(adapter):
    group = "ray" if adapter.startswith("ray") else adapter  # which share a cluster
    return pytest.param(adapter, marks=pytest.mark.xdist_group(f"contract-{group}"))


@pytest.fixture(scope="module", params=map(_in_one_worker, ADAPTERS))
def run(request, minio, tmp_path_factory):
    env = request.getfixturevalue("cluster") if request.param.startswith("ray") else {}
    return Run(request.param, minio, tmp_path_factory.mktemp(request.param), env)


@pytest.fixture(scope="module")
def unbroken(run):
    stock = run.start(url=None)
    assert stock.steps == [*range(1, STEPS + 1)] and stock.weights, stock.output
    return stock.weights


@pytest.fixture(scope="module")
def noticed(run):
    return run.start(event="notice", at=2)


@pytest.fixture(scope="module")
def killed(run, noticed):
    with run.started(event="stand_still", at=5, policy=ALWAYS) as (noted, outcome):
        eventually(lambda: len(run.stored()) > len(noticed.stored))
        (pid,) = noted("pid")
        for victim in (*uploaders_of(pid), pid):
            os.kill(victim, signal.SIGKILL)
        return outcome()


@pytest.fixture(scope="module")
def diverged(run, killed):
    return run.start(event="diverge", at=newest(killed) + 1, policy=ALWAYS)


@pytest.fixture(scope="module")
def rivals(run, diverged):
    with run.started(event="stand_still", at=6) as (_, outcome):
        later = run.start(policy=RARELY | {"publish": f"{run.url}-model"})
        return outcome(), later


@pytest.fixture(scope="module")
def finished(run, rivals):
    return run.start()


@pytest.fixture(scope="module")
def rolled_back(run, noticed, finished):
    (start,) = noticed.stored
    return run.start(start=start, event="notice", at=8), run.start(start=start)


@pytest.fixture(scope="module")
def commanded(run, noticed, rolled_back):
    """The finished run is rolled back, and its command, which still has the `start`, runs in it and in a fork."""
    (start,), fork = noticed.stored, copy(run)
    fork.url = f"{run.url}-fork"
    assert run.command("rollback", run.url, "--to", 8) == 0 == run.command("fork", run.url, fork.url, "--at", 8)
    return run.start(start=start, policy=RARELY | {"keep": 1}), fork.start(start=start)


def newest(outcome):
    return max(outcome.stored.values())


def steps_after(step):
    return [*range(step + 1, STEPS + 1)]


def test_a_notice_commits_the_step_and_ends_the_job(run, noticed):
    assert noticed.steps == [1, 2] == [1, *noticed.stored.values()], noticed.output
    assert noticed.status == (1 if run.is_in_ray else 143) and "A restart goes on from step 2" in noticed.output
    assert noticed.facts() == ("stopped", 2, 2, "notice")


def test_a_killed_job_leaves_what_its_budget_has_saved(killed):
    assert killed.steps == [3, 4, 5] and newest(killed) in (3, 4) and killed.status != 0, killed.output
    assert killed.seen["stored_step"] == newest(killed)


def test_a_state_that_is_not_finite_replaces_nothing(run, killed, diverged):
    assert diverged.steps == steps_after(newest(killed)) and diverged.status == 0, diverged.output
    assert diverged.stored == killed.stored and "is not finite" in diverged.output
    assert diverged.facts() == ("diverged", STEPS, newest(killed), "finished")
    assert not run.is_in_ray or (diverged.registered[0], diverged.registered[-1]) == (2, newest(killed))


def test_a_restart_ends_with_the_weights_of_the_unbroken_run(run, unbroken, killed, rivals):
    _, later = rivals
    assert later.steps == steps_after(newest(killed)) and later.weights == unbroken, later.output
    assert newest(later) == STEPS and (not run.is_in_ray or later.registered[-1] == STEPS)


def test_the_last_weights_are_published(run, rivals):
    _, later = rivals
    assert f"Published step {STEPS}" in later.output, later.output
    published = safetensors.torch.load(run.published())
    assert {digest([each]) for each in published.values()} >= set(later.each_weight) > set()
    assert not any("module." in name for name in published)


def test_an_overtaken_job_stops_and_changes_nothing(rivals):
    zombie, later = rivals
    assert zombie.status != 0 and "has taken over the run" in zombie.output, zombie.output
    assert zombie.stored == later.stored
    assert zombie.facts() == ("finished", STEPS, STEPS, "finished") and 0 < zombie.seen["goodput"] < 1


def test_a_job_that_hangs_says_where_and_exits(run, minio, tmp_path):
    run = Run(run.adapter, minio, tmp_path, run._env)
    hung = run.start(event="hang", at=3, policy=ALWAYS | {"hang_timeout": 2})
    assert hung.status == (1 if run.is_in_ray else 124) and "which trains" in hung.output, hung.output
    assert hung.facts() == ("stopped", 2, newest(hung), "hang")


def test_a_finished_job_trains_nothing(unbroken, rivals, finished):
    assert (finished.status, finished.steps, finished.weights) == (0, [], unbroken), finished.output
    assert finished.stored == rivals[1].stored


def test_a_rollback_deletes_nothing_and_the_same_command_then_goes_on(unbroken, finished, rolled_back):
    first, second = rolled_back
    assert (first.steps, second.steps) == ([*range(3, 9)], steps_after(8)), first.output + second.output
    assert second.weights == unbroken and second.stored.items() > finished.stored.items()


def test_after_the_commands_rollback_and_fork_the_unchanged_job_goes_on_from_there(
    run, unbroken, rolled_back, commanded
):
    for outcome in commanded:
        assert (outcome.steps, outcome.weights) == (steps_after(8), unbroken), outcome.output
        assert not run.is_in_ray or set(outcome.registered) == {STEPS}  # so Ray rotates none from before
    assert commanded[0].stored.items() > rolled_back[1].stored.items()
