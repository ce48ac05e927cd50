"""DP-SGD in Opacus on pooled rows. Prints the seconds of each step, or the test accuracy of each run, as JSON.

Usage: opacus_peer.py MODE ROWS BATCH STEPS WIDTH...
       opacus_peer.py accuracy FILE RUNS EPSILON LEARNING_RATE CLIP WIDTH...
"""

import itertools
import json
import sys
import time
import warnings

import numpy as np
import torch
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset

# The service's defaults for federated training.
MOMENTUM, BATCHES, EPOCHS, DELTA = 0.75, 25, 20, 1e-5


def network(widths):
    layers = [torch.nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    return torch.nn.Sequential(*[module for layer in layers for module in (layer, torch.nn.ReLU())][:-1])


def stepper(model, inputs, labels, batch, mode, learning_rate=0.1, multiplier=1, clip=1):
    """A function that makes one step of DP-SGD on the model."""
    loss = torch.nn.CrossEntropyLoss()
    if model[-1].out_features == 1:
        loss, labels = torch.nn.BCEWithLogitsLoss(), labels.float()[:, None]
    model, optimiser, *rest, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=learning_rate, momentum=MOMENTUM),
        data_loader=DataLoader(TensorDataset(inputs, labels), batch),
        criterion=loss,
        noise_multiplier=multiplier,
        max_grad_norm=clip,
        grad_sample_mode=mode,
    )
    loss = rest[0] if rest else loss

    def step():
        chosen = torch.rand(len(inputs)) < batch / len(inputs)  # Several times as fast as Opacus's own loader.
        optimiser.zero_grad()
        loss(model(inputs[chosen]), labels[chosen]).backward()
        optimiser.step()

    return step


def step_seconds(mode, rows, batch, steps, widths):
    step = stepper(
        network(widths), torch.randn(rows, widths[0]), torch.randint(max(2, widths[-1]), (rows,)), batch, mode
    )
    seconds = []
    for _ in range(1 + steps):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    return seconds[1:]


def accuracy(arrays, epsilon, learning_rate, clip, widths):
    """Train as the service does: from the same kind of start, and averaging the last quarter of the steps."""
    inputs, labels, test_inputs, test_labels = (
        torch.from_numpy(arrays[name]) for name in ("x_train", "y_train", "x_test", "y_test")
    )
    model = network(widths)
    for layer in model[::2]:
        variance = 2 if layer is not model[-1] else 4 if len(model) > 1 else 0
        torch.nn.init.normal_(layer.weight, std=(variance / layer.in_features) ** 0.5)
        torch.nn.init.zeros_(layer.bias)
    averaged = AveragedModel(model)

    batch, steps = -(-len(inputs) // BATCHES), BATCHES * EPOCHS
    multiplier = get_noise_multiplier(
        target_epsilon=epsilon, target_delta=DELTA, sample_rate=batch / len(inputs), steps=steps, accountant="prv"
    )
    mode = "ghost" if len(model) > 1 else "hooks"
    # The service's velocity is a mean of gradients, and torch's is a sum.
    step = stepper(model, inputs, labels, batch, mode, learning_rate * (1 - MOMENTUM), multiplier, clip)
    for number in range(steps):
        step()
        if number >= steps * 3 // 4:
            averaged.update_parameters(model)
    scores = averaged(test_inputs)
    predicted = scores.argmax(1) if widths[-1] > 1 else (scores[:, 0] > 0).long()
    return (predicted == test_labels).double().mean().item()


def main(mode, *arguments):
    if mode != "accuracy":
        rows, batch, steps, *widths = map(int, arguments)
        return step_seconds(mode, rows, batch, steps, widths)
    file, runs, epsilon, learning_rate, clip, *widths = arguments
    settings = float(epsilon), float(learning_rate), float(clip), list(map(int, widths))
    return [accuracy(np.load(file), *settings) for _ in range(int(runs))]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(main(*sys.argv[1:])))
