"""How many threads an operator uses."""

from __future__ import annotations

import functools
import os

from tunewell.core.device import host_device
from tunewell.core.state import imported


def thread_count() -> int:
    """PyTorch's number where it is loaded. The OpenMP team is then the same one, and is never resized."""
    torch = imported("torch")
    return torch.get_num_threads() if torch else _without_torch()


@functools.cache
def _without_torch() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return host_device().units  # OpenMP's own count would not heed a container's quota.
