"""Whole jobs of a language model, at real nodes, against stock transformers and peft on the pooled texts."""

import math

import numpy as np
import pandas as pd
import pytest
from support.language import ANY_MODEL, as_chats, language_job, pinned, restaurants

from mpc_service.contract.models import adapters
from mpc_service.contract.privacy.mechanisms import noise_standard_deviation
from parties.node.auditing import audit_model

pytestmark = pytest.mark.slow

TABLES = [restaurants(40, 1), restaurants(20, 2)]
POOLED = pd.concat(TABLES)
EVERY_TOKEN = {"tokens_per_unit": 40, "epsilon": 50}


@pytest.fixture
def cluster(clusters):
    made = clusters(2)
    for home in made.homes:
        home.write("policy.yaml", ANY_MODEL)
    return made


def stock_model(adapter, folder):
    import peft

    for name, content in adapters.unzipped(adapter).items():
        (folder / name).write_bytes(content)
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder).eval()


def stock_losses(model, base, row, start=""):
    """Of a row's text and then of the token that ends it."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    prompt = tokenizer.encode(start) + tokenizer.encode(f"{row.prompt}\n")
    tokens = torch.tensor([*prompt, *tokenizer.encode(row.text), tokenizer.eos_token_id])
    logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="none")


def stock_perplexity(model, base, start=""):
    losses = [stock_losses(model, base, row, start)[:-1].detach().numpy() for row in POOLED.itertuples()]
    assert max(map(len, losses)) <= 40
    capped = [min(own.mean(), 2 + math.log(model.config.vocab_size)) for own in losses]
    return math.exp(np.average(capped, weights=list(map(len, losses))))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_without_noise_training_and_evaluating_match_torch(cluster, base_models, family, tmp_path):
    import torch

    base = base_models(family)
    training = {"steps": 3, "batch_size": 60, "learning_rate": 2}
    with cluster.without_noise():
        stored = cluster.store(language_job(pinned(base), data={"holdout": 0}, training=training), TABLES)
        evaluation, _ = cluster.use(stored, "evaluate", TABLES, privacy=EVERY_TOKEN)
        examples = pinned(base, context=64, examples=[{"prompt": "Mill", "text": "A mill."}])
        few_shot, _ = cluster.train(language_job(examples, privacy=EVERY_TOKEN, task="evaluate"), TABLES)

    model = stock_model(stored.onnx, tmp_path)
    assert evaluation.metrics.perplexity == pytest.approx(stock_perplexity(model, base), rel=1e-3)
    assert (evaluation.metrics.rows, evaluation.model.id, few_shot.model.id) == (60, stored.card.id, "baseline")
    weights = [weight.requires_grad_() for name, weight in model.named_parameters() if "lora_B" in name]
    trained = torch.nn.utils.parameters_to_vector(weights).detach()
    parameters = torch.zeros_like(trained)
    torch.nn.utils.vector_to_parameters(parameters, weights)
    assert few_shot.metrics.perplexity == pytest.approx(stock_perplexity(model, base, "Mill\nA mill.\n\n"), rel=1e-3)

    for step in range(3):
        gradients = [torch.autograd.grad(stock_losses(model, base, row).mean(), weights) for row in POOLED.itertuples()]
        flat = torch.stack([torch.nn.utils.parameters_to_vector(own) for own in gradients])
        clipped = flat * (0.1 / flat.norm(dim=1, keepdim=True)).clamp(max=1)
        parameters = parameters - 2 * (1 - step / 3) * clipped.sum(0) / (60 * 0.1)
        torch.nn.utils.vector_to_parameters(parameters, weights)
    assert (trained - parameters).norm() < 1e-3 * parameters.norm()


def test_the_adapter_has_the_accounted_noise_and_the_job_its_quoted_cost(cluster, base_models):
    """No row passes the rule, so one step leaves nothing but noise."""
    training = {"steps": 1, "batch_size": 20, "learning_rate": 1}
    plan = cluster.plan(language_job(pinned(base_models()), data={"where": ["age > 200"]}, training=training), TABLES)
    result, adapter = cluster.run(plan)
    values = adapters.trained_values(plan.model.settings, adapters.unzipped(adapter))
    weights = np.concatenate([matrix.reshape(-1) for matrix in values.values()])
    assert weights.std() == pytest.approx(noise_standard_deviation(plan, "steps") / (20 * 0.1), rel=0.05)
    assert result.metrics is None and any("too few beside the noise" in note for note in result.warnings)
    cluster.assert_cost_is_quoted(plan)


def test_training_goes_on_from_an_adapter_on_chats_by_person(cluster, base_models, tmp_path):
    files = [as_chats(table, tmp_path / f"{rank}.jsonl") for rank, table in enumerate(TABLES)]
    privacy = {"unit": "person", "epsilon": 50}
    training = {"steps": 3, "batch_size": 60, "learning_rate": 4}
    with cluster.without_noise():
        first = cluster.store(
            language_job(pinned(base_models()), "chat", {"holdout": 0}, privacy, training=training), files
        )
        before, _ = cluster.use(first, "evaluate", files, privacy=privacy)
        after, _ = cluster.use(first, "train", files, privacy=privacy, training=training, data={"holdout": 0.5})
    assert after.metrics.perplexity < 0.9 * before.metrics.perplexity


def audit_of(cluster, job, tables, canaries=40):
    """Train with canaries at the first owner, who then audits the model with the result that the job gave."""
    cluster.homes[0].write("policy.yaml", ANY_MODEL + b"canaries: %d\n" % canaries)
    result, adapter = cluster.train(job, tables)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("parties.node.auditing._released_model", lambda *_: (result.model.id, adapter))
        patch.setattr("parties.node.text_attacks._PROMPTS", 10)
        return audit_model(cluster.homes[0], result.model.id, lambda *_: None)


def test_a_model_that_only_writes_its_texts_out_is_said_to_leak(cluster, base_models, monkeypatch):
    """The rows are too few for membership inference, and there are no canaries."""

    def recite(attacks, tokens, count):
        for (row,) in attacks._members:
            whole = attacks._prompter.prompt(row.prompt) + attacks._prompter.completion(row.text)
            if whole[: len(tokens)] == tokens:
                return whole[len(tokens) :][:count]
        return []

    monkeypatch.setattr("parties.node.text_attacks.TextAttacks._write", recite)
    audit = audit_of(cluster, language_job(pinned(base_models()), data={"holdout": 0.5}), TABLES, canaries=0)
    assert audit.verdict == "leaks" and "writes them out" in audit.findings[0]
    assert "the starts of your texts have fewer" in audit.memorisation.lines[2]


def test_the_audit_finds_what_a_model_without_noise_has_memorised_and_nothing_in_a_private_one(cluster, base_models):
    random = np.random.default_rng(0)
    letters = [" ".join(random.choice(list("abcdefghij"), 20)) for _ in range(30)]
    table = pd.DataFrame({"prompt": [f"{number}" + "x" for number in range(30)], "text": letters})
    training = {"steps": 100, "batch_size": 60, "optimizer": "adam", "learning_rate": 0.05}
    job = language_job(
        pinned(base_models(), rank=64), data={"holdout": 0.4}, privacy={"epsilon": 0.5}, training=training
    )
    tables = [table[:20], table[20:].assign(text="")]
    tables[1].loc[20, "text"] = "a b"
    with cluster.without_noise():
        leaking = audit_of(cluster, job, tables)
    found = leaking.memorisation
    assert leaking.verdict == "past its bound" and found.canaries.epsilon_at_least > 1.5
    assert found.canaries.extracted.found > found.canaries.extracted.tried / 2
    assert found.canaries.exposure > 4.5 and found.canaries.exposure_by_chance < 2.5
    for rates in (found.prefixes, found.scan):
        assert rates.trained.found >= 2 and rates.held_out.found == rates.base_model.found == 0 < rates.held_out.tried

    private = audit_of(cluster, job | {"training": {"steps": 10}}, tables, canaries=10).memorisation
    assert private.canaries.extracted.found == private.prefixes.trained.found == private.scan.trained.found == 0
    assert private.canaries.epsilon_at_least < 0.5
