"""How a study's shared `data` and an analysis's own become the `data` of one job.

This works on plain data, before validation, since neither half need be valid alone.
"""

from typing import Any

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.expressions.syntax import Source, mention
from mpc_service.contract.levels import fold
from mpc_service.contract.stats.kinds import STATISTICS
from mpc_service.contract.tasks import TASKS

Written = dict[str, Any]

_MERGED_BY_NAME = ("derive", "operands", "features")
_FOR_TRAINING = ("imputations", "folds")
_IN_A_FORMULA = ("interactions", "exclude")


def data_of(shared: Written, analysis: Written) -> object:
    """Add an analysis's own `data` to the part of the shared one that it has a use for."""
    own = analysis.get("data", {})
    if not isinstance(own, dict):
        return own  # Validation says what is wrong with it.
    inherited = _inherited(shared, analysis)
    data = inherited | own
    if isinstance(inherited.get("where"), list) and isinstance(own.get("where"), list):
        data["where"] = [*inherited["where"], *(rule for rule in own["where"] if rule not in inherited["where"])]
    for key in _MERGED_BY_NAME:
        if isinstance(inherited.get(key), dict) and isinstance(own.get(key), dict):
            spellings = {fold(name): name for name in own[key]}
            data[key] = {spellings.get(fold(name), name): value for name, value in inherited[key].items()} | own[key]
    if analysis.get("task") == "statistics" and (operands := _operands_with_codes(shared, data)):
        data["operands"] = operands
    return data


def unused_keys(shared: Written, analysis: Written) -> list[str]:
    """List the shared keys that an analysis has no use for."""
    task = TASKS.get(str(analysis.get("task", "train")))
    if not task:
        return []
    unused = {key.removeprefix("data.") for key in task.unused_keys if key.startswith("data.")}
    own = _mapping(analysis.get("data"))
    if task.name != "train":
        unused.update(_FOR_TRAINING)
        if shared.get("incomplete") == "multiple":
            unused.add("incomplete")
    if own.get("incomplete", "multiple") != "multiple":
        unused.add("imputations")
    if task.name == "predict" or (task.name == "statistics" and not _describes_label(analysis)):
        unused.add("label")
    if analysis.get("formula"):
        unused.update(_IN_A_FORMULA)
        if not _has_label(str(analysis["formula"]), _mapping(shared.get("label"))):
            unused.add("label")
    if task.name == "release":
        unused.update(shared)
    if own.get("features"):
        unused.add("exclude")
    return [key for key in shared if key in unused]


def _inherited(shared: Written, analysis: Written) -> Written:
    unused = unused_keys(shared, analysis)
    inherited = {key: value for key, value in shared.items() if key not in unused}
    if analysis.get("task") == "statistics" and isinstance(inherited.get("features"), dict):
        # Any other feature would be read too, and under `incomplete: drop` its gaps would take rows out.
        named = _columns_of_statistics(analysis)
        features = shared["features"].items()
        inherited["features"] = {name: own for name, own in features if fold(name) in named} or None
    return inherited


def _operands_with_codes(shared: Written, data: Written) -> object:
    """Add to the operands of statistics the missing codes of the shared features that they leave out.

    A rule on such a column would otherwise choose other rows than it does in the other analyses.
    """
    operands = data.get("operands") or {}
    if not isinstance(operands, dict):
        return operands
    spellings = {fold(name): name for name in operands}
    declared = set(map(fold, _mapping(data.get("features"))))
    for name, feature in _mapping(shared.get("features")).items():
        key = spellings.get(fold(name), name)
        operand = operands.get(key, {})
        codes = _listed(_mapping(feature).get("missing"))
        if codes and fold(name) not in declared and isinstance(operand, dict):
            operands = operands | {key: operand | {"missing": [*_listed(operand.get("missing")), *codes]}}
    return operands


def _has_label(formula: str, label: Written) -> bool:
    """Tell whether a formula names a label's column before its `~`. Validation reports one that cannot be read."""
    if not label:
        return True
    try:
        return mention(Source("formula", formula).formula().children[0], str(label.get("column"))) is not None
    except JobError:
        return True


def _statistics(analysis: Written) -> list[Written]:
    return [_mapping(statistic) for statistic in _mapping(analysis.get("statistics")).values()]


def _describes_label(analysis: Written) -> bool:
    kinds = [STATISTICS.get(str(statistic.get("kind"))) for statistic in _statistics(analysis)]
    return any(kind and kind.is_of_label for kind in kinds)


def _columns_of_statistics(analysis: Written) -> set[str]:
    names: list[object] = []
    for statistic in _statistics(analysis):
        for key in ("column", "columns", "by"):
            names += _listed(statistic.get(key))
    return {fold(name) for name in names if isinstance(name, str)}


def _listed(value: object) -> list[object]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _mapping(value: object) -> Written:
    return value if isinstance(value, dict) else {}
