"""Small networks in the style of X3D, ir-CSN and MedNeXt, made of PyTorch's own modules."""

import torch
from torch import nn


def normed(inputs, outputs, taps=1, stride=1, groups=1):
    """A convolution whose padding keeps the size, and its batch normalization."""
    padding = taps // 2 if isinstance(taps, int) else tuple(each // 2 for each in taps)
    convolution = nn.Conv3d(inputs, outputs, taps, stride, padding, groups=groups, bias=False)
    return convolution, nn.BatchNorm3d(outputs)


def classifier(channels):
    return nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(channels, 10)


class Bottleneck(nn.Module):
    """Pointwise, depthwise and pointwise convolutions, added to their input."""

    def __init__(self, inputs, inner, outputs, stride, activation):
        super().__init__()
        self.body = nn.Sequential(
            *(*normed(inputs, inner), nn.ReLU(inplace=True)),
            *(*normed(inner, inner, 3, stride, groups=inner), activation(inplace=True)),
            *normed(inner, outputs),
        )
        keeps_shape = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else nn.Sequential(*normed(inputs, outputs, 1, stride))

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu_()


def x3d():
    """The stem and the first three stages of X3D-S, with two blocks in each."""
    layers = [
        nn.Conv3d(3, 24, (1, 3, 3), (1, 2, 2), (0, 1, 1), bias=False),
        *normed(24, 24, (5, 1, 1), groups=24),
        nn.ReLU(inplace=True),
    ]
    for inputs, inner, outputs in (24, 54, 24), (24, 108, 48), (48, 216, 96):
        layers.append(Bottleneck(inputs, inner, outputs, (1, 2, 2), nn.SiLU))
        layers.append(Bottleneck(outputs, inner, outputs, 1, nn.SiLU))
    return nn.Sequential(*layers, *classifier(96)), (2, 3, 8, 112, 112)


def ir_csn():
    """The stem and the first two stages of ir-CSN-26."""
    layers = [*normed(3, 64, (3, 7, 7), (1, 2, 2)), nn.ReLU(inplace=True)]
    layers.append(nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)))
    for inputs, inner, stride in (64, 64, 1), (256, 128, 2):
        layers.append(Bottleneck(inputs, inner, 4 * inner, stride, nn.ReLU))
        layers.append(Bottleneck(4 * inner, inner, 4 * inner, 1, nn.ReLU))
    return nn.Sequential(*layers, *classifier(512)), (1, 3, 8, 112, 112)


class NextBlock(nn.Module):
    """A depthwise convolution, then two pointwise ones that widen and narrow. All have a bias."""

    def __init__(self, inputs, outputs, taps, stride=1):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv3d(inputs, inputs, taps, stride, taps // 2, groups=inputs),
            nn.GroupNorm(inputs, inputs),
            nn.Conv3d(inputs, 2 * inputs, 1),
            nn.GELU(),
            nn.Conv3d(2 * inputs, outputs, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv3d(inputs, outputs, 1, stride)

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def mednext():
    """The first three levels of MedNeXt-S's encoder, with filters of 5, and a head for three classes."""
    layers = [nn.Conv3d(1, 32, 1)]
    for width in 32, 64:
        layers += [NextBlock(width, width, 5), NextBlock(width, 2 * width, 5, 2)]
    return nn.Sequential(*layers, NextBlock(128, 128, 5), nn.Conv3d(128, 3, 1)), (1, 1, 32, 32, 32)


NETWORKS = {"X3D": x3d, "ir-CSN": ir_csn, "MedNeXt": mednext}


def build(name, memory_format):
    """The network and an input for it. Every call gives the same numbers."""
    torch.manual_seed(0)
    network, shape = NETWORKS[name]()
    return network.to(memory_format=memory_format), torch.randn(shape).to(memory_format=memory_format)
