"""Whatever training does after a save, the checkpoint holds the state at the call.

The background copy is held back, so only the fence can keep a checkpoint exact.
"""

import copy
import threading
from functools import partial

import lightning.pytorch.callbacks as callbacks
import pytest
import torch

from lightning_async_ckpt import (
    AsyncS3CheckpointIO,
    CheckpointError,
    ContinuousCheckpoint,
    Ownership,
    Regions,
    Saver,
    Settings,
)
from lightning_async_ckpt.snapshot.staging import Snapshot
from tests.models import Hook, Model, essentials, fit
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def deferred(monkeypatch):
    """Lists, for each save, whether any of it was deferred."""
    fence, finish, fenced, seen = Snapshot.fence, Snapshot.finish, {}, []

    def fence_then_release(snapshot, on_host):
        fence(snapshot, on_host)
        fenced.setdefault(snapshot, threading.Event()).set()

    def finish_late(snapshot):
        seen.append(snapshot.in_background)
        if snapshot.in_background:
            assert fenced.setdefault(snapshot, threading.Event()).wait(60)
        return finish(snapshot)

    monkeypatch.setattr(Snapshot, "fence", fence_then_release)
    monkeypatch.setattr(Snapshot, "finish", finish_late)
    return seen


class Clamping(Model):
    def training_step(self, batch, index):
        for parameter in self.parameters():
            parameter.data.mul_(0.9)
        return super().training_step(batch, index)


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[0].parameters()), torch.optim.SGD(self.net[2].parameters(), 0.1, momentum=0.9)

    def training_step(self, batch, index):
        first, second = self.optimizers()
        self.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        second.optimizer.step()  # behind Lightning's back
        first.step()


class SteppingInBackward(Manual):
    def configure_optimizers(self):
        optimizers = {parameter: torch.optim.Adam([parameter]) for parameter in self.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(step)
        return list(optimizers.values())

    def training_step(self, batch, index):
        self.manual_backward(Model.training_step(self, batch, index))
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()


class Eager(torch.optim.Adam):
    """Changes its state before the closure, through references that it has kept."""

    kept = ()

    def step(self, closure=None):
        for tensor in self.kept:
            tensor.data.mul_(0.5)
        super().step(closure)
        self.kept = [state["exp_avg"] for state in self.state.values()]


def reset_momentum(trainer):
    for state in trainer.optimizers[0].state.values():
        state["exp_avg"].data.zero_()


def editing_through(take, edit):
    """A callback that takes hold of optimizer state after each step, ahead of the save, and edits it after that."""
    held = []
    return Hook(
        on_train_batch_end=lambda trainer: held.append(take(trainer.optimizers[0])),
        on_train_batch_start=lambda trainer: held and edit(held.pop()),
    )


def first_state(optimizer):
    return next(iter(optimizer.state.values()))


def moment(optimizer):
    return first_state(optimizer)["exp_avg"]


# What is held, how it is edited, and whether the copy may still be deferred.
HELD = {
    "tensor": (moment, lambda tensor: tensor.data.zero_(), True),
    "tensor_in_place": (moment, lambda tensor: torch._foreach_mul_([tensor], 0.5), True),
    "tensor_as_array": (moment, lambda tensor: tensor.numpy().fill(0), True),
    "dict": (first_state, lambda state: state["exp_avg"].data.zero_(), True),
    "state_dict": (lambda o: o.state_dict(), lambda saved: saved["state"][0]["exp_avg"].data.zero_(), True),
    "data": (lambda o: moment(o).data, torch.Tensor.zero_, False),
    "view": (lambda o: moment(o)[3], lambda row: row.data.zero_(), False),
    "array": (lambda o: moment(o).numpy(), lambda array: array.fill(0), False),
}


def reload_everything(trainer):
    module, optimizer = trainer.lightning_module, trainer.optimizers[0]
    module.load_state_dict({name: value * 0 + 1 for name, value in module.state_dict().items()})
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def ema():
    if hasattr(callbacks, "WeightAveraging"):
        return callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.5))
    return Hook()


# The model, its callbacks, the Trainer's arguments, and whether anything may be deferred.
CASES = {
    "batch_norm": (Model, list, {}, True),
    "ema": (Model, lambda: [ema()], {}, True),
    "swa": (Model, lambda: [callbacks.StochasticWeightAveraging(0.01, 1, device=None)], {}, True),
    "data_edits": (Clamping, list, {}, True),
    "manual": (Manual, list, {}, True),
    "in_backward": (SteppingInBackward, list, {}, True),
    "accumulation": (Model, list, {"accumulate_grad_batches": 2}, True),
    "clipping_bf16": (Model, list, {"gradient_clip_val": 0.1, "precision": "bf16-mixed"}, True),
    "state_edits": (Model, lambda: [Hook(on_train_batch_start=reset_momentum)], {}, True),
    "load_state_dict": (Model, lambda: [Hook(on_train_batch_start=reload_everything)], {}, True),
    "lbfgs": (partial(Model, optimizer=partial(torch.optim.LBFGS, max_iter=2)), list, {}, False),
    "unknown_optimizer": (partial(Model, optimizer=Eager), list, {}, False),
}
# With defer="parameters" the user vouches that these do not happen.
EDIT_PARAMETERS = {"data_edits"}


