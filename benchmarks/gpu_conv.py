"""The GPU convolutions against PyTorch's own, a call at a time, with the call's overhead counted."""

import functools
import statistics

import torch
from gpu_harness import cold_home, keep, pytorch_s_gpu
from harness import interleaved, report

import tunewell as tw
from tunewell import ops

# The input's shape, the weight's, and the groups.
LAYERS = {
    "X3D depthwise": ((8, 108, 16, 28, 28), (108, 1, 3, 3, 3), 108),
    "ResNeXt3D, 8 a group": ((8, 256, 8, 28, 28), (256, 8, 3, 3, 3), 32),
    "U-Net dense": ((2, 64, 32, 64, 64), (64, 64, 3, 3, 3), 1),
}
SECONDS = 3  # for each search, to fit a minute. The default of 20 may find more.
CALLS = 10


def batch(function):
    for _ in range(CALLS):
        function()
    torch.cuda.synchronize()


def directions(x, w, grad, groups):
    """For each, its Op's operands, our call and PyTorch's."""
    window = {"padding": 1, "groups": groups}

    def stock_gradient(*wanted):
        ones, zeros = (1, 1, 1), (0, 0, 0)
        return torch.ops.aten.convolution_backward(
            grad, x, w, None, ones, ones, ones, False, zeros, groups, wanted
        )

    return {
        "forward": ((x, w), lambda: ops.conv3d(x, w, **window), lambda: torch.conv3d(x, w, **window)),
        "backward_data": (
            (w, grad),
            lambda: ops.conv3d_backward_data(x.shape, w, grad, **window),
            lambda: stock_gradient(True, False, False),
        ),
        "backward_weight": (
            (x, grad),
            lambda: ops.conv3d_backward_weight(x, w.shape, grad, **window),
            lambda: stock_gradient(False, True, False),
        ),
    }


def main(device):
    from tunewell.ops.conv.geometry import geometry_of
    from tunewell.ops.conv_gpu import rivals

    ratios = []
    for layer, (input_shape, weight_shape, groups) in LAYERS.items():
        geometry = geometry_of(input_shape, weight_shape, padding=1, groups=groups)
        x, w, grad = (
            torch.randn(shape, device="cuda").to(torch.bfloat16, memory_format=torch.channels_last_3d)
            for shape in geometry[:3]
        )
        for direction, (operands, ours, stock) in directions(x, w, grad, groups).items():
            ours(), stock()
            seconds = interleaved(
                7, ours=functools.partial(batch, ours), stock=functools.partial(batch, stock)
            )
            timings = [({"by": who}, each / CALLS * 1e3) for who, each in seconds.items()]
            keep(f"whole_conv3d_{direction}", device, {"layer": layer}, timings)
            ratios.append(seconds["stock"] / seconds["ours"])
            winner = getattr(rivals, direction).resolve(*operands, *geometry).config["solver"]
            detail = f"{seconds['ours'] / CALLS * 1e3:.3f} ms, by {winner}"
            report(f"  {layer}, {direction}", ratios[-1], detail=detail)
    report("GPU conv3d / PyTorch, bfloat16", statistics.geometric_mean(ratios), at_least=1)
    report("GPU conv3d / PyTorch, the worst", min(ratios), at_least=0.95)


if __name__ == "__main__":
    with cold_home(), tw.options(seconds=SECONDS):
        main(pytorch_s_gpu())
