"""What a save costs for each tensor, counted and not timed."""

import gc
import sys

import torch

from lightning_async_ckpt import Checkpointer


def cost_of_a_save(folder, count):
    """The Python calls, and the collections of the older generations, on the training thread."""
    model = torch.nn.ParameterList(torch.ones(2) for _ in range(count))
    for weight in model:
        weight.grad = torch.ones(2)
    optimizer, events = torch.optim.AdamW(model.parameters()), []
    optimizer.step()

    def note_collection(phase, info):
        if phase == "start" and info["generation"]:
            events.append("collection")

    with Checkpointer(folder, {"model": model, "optimizer": optimizer}) as run:
        run.restore()
        gc.collect()
        gc.callbacks.append(note_collection)
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            run.save_step(1)
        finally:
            sys.setprofile(None)
            gc.callbacks.remove(note_collection)
    return events.count("call"), events.count("collection")


def test_a_save_does_little_for_each_tensor_and_starts_no_search_of_the_heap(tmp_path):
    cost_of_a_save(tmp_path / "imports", 1)
    (few, _), (many, collections) = (cost_of_a_save(tmp_path / str(count), count) for count in (100, 1100))
    assert (many - few) / 4000 < 45 and collections <= 1 and gc.isenabled()
