"""What a study gives back: the result of each analysis, and what follows from comparing them."""

from typing import Literal

from pydantic import BaseModel, Field

from mpc_service.contract.models.fitted import ChiSquareTest
from mpc_service.contract.results.result import Result


class LikelihoodRatioTest(ChiSquareTest):
    """The test of whether an analysis fits the same rows better than another that is nested in it."""

    smaller: str
    larger: str


class StudyResult(BaseModel):
    """All that a study gives back. Each analysis has its own receipts."""

    format: Literal[1] = 1
    id: str
    title: str | None = None
    purpose: str | None = None
    reference: str | None = None
    analyses: dict[str, Result] = Field(description="Those that succeeded, in the study's order.")
    failures: dict[str, str] = Field({}, description="Why each of the others has no result.")
    likelihood_ratio_tests: list[LikelihoodRatioTest] = []
    warnings: list[str] = []
