"""The reference job of a language model, on the real base model and the E2E data."""

import math

import pandas as pd
import pytest
from support.language import ANY_MODEL
from support.public_data import given_job

from mpc_service.common.language.windows import Window
from mpc_service.contract.job.base_models import KNOWN_BASES
from mpc_service.contract.models.adapters import trained_values, unzipped

pytestmark = pytest.mark.data


@pytest.mark.parametrize("name", KNOWN_BASES)
def test_the_built_in_pins_are_those_of_the_hubs_files(name):
    from mpc_service.common.language.files import locate, pin_of

    assert pin_of(name, locate(name)) == KNOWN_BASES[name].pin


@pytest.mark.timeout(5400)
def test_the_private_adapter_predicts_the_test_texts_and_stock_peft_gives_its_logits(clusters, reference, tmp_path):
    import peft
    import torch

    from mpc_service.common.language.model import TextGenerator
    from parties.learning.language.network import AdaptedNetwork

    cluster = clusters(2)
    for home in cluster.homes:
        home.write("policy.yaml", ANY_MODEL)
    table = pd.read_csv(reference / "data/e2e/train.csv.gz").sample(frac=1, random_state=0)
    plan = cluster.plan(given_job(reference, "e2e-private.yaml"), [table[::2], table[1::2]])
    files = unzipped(cluster.run(plan)[1])
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, dtype="float32").eval()
    ours = AdaptedNetwork(plan.job)
    matrices = trained_values(plan.model.settings, files).values()
    ours.load(torch.cat([torch.tensor(own).flatten() for own in matrices]).numpy())
    prompter = ours.generator.prompter

    losses = []
    test_rows = pd.read_csv(reference / "data/e2e/test.csv.gz").sample(500, random_state=0)
    for place, row in enumerate(test_rows.itertuples()):
        targets = prompter.plain(row.text)
        window = Window(prompter.prompt(row.prompt) + targets, len(targets))
        losses += ours.losses(window).tolist()
        if place < 10:
            logits = stock(torch.tensor([window.tokens[:-1]])).logits[0, -len(targets) :]
            assert (logits - ours.logits(window)).abs().max() < 1e-3
    assert math.exp(sum(losses) / len(losses)) <= 6.3
    assert "The Mill" in TextGenerator(files).generate("name[The Mill], eatType[pub], food[French], area[riverside]")
