"""The benchmarks' networks, from torch's modules or from CrypTen's."""

import itertools


def dense(nn, widths):
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*[module for layer in layers for module in (layer, nn.ReLU())][:-1])


def convolutional(nn, tanh):
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2), tanh(), nn.AvgPool2d(2), nn.Conv2d(16, 32, 3), tanh(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(128, 32), tanh(), nn.Linear(32, 10)),
    )
