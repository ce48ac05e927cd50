"""What follows from the plan of a language model: what it scores, and what it costs an owner in memory and work."""

import math

from mpc_service.contract.errors import required
from mpc_service.contract.kinds.language import example_pairs
from mpc_service.contract.plan.plan import Plan

CHARACTERS_PER_TOKEN = 4  # A rule of thumb for English, which only estimates use.
PERPLEXITY_SUMS = 4  # `contract.results.perplexity` says what they are.
_LIBRARY_BYTES = 300_000_000  # transformers, peft and a tokenizer.


def loss_cap(plan: Plan) -> float:
    """Give the cap on a privacy unit's mean token loss in the perplexity: 2 nats more than guessing at random has."""
    return 2 + math.log(required(plan.model.settings.pin).vocabulary)


def scorable_rows(plan: Plan) -> float:
    """Count the rows that the perplexity could be of, if the published sizes were exact."""
    return plan.layout.size * (plan.job.data.holdout_fraction if plan.job.trains else 1)


def scoring_rate(plan: Plan) -> float:
    """Give the probability with which each privacy unit among those rows is scored."""
    return min(1, required(plan.job.data.scored_rows) / scorable_rows(plan))


def step_divisor(plan: Plan) -> float:
    """Give what a step's noisy sum is divided by: the clipping norm, times a batch's expected rows."""
    return plan.model.clipping_norm * _batch_rows(plan)


def owner_bytes(plan: Plan) -> int:
    """Estimate the memory for the base model in single precision, and for the gradient of one full window."""
    pin = required(plan.model.settings.pin)
    logits = 3 * pin.vocabulary  # With their softmax and its gradient.
    activations = math.ceil(pin.layers / 2) * (10 * pin.hidden + 4 * pin.intermediate)
    window = required(plan.model.settings.context) * (logits + activations)
    examples = _example_tokens(plan) * math.ceil(activations / pin.layers)  # They are only read, a block at a time.
    return _LIBRARY_BYTES + 4 * (pin.parameters + window + examples)


def owner_operations(plan: Plan, party: str) -> float:
    """Estimate the floating-point operations of an owner's work in the clear.

    A forward pass takes two for each weight and token. The backward pass goes through half of the blocks.
    """
    job = plan.job
    share = plan.rows[party] / plan.layout.size
    tokens = required(plan.row_tokens).get(party, 0)
    passes = 0.0
    if job.trains:
        passes += 1.5 * tokens * plan.model.steps * _batch_rows(plan)
    if job.is_scored:
        passes += (tokens + _example_tokens(plan)) * scorable_rows(plan) * scoring_rate(plan)
    return 2 * required(plan.model.settings.pin).parameters * passes * share


def _batch_rows(plan: Plan) -> float:
    return min(required(plan.job.training.batch_size), plan.layout.expected_rows)


def _example_tokens(plan: Plan) -> int:
    return sum(len(prompt + text) for prompt, text in example_pairs(plan.job)) // CHARACTERS_PER_TOKEN
