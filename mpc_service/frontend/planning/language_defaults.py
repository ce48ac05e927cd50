"""The defaults of a language model's job, and the notes that announce them. None of them follows from a row."""

import math

from mpc_service.contract.errors import required
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.schema import Schema
from mpc_service.contract.job.sections import BaseJob, ModelSettings
from mpc_service.contract.kinds import kind_named
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.texts import CHARACTERS_PER_TOKEN, step_divisor
from mpc_service.contract.privacy.mechanisms import noise_standard_deviation

_SCORED_ROWS = 1000
_TOKENS_PER_UNIT = 64
_SHORT_TEXT = 24  # The characters of a column whose schema has no length, which it has from 32 on.
_WEIGHT_NOISE = 0.1  # The standard deviation that the noise of all steps may give a weight, at a default learning rate.


def with_language_defaults(job: ResolvedJob, rows: int) -> tuple[ResolvedJob, list[str]]:
    """Fill in the model's settings, its scoring and its training, and say how texts are cut."""
    given = required(job.model)
    kind = kind_named(given.kind)
    defaults = dict(kind.defaults)
    if given.pin:
        defaults["context"] = min(defaults["context"], given.pin.positions)
    settings = ModelSettings.model_validate(defaults | given.model_dump(exclude_none=True))
    job = job.model_copy(update={"model": settings})
    privacy = required(job.privacy)
    if job.is_scored:
        data = job.data.model_copy(update={"scored_rows": job.data.scored_rows or _SCORED_ROWS})
        privacy = privacy.model_copy(update={"tokens_per_unit": privacy.tokens_per_unit or _TOKENS_PER_UNIT})
        job = job.model_copy(update={"data": data, "privacy": privacy})
    if job.trains:
        job = job.model_copy(update={"training": kind.default_training(job, rows, None)[0]})

    notes = [
        f"A text of more than {settings.context:,} tokens is cut into windows (model.context), and {settings.windows} "
        "of those are drawn whenever its row is (model.windows). A row whose text is empty, or only a mark such as "
        "NA or null, is left out. Under privacy neither is counted, and there may be none."
    ]
    if job.trains:
        notes.append("An owner's policy may add made-up rows as canaries, which the result does not show.")
    if job.data.group:
        notes.append(
            f"Whenever a {privacy.unit} is drawn, so are up to {privacy.rows_per_unit} of its rows "
            "(privacy.rows_per_unit). Any of those that the job leaves out then count for nothing. All of them "
            "give one gradient, so a batch has fewer gradients than rows, and a step is that much shorter."
        )
    return job, notes


def row_tokens(job: ResolvedJob, schemas: dict[str, Schema]) -> dict[str, int]:
    """Estimate the tokens that are read of one row at each party, from the published lengths of its texts."""
    settings = required(job.model)
    most = required(settings.context) * required(settings.windows)
    estimates = {}
    for party, schema in schemas.items():
        published = [required(schema.find(name)).characters for name in job.data.text_columns]
        # A published length is rounded up to a power of two.
        characters = sum(0.75 * length if length else _SHORT_TEXT for length in published)
        estimates[party] = min(most, math.ceil(characters / CHARACTERS_PER_TOKEN))
    return estimates


def with_learning_rate(plan: Plan, asked: BaseJob) -> Plan:
    """Lower a default rate of SGD until the calibrated noise cannot drown the base model, and announce the defaults."""
    training = plan.job.training
    # The rate falls linearly, so its mean square is a third of the first step's.
    noise_in_a_step = noise_standard_deviation(plan, "steps") / step_divisor(plan)
    highest = float(f"{_WEIGHT_NOISE / (noise_in_a_step * math.sqrt(plan.model.steps / 3)):.2g}")
    notes = []
    if training.optimizer != "adam" and not asked.training.learning_rate:
        rate = max(1e-8, min(required(training.learning_rate), highest))
        training = training.model_copy(update={"learning_rate": rate})
    elif training.optimizer != "adam" and required(training.learning_rate) > 2 * highest:
        notes.append(f"At this learning rate the noise may drown the base model. Planning would choose {highest:g}.")
    keys = [key for key in ("steps", "batch_size", "learning_rate", "clip") if not getattr(asked.training, key)]
    if keys:
        notes.append(f"By default, training has {', '.join(f'{key} {getattr(training, key):g}' for key in keys)}.")
    job = plan.job.model_copy(update={"training": training})
    return plan.model_copy(update={"job": job, "notes": plan.notes + notes})
