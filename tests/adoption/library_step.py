"""A forward and backward pass through flash-linear-attention and Liger, which knows nothing of tunewell.

`python library_step.py OUT LENGTH...` saves the results, and what each kernel was last launched with.
Given $SAME_AS, the path of such a file, it launches the same configs by Triton's own means.
"""

import os
import sys

import stand_ins  # noqa: F401
import torch
import triton
from fla.modules.norm import l2norm
from fla.ops.hgrn import fused_recurrent
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from triton.runtime.interpreter import InterpretedFunction

DEVICE = os.environ.get("ADOPTION_DEVICE", "cpu")
WIDTH = 48

launched = {}
wanted = torch.load(os.environ["SAME_AS"])["launched"] if "SAME_AS" in os.environ else {}
kind = InterpretedFunction if os.environ.get("TRITON_INTERPRET") == "1" else triton.JITFunction
run = kind.run


def watched(self, *args, **kwargs):
    kwargs |= wanted.get(self.fn.__name__, {})
    launched[self.fn.__name__] = {name: kwargs[name] for name in ("num_warps", "BT", "BD") if name in kwargs}
    return run(self, *args, **kwargs)


kind.run = watched
for value in [*vars(l2norm).values(), *vars(fused_recurrent).values()] if wanted else ():
    tuner = value.fn if isinstance(value, triton.runtime.Heuristics) else value
    if isinstance(tuner, triton.runtime.Autotuner):
        tuner.configs = tuner.configs[:1]  # `watched` puts the wanted values in its place.


def step(length):
    generator = torch.Generator().manual_seed(length)
    shapes = (1, length, WIDTH), (1, length, WIDTH), (WIDTH,), (1, length, WIDTH)
    x, gate, weight, grad = (torch.randn(each, generator=generator).to(DEVICE) for each in shapes)
    leaves = [each.requires_grad_() for each in (x, gate, weight)]
    hidden = l2norm.l2norm(LigerRMSNormFunction.apply(x, weight, 1e-6))
    out, _ = fused_recurrent.fused_recurrent_hgrn(hidden, torch.nn.functional.logsigmoid(gate))
    out.backward(grad)
    return [each.detach().cpu() for each in (out, *(leaf.grad for leaf in leaves))]


results = [step(int(length)) for length in sys.argv[2:]]
torch.save({"results": results, "launched": launched}, sys.argv[1])
