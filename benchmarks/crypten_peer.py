"""Times stock CrypTen with its separate dealer (TTP). Prints the seconds of each step, as JSON.

Usage: crypten_peer.py train|cnn|predict PARTIES BATCH STEPS WIDTH...
"""

import json
import sys
import time
import types

import torch
from shapes import convolutional, dense

# The one change: without this module, CrypTen does not import beside a current torch.
sys.modules["torch.onnx._internal.registration"] = types.SimpleNamespace(registry=None)

import crypten  # noqa: E402


class Tanh(crypten.nn.Module):
    def forward(self, inputs):
        return inputs.tanh()


def run(mode, batch, steps, widths):
    if mode == "cnn":
        model, inputs = convolutional(crypten.nn, Tanh).encrypt(), crypten.cryptensor(torch.randn(batch, 1, 28, 28))
    else:
        model, inputs = dense(crypten.nn, widths).encrypt(), crypten.cryptensor(torch.randn(batch, widths[0]))
    if widths[-1] == 1:
        loss, labels = crypten.nn.BCEWithLogitsLoss(skip_forward=True), torch.randint(2, (batch, 1)).float()
    else:
        loss = crypten.nn.CrossEntropyLoss(skip_forward=True)
        labels = torch.eye(widths[-1])[torch.randint(widths[-1], (batch,))]
    labels = crypten.cryptensor(labels)
    optimiser = crypten.optim.SGD(model.parameters(), lr=0.1, momentum=0.9 * (mode == "cnn"))
    seconds = []
    for _ in range(1 + steps):
        started = time.perf_counter()
        if mode == "predict":
            with crypten.no_grad():
                model(inputs).get_plain_text()
        else:
            optimiser.zero_grad()
            loss(model(inputs), labels).backward()
            optimiser.step()
        seconds.append(time.perf_counter() - started)
    return seconds[1:]


if __name__ == "__main__":
    parties, batch, steps, *widths = map(int, sys.argv[2:])
    torch.set_num_threads(1)
    crypten.cfg.mpc.provider = "TTP"
    print(json.dumps(crypten.mpc.run_multiprocess(parties)(run)(sys.argv[1], batch, steps, widths)[0]))
