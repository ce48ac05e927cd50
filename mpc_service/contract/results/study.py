"""What a study gives back: the result of each analysis, and what follows from comparing them."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field

from mpc_service.contract.errors import required
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.guarantee import study_guarantee
from mpc_service.contract.privacy.reports import Guarantee
from mpc_service.contract.results.nesting import LikelihoodRatioTest, likelihood_ratio_tests
from mpc_service.contract.results.result import Result

__all__ = ["LikelihoodRatioTest", "StudyResult", "study_json", "study_result"]


class StudyResult(BaseModel):
    """All that a study gives back. Each analysis has its own receipts."""

    format: Literal[1] = 1
    id: str
    title: str | None = None
    purpose: str | None = None
    reference: str | None = None
    adds_to: str | None = None
    analyses: dict[str, Result] = Field(description="Those that succeeded, in the study's order.")
    failures: dict[str, str] = Field({}, description="Why each of the others has no result.")
    likelihood_ratio_tests: list[LikelihoodRatioTest] = []
    privacy: Guarantee | None = Field(None, description="That of all the analyses together.")
    warnings: list[str] = []


def study_result(
    study_id: str, heading: Mapping[str, Any], sealed: Mapping[str, str], failures: Mapping[str, str], notes: list[str]
) -> StudyResult:
    """Put a study's result together from the JSON of its analyses' results. Nothing is verified here."""
    results = {name: Result.model_validate_json(text) for name, text in sealed.items()}
    plans = {name: Plan.model_validate_json(required(result.receipts).plan) for name, result in results.items()}
    budget = next((plan.study.budget for plan in plans.values() if plan.study), None)
    tests, warnings = likelihood_ratio_tests(plans, results)
    return StudyResult(
        id=study_id,
        **heading,
        analyses=results,
        failures=dict(failures),
        likelihood_ratio_tests=tests,
        privacy=study_guarantee(budget, plans),
        warnings=notes + warnings,
    )


def study_json(result: StudyResult, sealed: Mapping[str, str]) -> str:
    """Write a study's result as JSON in which each analysis has just the keys that were sealed."""
    document = result.model_copy(update={"analyses": {}}).model_dump(mode="json")
    document["analyses"] = {name: json.loads(text) for name, text in sealed.items()}
    return json.dumps(document, ensure_ascii=False)
