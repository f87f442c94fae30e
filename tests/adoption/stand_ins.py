"""What the libraries need of a GPU, where $ADOPTION_DEVICE names none.

Kernels then run on Triton's interpreter: directly, or after its real compiler, behind a stub of its driver.
"""

import contextlib
import os

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

if os.environ.get("TRITON_INTERPRET") == "1":
    torch.cpu.device = lambda index: contextlib.nullcontext()
elif "ADOPTION_DEVICE" not in os.environ:
    from stub_driver import TARGETS, Driver
    from stub_gpu import H100

    triton.runtime.driver.set_active(driver := Driver(TARGETS["sm_90"], H100))
    driver.cost = lambda named: 1 / named.get("BT", named.get("BD", 1))
    torch.cuda.get_device_name = lambda index=0: H100.name
    torch.cuda.get_device_capability = lambda index=0: (H100.major, H100.minor)
    torch.cuda.device = lambda index: contextlib.nullcontext()

if "ADOPTION_DEVICE" not in os.environ:  # The interpreter has no libdevice.

    @triton.jit
    def rsqrt(x):
        return tl.rsqrt(x)

    libdevice.rsqrt = rsqrt
