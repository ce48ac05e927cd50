"""The job that `Client.train` runs for a formula."""

from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML

from mpc_service.common.drafting import Choices, Drafter
from mpc_service.contract.job.expressions.compiler import compile_definitions
from mpc_service.contract.job.expressions.expression import Expression
from mpc_service.contract.job.expressions.intervals import values_of
from mpc_service.contract.job.formulas import CompiledFormula
from mpc_service.contract.job.parsing import validated
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.kinds import KINDS, kinds_for
from mpc_service.contract.kinds.regression import Regression
from mpc_service.contract.levels import fold, level_key
from mpc_service.contract.validation.expressions import outline
from mpc_service.contract.wire.views import Dataset


def is_formula(text: str, dataset: Dataset) -> bool:
    """Tell a formula from a column's name, which may have a `~` in it too."""
    return "~" in text and not any(schema.find(text) for schema in dataset.parties.values())


def formula_job(
    formula: str, kind: str | None, dataset: Dataset, epsilon: float | None, data: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Draft a formula's job, and say what was chosen for it. `data` has the keys that the analyst will add.

    A regression is fitted to all rows, since a formula asks for estimates rather than predictions.
    """
    given = validated(BaseJob, {"formula": formula, "data": {"derive": data.get("derive")}})
    compiled = outline(given, formula)
    derived = compile_definitions((*given.data.definitions, *compiled.derived.items())).get(fold(compiled.label))
    drafter = Drafter(dataset, next(iter(derived.columns), "") if derived else compiled.label)
    notes = []
    if not kind:
        kind = _kind_for(compiled, derived, drafter)
        notes.append(f"No kind was given, so {compiled.label!r} gets a {KINDS[kind].title}. Pass kind= for another.")
    own: dict[str, Any] = {"dataset": dataset.name}
    if drafter.key:
        own |= {"split": "columns", "id": drafter.key}
    if isinstance(KINDS.get(kind), Regression):
        own["holdout"] = 0
    return {"formula": formula, "data": own, "model": {"kind": kind}, "privacy": drafter.privacy(epsilon)}, notes


def _kind_for(compiled: CompiledFormula, derived: Expression | None, drafter: Drafter) -> str:
    """Choose the regression that suits the label. A plain column gets what it would get without a formula."""
    if compiled.event:
        return kinds_for("survival")[0].name
    if not derived:
        draft = YAML(typ="safe", pure=True).load(drafter.text(Choices(compiled.label, features=[])))
        return str(draft["model"]["kind"])
    values = values_of(derived, lambda _: None)
    is_test = bool(values) and set(map(level_key, values or [])) <= {"0", "1"}
    return kinds_for("binary" if is_test or derived.type == "text" else "number")[0].name
