import pytest
import torch

import tunewell as tw
from tunewell.ops import directions


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def calls(monkeypatch):
    """The directions of convolutions that ran, untuned. They are the real ones."""
    ran = []

    def noted(name, function):
        return lambda *arguments: ran.append(name) or function(*arguments)

    for name in "forward", "backward_data", "backward_weight":
        monkeypatch.setattr(directions, name, noted(name, getattr(directions, name)))
    with tw.options(mode="serve"):
        yield ran
