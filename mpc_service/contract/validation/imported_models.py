"""Checks the columns that are declared for an ONNX network with weights, and makes it a stored model."""

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.sections import ModelSettings
from mpc_service.contract.models.cards import FIXED_KEYS, Card
from mpc_service.contract.models.onnx.chains import Chain
from mpc_service.contract.models.onnx.importer import card_and_words
from mpc_service.contract.validation.draft import Job


def import_network(chain: Chain, data: Data, model: ModelSettings, model_id: str) -> tuple[Card, bytes]:
    """Give the network's card, which has no holders yet, and its values as ring words."""
    columns = data.model_dump(include={*FIXED_KEYS, "missing", "verbatim", "derive", "operands"}) | {
        "incomplete": "drop"
    }
    draft = Job.model_validate({"data": columns, "model": model.model_dump()})
    try:
        job = draft.resolved()
        Design.of(job)
    except JobError:
        message = "a model with weights needs its label and features, each with its range, shape or values"
        raise JobError(("data", message)) from None
    return card_and_words(chain, job, model_id)
