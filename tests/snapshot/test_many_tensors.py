"""What a save and a load cost for each tensor, counted and not timed."""

import gc
import sys
from contextlib import contextmanager

import torch

from lightning_async_ckpt import Checkpointer, Saver


@contextmanager
def noting_collections(events):
    def note(phase, info):
        if phase == "start" and info["generation"]:
            events.append("collection")

    gc.collect()
    gc.callbacks.append(note)
    try:
        yield
    finally:
        gc.callbacks.remove(note)


def cost_of_a_save(folder, count):
    """The Python calls, and the collections of the older generations, on the training thread."""
    model = torch.nn.ParameterList(torch.ones(2) for _ in range(count))
    for weight in model:
        weight.grad = torch.ones(2)
    optimizer, events = torch.optim.AdamW(model.parameters()), []
    optimizer.step()

    with Checkpointer(folder, {"model": model, "optimizer": optimizer}) as run:
        run.restore()
        with noting_collections(events):
            sys.setprofile(lambda frame, event, argument: events.append(event))
            try:
                run.save_step(1)
            finally:
                sys.setprofile(None)
    return events.count("call"), events.count("collection")


def test_a_save_does_little_for_each_tensor_and_starts_no_search_of_the_heap(tmp_path):
    cost_of_a_save(tmp_path / "imports", 1)
    (few, _), (many, collections) = (cost_of_a_save(tmp_path / str(count), count) for count in (100, 1100))
    assert (many - few) / 4000 < 45 and collections <= 1 and gc.isenabled()


def test_a_load_starts_no_search_of_the_heap(tmp_path):
    torch.save([torch.ones(2) for _ in range(10_000)], tmp_path / "many.pt")
    with Saver() as saver, noting_collections(events := []):
        loaded = saver.load(tmp_path / "many.pt")
    assert len(loaded) == 10_000 and len(events) <= 1 and gc.isenabled()