@pytest.mark.parametrize(
    ("case", "defer"),
    [
        (case, defer)
        for case in CASES
        for defer in ("optimizer", "parameters")
        if defer == "optimizer" or case not in EDIT_PARAMETERS
    ],
)
def test_every_checkpoint_equals_stock_lightnings(tmp_path, deferred, case, defer):
    model, extra, arguments, defers = CASES[case]
    for io, folder in ((None, "stock"), (AsyncS3CheckpointIO(defer=defer), "ours")):
        every_step = callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=-1, save_last=True)
        fit(io, every_step, *extra(), model=model(), **arguments)
    names = [path.name for path in (tmp_path / "stock").iterdir()]
    assert len(names) > 5 and any(deferred) == defers
    for name in names:
        ours, stock = (essentials(torch.load(f"{run}/{name}", weights_only=False)) for run in ("ours", "stock"))
        assert_same(ours, stock, name)


@pytest.mark.parametrize("held", HELD)
def test_state_that_is_changed_through_an_earlier_reference_is_saved_as_it_was(deferred, held):
    take, edit, defers = HELD[held]
    for io, folder in ((None, "stock"), (AsyncS3CheckpointIO(), "ours")):
        every_step = callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
        made = fit(io, every_step, editing_through(take, edit), max_epochs=1)
    for step in range(1, 5):
        assert_same(*(essentials(torch.load(f"{run}/step={step}.ckpt")) for run in ("ours", "stock")))
    assert deferred[:3] == [defers] * 3 and type(moment(made.optimizers[0])) is torch.Tensor


def test_state_that_is_guarded_for_one_save_is_not_overlooked_by_the_next():
    sizes, io = [], AsyncS3CheckpointIO()

    def save_and_measure(trainer):
        sizes.append(io.fit.state.expected_size())
        trainer.save_checkpoint("x.ckpt")
        sizes.append(io.fit.state.expected_size())

    model = Model(optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9))
    fit(io, Hook(on_train_batch_end=save_and_measure), model=model, max_steps=1, enable_checkpointing=False)
    assert sizes[0] == sizes[1]


def test_a_continuous_job_defers_its_copies(deferred):
    fit(AsyncS3CheckpointIO(), ContinuousCheckpoint("run", overhead=0.999))
    assert deferred and all(deferred)


def test_a_resumed_job_defers_its_copies_too(deferred):
    fit(None, callbacks.ModelCheckpoint("first", "{step}"), max_epochs=1)
    fit(AsyncS3CheckpointIO(), callbacks.ModelCheckpoint("run"), ckpt_path="first/step=4.ckpt")
    assert deferred == [True] * 2


def test_defer_none_copies_at_once(deferred):
    fit(AsyncS3CheckpointIO(defer="none"), callbacks.ModelCheckpoint("run"))
    assert deferred == [False] * 3


def test_a_change_behind_the_fence_fails_the_save_rather_than_spoiling_it(tmp_path, deferred):
    def edit(trainer):
        with torch.no_grad():
            trainer.lightning_module.net[0].weight.add_(1)

    with pytest.raises(CheckpointError, match="changed in place.*defer='none'"):
        fit(AsyncS3CheckpointIO(defer="parameters"), callbacks.ModelCheckpoint("run"), Hook(on_train_batch_start=edit))
    assert not (tmp_path / "run/epoch=0-step=4.ckpt").exists()


def test_weights_swapped_between_two_saves_of_one_step_are_not_shared(deferred):
    def save_swap_save(trainer):
        trainer.save_checkpoint("plain.ckpt")
        trainer.lightning_module.net[0].weight.data.fill_(7)
        trainer.save_checkpoint("swapped.ckpt")

    fit(AsyncS3CheckpointIO(), Hook(on_train_batch_end=save_swap_save), max_steps=1, enable_checkpointing=False)
    assert [torch.load(name)["state_dict"]["net.0.weight"].max() == 7 for name in ("plain.ckpt", "swapped.ckpt")] == [
        False,
        True,
    ]


def test_a_change_that_is_under_way_when_the_copy_ends_is_seen():
    """torch counts a write only once its kernel has returned, and this one outlasts the copy."""
    moments = torch.ones(16 << 20)
    with Saver(Settings.read(on_error="warn")) as saver:
        saver.save([moments], "warm.ckpt").wait()
        for _ in range(4):
            ticket = saver.save([moments.fill_(1)], "x.ckpt", ownership=Ownership(Regions([moments])))
            moments.uniform_()
            saver.wait()
            assert "changed in place" in str(ticket.error) or bool((torch.load("x.ckpt")[0] == 1).all())


def test_a_save_in_the_middle_of_a_step_is_exact(deferred):
    def run(io, folder):
        hook = Hook(on_before_optimizer_step=lambda trainer: trainer.save_checkpoint(f"{folder}/{trainer.global_step}"))
        fit(io, hook, model=Model(optimizer=partial(torch.optim.SGD, lr=0.1)), max_epochs=1, enable_checkpointing=False)
        return [essentials(torch.load(f"{folder}/{step}")) for step in range(4)]

    assert_same(run(AsyncS3CheckpointIO(defer="parameters"), "ours"), run(None, "stock"))
    assert all(deferred)
