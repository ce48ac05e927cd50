"""The clipped gradients that a party works out in the clear for federated training, against torch's."""

import numpy as np
import pytest
import torch
from support.cluster import plan_of
from support.networks import IMAGES, LABELS, brought, exported, layers
from support.oracles import private
from torch import nn

from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.kinds import model_shape
from mpc_service.contract.models.cards import decoded
from parties.learning.aggregated.network_gradients import NetworkGradients
from parties.learning.inputs import Inputs
from parties.learning.local import descent


def federated(stored, clip):
    columns = {
        "x": Column(type="array", shape=[8, 8], range=(0, 1)),
        "y": Column(type="category", values=list("0123456789")),
    }
    offers = {party: {"data": Schema(rows=1000, columns=columns)} for party in ("north", "south")}
    plan = plan_of(private({"model": {"id": stored.card.id}, "training": {"clip": clip}}), offers, source=stored.card)
    flat = descent.start(plan, decoded(model_shape(stored.card).values, np.frombuffer(stored.words, "<i8")))
    trainer = NetworkGradients(plan, Inputs(), None)
    trainer._rows, trainer._order = np.hstack([IMAGES[:40].reshape(40, -1), np.eye(10)[LABELS[:40]]]), np.arange(40)
    trainer._starts, trainer._sizes = np.arange(40), np.ones(40, int)
    trainer._is_used = np.ones(40, bool)
    return trainer, flat


def test_federated_gradients_of_every_layer_are_torchs():
    model = nn.Sequential(*layers("plain"))
    trainer, flat = federated(brought(exported(model)), 1.8)
    losses = nn.functional.cross_entropy(model(IMAGES[:40]), LABELS[:40], reduction="none")
    gradients = torch.stack(
        [
            torch.cat([own.reshape(-1) for own in torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)])
            for loss in losses
        ]
    )
    norms = gradients.norm(dim=1, keepdim=True)
    expected = (gradients * (1.8 / norms).clamp(max=1)).sum(0)
    assert trainer.clipped_sum(flat, np.arange(40)) / 2**32 == pytest.approx(expected.numpy(), abs=2e-3)


@pytest.mark.parametrize("seed", range(8))
def test_no_weights_let_a_row_add_more_than_the_clip_or_move_another(seed):
    unbounded = [
        nn.Conv2d(1, 9, 3),
        nn.Conv2d(9, 9, 3),
        nn.MaxPool2d(2, 1),
        nn.Flatten(),
        nn.Linear(81, 50),
        nn.Linear(50, 10),
    ]
    trainer, flat = federated(brought(exported(nn.Sequential(*(unbounded if seed % 2 else layers("plain"))))), 1)
    flat = np.random.default_rng(seed).normal(0, 4.0 ** (seed // 2), flat.shape).clip(-64, 64)
    alone = np.array([trainer.clipped_sum(flat, np.array([row])) for row in range(40)])
    assert 0.9 < np.linalg.norm(alone / 2**32, axis=1).max() <= 1
    assert (trainer.clipped_sum(flat, np.arange(40)) == alone.sum(0)).all()
