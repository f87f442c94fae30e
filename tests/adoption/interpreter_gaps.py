"""What the libraries need of a GPU's Triton and PyTorch, and the interpreter lacks."""

import contextlib
import os

import torch
import triton.language as tl
from triton.language.extra import libdevice

if os.environ.get("TRITON_INTERPRET") == "1":
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    torch.cpu.device = lambda index: contextlib.nullcontext()
