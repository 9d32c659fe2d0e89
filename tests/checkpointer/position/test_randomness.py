import io

import pytest
import torch

from lightning_async_ckpt.checkpointer.position import randomness
from tests.support import stock_bytes


def stand_in(monkeypatch, kind):
    """A CPU generator behind the functions of a device that this machine lacks."""
    generator, module = torch.Generator(), getattr(torch, kind)
    monkeypatch.setattr(module, "is_available", lambda: True)
    if hasattr(module, "is_initialized"):
        monkeypatch.setattr(module, "is_initialized", lambda: True)
    monkeypatch.setattr(module, "get_rng_state", generator.get_state)
    monkeypatch.setattr(module, "set_rng_state", generator.set_state)
    return generator


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_a_devices_random_numbers_go_on_after_a_restore(monkeypatch, kind):
    generator = stand_in(monkeypatch, kind)
    stored = stock_bytes(randomness.capture())
    expected = torch.rand(3, generator=generator)
    randomness.restore(torch.load(io.BytesIO(stored), weights_only=True))
    assert torch.rand(3, generator=generator).equal(expected)


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
@pytest.mark.parametrize("saved_with_it", [True, False])
def test_a_state_loads_with_or_without_the_device(monkeypatch, kind, saved_with_it):
    generator = stand_in(monkeypatch, kind)
    state, expected = randomness.capture(), torch.rand(3)
    if saved_with_it:
        monkeypatch.setattr(getattr(torch, kind), "is_available", lambda: False)
    else:
        del state[kind]
    untouched = generator.manual_seed(7).get_state()
    randomness.restore(state)
    assert torch.rand(3).equal(expected) and generator.get_state().equal(untouched)
