"""Times DP-SGD steps in Opacus on pooled rows. Prints the seconds of each, as JSON.

Usage: opacus_peer.py MODE ROWS BATCH STEPS WIDTH...
"""

import itertools
import json
import sys
import time
import warnings

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset


def train(mode, rows, batch, steps, widths):
    layers = [torch.nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    model = torch.nn.Sequential(*[module for layer in layers for module in (layer, torch.nn.ReLU())][:-1])
    inputs, labels = torch.randn(rows, widths[0]), torch.randint(max(2, widths[-1]), (rows,))
    loss = torch.nn.CrossEntropyLoss()
    if widths[-1] == 1:
        loss, labels = torch.nn.BCEWithLogitsLoss(), labels.float()[:, None]
    model, optimiser, *rest, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.75),
        data_loader=DataLoader(TensorDataset(inputs, labels), batch),
        criterion=loss,
        noise_multiplier=1,
        max_grad_norm=1,
        grad_sample_mode=mode,
    )
    loss, seconds = rest[0] if rest else loss, []
    for _ in range(1 + steps):
        started = time.perf_counter()
        chosen = torch.rand(rows) < batch / rows  # Several times as fast as Opacus's own loader.
        optimiser.zero_grad()
        loss(model(inputs[chosen]), labels[chosen]).backward()
        optimiser.step()
        seconds.append(time.perf_counter() - started)
    return seconds[1:]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows, batch, steps, *widths = map(int, sys.argv[2:])
    print(json.dumps(train(sys.argv[1], rows, batch, steps, widths)))
