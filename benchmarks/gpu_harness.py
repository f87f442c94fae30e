"""What the GPU benchmarks share: a cold home, and a record of the timings that they take themselves."""

import contextlib
import os
import sys
import tempfile

import tunewell as tw
from tunewell.catalog.open import open_store
from tunewell.core.options import current_options
from tunewell.core.records import Build, Measurement, is_valid_time, timestamp

RUN = os.urandom(8).hex()


@contextlib.contextmanager
def cold_home():
    """It is left behind where `make gpu-check` has named a folder, from which that saves every timing."""
    with tempfile.TemporaryDirectory() as scratch:
        home = tempfile.mkdtemp(dir=os.environ.get("GPU_CHECK_HOMES", scratch))
        with tw.options(home=home, progress=False):
            yield


def keep(kernel, device, problem, timings):
    """`timings` are pairs of a config and its milliseconds, which are infinite if it did not run."""
    outcomes = [
        (config, "ok", time_ms) if is_valid_time(time_ms) else (config, "launch_error", None)
        for config, time_ms in timings
    ]
    open_store(current_options().home).add(
        Measurement(kernel, device, Build(), problem, *each, run=RUN, taken=timestamp()) for each in outcomes
    )


def pytorch_s_gpu():
    """Its key. The program ends if there is none."""
    import torch

    from tunewell.backends.accelerator import accelerator_of

    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU, so nothing was timed.")
    return accelerator_of(torch.empty(1, device="cuda")).device.key
