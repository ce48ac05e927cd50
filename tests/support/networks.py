"""Torch networks on scikit-learn's digits, and their way through ONNX into a stored model."""

import functools
import io
import warnings

import numpy as np
import torch
from sklearn import datasets
from torch import nn

from mpc_service.contract.job.data_section import Data
from mpc_service.contract.kinds import kind_of, model_shape
from mpc_service.contract.models.cards import decoded
from mpc_service.contract.models.onnx.graphs import read_graph
from mpc_service.contract.validation.draft import Model
from mpc_service.contract.validation.imported_models import import_network
from support.cluster import Stored

DIGITS = datasets.load_digits()
IMAGES, LABELS = torch.tensor(DIGITS.images[:, None] / 16).float(), torch.tensor(DIGITS.target)
CLASSES = {"column": "y", "type": "category", "values": list(range(10))}
COLUMNS = {"features": {"x": {"type": "array", "shape": [8, 8], "range": [0, 1]}}, "label": CLASSES}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def layers(name):
    torch.manual_seed(0)
    return {
        "dense": [
            nn.Flatten(),
            nn.Linear(64, 16),
            nn.BatchNorm1d(16),
            nn.ReLU(),
            nn.Dropout(),
            nn.Linear(16, 10, bias=False),
        ],
        "conv": [
            *(Apply(lambda x: (x - 0.3) / 0.4), nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(4)),
            *(
                nn.MaxPool2d(3, 2, 1),
                nn.Conv2d(4, 6, (3, 2), padding=(1, 0)),
                nn.BatchNorm2d(6),
                nn.Tanh(),
                nn.AvgPool2d(2, 1),
            ),
            *(Apply(lambda x: x.view(x.size(0), -1)), nn.BatchNorm1d(36), nn.Linear(36, 10), nn.LogSoftmax(1)),
        ],
        "line": [
            nn.Flatten(1, 2),
            nn.Conv1d(8, 12, 3, 2),
            nn.Sigmoid(),
            nn.AdaptiveAvgPool1d(1),
            nn.Flatten(),
            nn.Linear(12, 10),
        ],
        "plain": [
            *(
                nn.Conv2d(1, 3, 3, padding=1),
                nn.ReLU(),
                nn.MaxPool2d(2),
                nn.Conv2d(3, 4, 2),
                nn.Tanh(),
                nn.AvgPool2d(2, 1),
            ),
            *(nn.Flatten(), nn.Linear(16, 12), nn.Sigmoid(), nn.Linear(12, 10)),
        ],
    }[name]


@functools.cache
def trained(name):
    """The network after a little training. Tests share it, so none may change it."""
    model = nn.Sequential(*layers(name))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(IMAGES[:500]), LABELS[:500]).backward()
        optimiser.step()
    return model.eval()


def exported(model, dynamo=False, **options):
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(model, (IMAGES[:2],), verbose=False, **options).model_proto.SerializeToString()
        torch.onnx.export(model, (IMAGES[:1],), file := io.BytesIO(), dynamo=False, **options)
        return file.getvalue()


def brought(content, columns=COLUMNS):
    card, words = import_network(read_graph(content), Data(**columns), Model(kind="onnx", id="site0.net"), "site0.net")
    return Stored(
        card.published(words),
        words,
        onnx=kind_of(card).export(card, decoded(model_shape(card).values, np.frombuffer(words, "<i8"))),
    )
