"""`save_state` and `load_state` overlap and take URLs, and the prepared loader resumes exactly."""

import os
from contextlib import suppress
from itertools import count
from pathlib import Path

import accelerate
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import ProjectConfiguration

from lightning_async_ckpt.errors import CorruptCheckpointError, SettingsError
from lightning_async_ckpt.huggingface import attach
from tests.noisy import loss_of, network, seed, shuffled
from tests.programs.common import digest
from tests.support import new_process, part_of

pytestmark = pytest.mark.slow

BATCHES = 7  # in an epoch


class Script:
    def __init__(self, start_seed=0, workers=0, **keywords):
        new_process(), seed(start_seed)
        self.accelerator, net = Accelerator(cpu=True, **keywords), network()
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
        things = net, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), shuffled(num_workers=workers)
        self.net, self.optimizer, self.scheduler, self.loader = self.accelerator.prepare(*things)

    def step(self, batch):
        with self.accelerator.accumulate(self.net):
            self.accelerator.backward(loss_of(self.net, batch))
            self.optimizer.step(), self.scheduler.step(), self.optimizer.zero_grad()

    def train(self, done=0, after=lambda done: None, skip=None):
        """Three epochs, of which so many batches are `done`."""
        numbers = count(done + 1)
        for epoch in range(done // BATCHES, 3):
            is_resumed = skip and epoch == done // BATCHES
            for batch in skip(self.loader, done % BATCHES) if is_resumed else self.loader:
                self.step(batch)
                after(next(numbers))
        assert next(numbers) == 3 * BATCHES + 1
        return digest(self.net.parameters())


@pytest.mark.parametrize("loaders", [{}, {"use_stateful_dataloader": True}, {"dispatch_batches": True}], ids=str)
def test_the_prepared_loader_goes_on_exactly_with_or_without_skip_first_batches(loaders):
    config, stops = {"dataloader_config": DataLoaderConfiguration(**loaders)}, (1, 7, 10, 13)
    unbroken, script = Script(**config).train(), Script(**config)
    checkpoints = attach(script.accelerator, "run")
    assert script.train(after=lambda done: done in stops and script.accelerator.save_state(f"at{done}")) == unbroken
    checkpoints.close()
    for done in stops:
        script = Script(start_seed=1, **config)
        checkpoints = attach(script.accelerator, "run")
        script.accelerator.load_state(f"at{done}")
        assert script.train(done, skip=script.accelerator.skip_first_batches if done > 7 else None) == unbroken, done
        checkpoints.close()


def test_a_stateful_loader_with_a_worker_goes_on_in_the_same_order():
    ends = []
    for start_seed in (0, 1):
        script = Script(start_seed, 1, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
        checkpoints, accelerator = attach(script.accelerator), script.accelerator
        if ends:
            accelerator.load_state("at3")
        ends.append(script.train(3 * len(ends), lambda done, own=accelerator: done == 3 and own.save_state("at3")))
        checkpoints.close()
    assert ends[0] == ends[1]


def test_a_loader_that_the_function_skip_first_batches_has_stood_in_for_skips_nothing_later():
    script = Script()
    checkpoints = attach(script.accelerator)
    script.train(after=lambda done: done == 3 and script.accelerator.save_state("at3"))
    script.accelerator.load_state("at3")
    script.train(3, skip=accelerate.skip_first_batches)  # which checks the number of batches
    checkpoints.close()


def test_save_state_returns_before_the_upload_and_stock_code_loads_the_folder(s3):
    script, gate = Script(), s3.proxy.hold(part_of("optimizer.bin"))
    checkpoints = attach(script.accelerator, storage_options=s3.options)
    saved = script.train()
    assert script.accelerator.save_state(f"{s3.url}/state") == f"{s3.url}/state"
    gate.await_request()
    assert script.train() != saved
    gate.open(), checkpoints.close()
    stock = Script()
    stock.accelerator.load_state(s3.download("state", "copy"))
    stock.accelerator.save_state("stock")
    assert digest(stock.net.parameters()) == saved and set(os.listdir("stock")) <= set(os.listdir("copy"))

    s3.flip_bit("state/model.safetensors")
    attach(stock.accelerator, storage_options=s3.options)
    with pytest.raises(CorruptCheckpointError, match="model.safetensors"):
        stock.accelerator.load_state(f"{s3.url}/state")


def test_automatic_names_are_rotated_after_their_commit_and_the_newest_whole_one_is_loaded():
    script = Script(project_config=ProjectConfiguration("out", automatic_checkpoint_naming=True, total_limit=2))
    checkpoints, saved = attach(script.accelerator), []
    for _ in range(4):
        saved.append(script.train())
        script.accelerator.save_state()
    checkpoints.wait()
    assert sorted(os.listdir("out/checkpoints")) == ["checkpoint_2", "checkpoint_3"]
    Path("out/checkpoints/checkpoint_3/optimizer.bin").write_bytes(b"")
    script.accelerator.load_state()
    assert digest(script.net.parameters()) == saved[2]
    checkpoints.close()


def test_a_continuous_loop_stops_only_where_accumulate_has_stepped():
    unbroken, ends = Script(gradient_accumulation_steps=3).train(), []
    for notice_at in (2, 7, 8, None):
        script, done = Script(gradient_accumulation_steps=3), ends[-1] if ends else 0
        checkpoints = attach(script.accelerator, "run", continuous=True)
        with suppress(SystemExit):
            for batch in (batches := checkpoints.continuous(script.loader, epochs=3)):
                script.step(batch)
                if (done := done + 1) == notice_at:
                    batches.save_and_stop()
        ends.append(done)
        checkpoints.close()
    assert ends == [3, 7, 10, 21] and digest(script.net.parameters()) == unbroken


def test_continuous_without_its_loop_is_an_error_before_the_first_step():
    attach((script := Script()).accelerator, "run", continuous=True)
    with pytest.raises(SettingsError, match=r"continuous\(loader\)"):
        script.train()
