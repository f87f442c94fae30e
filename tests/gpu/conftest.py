import pytest


@pytest.fixture(autouse=True)
def _on_the_gpu_s_own_clock(real_clock):
    """These tests are there to see what a real GPU does."""
